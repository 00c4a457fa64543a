"""Let one process work while the others wait, on any file system.

A lock is a symbolic link whose text names its owner. A link appears whole in one step, so no kill
can leave a lock without an owner. It needs no data block, so `gc` can lock a full disk. And it does
not need flock, which may fail or do nothing on Lustre and NFS.

A waiter on another host cannot see the owner's process, so it watches the link's time, which a
heartbeat keeps fresh. An owner that was frozen for too long loses the lock, and from then on it
cannot give any file its final name.
"""

import errno
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from tokenmill.base.errors import Interrupted, TokenmillError, notice
from tokenmill.base.files import (
    DRAFT,
    HOST,
    check_guards,
    digest,
    draft_of,
    give_name,
    guarded_by,
    remove,
)

# A dead owner on this host loses its lock at once; one elsewhere, after this long in silence.
LEASE_SECONDS = 30.0
PROCESS = re.compile(r".*:(?P<pid>\d+):(?P<started>-?\d+):(?P<view>[0-9a-f]{8})(\+\w+)?")


@cache
def boot_id() -> str:
    path = Path("/proc/sys/kernel/random/boot_id")
    return path.read_text().strip() if path.exists() else HOST


def _view() -> str:
    """A digest that is equal for processes that can see each other, as containers may not."""
    namespace = os.path.realpath("/proc/self/ns/pid").rpartition("/")[2]
    return digest(HOST, boot_id(), namespace, os.getuid(), length=8)


def _started(pid: int) -> int | None:
    """Seconds from boot to a process's start, which tell it from a later one with the same id."""
    try:
        # The fields follow the program's name, which is in brackets and may hold anything.
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    is_zombie = fields[0] == b"Z"
    return None if is_zombie else int(fields[19]) // os.sysconf("SC_CLK_TCK")


def this_process() -> str:
    # Short, since ext4 keeps a link of under 60 bytes in its inode.
    return f"{HOST[:22]}:{os.getpid()}:{_started(os.getpid()) or 0}:{_view()}"


def is_running(process: str) -> bool | None:
    """Whether a `this_process()` still runs. None if that cannot be seen from here."""
    match = PROCESS.fullmatch(process)
    if not match or match["view"] != _view():
        return None
    started = _started(int(match["pid"]))
    return started is not None and abs(started - int(match["started"])) <= 2


def _holder(path: Path) -> tuple[str, int] | None:
    """The lock's owner, and the time of its last heartbeat."""
    try:
        owner, beat = os.readlink(path), path.lstat().st_mtime_ns
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return None
        if error.errno != errno.EINVAL:
            raise
        owner, beat = "", 0
    if not PROCESS.fullmatch(owner):
        raise TokenmillError(f"{path} is in the place of a lock, but is not one. Move it away.")
    return owner, beat


def is_held(path: Path) -> bool:
    holder = _holder(path)
    return holder is not None and is_running(holder[0]) is not False


def _acquire(path: Path, me: str, waiting_for: str | None) -> None:
    seen = None
    began = since = time.monotonic()
    while True:
        try:
            return os.symlink(me, path)
        except FileExistsError:
            if (holder := _holder(path)) is None:
                continue
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if holder[0] == me:  # NFS may repeat a request that had succeeded.
            return None
        now, running = time.monotonic(), is_running(holder[0])
        if holder != seen:  # Silence is timed on this host's clock, since hosts' clocks differ.
            seen, since = holder, now
        if running is False or (running is None and now - since > LEASE_SECONDS):
            # Waiters break it one at a time, or a slow one would remove its successor's.
            with exclusive(path.with_name(f"{path.name}~")):
                if _holder(path) == holder:
                    path.unlink(missing_ok=True)
            continue
        if waiting_for and now - began > 1:
            host, pid = holder[0].rsplit(":", 3)[:2]
            notice(f"waiting for {waiting_for} (process {pid} on {host} holds {path})")
            waiting_for = None
        time.sleep(min(0.5, 0.02 + (now - began) / 20))


@contextmanager
def _heartbeat(path: Path, owner: str) -> Iterator[None]:
    program, pid = Path(__file__).with_name("heartbeat.py"), os.getpid()
    heart = subprocess.Popen(
        [sys.executable, "-I", "-S", program, path, owner, str(LEASE_SECONDS / 10), str(pid)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # The owner may survive a Ctrl-C, so its heartbeat must too.
    )
    try:
        yield
    finally:
        if os.getpid() == pid:
            heart.kill()
            heart.communicate()


def _owner_of(path: Path) -> str | None:
    holder = _holder(path)
    return holder[0] if holder else None


@contextmanager
def exclusive(path: Path, waiting_for: str | None = None) -> Iterator[None]:
    """Hold the lock `path`. `waiting_for` describes its other users, for a notice."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The work may change directory, and threads of one process must be told apart.
    path, me, pid = path.absolute(), f"{this_process()}+{os.urandom(3).hex()}", os.getpid()
    released = False

    def require_ownership() -> None:
        # Another thread may ask just as the lock is released, and a forked child long after.
        if _owner_of(path) != me and not released and os.getpid() == pid:
            raise Interrupted(
                f"another process took over the lock {path} while this one was frozen or cut off, "
                "so this one's work is discarded. Run the same command again."
            )

    _acquire(path, me, waiting_for)
    try:
        with _heartbeat(path, me), guarded_by(require_ownership):
            yield
    finally:
        released = True
        if os.getpid() == pid and _owner_of(path) == me:
            path.unlink(missing_ok=True)


def lock_beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.lock")


def remove_dead_drafts(path: Path) -> None:
    """Remove what killed writers of `path` left. Only the holder of its lock may call this."""
    stem = draft_of(path).name.rsplit("@", 2)[0]
    for name in os.listdir(path.parent):
        if DRAFT.fullmatch(name) and name.rsplit("@", 2)[0] == stem:
            # Removing a folder takes time, in which its writer must not publish what is left.
            doomed = path.with_name(f"{stem}@removed-{os.getpid()}@{name.rsplit('@', 1)[1]}")
            with suppress(FileNotFoundError):
                remove(path.with_name(name).replace(doomed))


def _sync(draft: Path) -> None:
    """Without this, a crash of the machine could leave an empty file under the final name."""
    for path in [draft, *draft.rglob("*")]:
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file.fileno())


@contextmanager
def once(path: Path) -> Iterator[Path | None]:
    """Yield a draft path to the one process that must build `path`, and None to the others."""
    path = path.absolute()
    if not path.exists():
        with exclusive(lock_beside(path)):
            # This comes before the second look, so that an owner who has just lost the lock has
            # either published by then or has no draft left to publish.
            remove_dead_drafts(path)
            if not path.exists():
                # The draft keeps the final name, since writers such as np.save read its suffix.
                (folder := draft_of(path)).mkdir()
                try:
                    yield (draft := folder / path.name)
                    check_guards()
                    if not draft.exists():
                        raise TokenmillError(
                            f"{path} was not built. Write it to the path that once() yields."
                        )
                    _sync(draft)
                    give_name(draft, path)
                finally:
                    remove(folder)
                return
    yield None
