"""A tiny program that keeps a lock's time fresh while its owner lives.

It is a process because a thread would miss its beats while the owner runs native code that holds
the GIL. It imports nothing of tokenmill, so it starts in a few milliseconds.
"""

import os
import select
import sys


def beat(lock: str, owner: str, seconds: float, parent: int) -> None:
    # Standard input closes when the owner ends, unless a child that it forked has inherited the
    # pipe. A change of parent shows the owner's end in that case.
    while not select.select([0], [], [], seconds)[0] and os.getppid() == parent:
        try:
            if os.readlink(lock) != owner:
                return
            os.utime(lock, follow_symlinks=False)
        except OSError:  # A network file system may fail for a moment.
            continue


if __name__ == "__main__":
    beat(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]))
