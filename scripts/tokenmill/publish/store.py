"""A node's verified files, each kept once under its checksum. Staged folders link to them."""

import os
import re
import shlex
import shutil
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import xxhash

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import (
    BLOCK,
    HOST,
    Record,
    atomic,
    checksum,
    find_record,
    give_name,
    read_blocks,
    stamp,
    to_json,
)
from tokenmill.base.locks import boot_id
from tokenmill.base.progress import Advance, progress
from tokenmill.base.units import format_bytes
from tokenmill.bundle.manifest import File
from tokenmill.publish.scratch import own_folder

STORED = re.compile(r"([0-9a-f]{32})(\.json|\.part)?")
STAGED = re.compile(r"(data|cache|built)-[0-9a-f]{16}")
MARGIN = 0.1
SMALL_FILES = 4 << 20  # Room for records and the caches' descriptions, which each take a block.
STREAMS = 4  # This many files are copied at once.


class Verified(Record, kw_only=True):
    stamp: str
    # Syncing copies to disk would halve their speed. So a copy is read again after a reboot, which
    # may have lost part of it.
    boot: str


def damaged(source: Path) -> TokenmillError:
    # A bundle's files are hard links, so a new time also makes their step's record stale.
    return TokenmillError(
        f"{source} does not match the manifest: the bundle is damaged. `touch` that file, then "
        "run `prepare` again to rebuild it."
    )


def require_source(source: Path, file: File) -> None:
    if not source.exists():
        raise TokenmillError(f"{source} is missing from the bundle. Run `prepare` again.")
    if source.stat().st_size != file.size:
        raise damaged(source)


def unlinked(root: Path, folders: Iterable[Path]) -> Iterator[Path]:
    """The store's files that none of these staged folders links to."""
    files = (file for folder in folders for file in folder.rglob("*"))
    statuses = (file.stat() for file in files if file.exists())
    linked = {(status.st_dev, status.st_ino) for status in statuses}
    for path in [] if (root / "files").is_symlink() else sorted(root.glob("files/*")):
        if match := STORED.fullmatch(path.name):
            status = stored.stat() if (stored := path.with_name(match[1])).exists() else None
            if status is None or (status.st_dev, status.st_ino) not in linked:
                yield path


class Store:
    def __init__(self, root: Path) -> None:
        self.folder = own_folder(root / "files")
        self.copied = 0
        self._counting = threading.Lock()

    def path(self, file: File, suffix: str = "") -> Path:
        return self.folder / f"{file.checksum}{suffix}"

    def room_for(self, files: Iterable[File]) -> float:
        """How many bytes these files may take in all. The rest is left for the trainer's own."""
        paths = {self.path(file, suffix) for file in files for suffix in ("", ".part")}
        held = sum(path.stat().st_size for path in paths if path.is_file())
        free = shutil.disk_usage(self.folder).free
        return held + max(0, free - MARGIN * (free + held) - SMALL_FILES)

    def _record_verified(self, file: File) -> None:
        with atomic(self.path(file, ".json"), sync=False) as out:
            out.write(to_json(Verified(stamp=stamp(self.path(file)) or "", boot=boot_id())))

    def _is_sound(self, file: File, reread: bool) -> bool:
        path, known = self.path(file), find_record(self.path(file, ".json"), Verified)
        if path.is_symlink() or not path.is_file() or path.stat().st_size != file.size:
            return False
        if not reread and known and (known.stamp, known.boot) == (stamp(path), boot_id()):
            return True
        if checksum(path) != file.checksum:
            return False
        self._record_verified(file)
        return True

    def fetch(self, sources: dict[Path, File], reread: bool) -> None:
        """Copy the files that are missing or unsound, if there is room for all of them."""
        distinct = {file.checksum: (source, file) for source, file in sources.items()}
        needed = [pair for pair in distinct.values() if not self._is_sound(pair[1], reread)]
        for source, file in needed:
            require_source(source, file)
        parts = [self.path(file, ".part") for _, file in needed]
        total = sum(file.size for _, file in needed)
        missing = total - sum(part.stat().st_size for part in parts if part.exists())
        if missing > (free := shutil.disk_usage(self.folder).free):
            raise TokenmillError(
                f"{self.folder.parent} on {HOST} needs {format_bytes(missing)} more, but has "
                f"{format_bytes(free)} free. On {HOST}, run `tokenmill gc --scratch "
                f"{shlex.quote(str(self.folder.parents[1]))} --all`, or name a larger disk."
            )
        stopped = threading.Event()
        with progress("staging", total) as advance, ThreadPoolExecutor(STREAMS) as pool:

            def count(size: int) -> None:
                if stopped.is_set():
                    raise InterruptedError
                with self._counting:
                    advance(size)

            try:
                for copy in as_completed([pool.submit(self._get, *pair, count) for pair in needed]):
                    copy.result()
            finally:  # An error or Ctrl-C must not wait for the other files.
                stopped.set()

    def _get(self, source: Path, file: File, advance: Advance) -> None:
        advance(0)
        # What an earlier copy left may be at fault, so that gets a second try from the start.
        tries = 2 if self.path(file, ".part").exists() else 1
        if not any(self._copy(source, file, advance) for _ in range(tries)):
            raise damaged(source)

    def _copy(self, source: Path, file: File, advance: Advance) -> bool:
        part, total = self.path(file, ".part"), xxhash.xxh3_128()
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        try:
            with (
                open(os.open(part, flags, 0o644), "r+b") as out,
                source.open("rb", buffering=0) as origin,
            ):
                for block in read_blocks(out):
                    total.update(block)
                advance(origin.seek(out.tell()))
                buffer = memoryview(bytearray(BLOCK))
                while size := origin.readinto(buffer):
                    total.update(buffer[:size])
                    out.write(buffer[:size])
                    advance(size)
                    with self._counting:
                        self.copied += size
        except OSError as error:
            error.filename = error.filename or str(part)
            raise
        if total.hexdigest() != file.checksum:
            part.unlink()
            return False
        # The copy is a new inode, so a running trainer keeps reading the one that it opened.
        give_name(part, self.path(file))
        self._record_verified(file)
        return True
