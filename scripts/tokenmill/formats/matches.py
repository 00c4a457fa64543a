"""near_duplicates.npy: which earlier document each removed one matched.

It is a uint64 array of rows (place, matched place, equal bytes of their signatures), sorted by
place. A place is a document's number in fates.npy.
"""

import os
from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokenmill.files import Stored, Writer, checksum, drafted
from tokenmill.formats.shard import Array, write_npy_header


def save_rows(path: Path, width: int, blocks: Iterable[Array]) -> Stored:
    """Write rows of uint64 whose number is not known beforehand."""
    dtype, rows = np.dtype("<u8"), 0
    with drafted(path) as draft, draft.open("wb") as file:
        # numpy pads a header so that its first dimension can grow in place.
        write_npy_header(Writer(path, file), dtype, (0, width))
        for block in blocks:
            file.write(np.ascontiguousarray(block, dtype).data)
            rows += len(block)
        file.seek(0)
        write_npy_header(Writer(path, file), dtype, (rows, width))
        file.flush()
        os.fsync(file.fileno())
    return Stored.of(path, checksum(path))


def rows_between(path: str | Path, start: int, stop: int) -> Array:
    """The rows whose place is in that range."""
    rows = np.load(path, mmap_mode="r", allow_pickle=False)
    # np.searchsorted would first copy the whole column.
    low, high = (bisect_left(rows, edge, key=lambda row: int(row[0])) for edge in (start, stop))
    return np.array(rows[low:high])
