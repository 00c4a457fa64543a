"""Record which processes use a staged copy or a bundle, so that `gc` spares it."""

import os
import re
from pathlib import Path

from tokenmill import slurm
from tokenmill.errors import notice
from tokenmill.files import HOST, Record, digest, find_record, write_json
from tokenmill.locks import boot_id, is_running, this_process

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


def record_use(parent: Path, folders: list[str]) -> None:
    """`exec` keeps its process id as it becomes the trainer, so this holds until that ends."""
    process, job = this_process(), os.environ.get("SLURM_JOB_ID")
    path = parent / "users" / f"{digest(process)}.json"
    before = find_record(path, User)
    folders = sorted({*folders, *(before.folders if before else ())})
    write_json(path, User(host=HOST, boot=boot_id(), process=process, job=job, folders=folders))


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
