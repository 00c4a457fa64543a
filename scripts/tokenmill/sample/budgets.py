"""Find where to cut a source's documents, in the order of a hash, to get a number of tokens."""

from collections.abc import Callable, Iterator
from itertools import starmap

import numpy as np

from tokenmill.corpus.documents import Corpus, Rows
from tokenmill.formats.fate_names import CODE, fate_codes
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.steps.records import Tally

BUCKET_BITS = 16
Tallies = dict[str, dict[str, Tally]]  # By source, and then by fate.


def tally(fates: Fates, corpus: Corpus, name: str) -> dict[str, Tally]:
    """A source's documents and tokens, by their fates."""
    documents, tokens = np.zeros((2, 256), np.int64)
    for first, columns in corpus.columns(name, "tokens"):
        found = fates.read(first, len(columns["tokens"]))
        documents += np.bincount(found, minlength=256)
        tokens += np.bincount(found, columns["tokens"], 256).astype(np.int64)
    codes = fate_codes(corpus.plan.config.sources[name].keep)
    return {fate: Tally(int(documents[code]), int(tokens[code])) for fate, code in codes.items()}


def whole_tallies(corpus: Corpus, own: Tallies) -> Tallies:
    """This job's tallies, added to those of any others."""
    counts = corpus.gather(
        lambda: [np.array([[(t.documents, t.tokens) for t in s.values()]]) for s in own.values()]
    )
    return {
        name: dict(zip(own[name], starmap(Tally, of_jobs.sum(axis=0).tolist()), strict=True))
        for name, of_jobs in zip(own, counts, strict=True)
    }


def last_ranks(
    fates: Fates, corpus: Corpus, rows: Callable[[str], Rows], wanted: dict[str, int]
) -> dict[str, int]:
    """For each source that has enough, the rank up to which it trains on its `wanted` tokens."""
    shift = 64 - BUCKET_BITS

    def training(source: str) -> Iterator[tuple[Array, Array]]:
        for first, columns in rows(source):
            is_train = fates.read(first, len(columns["rank"])) == CODE["train"]
            yield columns["rank"][is_train], columns["tokens"][is_train]

    def histogram(source: str) -> Array:
        totals = np.zeros((1, 1 << BUCKET_BITS), np.int64)
        for rank, tokens in training(source):
            np.add.at(totals[0], (rank >> shift).view(np.int64), tokens.astype(np.int64))
        return totals

    def in_bucket(source: str) -> Array:
        found = [np.empty((0, 2), np.uint64)]
        for rank, tokens in training(source):
            chosen = rank >> shift == buckets[source][0]
            found.append(np.column_stack([rank[chosen], tokens[chosen].astype(np.uint64)]))
        return np.concatenate(found)

    # A histogram of ranks finds the bucket that the cut falls in. Only that one is sorted.
    buckets, last = dict[str, tuple[int, int]](), {}
    for name, totals in zip(wanted, corpus.gather(lambda: [*map(histogram, wanted)]), strict=True):
        below = np.cumulative_sum(totals.sum(axis=0), include_initial=True)
        if below[-1] >= wanted[name]:
            bucket = int(np.searchsorted(below, wanted[name])) - 1
            buckets[name] = bucket, wanted[name] - int(below[bucket])
    for name, found in zip(buckets, corpus.gather(lambda: [*map(in_bucket, buckets)]), strict=True):
        rank, tokens = found[np.argsort(found[:, 0])].T
        last[name] = int(rank[np.searchsorted(np.cumsum(tokens), buckets[name][1])])
    return last


def apply_budget(fates: Fates, rows: Rows, last: int) -> Tally:
    """Leave out the training documents whose rank is above `last`, and count them."""
    left_out = Tally()
    for first, columns in rows:
        found = fates.read(first, len(columns["rank"]))
        over = (found == CODE["train"]) & (columns["rank"] > last)
        fates.write(first, np.where(over, np.uint8(CODE["over_budget"]), found))
        left_out.documents += int(np.count_nonzero(over))
        left_out.tokens += int((columns["tokens"] * over).sum(dtype=np.int64))
    return left_out
