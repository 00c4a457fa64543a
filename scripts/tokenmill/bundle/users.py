"""Record who uses a staged copy or a bundle, so that `gc` spares it.

A user is a process, and counts while it lives. A training counts until it is released, since any of
its checkpoints may be resumed.
"""

import atexit
import os
import re
from contextlib import suppress
from pathlib import Path

from tokenmill.base import slurm
from tokenmill.base.errors import describe_os_error, notice
from tokenmill.base.files import HOST, SCRATCH_ROOT, Record, digest, find_record, write_json
from tokenmill.base.locks import boot_id, is_running, this_process

RECORD = re.compile(r"[0-9a-f]{16}\.json")


class User(Record, kw_only=True):
    host: str
    boot: str
    process: str
    job: str | None
    folders: list[str]

    def alive(self) -> bool | None:
        """None for a process on another host or in another container, unless SLURM knows."""
        if self.host == HOST and self.boot != boot_id():
            return False
        running = is_running(self.process)
        if running is None and self.job and slurm.available():
            return self.job in slurm.live_jobs()
        return running


class Training(Record, kw_only=True):
    """Lies in bundles/trained/, and says that a training has read one of those bundles."""

    bundle: str  # Its folder's name.
    by: str  # The folder of its checkpoints, or else the program that was started.


def this_user(folders: list[str]) -> User:
    job = os.environ.get("SLURM_JOB_ID")
    return User(host=HOST, boot=boot_id(), process=this_process(), job=job, folders=folders)


def is_in_results(bundle: Path) -> bool:
    return bundle.parent.name == "bundles"


def record_use(parent: Path, folders: list[str]) -> None:
    """`exec` keeps its process id as it becomes the trainer, so this holds until that ends."""
    path = parent / "users" / f"{digest(this_process())}.json"
    if (before := find_record(path, User)) is None:
        # On another host, `gc` cannot always see that a process has ended.
        atexit.register(_forget, path.absolute(), os.getpid())
    folders = sorted({*folders, *(before.folders if before else ())})
    if before is None or before.folders != folders:
        write_json(path, this_user(folders))


def _forget(path: Path, pid: int) -> None:
    if os.getpid() == pid:
        with suppress(OSError):
            path.unlink()


def hold_data(data: Path) -> None:
    """Have `gc` spare this data folder, of a bundle or a staged copy, while this process lives."""
    with suppress(OSError):  # It may belong to another user, or be mounted read-only.
        if is_in_results(data.parent):
            record_use(data.parents[1], [data.parent.name])
        elif data.parent.name == SCRATCH_ROOT:
            (data.parent / "users").mkdir(0o755, exist_ok=True)
            record_use(data.parent, [data.name])
            # A node that holds only some of the data has links to the rest.
            targets = (path.readlink() for path in data.rglob("*") if path.is_symlink())
            for folder in {up for target in targets for up in target.parents if up.name == "data"}:
                hold_data(folder)


def record_training(bundle: Path, by: str) -> None:
    """Have `gc` spare a bundle until it is released."""
    if not is_in_results(bundle):
        return
    path = bundle.with_name("trained") / f"{digest(bundle.name, by)}.json"
    try:
        if path.exists():
            os.utime(path)
        else:
            write_json(path, Training(bundle=bundle.name, by=by))
    except OSError as error:
        if not path.exists():
            notice(f"`gc` will not see that {bundle} is trained on: {describe_os_error(error)}")


def trainings(bundles: Path) -> dict[Path, Training]:
    """By their records' paths, the latest last."""
    paths = sorted(records_in(bundles / "trained"), key=os.path.getmtime)
    return {path: found for path in paths if (found := find_record(path, Training))}


def records_in(folder: Path) -> list[Path]:
    found = [] if folder.is_symlink() else sorted(folder.glob("*.json"))
    return [path for path in found if RECORD.fullmatch(path.name)]


def folders_in_use(parent: Path) -> tuple[set[str], list[Path]]:
    """The names of the folders in `parent` that are in use, and the records of users that ended."""
    folders: set[str] = set()
    ended = []
    for path in records_in(parent / "users"):
        user = find_record(path, User)
        if user is None or (alive := user.alive()) is False:
            ended.append(path)
            continue
        folders.update(user.folders)
        if alive is None:
            notice(
                f"sparing {', '.join(user.folders)}: its user on {user.host} cannot be seen from "
                f"here. If that has ended, delete {path}."
            )
    return folders, ended
