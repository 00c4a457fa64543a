"""Choose each document's split from the hash of its text, so that no text is in two splits."""

from functools import partial

import numpy as np

from tokenmill.config.model import Holdout
from tokenmill.errors import TokenmillError
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table
from tokenmill.plan.places import Places, Rows
from tokenmill.ranks import mix
from tokenmill.sample.budgets import last_rank
from tokenmill.sources.lockfile import LockFile

Pins = dict[str, tuple[int, int]]
EVERY_HASH = 2**64 - 1
COPIES = (CODE["duplicate"], CODE["near_duplicate"])


def split_by_text(hashes: Array, holdout: Holdout) -> Array:
    """Valid and test lie at opposite ends of the hash's range, so resizing one spares the other."""
    fates, shares = np.full(len(hashes), CODE["train"], np.uint8), holdout.fractions
    if holdout.retrieval:
        share = holdout.retrieval / (1 - shares["valid"] - shares["test"])
        fates[mix(hashes.copy()) < int(share * 2**64)] = CODE["retrieval"]
    fates[hashes < int(shares["valid"] * 2**64)] = CODE["valid"]
    fates[~hashes < int(shares["test"] * 2**64)] = CODE["test"]
    return fates


def _ranked(places: Places, source: str, split: str) -> Rows:
    for first, rows in places.rows(source, "hash", "tokens"):
        yield first, rows | {"rank": rows["hash"] if split == "valid" else ~rows["hash"]}


def _cut(fates: Fates, places: Places, source: str, split: str, pin: tuple[int, int] | None) -> int:
    """Without its pin, more files would lower the cut and move held-out texts into training."""
    config = places.plan.config
    wanted = config.sample.holdout.tokens[split]
    if pin and pin[0] == wanted:
        return pin[1]
    cut = last_rank(fates, partial(_ranked, places, source, split), wanted)
    if cut is None and config.sources[source].weight != 0:
        raise TokenmillError(
            f"sources.{source} has fewer than the {wanted:,} tokens that `sample.holdout.{split}` "
            "takes from each source. Lower that, or give the source `weight: 0`."
        )
    return max(EVERY_HASH if cut is None else cut, pin[1] if pin and pin[0] < wanted else 0)


def _spare_near_copies(fates: Fates, places: Places, removed: Array) -> None:
    """A new file may bring an earlier near-copy of a held-out text. It must not be trained on."""
    for rows in Table(places.plan.paths.near_duplicates).blocks():
        for place in np.unique(rows[np.isin(rows[:, 0].view(np.int64), removed), 1]).tolist():
            if fates.read(place, 1)[0] == CODE["train"]:
                fates.set(np.array([place]), CODE["held_out_elsewhere"])


def _hold_out(fates: Fates, places: Places, split: str, cuts: dict[str, int]) -> None:
    held, removed = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for source, cut in cuts.items():
        for first, rows in _ranked(places, source, split):
            found, below = fates.read(first, len(rows["hash"])), rows["rank"] <= cut
            found[below & (found == CODE["train"])] = CODE[split]
            fates.write(first, found)
            held.append(rows["rank"][below])
            removed.append(first + np.flatnonzero(below & np.isin(found, COPIES)))
    if places.plan.config.sample.near:
        _spare_near_copies(fates, places, np.concatenate(removed))
    # Each source has a cut of its own, so another one may have the same text above its cut.
    ranks = np.unique(np.concatenate(held))
    for source in cuts if len(cuts) > 1 and len(ranks) else ():
        for first, rows in _ranked(places, source, split):
            at = np.flatnonzero(rows["rank"] <= ranks[-1])
            at = at[ranks[np.searchsorted(ranks, rows["rank"][at])] == rows["rank"][at]]
            is_train = fates.read(first, len(rows["rank"]))[at] == CODE["train"]
            fates.set(first + at[is_train], CODE["held_out_elsewhere"])


def hold_out_tokens(fates: Fates, places: Places) -> Pins:
    """Cut the holdouts that are sized in tokens. Returns the cuts, to be pinned."""
    config, pins = places.plan.config, Pins()
    for split, wanted in config.sample.holdout.tokens.items():
        pinned, cuts = LockFile().pins.holdouts, {}
        for source in config.sources:
            key = f"{config.name}/{source}/{split}"
            cuts[source] = _cut(fates, places, source, split, pinned.get(key))
            pins[key] = wanted, cuts[source]
        _hold_out(fates, places, split, cuts)
    return pins
