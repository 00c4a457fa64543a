"""Choose each document's split from the hash of its text, so that no text is in two splits."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Record, Stored, find_record, write_json
from tokenmill.base.ranking import mix
from tokenmill.config.model import Holdout
from tokenmill.corpus.documents import Corpus, Rows
from tokenmill.corpus.past import HELD, History
from tokenmill.curate.verdicts import describe_fates, no_document_left
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import among
from tokenmill.formats.tables import Table, save_blocks
from tokenmill.plan.mix import trained_sources
from tokenmill.plan.model import Plan
from tokenmill.sample.budgets import last_ranks, tally, whole_tallies
from tokenmill.sources.lockfile import LockFile
from tokenmill.steps.records import SelectedSource, Selection, Tally

Pins = dict[str, tuple[int, int]]
EVERY_HASH = 2**64 - 1
COPIES = (CODE["duplicate"], CODE["near_duplicate"])


class Cuts(Record, kw_only=True):
    cuts: Pins


def split_by_text(hashes: Array, holdout: Holdout) -> Array:
    """Valid and test lie at opposite ends of the hash's range, so resizing one spares the other."""
    fates, shares = np.full(len(hashes), CODE["train"], np.uint8), holdout.fractions
    if holdout.retrieval:
        share = holdout.retrieval / (1 - shares["valid"] - shares["test"])
        fates[mix(hashes.copy()) < int(share * 2**64)] = CODE["retrieval"]
    fates[hashes < int(shares["valid"] * 2**64)] = CODE["valid"]
    fates[~hashes < int(shares["test"] * 2**64)] = CODE["test"]
    return fates


def _ranked(corpus: Corpus, source: str, split: str) -> Rows:
    for first, rows in corpus.columns(source, "hash", "tokens"):
        yield first, rows | {"rank": rows["hash"] if split == "valid" else ~rows["hash"]}


def _too_small(fates: Fates, corpus: Corpus, source: str, split: str) -> TokenmillError:
    # No round is planned for this `gather`, but the error leaves the later ones unused.
    tallies = whole_tallies(corpus, {source: tally(fates, corpus, source)})[source]
    if not tallies["train"].documents:
        return TokenmillError(no_document_left(source, SelectedSource(0, tallies)))
    wanted = corpus.plan.config.sample.holdout.tokens[split]
    return TokenmillError(
        f"sources.{source} has fewer than the {wanted:,} tokens that `sample.holdout.{split}` "
        f"takes from each source: its documents are {describe_fates(tallies)}. Lower that, "
        "or give the source `weight: 0`."
    )


def _cuts(fates: Fates, corpus: Corpus, split: str, pinned: Pins) -> dict[str, int]:
    """Without its pin, more files would lower a cut and move held-out texts into training."""
    plan, wanted = corpus.plan, corpus.plan.config.sample.holdout.tokens[split]
    pins = {name: pinned.get(_key(plan, name, split), (0, 0)) for name in plan.sources}
    unpinned = {name: wanted for name, (tokens, _) in pins.items() if tokens != wanted}
    found = last_ranks(fates, corpus, lambda name: _ranked(corpus, name, split), unpinned)
    cuts = {name: cut for name, (_, cut) in pins.items()}
    for name in unpinned:
        if name not in found and plan.config.sources[name].weight != 0:
            raise _too_small(fates, corpus, name, split)
        least = cuts[name] if pins[name][0] < wanted else 0
        cuts[name] = max(found.get(name, EVERY_HASH), least)
    return cuts


def _matched_by(corpus: Corpus, removed: Array) -> Array:
    """The places of the documents that these were removed as near-copies of."""
    matched = [np.empty(0, np.uint64)]
    if corpus.plan.config.sample.near:
        for rows in Table(corpus.own_path(corpus.plan.paths.near_duplicates)).blocks():
            matched.append(rows[np.isin(rows[:, 0].view(np.int64), removed), 1])
    return np.concatenate(matched)


