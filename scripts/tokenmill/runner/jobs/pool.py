"""Do many steps in a few forked workers. A step that kills its worker fails alone.

A worker lives on from step to step, and so keeps what it has loaded and cached.
"""

import os
import select
import struct
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import guarded_by
from tokenmill.steps.logs import read_log

NUMBER = struct.Struct("q")
DONE, FAILED = b"+", b"-"
DIED = "its process was killed, as for lack of memory. Raise `mem_mb`, or run it again."


def _attempt(work: Callable[[], None], log: Path) -> bytes:
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stderr.fileno())
    try:
        work()
    except SystemExit:  # Its message is in the log.
        return FAILED
    except Exception:
        traceback.print_exc()
        return FAILED
    return DONE


class Worker:
    def __init__(self, attempt: Callable[[int], bytes], others: list["Worker"]) -> None:
        parent, self.number = os.getpid(), 0
        (tasks, self.tasks), (self.results, results) = os.pipe(), os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(tasks)
            os.close(results)
            return

        def require_parent() -> None:
            if os.getppid() != parent:
                raise TokenmillError("its job was killed. Run it again.")

        try:
            # With these ends closed, a worker sees the end of its pipe if the job is killed.
            for worker in self, *others:
                os.close(worker.tasks)
                os.close(worker.results)
            with guarded_by(require_parent):
                while task := os.read(tasks, NUMBER.size):
                    os.write(results, attempt(*NUMBER.unpack(task)))
        finally:
            os._exit(0)

    def fileno(self) -> int:
        return self.results

    def start(self, number: int) -> None:
        self.number = number
        with suppress(BrokenPipeError):  # If it has died, reading its result will show that.
            os.write(self.tasks, NUMBER.pack(number))

    def close(self) -> None:
        os.close(self.tasks)
        os.close(self.results)
        os.waitpid(self.pid, 0)


def run_each(logs: dict[str, Path], work: Callable[[str], None], processes: int) -> dict[str, str]:
    """Call `work` for each step, with its messages in its own log. Returns why any failed."""
    steps, failed = list(logs), {}
    waiting = deque(range(len(steps)))
    busy: list[Worker] = []

    def attempt(number: int) -> bytes:
        return _attempt(lambda: work(steps[number]), logs[steps[number]])

    while waiting or busy:
        while waiting and len(busy) < processes:
            busy.append(Worker(attempt, busy))
            busy[-1].start(waiting.popleft())
        for worker in select.select(busy, [], [])[0]:
            step, result = steps[worker.number], os.read(worker.results, 1)
            if not result:
                with suppress(OSError), logs[step].open("a") as log:
                    log.write(f"error: {DIED}\n")
            if result != DONE:
                failed[step] = read_log(logs[step]).error or DIED
            print(f"{step}: {failed.get(step, 'done')}", file=sys.stderr, flush=True)
            if result and waiting:
                worker.start(waiting.popleft())
            else:
                busy.remove(worker)
                worker.close()
    return failed
