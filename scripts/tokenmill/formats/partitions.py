"""Sort more records than memory holds, by filing them on disk in ranges of their keys."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array

ROWS_IN_MEMORY = 1 << 21


class Partitions:
    """Rows of uint64 on disk, filed by ranges of their first column."""

    def __init__(self, stem: Path, width: int, count: int) -> None:
        self.paths = [Path(f"{stem}-{number}") for number in range(count)]
        self.edges = np.array([width * number for number in range(1, count)], np.uint64)

    def add_sorted(self, *columns: Array) -> None:
        cuts = np.searchsorted(columns[0], self.edges)
        for path, rows in zip(self.paths, np.split(np.stack(columns, 1), cuts), strict=True):
            if len(rows):
                with path.open("ab") as file:
                    file.write(rows.data)

    def add(self, rows: Array) -> None:
        """Each partition gets its rows in the order that they have here."""
        numbers = np.searchsorted(self.edges, rows[:, 0], side="right")
        # numpy sorts small integers by radix, which is several times faster.
        order = np.argsort(numbers.astype(np.min_scalar_type(len(self.paths))), kind="stable")
        cuts = np.searchsorted(numbers[order], np.arange(1, len(self.paths)))
        for path, some in zip(self.paths, np.split(order, cuts), strict=True):
            if len(some):
                with path.open("ab") as file:
                    file.write(rows.take(some, axis=0).data)

    def drain(self) -> Iterator[Array]:
        for path in self.paths:
            if path.exists():
                yield np.fromfile(path, np.uint64)
                path.unlink()


def spill_by_hash(stem: Path, rows: int, blocks: Iterable[Array]) -> list[Path]:
    """File records by their first eight bytes, which must be a hash."""
    count = rows // ROWS_IN_MEMORY + 1
    partitions, pending, held = Partitions(stem, 2**64 // count, count), [], 0
    for block in blocks:
        pending.append(block.view("<u8").reshape(-1, block.itemsize // 8))
        if (held := held + len(block)) >= ROWS_IN_MEMORY:
            partitions.add(np.concatenate(pending))
            pending, held = [], 0
    if held:
        partitions.add(np.concatenate(pending))
    return partitions.paths


def take_sorted(path: Path, dtype: "np.dtype[np.void]") -> Array:
    """A partition in the order of its keys. Records with equal keys stay as they were."""
    records = np.fromfile(path, dtype) if path.exists() else np.empty(0, dtype)
    path.unlink(missing_ok=True)
    keys = np.ascontiguousarray(records["key"])
    order = np.argsort(keys)  # A stable sort would be several times slower.
    is_new = np.ones(len(keys) + 1, bool)
    is_new[1:-1] = np.diff(keys[order]) != 0
    if len(tied := np.flatnonzero(~(is_new[:-1] & is_new[1:]))):
        order[tied] = np.sort(np.cumsum(is_new[tied]) << 32 | order[tied]) & 0xFFFFFFFF
    return records.take(order)
