"""near_duplicates.npy: which earlier document each removed one matched.

It is a uint64 array of rows (place, matched place, equal bytes of their signatures), sorted by
place. A place is a document's number in fates.npy.
"""

from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import table_writer


def save_rows(path: Path, width: int, blocks: Iterable[Array]) -> Stored:
    """Write rows of uint64 whose number is not known beforehand."""
    with table_writer(path, "<u8", width) as table:
        for block in blocks:
            table.append(block)
    return table.stored()


def rows_between(path: str | Path, start: int, stop: int) -> Array:
    """The rows whose place is in that range."""
    rows = np.load(path, mmap_mode="r", allow_pickle=False)
    # np.searchsorted would first copy the whole column.
    low, high = (bisect_left(rows, edge, key=lambda row: int(row[0])) for edge in (start, stop))
    return np.array(rows[low:high])
