"""Pass over the buckets that a change cannot touch, so that a search costs what has changed.

A seed is a text whose bucket must be searched. A sieve lets through every bucket that has one, and
by chance a few others. It never parts a bucket, so those that pass give their usual matches.
"""

from collections.abc import Iterable

import numpy as np

from tokenmill.formats.shard import Array

MOST_SEEDS = 1 << 26  # Every job reads all seeds, so for more it is quicker to search everything.
SLOTS_PER_SEED, MOST_SLOTS = 32, 1 << 28


class Sieve:
    def __init__(self, seeds: Iterable[Array] | None) -> None:
        """`seeds` has blocks of their buckets. With None, every bucket passes."""
        self.slots: Array | None = None
        blocks, count = [], 0
        for buckets in seeds or ():
            blocks.append(buckets.astype(np.uint32))
            if (count := count + len(buckets)) > MOST_SEEDS:
                return
        if seeds is not None:
            self.slots = np.zeros(min(MOST_SLOTS, 1 << (SLOTS_PER_SEED * count).bit_length()), bool)
            for buckets in blocks:
                self.slots[buckets & (len(self.slots) - 1)] = True

    def passes(self, buckets: Array) -> Array:
        """A bucket of zero never does. It is that of a text which is too short to be signed."""
        passes: Array = buckets != 0
        if self.slots is not None:
            passes &= self.slots.take(buckets.view(np.int64) & (len(self.slots) - 1))
        return passes
