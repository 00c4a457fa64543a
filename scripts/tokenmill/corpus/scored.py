"""Which of the corpus's tokens a model is scored on: all, but for the prompts of some chats."""

from collections.abc import Iterable

import numpy as np

from tokenmill.corpus.documents import StoredShard
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import SCORED, read_lists


def _edges(shard: StoredShard) -> Array:
    if not shard.plan.config.sources[shard.source].has_mask:
        return np.array([shard.first_token, shard.first_token + shard.checked.tokens])
    counts, edges = read_lists(sidecar_path(shard.path), SCORED)
    found: Array = np.repeat(shard.extents()[0], counts) + edges
    return found


class Scored:
    def __init__(self, shards: Iterable[StoredShard]) -> None:
        in_order = sorted(shards, key=lambda shard: shard.places.start)
        # Scoring starts at the first of these tokens, stops at the second, and so on.
        self.edges = np.concatenate(list(map(_edges, in_order)))

    def of(self, starts: Array, sizes: Array) -> Array:
        """For the tokens of these pieces, one after the other. `starts` count the corpus's."""
        starts, sizes = starts.astype(np.int64), sizes.astype(np.int64)
        low = np.searchsorted(self.edges, starts, "right")
        counts = np.searchsorted(self.edges, starts + sizes, "left") - low
        ends = np.cumsum(sizes)
        inner = np.arange(counts.sum()) + np.repeat(low + counts - np.cumsum(counts), counts)
        flips = [
            (ends - sizes)[low % 2 == 1],
            self.edges[inner] + np.repeat(ends - sizes - starts, counts),
            ends[(low + counts) % 2 == 1],
        ]
        changes = np.zeros(sizes.sum() + 1, bool)
        np.logical_xor.at(changes, np.concatenate(flips), True)
        return np.logical_xor.accumulate(changes[:-1])
