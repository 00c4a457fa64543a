"""Bring the documents' fates into line with what a continued bundle has read and held out."""

import numpy as np

from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import HELD, History, KeptPieces
from tokenmill.curate.near.past import tiers
from tokenmill.curate.near.search import earliest_matches, match_files
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import BLOCK, Fates, new_fates
from tokenmill.formats.shard import Array
from tokenmill.steps.bands import searches
from tokenmill.steps.records import GroupedSource

UNDROPPED = [CODE[fate] for fate in (*SPLIT_FATES, "held_out_elsewhere")]


def _inherit(inherited: Fates, corpus: Corpus, history: History) -> None:
    """Give each document the highest mark among the past texts that it is a near-copy of."""
    for search in searches(corpus.plan, "past"):
        marks = np.array(tiers(history, search), np.uint8)
        files, own = match_files(corpus.plan, search), corpus.own
        for tier, least in enumerate(marks):
            first = tier * history.texts
            for rows in earliest_matches(files, range(first + own.start, first + own.stop)):
                places = rows[:, 0].astype(int) - first
                mark = marks[(rows[:, 1] >> 8) // history.texts]
                for value in np.unique(mark[mark > least]).tolist():
                    chosen = places[mark == value]
                    inherited.set(chosen[inherited.get(chosen) < value], value)


def _blocks(corpus: Corpus, source: str) -> list[tuple[int, int]]:
    places = corpus.own_places(source)
    return [(first, min(BLOCK, places.stop - first)) for first in places[::BLOCK]]


def _count_fates(fates: Fates, history: History, corpus: Corpus, source: str) -> Array:
    """A source's documents by their fates: all of them, and those that the bundle holds out."""
    counts = np.zeros((2, 256), np.int64)
    for block in _blocks(corpus, source):
        found = fates.read(*block)
        counts[0] += np.bincount(found, minlength=256)
        counts[1] += np.bincount(found[history.marks(*block) == HELD], minlength=256)
    return counts


def _splits_kept_for(source: str, corpus: Corpus, wanted: Array, held: Array) -> list[int]:
    """The splits in which the bundle has this source's set, by this name or by a former one."""
    assert corpus.plan.continued is not None
    return [
        CODE[split]
        for split, parts in corpus.plan.continued.splits.items()
        if any(part.source == source for part in parts)
        or 2 * held[CODE[split]] >= wanted[CODE[split]]
    ]


def honour_past(fates: Fates, corpus: Corpus) -> Stored:
    """What was held out stays out of training, and what was read stays out of the holdouts.

    Both hold for near-copies too. Returns the file of inherited marks, which the queues read.
    """
    history, path = History(corpus), corpus.own_path(corpus.plan.paths.inherited)
    sources = corpus.plan.sources
    counts = corpus.gather(lambda: [_count_fates(fates, history, corpus, s)[None] for s in sources])
    with new_fates(path, len(corpus.own), first=corpus.own.start) as inherited:
        _inherit(inherited, corpus, history)
        for source, of_jobs in zip(sources, counts, strict=True):
            has_set = _splits_kept_for(source, corpus, *of_jobs.sum(axis=0))
            for first, count in _blocks(corpus, source):
                found, own = fates.read(first, count), history.marks(first, count)
                mark = np.maximum(own, inherited.read(first, count)) * np.isin(found, UNDROPPED)
                found[np.isin(found, has_set)] = CODE["held_out_elsewhere"]
                found[mark > 0] = CODE["train"]
                found[mark == HELD] = CODE["held_out_elsewhere"]
                found[(mark == HELD) & (own == HELD)] = CODE["held_out_earlier"]
                fates.write(first, found)
    return Stored.of(path, checksum(path))


def _borrowed_epoch(fates: Fates, corpus: Corpus, history: History, source: str) -> int:
    """A source with no history of its own is in the epoch of the one that it was made from."""
    living = gone = known = total = 0
    for first, rows in corpus.columns(source, "tokens"):
        is_train = fates.read(first, len(rows["tokens"])) == CODE["train"]
        uses, tokens = history.read(first, len(is_train))[is_train], rows["tokens"][is_train]
        living, gone = uses["living"].max(initial=living), uses["gone"].max(initial=gone)
        known += int(tokens[(uses["living"] > 0) | (uses["gone"] > 0)].sum())
        total += int(tokens.sum())
    is_part_of_other = 2 * known > total
    return int(max(1, gone, living if is_part_of_other else 1)) - 1


def first_epochs_of(
    fates: Fates, corpus: Corpus, source: str, grouped: GroupedSource | None, numbers: Fates | None
) -> list[int]:
    """For each queue of a source. A new document joins its queue's epoch, and makes up none.

    A queue that is new, as after regrouping, starts with the documents that were read least.
    """
    pieces, history = KeptPieces(corpus.plan), History(corpus)
    names, places = list(grouped.groups) if grouped else [source], corpus.places(source)
    if not grouped:
        if reached := pieces.last_epochs(source, "", {source}):
            return [reached[source]]
        if not pieces.has_read(source):
            return [_borrowed_epoch(fates, corpus, history, source)]
    least, most = np.full(len(names), 2**16), np.zeros(len(names), int)
    for first, count in _blocks(corpus, source):
        chosen = np.flatnonzero(fates.read(first, count) == CODE["train"])
        uses = history.read(first, count).take(chosen)
        groups = numbers.read(first - places.start, count)[chosen] if numbers else 0 * chosen
        np.minimum.at(least, groups, reads := np.maximum(uses["living"], uses["gone"]).astype(int))
        np.maximum.at(most, groups, reads)
    of_jobs = corpus.gather(lambda: [least[None], most[None]])
    least, most = of_jobs[0].min(axis=0), of_jobs[1].max(axis=0)
    were_read = {name for name, reads in zip(names, most, strict=True) if reads}
    reached = pieces.last_epochs(source, grouped.key if grouped else "", were_read)
    # The last epoch that all of them have begun may hold one that is not finished.
    return [reached.get(name, max(0, int(n) - 1)) for name, n in zip(names, least, strict=True)]
