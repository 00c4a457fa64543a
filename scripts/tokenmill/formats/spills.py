"""Sort more records than memory holds, by filing them on disk in ranges of their keys.

A record is an element of a structured array, or a row of a 2-D one, and its key is its first eight
bytes. A spill is one file, however many partitions it has. It is a series of runs, and each run
holds what was in memory at one time, partition after partition.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array

ROWS_IN_MEMORY = 1 << 21
EVERY_HASH = range(2**64)


def joined(blocks: list[Array]) -> Array:
    """Concatenate records as bytes. numpy would go field by field, several times slower."""
    if len(blocks) == 1:
        return blocks[0]
    return np.concatenate([block.view(np.uint8) for block in blocks]).view(blocks[0].dtype)


def viewed(records: Array, dtype: "np.dtype[np.void]") -> Array:
    """The records as `dtype`, whether or not they have become rows of uint64 on their way."""
    return records.reshape(-1).view(np.uint8).view(dtype)


def keys_of(records: Array) -> Array:
    return records.view("<u8").reshape(len(records), -1)[:, 0]


def _fitting(row_bytes: int) -> int:
    return ROWS_IN_MEMORY * 64 // max(64, row_bytes)


def partitions_for(rows: float, row_bytes: int = 8) -> int:
    """How many partitions it takes for each to fit in memory, if the keys are spread evenly."""
    return int(rows // _fitting(row_bytes)) + 1


def regrouped(blocks: Iterable[Array]) -> Iterator[Array]:
    """Join neighbouring blocks, up to what fits in memory. No block that comes out is empty."""
    pending, held = [], 0
    for block in filter(len, blocks):
        pending.append(block)
        if (held := held + len(block)) >= _fitting(block[:1].nbytes):
            whole, pending, held = joined(pending), [], 0
            yield whole
    if pending:
        yield joined(pending)


def in_key_order(records: Array) -> Array:
    """The records sorted by key. Those with equal keys stay as they were."""
    keys = np.ascontiguousarray(keys_of(records))
    order = np.argsort(keys)  # A stable sort would be several times slower.
    is_new = np.ones(len(keys) + 1, bool)
    is_new[1:-1] = np.diff(keys[order]) != 0
    if len(tied := np.flatnonzero(~(is_new[:-1] & is_new[1:]))):
        order[tied] = np.sort(np.cumsum(is_new[tied]) << 32 | order[tied]) & 0xFFFFFFFF
    return records.take(order, axis=0)


def key_runs(keys: Array) -> tuple[Array, Array]:
    """Where each run of equal keys starts, and its length."""
    starts = np.flatnonzero(np.concatenate([[True], keys[1:] != keys[:-1]]))
    return starts, np.diff(starts, append=len(keys))


def among(values: Array, known: Array) -> Array:
    """As np.isin, for `known` values that are sorted already."""
    if not len(known):
        return np.zeros(values.shape, bool)
    found: Array = known.take(np.searchsorted(known, values), mode="clip") == values
    return found


def _width(keys: range, count: int) -> int:
    return max(1, -(-(keys.stop - keys.start) // count))


def part_of(keys: range, number: int, count: int) -> range:
    """One of `count` even parts."""
    width = _width(keys, count)
    return keys[number * width : (number + 1) * width]


def even_partitions(records: Array, keys: range, count: int) -> Array:
    """For each record, the `part_of` that has its key."""
    numbers: Array = (keys_of(records) - keys.start) // _width(keys, count)
    return numbers


def by_partition(numbers: Array, count: int) -> tuple[Array, Array]:
    """An order that groups records by these numbers, and the edges of the groups in it."""
    # numpy sorts small integers by radix, which is several times faster.
    numbers = numbers.astype(np.min_scalar_type(count))
    edges = np.cumulative_sum(np.bincount(numbers, minlength=count), include_initial=True)
    return np.argsort(numbers, kind="stable"), edges


class Spill:
    def __init__(
        self, path: Path, blocks: Iterable[Array], count: int, keys: range = EVERY_HASH
    ) -> None:
        """File the records in `count` partitions, which cut `keys` evenly."""
        self.path, self.count, row = path, count, 0
        self.runs: list[Array] = []  # For each, the row at which each partition starts.
        with path.open("wb") as file:
            for records in regrouped(blocks):
                self.dtype, self.row_shape = records.dtype, records.shape[1:]
                self.row_bytes, edges = records[:1].nbytes, np.array([0, len(records)])
                if count > 1:
                    order, edges = by_partition(even_partitions(records, keys, count), count)
                    records = records.take(order, axis=0)
                file.write(records.view(np.uint8).data)
                self.runs.append(row + edges)
                row += len(records)

    def slices(self, number: int) -> Iterator[Array]:
        with self.path.open("rb", buffering=0) as file:
            for start, stop in (run[number : number + 2].tolist() for run in self.runs):
                if start < stop:
                    file.seek(start * self.row_bytes)
                    data = np.fromfile(file, np.uint8, (stop - start) * self.row_bytes)
                    yield data.view(self.dtype).reshape(-1, *self.row_shape)

    def pieces(self, number: int) -> Iterator[Array]:
        """A partition's records in the order that they came in, in pieces that fit in memory."""
        return regrouped(self.slices(number))

    def sorted(self, number: int) -> Array | None:
        """A whole partition in the order of its keys, or None if it is empty."""
        slices = list(self.slices(number))
        return in_key_order(joined(slices)) if slices else None

    def in_order(self) -> Iterator[Array]:
        """All records in the order of their keys. The file is removed after the last."""
        for number in range(self.count):
            if (records := self.sorted(number)) is not None:
                yield records
        self.path.unlink()


def in_windows(path: Path, blocks: Iterable[Array], keys: range, width: int) -> Iterator[Array]:
    """The records again, in blocks whose keys each lie within a span of `width`."""
    spill = Spill(path, blocks, len(keys) // width + 1, keys)
    for number in range(spill.count):
        yield from spill.pieces(number)
    path.unlink()


def in_sorted_blocks(
    path: Path, blocks: Iterable[Array], rows: int, keys: range
) -> Iterator[Array]:
    """The records in sorted blocks that fit in memory, however unevenly the keys are spread.

    Blocks overlap only where the keys crowd together.
    """
    if (count := partitions_for(rows)) > 1:
        spill = Spill(path, blocks, 4 * count, keys)
        blocks = (some for number in range(spill.count) for some in spill.slices(number))
    yield from map(in_key_order, regrouped(blocks))
    path.unlink(missing_ok=True)
