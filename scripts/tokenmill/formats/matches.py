"""near_duplicates.npy: which earlier document each removed one matched.

It is a uint64 array of rows (place, matched place, equal bytes of their signatures), sorted by
place. A place is a document's number in fates.npy.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table


def _rows_between(path: str | Path, start: int, stop: int) -> Array:
    """The rows whose place is in that range."""
    rows = np.load(path, mmap_mode="r", allow_pickle=False)
    # np.searchsorted would first copy the whole column.
    low, high = (bisect_left(rows, edge, key=lambda row: int(row[0])) for edge in (start, stop))
    return np.array(rows[low:high])


class SortedFiles:
    """Several arrays of rows, each of which is sorted by the place in its first column."""

    def __init__(self, paths: Iterable[str | Path]) -> None:
        self.ends = {}
        for table in filter(len, map(Table, paths)):
            first, last = table.read(0, 1), table.read(len(table) - 1, len(table))
            self.ends[table.path] = int(first[0, 0]), int(last[0, 0])

    def between(self, start: int, stop: int) -> Iterator[Array]:
        for path, (first, last) in self.ends.items():
            if start <= last and first < stop:
                yield _rows_between(path, start, stop)
