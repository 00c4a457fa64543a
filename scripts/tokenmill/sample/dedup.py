"""Find every repeat of a text hash, in bounded memory, by sorting partitions on disk."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.formats.shard import Array

ROWS_IN_MEMORY = 1 << 22
PLACES_PER_WINDOW = 1 << 26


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
