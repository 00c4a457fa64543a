"""Index arrays that make an unmodified Megatron serve an order's rows as they are stored.

Megatron serves sample i from row j to row j + 1 of the sample index, where j is shuffle[i]. Stored
row k gets a start and an end of its own, at j = 2k + 1. In a blend, every even entry of the shuffle
is out of range. So a blend of Megatron's own, which starts with sample 0, fails at once.
"""

from bisect import bisect_right
from collections.abc import Iterator
from operator import itemgetter

import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Computed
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


def build_ordered_blend(recipe: BlendRecipe) -> Iterator[Computed]:
    """A sample of another length than the trainer's, or one past the order's end, is invalid."""
    order, first = recipe.order, recipe.parts[0].recipe
    assert order is not None and isinstance(first, SegmentRecipe)
    runs = [run for run in order.runs() if order.segments[run.segment].length == first.length]

    def runs_in(wanted: range) -> Iterator[tuple[slice, int, int]]:
        """Yield where each run lies among these samples, its segment, and its first row there."""
        low, high = (bisect_right(runs, n, key=itemgetter(0)) for n in (wanted.start, wanted.stop))
        for sample, segment, row, rows in runs[max(0, low - 1) : high]:
            if (start := max(sample, wanted.start)) < (stop := min(sample + rows, wanted.stop)):
                cut = slice(start - wanted.start, stop - wanted.start)
                yield cut, segment, row + start - sample

    def parts(wanted: range) -> Array:
        values = np.zeros(len(wanted), recipe.dtype)
        for cut, segment, _ in runs_in(wanted):
            values[cut] = segment
        return values

    def samples(wanted: range) -> Array:
        values = np.zeros(len(wanted), np.int64)
        for cut, _, row in runs_in(wanted):
            values[cut] = 2 * np.arange(row, row + cut.stop - cut.start) + 1
        # DeepSpeed's blend has a surplus, which is never trained on, but it reads the last sample.
        if first.target is not None and recipe.size - 1 in wanted and not values[-1]:
            values[-1] = 1
        return values

    yield Computed(recipe.size, np.dtype(recipe.dtype), parts)
    yield Computed(recipe.size, np.dtype(np.int64), samples)
