"""Cut a source's files into shards and name them, so that a new file touches only its own shard.

A name is a file's stem and a short digest of its path. Among 100,000 files with one stem, two
short digests are likely to be equal, so a name that two inputs would share gets a long digest.
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, TypeVar

from tokenmill.base.errors import UsageError, about
from tokenmill.base.files import digest, find_record, text_hash
from tokenmill.formats.receipt import ReceiptHeader, receipt_path
from tokenmill.plan.model import PlannedShard
from tokenmill.readers.names import format_by_name, is_compressed_name
from tokenmill.sources.model import InputFile

T = TypeVar("T")
# In a source with no more files than this, each has a shard of its own, and so fails alone.
GROUP_FROM = 64
TINY = 1 / 32  # A file under this share of `shards.size` is grouped.
FILES_PER_GROUP = 512  # A group holds at most this many files, on average.
MOST_CUTS = 1_000_000
SMALL_SIZE = 1_000_000  # A `shards.size` below this has most likely lost its unit.
MOST_SMALL_CUTS = 1_000


def cut_by_hash(
    items: list[T], name: Callable[[T], str], share: Callable[[T], float]
) -> Iterator[list[T]]:
    """Runs of neighbours. A run ends at an item with probability `share`, decided by its name."""
    run: list[T] = []
    for item in items:
        run.append(item)
        if text_hash(f"cut {name(item)}") < share(item) * 2**64:
            yield run
            run = []
    if run:
        yield run


class Names(NamedTuple):
    short: str
    long: str


def _names(stem: str, hashed: str, digits: int, ending: str = "") -> Names:
    return Names(f"{stem}-{hashed[:digits]}{ending}", f"{stem}-{hashed}{ending}")


def _file_names(path: str, *cut_at: int, ending: str = "") -> Names:
    stem = re.sub(r"(\.[A-Za-z][A-Za-z0-9]*)+$", "", os.path.basename(path))
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", stem)[:60].lstrip(".-")
    return _names(safe or "file", digest(path, *cut_at, length=32), 8, ending)


def _group_names(paths: list[str]) -> Names:
    return _names("group", digest(paths, length=32), 12)


def _shard(
    source: str, files: list[InputFile], start: int = 0, stop: int | None = None
) -> PlannedShard:
    stamp = digest([(file.path, file.stamp + file.index_stamp) for file in files], start, stop)
    return PlannedShard(source, files, stamp, start, stop)


def _is_split(file: InputFile, size: int) -> bool:
    return (
        (file.size or 0) > size
        and not is_compressed_name(file.path)
        and (format_by_name(file.path) in ("json", "parquet") or bool(file.index_stamp))
    )


def _refuse_too_many_cuts(files: list[InputFile], size: int) -> None:
    cuts = sum((file.size or 0) // size for file in files if _is_split(file, size))
    if cuts > (most := MOST_CUTS if size >= SMALL_SIZE else MOST_SMALL_CUTS):
        raise UsageError(
            f"shards.size is {size:,} bytes, which would cut its files in {cuts:,} places; the "
            f"limit is {most:,}. Write it with a unit, such as 2GB."
        )


def _ranges(source: str, file: InputFile, size: int) -> Iterator[tuple[Names, PlannedShard]]:
    total = file.size or 0
    if not _is_split(file, size):
        yield _file_names(file.path), _shard(source, [file])
        return
    for number, start in enumerate(range(0, total, size)):
        stop = start + size if start + size < total else None
        names = _file_names(file.path, size, ending=f"-{number:05d}")
        yield names, _shard(source, [file], start, stop)


def _cut(source: str, files: list[InputFile], size: int) -> Iterator[tuple[Names, PlannedShard]]:
    def is_tiny(file: InputFile) -> bool:
        return len(files) > GROUP_FROM and file.size is not None and file.size < size * TINY

    def share(file: InputFile) -> float:
        return max((file.size or 0) / size, 1 / FILES_PER_GROUP)

    for tiny, neighbours in groupby(files, is_tiny):
        if tiny:
            for group in cut_by_hash(list(neighbours), lambda file: file.path, share):
                yield _group_names([file.path for file in group]), _shard(source, group)
        else:
            for file in neighbours:
                yield from _ranges(source, file, size)


def cut_shards(
    source: str, files: list[InputFile], size: int, folder: Path
) -> dict[str, PlannedShard]:
    """The shards by name, in input order. Other runs may have put shards in `folder` already."""
    present = set(os.listdir(folder)) if folder.is_dir() else set()

    def inputs_of(name: str) -> list[str] | None:
        path = receipt_path(folder / f"{name}.npy") if present else None
        receipt = path and path.name in present and find_record(path, ReceiptHeader)
        return [piece.path for piece in receipt.inputs] if receipt else None

    with about(f"sources.{source}"):
        _refuse_too_many_cuts(files, size)
    cut = list(_cut(source, files, size))
    claims = Counter(names.short for names, _ in cut)
    shards = {}
    for names, shard in cut:
        if (owner := inputs_of(names.short)) is not None:
            keeps_short = owner == [file.path for file in shard.files]
        else:
            keeps_short = claims[names.short] == 1 and inputs_of(names.long) is None
        shards[names.short if keeps_short else names.long] = shard
    return shards


def name_downloads(shards: Iterable[PlannedShard]) -> None:
    """Give each shard that has remote files the name of the job that fetches them."""
    wanted = []
    for shard in shards:
        if remote := [file.path for file in shard.files if file.url]:
            alone = len(shard.files) == 1
            wanted.append((_file_names(remote[0]) if alone else _group_names(remote), shard))
    claims = Counter(names.short for names in {names for names, _ in wanted})
    for names, shard in wanted:
        shard.download = names.short if claims[names.short] == 1 else names.long
