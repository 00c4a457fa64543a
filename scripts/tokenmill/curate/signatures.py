"""The texts that a search for near-duplicates compares, by their numbers, with their signatures."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.corpus.documents import Corpus, overlap
from tokenmill.corpus.past import HELD, History
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, read_integers
from tokenmill.formats.shard import Array

Signed = Iterator[tuple[Array, Array]]  # Blocks of numbers, each with columns of its signatures.


def _stored(corpus: Corpus, places: range, names: list[str]) -> Iterator[tuple[int, Array]]:
    """Blocks of signatures, each after its first place."""
    for shard in corpus.shards_with(places):
        path, own = Path(shard.attributes.stored("signature").path), shard.rows_among(places)
        first = shard.places.start + own.start
        for columns in read_integers(path, names, "<u8", own):
            yield first, (rows := np.column_stack(list(columns.values())))
            first += len(rows)


def screened_signatures(corpus: Corpus, places: range, names: list[str]) -> Signed:
    for first, rows in _stored(corpus, places, names):
        # A document that a filter has dropped must not take its better copy with it.
        takes_part = np.asarray(corpus.screened(first, len(rows))) == 0
        takes_part &= corpus.plan.config.dedups(corpus.source_at(first))
        # A blocked one must take all its copies.
        low, high = np.searchsorted(corpus.listed, [first, first + len(rows)])
        takes_part[corpus.listed[low:high] - first] = True
        if len(left := np.flatnonzero(takes_part)):
            yield first + left, rows if len(left) == len(rows) else rows[left]


def tiers(history: History, search: str) -> list[int]:
    """A search against the past takes texts by falling mark. This is each tier's lowest mark.

    A text is numbered by its tier, times `history.texts`, plus its place. So the earliest text
    that a document matches is the held-out one, or else the one that was read last.
    """
    return [*(history.recalled.marks if search == "past" else [HELD]), 0]


def past_signatures(
    corpus: Corpus, history: History, search: str, numbers: range, names: list[str]
) -> Signed:
    columns = [1 + SIGNATURE_COLUMNS.index(name) for name in names]

    def marked(start: int, stop: int) -> Iterator[tuple[int, Array, Array]]:
        for first, rows in _stored(corpus, range(corpus.documents)[start:stop], names):
            yield first, history.marks(first, len(rows)), rows
        first = max(start, corpus.documents)
        for rows in history.gone.blocks(range(first - corpus.documents, stop - corpus.documents)):
            yield first, rows[:, 0], rows.take(columns, axis=1)
            first += len(rows)

    for tier, (above, lowest) in enumerate(pairwise([HELD + 1, *tiers(history, search)])):
        own = overlap(numbers, tier * history.texts, history.texts)
        for first, marks, rows in marked(own.start, own.stop) if own else ():
            if len(chosen := np.flatnonzero((lowest <= marks) & (marks <= above - 1))):
                yield tier * history.texts + first + chosen, rows[chosen]
