"""What a format is made from: each split's documents, or an order's rows, in blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.bundle.sample import ExportedSample
from tokenmill.bundle.stored_rows import StoredRows
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array


class Block(NamedTuple):
    """Some records, which are documents or rows."""

    tokens: Array
    lengths: Array
    sequences: Array  # The lengths of the documents, or pieces of them, that the tokens are.
    sources: list[str]
    padding: Array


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
    samples: range | None = None  # These two are set for rows.
    width: int | None = None

    @property
    def records(self) -> int:
        return sum(chunk.records for chunk in self.chunks)

    @property
    def tokens(self) -> int:
        return sum(chunk.tokens for chunk in self.chunks)


def _documents(folder: Path, part: Part) -> Iterator[Block]:
    for _, lengths, tokens in Indexed(folder / part.prefix).blocks():
        yield Block(tokens, lengths, lengths, [part.source] * len(lengths), np.zeros_like(lengths))


def row_blocks(sample: ExportedSample, samples: range) -> Iterator[Block]:
    assert sample.order is not None
    for opened, row, rows in StoredRows(sample.folder, sample.order).blocks(samples):
        first, end = opened.indexed.first_sequences[[row, row + rows]]
        sources = [opened.segment.sources[n] for n in opened.sources[row : row + rows].tolist()]
        tokens, lengths = opened.read(row, rows).reshape(-1), np.full(rows, opened.width)
        pieces = opened.indexed.lengths[first:end]
        yield Block(tokens, lengths, pieces, sources, opened.padding[row : row + rows])


def _ordered(sample: ExportedSample) -> Iterator[Dataset]:
    """No reader takes rows of two lengths, so a dataset ends where the length changes."""
    order = sample.order
    assert order is not None
    spans = [
        (s.length + 1, range(*map(order.sample_of, (s.start, s.stop)))) for s in order.segments
    ]
    for width, group in groupby((pair for pair in spans if pair[1]), lambda pair: pair[0]):
        ranges = [samples for _, samples in group]
        chunks = [Chunk(len(r), len(r) * width, partial(row_blocks, sample, r)) for r in ranges]
        name = f"train-from-{ranges[0].start}" if ranges[0].start else "train"
        yield Dataset(name, chunks, range(ranges[0].start, ranges[-1].stop), width)


def datasets_of(sample: ExportedSample) -> Iterator[Dataset]:
    for split, parts in sample.trained_splits.items():
        if split == "train" and sample.order:
            yield from _ordered(sample)
        else:
            chunks = [
                Chunk(p.documents, p.tokens, partial(_documents, sample.folder, p)) for p in parts
            ]
            yield Dataset(split, chunks)