def _hold_out(fates: Fates, corpus: Corpus, split: str, cuts: dict[str, int]) -> None:
    held, removed = [np.empty(0, np.uint64)], [np.empty(0, np.int64)]
    for source, cut in cuts.items():
        for first, rows in _ranked(corpus, source, split):
            found, below = fates.read(first, len(rows["hash"])), rows["rank"] <= cut
            found[below & (found == CODE["train"])] = CODE[split]
            fates.write(first, found)
            # A document that this source's filters have dropped is free to be another source's.
            held.append(rows["rank"][below & np.isin(found, (*COPIES, CODE[split]))])
            removed.append(first + np.flatnonzero(below & np.isin(found, COPIES)))
    ranks, matched = corpus.gather(
        lambda: [np.concatenate(held), _matched_by(corpus, np.concatenate(removed))]
    )
    # A new file may bring an earlier near-copy of a held-out text. It must not be trained on.
    for place in np.unique(corpus.own_among(matched)).tolist():
        if fates.read(place, 1)[0] == CODE["train"]:
            fates.set(np.array([place]), CODE["held_out_elsewhere"])
    # Each source has a cut of its own, so another one may have the same text above its cut.
    ranks = np.unique(ranks)
    for source in cuts if len(cuts) > 1 and len(ranks) else ():
        for first, rows in _ranked(corpus, source, split):
            at = np.flatnonzero(rows["rank"] <= ranks[-1])
            at = at[among(rows["rank"][at], ranks)]
            is_train = fates.read(first, len(rows["rank"]))[at] == CODE["train"]
            fates.set(first + at[is_train], CODE["held_out_elsewhere"])


def _key(plan: Plan, source: str, split: str) -> str:
    return f"{plan.config.name}/{source}/{split}"


def hold_out_tokens(fates: Fates, corpus: Corpus, pinned: Pins) -> Pins:
    """Cut the holdouts that are sized in tokens. Returns the cuts, to be pinned."""
    plan, pins = corpus.plan, Pins()
    for split, wanted in plan.config.sample.holdout.tokens.items():
        cuts = _cuts(fates, corpus, split, pinned)
        pins |= {_key(plan, name, split): (wanted, cut) for name, cut in cuts.items()}
        _hold_out(fates, corpus, split, cuts)
    return pins


def read_pins(plan: Plan) -> Pins:
    """Users delete the lock file to take up new files, so the results have the cuts too."""
    if not plan.config.sample.holdout.tokens:
        return {}
    # Up to e90833e, only the last selection had them there.
    last = plan.find_at(plan.paths.spare_record("select"), Selection)
    stored = find_record(plan.paths.holdouts, Cuts) or Cuts(cuts=last.cuts if last else {})
    if stored.cuts:
        write_json(plan.paths.holdouts, stored)
    pins = stored.cuts | LockFile().pins.holdouts
    return {key: pin for key, pin in pins.items() if key.startswith(f"{plan.config.name}/")}


def store_pins(plan: Plan, cuts: Pins) -> None:
    if cuts:
        before = find_record(plan.paths.holdouts, Cuts)
        write_json(plan.paths.holdouts, Cuts(cuts=(before.cuts if before else {}) | cuts))
        (lock := LockFile()).pin_holdouts(cuts)
        lock.save()


def spare_edited_copies(fates: Fates, corpus: Corpus, cuts: Pins) -> None:
    """Splits go by the texts as they were read, but edits may have made two of those the same."""
    plan, held = corpus.plan, [np.empty(0, np.uint64)]
    if not any(source.composition.edits for source in plan.sources.values()):
        return
    history = History(corpus) if plan.continued else None
    for name in plan.sources:
        text = corpus.text_column(name)
        for first, rows in corpus.columns(name, *{"hash", text}):
            hashes, splits = rows["hash"], split_by_text(rows["hash"], plan.config.sample.holdout)
            is_held = np.isin(splits, [CODE["valid"], CODE["test"]])
            for split in plan.config.sample.holdout.tokens:
                _, cut = cuts[_key(plan, name, split)]
                is_held |= (hashes if split == "valid" else ~hashes) <= cut
            found = fates.read(first, len(hashes))
            is_held &= np.isin(found, [CODE["valid"], CODE["test"], *COPIES])
            if history:
                is_held |= history.marks(first, len(hashes)) == HELD
            held.append(rows[text][is_held])
    texts = np.unique(corpus.gather(lambda: [np.concatenate(held)])[0])
    for name in plan.sources if len(texts) else ():
        text = corpus.text_column(name)
        for first, rows in corpus.columns(name, text):
            is_copy = among(rows[text], texts)
            is_train = fates.read(first, len(is_copy)) == CODE["train"]
            fates.set(first + np.flatnonzero(is_copy & is_train), CODE["held_out_elsewhere"])


