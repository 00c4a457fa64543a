"""Bring the documents' fates into line with what a continued bundle has read and held out."""

from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.past import HELD
from tokenmill.corpus.places import Places
from tokenmill.curate.duplicates import earliest_matches
from tokenmill.curate.near import band_files, tiers
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import BLOCK, Fates, new_fates, open_fates
from tokenmill.steps.bands import searches
from tokenmill.steps.records import Recalled

UNDROPPED = [CODE[fate] for fate in (*SPLIT_FATES, "held_out_elsewhere")]


def _inherit(inherited: Fates, places: Places, recalled: Recalled) -> None:
    """Give each document the highest mark among the past texts that it is a near-copy of."""
    for search in searches(places.plan).keys() - {"band"}:
        marks = np.array(tiers(recalled, search), np.uint8)
        for rows in earliest_matches(band_files(places.plan, search), len(marks) * recalled.texts):
            tier, place = np.divmod(rows[:, 0].astype(np.int64), recalled.texts)
            mark = marks[rows[:, 1] // recalled.texts]
            gains = (place < places.documents) & (mark > marks[tier])
            # Only the places of one tier lie close enough together to be read at once.
            for number, value in set(zip(tier[gains].tolist(), mark[gains].tolist(), strict=True)):
                chosen = place[gains & (tier == number) & (mark == value)]
                inherited.set(chosen[inherited.get(chosen) < value], value)


def _blocks(places: Places, source: str) -> list[tuple[int, int]]:
    shards = places.plan.sources[source].shards
    start, stop = places.first_of(shards), places.of_shard[shards[-1]].stop
    return [(first, min(BLOCK, stop - first)) for first in range(start, stop, BLOCK)]


def _splits_kept_for(source: str, fates: Fates, marks: Fates, places: Places) -> list[int]:
    """The splits in which the bundle has this source's set, by this name or by a former one."""
    assert places.plan.continued is not None
    wanted, held = np.zeros((2, 256), np.int64)
    for block in _blocks(places, source):
        found = fates.read(*block)
        wanted += np.bincount(found, minlength=256)
        held += np.bincount(found[marks.read(*block) == HELD], minlength=256)
    return [
        CODE[split]
        for split, parts in places.plan.continued.splits.items()
        if any(part.source == source for part in parts)
        or 2 * held[CODE[split]] >= wanted[CODE[split]]
    ]


def honour_past(fates: Fates, places: Places) -> Stored:
    """What was held out stays out of training, and what was read stays out of the holdouts.

    Both hold for near-copies too. Returns the file of inherited marks, which the queues read.
    """
    recalled, path = places.plan.read("recall", Recalled), places.plan.paths.inherited
    with (
        open_fates(Path(recalled.files[0].path)) as marks,
        new_fates(path, places.documents) as inherited,
    ):
        _inherit(inherited, places, recalled)
        for source in places.plan.sources:
            has_set = _splits_kept_for(source, fates, marks, places)
            for first, count in _blocks(places, source):
                found, own = fates.read(first, count), marks.read(first, count)
                mark = np.maximum(own, inherited.read(first, count)) * np.isin(found, UNDROPPED)
                found[np.isin(found, has_set)] = CODE["held_out_elsewhere"]
                found[mark > 0] = CODE["train"]
                found[mark == HELD] = CODE["held_out_elsewhere"]
                found[(mark == HELD) & (own == HELD)] = CODE["held_out_earlier"]
                fates.write(first, found)
    return Stored.of(path, checksum(path))
