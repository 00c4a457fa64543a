"""Index arrays that make an unmodified Megatron serve an order's rows as they are stored.

Megatron serves sample i from row j to row j + 1 of the sample index, where j is shuffle[i]. Stored
row k gets a start and an end of its own, at j = 2k + 1. In a blend, every even entry of the shuffle
is out of range. So a blend of Megatron's own, which starts with sample 0, fails at once.
"""

from collections.abc import Iterator

import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.trainers.megatron.caches.model import BlendRecipe, SegmentRecipe

INVALID = 2**32 - 2


def build_segment(recipe: SegmentRecipe) -> Iterator[Array]:
    data = recipe.data
    yield np.arange(data.sequences, dtype=np.int32)
    edges = np.zeros((recipe.samples + 1, 2), np.int64 if recipe.wide else np.int32)
    edges[1::2, 0], edges[2::2, 0] = data.first_sequences[:-1], data.first_sequences[1:] - 1
    edges[2::2, 1] = data.lengths[edges[2::2, 0]] - 1
    yield edges
    del edges
    shuffle = np.full(recipe.samples, INVALID, np.uint32)
    if recipe.alone:
        for sample, _, row, rows in recipe.alone.runs():
            shuffle[sample : sample + rows] = 2 * np.arange(row, row + rows) + 1
    else:
        shuffle[1::2] = np.arange(1, recipe.samples, 2)
    yield shuffle


def build_ordered_blend(recipe: BlendRecipe) -> tuple[Array, Array]:
    """A sample of another length than the trainer's, or one past the order's end, is invalid."""
    order, first = recipe.order, recipe.parts[0].recipe
    assert order is not None and isinstance(first, SegmentRecipe)
    parts, samples = np.zeros(recipe.size, recipe.dtype), np.zeros(recipe.size, np.int64)
    for sample, segment, row, rows in order.runs():
        if order.segments[segment].length == first.length and sample < recipe.size:
            rows = min(rows, recipe.size - sample)
            parts[sample : sample + rows] = segment
            samples[sample : sample + rows] = 2 * np.arange(row, row + rows) + 1
    # DeepSpeed's blend has a surplus, which is never trained on, but it reads the last sample.
    if first.target is not None and not samples[-1]:
        samples[-1] = 1
    return parts, samples
