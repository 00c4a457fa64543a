"""Find every repeat of a hash, in bounded memory, by sorting partitions on disk."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.formats.spills import Spill, in_windows, partitions_for

PLACES_PER_WINDOW = 1 << 24


def _repeats(spill: Spill, with_earliest: bool) -> Iterator[Array]:
    for number in range(spill.count):
        # A billion copies of one text all land in one partition, so it is read in pieces.
        hashes = earliest = np.empty(0, np.uint64)
        for rows in spill.pieces(number):
            hashes, places = np.concatenate([hashes, rows[:, 0]]), np.append(earliest, rows[:, 1])
            order = np.argsort(hashes)
            hashes, places = hashes[order], places[order]
            starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
            hashes, earliest = hashes[starts], np.minimum.reduceat(places, starts)
            sizes = np.diff(starts, append=len(places))
            if with_earliest:
                yield places[np.repeat(sizes > 1, sizes)]
            else:
                yield places[places != np.repeat(earliest, sizes)]


def repeated_places(
    folder: Path, documents: int, rows: Iterable[Array], with_earliest: bool = False
) -> Iterator[Array]:
    """Of rows of (hash, place), the places whose hash an earlier place has, a window at a time.

    With `with_earliest`, the first place of a hash that repeats is among them too.
    """
    spill = Spill(folder / "hashes", rows, partitions_for(documents))
    repeats = _repeats(spill, with_earliest)
    for places in in_windows(folder / "repeats", repeats, range(documents), PLACES_PER_WINDOW):
        yield places.view(np.int64)
