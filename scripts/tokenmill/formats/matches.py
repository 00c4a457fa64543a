"""near_duplicates.npy: which earlier document each removed one matched.

It is a uint64 array of rows (place, matched place, equal bytes of their signatures), sorted by
place. A place is a document's number in fates.npy.
"""

from bisect import bisect_left
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array


def rows_between(path: str | Path, start: int, stop: int) -> Array:
    """The rows whose place is in that range."""
    rows = np.load(path, mmap_mode="r", allow_pickle=False)
    # np.searchsorted would first copy the whole column.
    low, high = (bisect_left(rows, edge, key=lambda row: int(row[0])) for edge in (start, stop))
    return np.array(rows[low:high])
