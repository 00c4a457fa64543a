"""An order's rows, by sample number, from a bundle or a staged copy."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.bundle.order import ROWS, Order, Segment
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.masks import Mask
from tokenmill.formats.shard import BLOCK_TOKENS, Array


class OpenSegment:
    def __init__(self, data: Path, segment: Segment) -> None:
        self.segment, self.prefix = segment, data / segment.prefix
        self.indexed = Indexed(self.prefix)
        self.indexed.verify_bin()
        stored, self.width = self.indexed.documents, segment.length + 1
        tokens = self.indexed.token_start(self.indexed.sequences)
        if stored < segment.stop - segment.start or tokens != stored * self.width:
            raise TokenmillError(
                f"{self.indexed.idx} does not hold the rows that order.json lists. Stage it again."
            )

    @cached_property
    def tokens(self) -> Array:
        return self.indexed.tokens.reshape(-1, self.width)

    @cached_property
    def _table(self) -> Array:
        return np.asarray(np.load(f"{self.prefix}{ROWS}", mmap_mode="r", allow_pickle=False))

    @cached_property
    def sources(self) -> Array:
        """For each row, an index into the segment's `sources`."""
        return self._table[:, 0]

    @cached_property
    def padding(self) -> Array:
        return self._table[:, 1]

    @cached_property
    def groups(self) -> Array:
        """For each row, an index into the names of its source's groups, if that has any."""
        return self._table[:, 2]

    @cached_property
    def _mask(self) -> Mask:
        return Mask(self.prefix)

    def scored(self, row: int, rows: int = 1) -> Array | None:
        """None if all of these rows' tokens are, but for any padding."""
        if not self.segment.has_mask:
            return None
        return self._mask.read(row * self.width, (row + rows) * self.width)

    def unmap(self) -> None:
        """Let go of the files and their pages. They are mapped again when next used."""
        for name in "tokens", "_table", "sources", "padding", "groups":
            vars(self).pop(name, None)
        for name in "tokens", "lengths", "offsets", "first_sequences":
            vars(self.indexed).pop(name, None)

    def read(self, row: int, rows: int) -> Array:
        """As `tokens`, but not mapped, since SLURM counts mapped pages as memory in use."""
        dtype = self.indexed.dtype
        offset = row * self.width * dtype.itemsize
        tokens = np.fromfile(self.indexed.bin, dtype, rows * self.width, offset=offset)
        return tokens.reshape(rows, -1)


class StoredRows:
    def __init__(self, data: Path, order: Order) -> None:
        self.order, self.runs = order, list(order.runs())
        self.segments = [OpenSegment(data, segment) for segment in order.segments]
        self._firsts = [run.sample for run in self.runs]

    def unmap(self) -> None:
        for segment in self.segments:
            segment.unmap()

    def locate(self, sample: int) -> tuple[OpenSegment, int]:
        first, segment, row, _ = self.runs[bisect_right(self._firsts, sample) - 1]
        return self.segments[segment], row + sample - first

    def origin(self, sample: int) -> tuple[str, str | None]:
        """A sample's source and group."""
        opened, row = self.locate(sample)
        source = opened.segment.sources[opened.sources[row]]
        groups = self.order.groups_in(opened.segment, source)
        return source, groups.names[opened.groups[row]] if groups else None

    def blocks(self, samples: range) -> Iterator[tuple[OpenSegment, int, int]]:
        """Yield (segment, first row, rows) for small runs of neighbouring samples."""
        low, high = (bisect_right(self._firsts, edge) for edge in (samples.start, samples.stop))
        for first, number, row, rows in self.runs[max(0, low - 1) : high]:
            segment, stop = self.segments[number], min(samples.stop, first + rows)
            step = max(1, BLOCK_TOKENS // segment.width)
            for sample in range(max(samples.start, first), stop, step):
                yield segment, row + sample - first, min(step, stop - sample)
