"""A training set as exports read it: each split's documents, or an order's rows, in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.bundle.order import Order
from tokenmill.bundle.stored_rows import StoredRows
from tokenmill.bundle.stream import streams_by_source
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.masks import Mask
from tokenmill.formats.shard import Array

# How many samples there are, and a function that reads a range of them.
Samples = tuple[int, Callable[[range], Iterator[Array]]]


class Block(NamedTuple):
    """Some records, which are documents or rows."""

    tokens: Array
    lengths: Array
    sequences: Array  # The lengths of the documents, or pieces of them, that the tokens are.
    sources: list[str]
    padding: Array
    mask: Array | None  # Which tokens are scored, if the block's prefix says.

    @property
    def scored(self) -> Array:
        if self.mask is not None:
            return self.mask
        sizes = np.column_stack([self.lengths - self.padding, self.padding]).ravel()
        return np.repeat(np.tile([True, False], len(self.lengths)), sizes)


@dataclass(frozen=True)
class Chunk:
    """The records of one part or segment. A format that has several files gives each its own."""

    records: int
    tokens: int
    blocks: Callable[[], Iterator[Block]]


@dataclass(frozen=True)
class Dataset:
    name: str  # Its split, or train-from-SAMPLE where an order changes its length.
    chunks: list[Chunk]
    width: int | None  # The tokens in each row. It is None for documents.
    cut: Callable[[int], Samples]  # It cuts the records into samples of a length.

    @property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)


def part_blocks(folder: Path, part: Part) -> Iterator[Block]:
    mask, stop = Mask(folder / part.prefix) if part.has_mask else None, 0
    for _, lengths, tokens in Indexed(folder / part.prefix).blocks():
        start, stop, sources = stop, stop + len(tokens), [part.source] * len(lengths)
        scored = mask.read(start, stop) if mask else None
        yield Block(tokens, lengths, lengths, sources, np.zeros_like(lengths), scored)


def _cut_documents(folder: Path, parts: list[Part], length: int) -> Samples:
    """Each source's documents are joined and cut. What is left of each does not fill a sample."""
    sources = list(dict.fromkeys(part.source for part in parts))
    streams = streams_by_source(folder, parts, sources).values()

    def read(samples: range) -> Iterator[Array]:
        start, stop = samples.start, samples.stop
        for stream in streams:
            held = len(stream) // length
            if (low := max(0, start)) < (high := min(held, stop)):
                yield from stream.read(low * length, high * length).reshape(-1, length)
            start, stop = start - held, stop - held

    return sum(len(stream) // length for stream in streams), read


def document_dataset(folder: Path, split: str, parts: list[Part]) -> Dataset:
    chunks = [Chunk(p.documents, p.tokens, partial(part_blocks, folder, p)) for p in parts]
    return Dataset(split, chunks, None, partial(_cut_documents, folder, parts))


def _rows(stored: StoredRows, samples: range) -> Iterator[Block]:
    for opened, row, rows in stored.blocks(samples):
        first, end = opened.indexed.first_sequences[[row, row + rows]]
        sources = [opened.segment.sources[n] for n in opened.sources[row : row + rows].tolist()]
        tokens, lengths = opened.read(row, rows).reshape(-1), np.full(rows, opened.width)
        pieces = opened.indexed.lengths[first:end]
        padding = opened.padding[row : row + rows]
        yield Block(tokens, lengths, pieces, sources, padding, opened.scored(row, rows))
    stored.unmap()


def _cut_rows(stored: StoredRows, own: range, length: int) -> Samples:
    """Each row is one sample."""

    def read(samples: range) -> Iterator[Array]:
        for block in _rows(stored, own[samples.start : samples.stop]):
            yield from block.tokens.reshape(len(block.lengths), -1)[:, :length]

    return len(own), read


def row_datasets(folder: Path, order: Order) -> Iterator[Dataset]:
    """No reader takes rows of two lengths, so a dataset ends where the length changes."""
    stored = StoredRows(folder, order)
    served = (segment for segment in order.segments if order.samples_in(segment))
    for width, segments in groupby(served, lambda segment: segment.length + 1):
        ranges = [order.samples_in(segment) for segment in segments]
        chunks = [Chunk(len(r), len(r) * width, partial(_rows, stored, r)) for r in ranges]
        own = range(ranges[0].start, ranges[-1].stop)
        name = f"train-from-{own.start}" if own.start else "train"
        yield Dataset(name, chunks, width, partial(_cut_rows, stored, own))
