"""Read one source's exported tokens as a single stream, across the prefixes that hold them."""

from bisect import bisect_right
from itertools import accumulate
from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array


class Stream:
    def __init__(self, folder: Path, parts: list[Part]) -> None:
        self.prefixes = [Indexed(folder / part.prefix) for part in parts]
        self.starts = list(accumulate((part.tokens for part in parts), initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> Array:
        pieces = [np.empty(0, np.uint16)]
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            data, count = self.prefixes[number], min(stop, self.starts[number + 1]) - start
            offset = (start - self.starts[number]) * data.dtype.itemsize
            pieces.append(np.fromfile(data.bin, data.dtype, count, offset=offset))
            start += count
        return np.concatenate(pieces)

    def documents(self, at_least: int) -> tuple[Array, Array]:
        """The starts and lengths of the documents with this many tokens or more."""
        starts, lengths, base = [np.empty(0, np.int64)], [np.empty(0, np.int64)], 0
        blocks = (block for data in self.prefixes for block in data.read_lengths(0, data.sequences))
        for block in blocks:
            ends = base + np.cumsum(block, dtype=np.int64)
            starts.append((ends - block)[block >= at_least])
            lengths.append(block[block >= at_least])
            base = int(ends[-1])
        return np.concatenate(starts), np.concatenate(lengths)


def streams_by_source(folder: Path, parts: list[Part], sources: list[str]) -> dict[str, Stream]:
    return {name: Stream(folder, [p for p in parts if p.source == name]) for name in sources}
