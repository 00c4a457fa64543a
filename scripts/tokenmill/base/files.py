"""Atomic writes, checksums and versioned JSON records."""

import errno
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

import msgspec
import xxhash

from tokenmill.base.errors import Interrupted, TokenmillError

BLOCK = 1 << 20
WRITE_BEHIND = 8 << 20
HOST = os.uname().nodename.split(".")[0]
DRAFT = re.compile(r"\..*@(?P<host>[^@]*)@(?P<pid>\d+)\.part")
SCRATCH_ROOT = f"tokenmill-{os.getuid()}"  # The folder that `stage` makes on a scratch disk.
_guards: list[Callable[[], None]] = []


class Record(msgspec.Struct, kw_only=True):
    """A stored JSON document. The default of `format` is the newest version that can be read."""

    format: int = 1


class Stored(msgspec.Struct, frozen=True):
    """A file as it was written."""

    path: str
    size: int
    mtime_ns: int
    checksum: str

    @classmethod
    def of(cls, path: Path, checksum: str) -> "Stored":
        status = path.stat()
        return cls(str(path), status.st_size, status.st_mtime_ns, checksum)

    def untouched(self) -> bool:
        return stamp(self.path) == f"{self.size}:{self.mtime_ns}"

    def found_again(self) -> "Stored | None":
        """A file whose time has changed, as by a copy to another disk, may still hold its bytes."""
        if self.untouched():
            return self
        same = stamp(self.path) and checksum(self.path) == self.checksum
        return Stored.of(Path(self.path), self.checksum) if same else None


class Writer:
    """A file that keeps the checksum of what is written to it."""

    def __init__(self, path: Path, file: BinaryIO, sync: bool = False) -> None:
        self.path = path
        self.file = file
        self.hash = xxhash.xxh3_128()
        self.writes_behind = sync and hasattr(os, "posix_fadvise")
        self.size = self.sent = 0

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.size += self.file.write(data)
        if self.writes_behind and self.size - self.sent >= WRITE_BEHIND:
            # On Linux this starts writing to disk, so that the last fsync has little to wait for.
            with suppress(OSError):
                unsent = self.sent, self.size - self.sent
                os.posix_fadvise(self.file.fileno(), *unsent, os.POSIX_FADV_DONTNEED)
            self.sent = self.size

    def stored(self) -> Stored:
        """Call this once the file has its final name."""
        return Stored.of(self.path, self.hash.hexdigest())


def draft_of(path: Path) -> Path:
    """A private name beside `path`. It names its writer, so that a dead one's can be swept."""
    return path.with_name(f".{path.name[-150:]}@{HOST}@{os.getpid()}.part")


@contextmanager
def guarded_by(guard: Callable[[], None]) -> Iterator[None]:
    """Within the block, `guard` can stop any file from getting its final name, by raising."""
    _guards.append(guard)
    try:
        yield
    finally:
        _guards.remove(guard)


def check_guards() -> None:
    for guard in tuple(_guards):
        guard()


def give_name(draft: Path, path: Path) -> None:
    """Publish a finished file, unless this process has lost a lock that it works under."""
    check_guards()
    os.replace(draft, path)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a name to build `path` under. It becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_of(path)
    try:
        yield draft
        give_name(draft, path)
    except OSError as error:
        if error.filename in (None, draft, str(draft)):
            error.filename = str(path)
        raise
    finally:
        remove(draft)


@contextmanager
def temporary_folder(beside: Path) -> Iterator[Path]:
    """A folder for spills. If this process is killed, the next run sweeps it away."""
    (folder := draft_of(beside)).mkdir(parents=True)
    try:
        yield folder
    finally:
        remove(folder)


@contextmanager
def atomic(path: Path, sync: bool = True, private: bool = False) -> Iterator[Writer]:
    """No other user can read a `private` file, not even while it is written."""
    opener = partial(os.open, mode=0o600 if private else 0o666)
    with drafted(path) as draft, open(draft, "wb", opener=opener) as file:
        yield Writer(path, file, sync)
        file.flush()
        if sync:
            os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes, private: bool = False) -> Stored:
    with atomic(path, private=private) as out:
        out.write(data)
    return out.stored()


def is_same(path: Path, other: Path) -> bool:
    return path.exists() and other.exists() and path.samefile(other)


def link(source: Path, target: Path, or_symlink: bool = False) -> None:
    """Make `target` another name for `source`. Where hard links are refused, it is a copy.

    With `or_symlink` it is then a relative symbolic link, which takes no space.
    """
    if is_same(source, target):
        return
    with drafted(target) as draft:
        try:
            os.link(source, draft)
        except OSError as error:
            if error.errno not in (errno.EXDEV, errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            if or_symlink:
                draft.symlink_to(os.path.relpath(source, target.parent))
            else:
                shutil.copy2(source, draft)


def symlink(destination: Path, path: Path) -> None:
    with drafted(path) as draft:
        draft.symlink_to(destination)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def stamp(path: str | Path) -> str | None:
    """Size and modification time: a file's cheap identity. None if it is missing."""
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return f"{status.st_size}:{status.st_mtime_ns}"


def is_in_memory(folder: Path) -> bool:
    import psutil

    real = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    return bool(mounts) and max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype == "tmpfs"


def read_blocks(file: IO[bytes], limit: int | None = None, size: int = BLOCK) -> Iterator[bytes]:
    while block := file.read(size if limit is None else min(size, limit)):
        if limit is not None:
            limit -= len(block)
        yield block


def checksum(path: str | Path) -> str:
    total = xxhash.xxh3_128()
    with open(path, "rb") as file:
        for block in read_blocks(file):
            total.update(block)
    return total.hexdigest()


def digest(*values: object, length: int = 16) -> str:
    """A short name for JSON-like values, whatever the order of their keys."""
    encoded = msgspec.json.encode(values, enc_hook=str, order="deterministic")
    return xxhash.xxh3_128_hexdigest(encoded)[:length]


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogateescape"))


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value, enc_hook=str), indent=1) + b"\n"


def write_json(path: Path, value: object) -> Stored:
    return write_bytes(path, to_json(value))


R = TypeVar("R", bound=Record)


@cache
def _newest_format(kind: type[Record]) -> int:
    names, defaults = kind.__struct_fields__, kind.__struct_defaults__
    return int(defaults[names.index("format") - len(names)])  # They are those of the last fields.


def read_record(path: Path, kind: type[R]) -> R:
    data = path.read_bytes()
    try:
        if (version := msgspec.json.decode(data, type=Record).format) > _newest_format(kind):
            raise TokenmillError(
                f"{path}: format {version} comes from a newer tokenmill. Upgrade to read it."
            )
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise DamagedRecord(f"{path} is damaged ({error}). Delete it and run again.") from None


class DamagedRecord(Interrupted):
    pass


def find_record(path: Path, kind: type[R]) -> R | None:
    """The record, or None if it must be made again."""
    try:
        return read_record(path, kind)
    except (FileNotFoundError, NotADirectoryError, DamagedRecord):
        return None