def held_path(plan: Plan, source: str) -> Path:
    return plan.paths.sample / f"queues/{source}.held.npy"


def store_held_hashes(fates: Fates, corpus: Corpus, name: str, tallies: dict[str, Tally]) -> Stored:
    """The hashes of a source's valid and test texts, which a later order must not train on."""
    held = ("valid", "test", "held_out_earlier")
    blocks = corpus.columns(name, "hash") if any(tallies[f].documents for f in held) else ()
    hashes = (
        rows["hash"][np.isin(fates.read(first, len(rows["hash"])), [CODE[f] for f in held])]
        for first, rows in blocks
    )
    return save_blocks(corpus.own_path(held_path(corpus.plan, name)), hashes, "<u8")


def _tokens_before_longest(fates: Fates, corpus: Corpus, name: str, split: str) -> tuple[int, int]:
    """The split's longest document, and the tokens of those that are cut before it."""
    blocks = [
        (rows["rank"][is_held], rows["tokens"][is_held])
        for first, rows in _ranked(corpus, name, split)
        for is_held in [fates.read(first, len(rows["rank"])) == CODE[split]]
    ]
    ranks, tokens = map(np.concatenate, zip(*blocks, strict=True))
    return int(tokens.max()), int(tokens[ranks < ranks[tokens.argmax()]].sum())


def oversized_holdouts(
    fates: Fates, corpus: Corpus, sources: dict[str, SelectedSource]
) -> Iterator[str]:
    """Documents are held out whole, so one book can take most of a source."""
    plan, holdout = corpus.plan, corpus.plan.config.sample.holdout
    for name, split in product(trained_sources(plan.config), ("valid", "test")):
        held = sources[name].fates[split].tokens
        total = sum(sources[name].fates[s].tokens for s in SPLIT_FATES)
        asked = holdout.tokens.get(split) or holdout.fractions[split] * total
        if held > max(total / 2, 2 * asked):
            longest, before = _tokens_before_longest(fates, corpus, name, split)
            smaller = (
                f"Set `sample.holdout.{split}: {{tokens: {before}}}`, or cut" if before else "Cut"
            )
            if longest > held - 2 * asked:
                yield (
                    f"sources.{name}: one document of {longest:,} tokens falls in the {split} "
                    f"split, which so takes {held / total:.0%} of the source. {smaller} such "
                    "documents with `separator`, or drop them with `sample.max_tokens`."
                )


def drifted_holdouts(plan: Plan, sources: dict[str, SelectedSource], pinned: Pins) -> Iterator[str]:
    for split, wanted in plan.config.sample.holdout.tokens.items() if not plan.continued else ():
        for name, source in sources.items():
            held = source.fates[split]
            surplus = held.tokens - held.tokens / max(1, held.documents) * 2
            was_pinned = pinned.get(_key(plan, name, split), (0, 0))[0] == wanted
            is_near = wanted / 2 <= held.tokens and surplus <= 2 * wanted
            if was_pinned and held.tokens and not is_near:
                yield (
                    f"sources.{name} gives {held.tokens:,} {split} tokens, not {wanted:,}, at the "
                    "cut that is pinned. Asking for one token less cuts afresh, and may move "
                    "held-out texts into training"
                )
