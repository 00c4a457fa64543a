"""The small records beside a downloaded file. Runs that share a download folder share them."""

from pathlib import Path

from tokenmill.base.files import Record, digest, find_record
from tokenmill.sources.model import InputFile


class Fetched(Record, kw_only=True):
    """What a downloaded file, or the part of it that is there, is a copy of."""

    version: str
    size: int | None = None  # None until it is whole
    validator: str | None = None
    forced: str = ""  # The file's checksum, if it was fetched again though its version is the same.


def fetched_path(file: Path) -> Path:
    return file.with_name(f".{file.name}.fetched")


def suspect_path(file: Path) -> Path:
    """Exists when a file without a checksum could not be read, so its server is asked again."""
    return file.with_name(f".{file.name}.suspect")


def is_fetched(file: Path, version: str) -> bool:
    record = find_record(fetched_path(file), Fetched)
    size = file.stat().st_size if file.exists() else -1
    return record is not None and (record.version, record.size) == (version, size)


def refetched(files: list[InputFile]) -> str:
    """A digest of the files that may have other bytes under the same version, or "" if none may."""
    unverified = (file for file in files if file.url and not file.checksum)
    records = (find_record(fetched_path(Path(file.path)), Fetched) for file in unverified)
    checksums = [record.forced for record in records if record and record.forced]
    return digest(checksums) if checksums else ""
