"""Bring the documents' fates into line with what a continued bundle has read and held out."""

from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import HELD
from tokenmill.curate.duplicates import earliest_matches
from tokenmill.curate.near import band_files, tiers
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import BLOCK, Fates, new_fates, open_fates
from tokenmill.steps.bands import searches
from tokenmill.steps.records import Recalled

UNDROPPED = [CODE[fate] for fate in (*SPLIT_FATES, "held_out_elsewhere")]


def _inherit(inherited: Fates, corpus: Corpus, recalled: Recalled) -> None:
    """Give each document the highest mark among the past texts that it is a near-copy of."""
    for search in searches(corpus.plan).keys() - {"band"}:
        marks = np.array(tiers(recalled, search), np.uint8)
        for rows in earliest_matches(band_files(corpus.plan, search), len(marks) * recalled.texts):
            tier, place = np.divmod(rows[:, 0].astype(np.int64), recalled.texts)
            mark = marks[rows[:, 1] // recalled.texts]
            gains = (place < corpus.documents) & (mark > marks[tier])
            # Only the places of one tier lie close enough together to be read at once.
            for number, value in set(zip(tier[gains].tolist(), mark[gains].tolist(), strict=True)):
                chosen = place[gains & (tier == number) & (mark == value)]
                inherited.set(chosen[inherited.get(chosen) < value], value)


def _blocks(corpus: Corpus, source: str) -> list[tuple[int, int]]:
    places = corpus.places(source)
    return [(first, min(BLOCK, places.stop - first)) for first in places[::BLOCK]]


def _splits_kept_for(source: str, fates: Fates, marks: Fates, corpus: Corpus) -> list[int]:
    """The splits in which the bundle has this source's set, by this name or by a former one."""
    assert corpus.plan.continued is not None
    wanted, held = np.zeros((2, 256), np.int64)
    for block in _blocks(corpus, source):
        found = fates.read(*block)
        wanted += np.bincount(found, minlength=256)
        held += np.bincount(found[marks.read(*block) == HELD], minlength=256)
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
    recalled, path = corpus.plan.read("recall", Recalled), corpus.plan.paths.inherited
    with (
        open_fates(Path(recalled.file("marks.npy").path)) as marks,
        new_fates(path, corpus.documents) as inherited,
    ):
        _inherit(inherited, corpus, recalled)
        for source in corpus.plan.sources:
            has_set = _splits_kept_for(source, fates, marks, corpus)
            for first, count in _blocks(corpus, source):
                found, own = fates.read(first, count), marks.read(first, count)
                mark = np.maximum(own, inherited.read(first, count)) * np.isin(found, UNDROPPED)
                found[np.isin(found, has_set)] = CODE["held_out_elsewhere"]
                found[mark > 0] = CODE["train"]
                found[mark == HELD] = CODE["held_out_elsewhere"]
                found[(mark == HELD) & (own == HELD)] = CODE["held_out_earlier"]
                fates.write(first, found)
    return Stored.of(path, checksum(path))
