"""Find every repeat of a text hash, in bounded memory, by sorting partitions on disk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.partitions import Partitions
from tokenmill.formats.shard import Array

ROWS_IN_MEMORY = 1 << 22
PLACES_PER_WINDOW = 1 << 26


class Deduplicator:
    def __init__(self, folder: Path, documents: int, with_earliest: bool = False) -> None:
        """With `with_earliest`, the first place of a hash that repeats counts as a repeat too."""
        self.with_earliest = with_earliest
        count = documents // ROWS_IN_MEMORY + 1
        self.survivors = Partitions(folder / "hashes", 2**64 // count, count)
        windows = documents // PLACES_PER_WINDOW + 1
        self.repeats = Partitions(folder / "repeats", PLACES_PER_WINDOW, windows)
        self.pending: list[tuple[Array, Array]] = []
        self.held = 0

    def add(self, hashes: Array, places: Array) -> None:
        self.pending.append((hashes, places.astype(np.uint64)))
        self.held += len(hashes)
        if self.held >= ROWS_IN_MEMORY:
            self._flush()

    def _flush(self) -> None:
        if self.held:
            hashes, places = map(np.concatenate, zip(*self.pending, strict=True))
            self.pending, self.held = [], 0
            self.survivors.add_sorted(*self._earliest(hashes, places))

    def _earliest(self, hashes: Array, places: Array) -> tuple[Array, Array]:
        """Each hash, sorted, with its earliest place. The other places are filed as repeats."""
        order = np.argsort(hashes)
        hashes, places = hashes[order], places[order]
        starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
        earliest = np.minimum.reduceat(places, starts)
        sizes = np.diff(starts, append=len(places))
        if self.with_earliest:
            later = np.repeat(sizes > 1, sizes)
        else:
            later = places != np.repeat(earliest, sizes)
        self.repeats.add_sorted(np.sort(places[later]))
        return hashes[starts], earliest

    def repeated_places(self) -> Iterator[Array]:
        """In runs that each lie within one window."""
        self._flush()
        for rows in self.survivors.drain():
            self._earliest(np.ascontiguousarray(rows[0::2]), rows[1::2])
        for places in self.repeats.drain():
            yield places.view(np.int64)
