"""Hash the spans of a long array, and look the hashes up, without a Python loop."""

from functools import cache

import numpy as np

from tokenmill.formats.shard import Array

BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2^64.
MOST_FILTER_BITS = 26


@cache
def _powers(bits: int) -> tuple[Array, Array]:
    """BASE^(i+1) and BASE^-i, for i below 2^bits."""
    up, down = (np.cumprod(np.full(1 << bits, b, np.uint64)) for b in (BASE, pow(BASE, -1, 2**64)))
    return up, down * np.uint64(BASE)


class SpanHashes:
    """One running sum, from which the polynomial hash of any span takes two look-ups."""

    def __init__(self, values: Array) -> None:
        up, self.down = _powers(len(values).bit_length())
        self.sums = np.zeros(len(values) + 1, np.uint64)
        np.cumsum(values.astype(np.uint64) * up[: len(values)], out=self.sums[1:])

    def of(self, starts: Array, stops: Array) -> Array:
        hashes: Array = self.sums.take(stops) - self.sums.take(starts)
        hashes *= self.down.take(starts)
        return hashes


def run_hashes(tokens: Array, length: int) -> Array:
    """The hash of every run of `length` tokens."""
    if len(tokens) < length:
        return np.empty(0, np.uint64)
    spans = SpanHashes(tokens)
    hashes: Array = spans.sums[length:] - spans.sums[:-length]
    hashes *= spans.down[: len(hashes)]
    return hashes


def ranges(starts: Array, counts: Array) -> Array:
    """The ranges of `counts[i]` numbers from `starts[i]`, one after the other."""
    places: Array = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    places += np.arange(len(places))
    return places


class HashTable:
    """Maps each of some hashes to one or more numbers."""

    def __init__(self, hashes: Array, values: Array) -> None:
        order = np.lexsort((values, hashes))
        hashes, values = hashes[order], values[order]
        opens = np.ones(len(hashes), bool)
        opens[1:] = hashes[1:] != hashes[:-1]
        distinct = opens.copy()
        distinct[1:] |= values[1:] != values[:-1]
        self.keys, self.values = hashes[opens], values[distinct]
        self.edges = np.append(np.flatnonzero(opens[distinct]), len(self.values))
        # A look into this table rules out nearly every hash, far faster than a search would.
        bits = min(MOST_FILTER_BITS, len(self.keys).bit_length() + 7)
        self.shift = np.uint64(64 - bits)
        self.likely = np.zeros(1 << bits, bool)
        self.likely[self.keys >> self.shift] = True

    def find(self, hashes: Array) -> tuple[Array, Array]:
        """The places of the `hashes` that are in the table, and the entry of each."""
        places = np.flatnonzero(self.likely.take((hashes >> self.shift).view(np.int64)))
        entries = np.minimum(np.searchsorted(self.keys, hashes[places]), len(self.keys) - 1)
        known = self.keys[entries] == hashes[places]
        return places[known], entries[known]

    def values_of(self, entries: Array) -> tuple[Array, Array]:
        """The entries' numbers, one entry after the other, and how many each has."""
        counts = self.edges[entries + 1] - self.edges[entries]
        return self.values[ranges(self.edges[entries], counts)], counts
