"""The small records beside a downloaded file. Runs that share a download folder share them."""

from pathlib import Path

from tokenmill.files import Record, find_record


class Fetched(Record, kw_only=True):
    """What a downloaded file, or the part of it that is there, is a copy of."""

    version: str
    size: int | None = None  # None until it is whole
    validator: str | None = None


def fetched_path(file: Path) -> Path:
    return file.with_name(f".{file.name}.fetched")


def suspect_path(file: Path) -> Path:
    """Exists when a file without a checksum could not be read, so its server is asked again."""
    return file.with_name(f".{file.name}.suspect")


def is_fetched(file: Path, version: str) -> bool:
    record = find_record(fetched_path(file), Fetched)
    size = file.stat().st_size if file.exists() else -1
    return record is not None and (record.version, record.size) == (version, size)
