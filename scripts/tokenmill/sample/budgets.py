"""Find where to cut a source's documents, in the order of a hash, to get a number of tokens."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenmill.corpus.documents import Corpus, Rows
from tokenmill.formats.fate_names import CODE, fate_codes
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.steps.records import Tally

BUCKET_BITS = 16


def tally(fates: Fates, corpus: Corpus, name: str) -> dict[str, Tally]:
    """A source's documents and tokens, by their fates."""
    documents, tokens = np.zeros((2, 256), np.int64)
    for first, columns in corpus.columns(name, "tokens"):
        found = fates.read(first, len(columns["tokens"]))
        documents += np.bincount(found, minlength=256)
        tokens += np.bincount(found, columns["tokens"], 256).astype(np.int64)
    codes = fate_codes(corpus.plan.config.sources[name].keep)
    return {fate: Tally(int(documents[code]), int(tokens[code])) for fate, code in codes.items()}


def last_rank(fates: Fates, rows: Callable[[], Rows], wanted: int) -> int | None:
    """The rank up to which the training documents hold `wanted` tokens, if they have that many."""

    def training() -> Iterator[tuple[Array, Array]]:
        for first, columns in rows():
            is_train = fates.read(first, len(columns["rank"])) == CODE["train"]
            yield columns["rank"][is_train], columns["tokens"][is_train]

    # A histogram of ranks finds the bucket that the cut falls in. Only that one is sorted.
    shift, totals = 64 - BUCKET_BITS, np.zeros(1 << BUCKET_BITS, np.int64)
    for rank, tokens in training():
        np.add.at(totals, (rank >> shift).view(np.int64), tokens.astype(np.int64))
    if totals.sum() < wanted:
        return None
    bucket = int(np.searchsorted(np.cumsum(totals), wanted))
    near = [
        (rank[at], tokens[at]) for rank, tokens in training() for at in [rank >> shift == bucket]
    ]
    rank, tokens = (np.concatenate(column) for column in zip(*near, strict=True))
    order = np.argsort(rank)
    running = totals[:bucket].sum() + np.cumsum(tokens[order], dtype=np.int64)
    return int(rank[order[np.searchsorted(running, wanted)]])


def apply_budget(fates: Fates, rows: Callable[[], Rows], wanted: int) -> Tally:
    """Keep the lowest ranks until they hold `wanted` tokens. Returns what is left out."""
    last, left_out = last_rank(fates, rows, wanted) if wanted else -1, Tally()
    for first, columns in rows() if last is not None else ():
        found = fates.read(first, len(columns["rank"]))
        over = (found == CODE["train"]) & (columns["rank"] > last)
        fates.write(first, np.where(over, np.uint8(CODE["over_budget"]), found))
        left_out.documents += int(np.count_nonzero(over))
        left_out.tokens += int((columns["tokens"] * over).sum(dtype=np.int64))
    return left_out
