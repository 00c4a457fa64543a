"""Cut a source's files into shards, so that a new file touches only its own."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import TypeVar

from tokenmill.files import digest, text_hash
from tokenmill.plan.model import InputFile, Shard
from tokenmill.readers.model import format_by_name, is_compressed_name

T = TypeVar("T")
GROUP_FROM = 64  # files; with fewer, each keeps a shard of its own and fails alone
TINY = 1 / 32  # of a shard's size
FILES_PER_GROUP = 512  # on average, at most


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


def _label(path: str, *cut_at: int) -> str:
    stem = re.sub(r"(\.[A-Za-z][A-Za-z0-9]*)+$", "", os.path.basename(path))
    safe = re.sub(r"[^A-Za-z0-9._-]+", "_", stem)[:60].lstrip(".-")
    return f"{safe or 'file'}-{digest(path, *cut_at, length=8)}"


def _shard(
    source: str, files: list[InputFile], label: str, start: int = 0, stop: int | None = None
) -> Shard:
    stamp = digest([(file.path, file.stamp) for file in files], start, stop)
    remote = [file.path for file in files if file.url]
    download = (
        (label if len(files) == 1 else f"group-{digest(remote, length=12)}") if remote else None
    )
    return Shard(source, files, stamp, start, stop, download)


def _split(source: str, file: InputFile, size: int) -> Iterator[tuple[str, Shard]]:
    label, total = _label(file.path), file.size or 0
    splits = format_by_name(file.path) in ("json", "parquet") and not is_compressed_name(file.path)
    if total <= size or not splits:
        yield label, _shard(source, [file], label)
        return
    for number, start in enumerate(range(0, total, size)):
        stop = start + size if start + size < total else None
        yield f"{_label(file.path, size)}-{number:05d}", _shard(source, [file], label, start, stop)


def cut_shards(source: str, files: list[InputFile], size: int) -> Iterator[tuple[str, Shard]]:
    """Each shard in input order. Runs share shards, so a name stands for one set of records."""

    def is_tiny(file: InputFile) -> bool:
        return len(files) > GROUP_FROM and file.size is not None and file.size < size * TINY

    def share(file: InputFile) -> float:
        return max((file.size or 0) / size, 1 / FILES_PER_GROUP)

    for tiny, run in groupby(files, is_tiny):
        neighbours = list(run)
        groups = cut_by_hash(neighbours, lambda file: file.path, share)
        for group in groups if tiny else ([file] for file in neighbours):
            if tiny:
                name = f"group-{digest([file.path for file in group], length=12)}"
                yield name, _shard(source, group, _label(group[0].path))
            else:
                yield from _split(source, group[0], size)
