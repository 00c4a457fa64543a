"""The job behind the rule select_documents: give every document a fate, from sidecars alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.base.errors import Problems, TokenmillError
from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.documents import Corpus
from tokenmill.curate import verdicts
from tokenmill.curate.block import drop_blocked
from tokenmill.curate.continuing import first_epochs_of, honour_past
from tokenmill.curate.exact import drop_exact
from tokenmill.curate.near.drop import drop_near
from tokenmill.curate.screen import first_drops
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates, new_fates
from tokenmill.plan.model import Plan, Step
from tokenmill.sample.budgets import apply_budget, tally
from tokenmill.sample.holdouts import (
    Pins,
    drifted_holdouts,
    hold_out_tokens,
    oversized_holdouts,
    read_pins,
    spare_edited_copies,
    split_by_text,
    store_held_hashes,
    store_pins,
)
from tokenmill.sample.shares import assign_shares, count_epochs, unrepeated
from tokenmill.sample.twice import drawn_twice
from tokenmill.steps.effects import effects_of
from tokenmill.steps.records import SelectedSource, Selection, Tally
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.staleness import Survey

EXAMPLES, LENGTH_BITS = 2, 33
FATES_SHOWN = ("train", "too_short", "too_long", "duplicate", "near_duplicate", "contaminated")


def _first_fates(fates: Fates, corpus: Corpus) -> None:
    settings = corpus.plan.config.sample
    for name in corpus.plan.sources:
        for first, rows in corpus.columns(name, "hash", "tokens"):
            drops = first_drops(corpus, first, rows["tokens"])
            splits = split_by_text(rows["hash"], settings.holdout)
            fates.write(first, np.where(drops, drops, splits))


def _drop_contaminated(fates: Fates, corpus: Corpus) -> None:
    for shards, found in corpus.batch_results("overlap"):
        if len(found := found + shards[0].places.start):
            fates.set(found[fates.get(found) == CODE["train"]], CODE["contaminated"])


def _cut_to_budget(fates: Fates, corpus: Corpus, name: str, source: SelectedSource) -> None:
    train = source.fates["train"]
    if source.wanted_tokens is not None and source.wanted_tokens < train.tokens:
        rows = partial(corpus.columns, name, "tokens", "rank")
        over = source.fates["over_budget"] = apply_budget(fates, rows, source.wanted_tokens)
        source.fates["train"] = Tally(train.documents - over.documents, train.tokens - over.tokens)


def _examples(fates: Fates, places: range, source: SelectedSource) -> dict[str, list[int]]:
    found = {}
    for fate in FATES_SHOWN:
        if count := source.fates[fate].documents:
            numbers = sorted({count * (2 * n + 1) // (2 * EXAMPLES) for n in range(EXAMPLES)})
            found[fate] = [fates.find(CODE[fate], n, places.start, places.stop) for n in numbers]
    return found


def _lengths(fates: Fates, corpus: Corpus, name: str) -> list[tuple[int, int]]:
    sums = np.zeros(2 * LENGTH_BITS)
    for first, rows in corpus.columns(name, "tokens"):
        is_other = fates.read(first, len(tokens := rows["tokens"])).clip(max=1)
        sums += np.bincount(2 * np.frexp(tokens)[1] + is_other, tokens, len(sums))
    return [(int(train), int(other)) for train, other in sums.reshape(-1, 2)]


def _empty_splits(plan: Plan, sources: dict[str, SelectedSource]) -> Iterator[str]:
    settings, kept = plan.config.sample, plan.continued.splits if plan.continued else {}
    total = sum(tally.documents for source in sources.values() for tally in source.fates.values())
    for split in SPLIT_FATES:
        if split == "train" or split in settings.holdout.splits - kept.keys():
            empty = [name for name, source in sources.items() if not source.fates[split].documents]
            if len(empty) == len(sources) and (share := settings.holdout.fractions.get(split)):
                raise TokenmillError(
                    f"the {split} split is empty: `sample.holdout.{split}` is {share:g} of only "
                    f"{total:,} documents. Raise it to about {min(0.3, 10 / total):.2g}, or "
                    "set it to 0."
                )
            for name in empty:
                yield f"sources.{name} has no {split} document, and is left out of it"


def choose(plan: Plan, pins: Pins) -> Selection:
    settings, corpus, effects = plan.config.sample, Corpus(plan), effects_of(plan)
    checked = corpus.checked
    result = Selection(vocab_size=checked.vocab_size, budget=None, sources={})
    refusals = *verdicts.misapplied(plan, effects), *verdicts.overfiltered(plan, effects, checked)
    Problems(refusals).raise_any(TokenmillError)
    with new_fates(plan.paths.fates, corpus.documents) as fates:
        _first_fates(fates, corpus)
        if settings.dedup:
            drop_exact(fates, corpus)
        if settings.near:
            matches, result.clusters = drop_near(fates, corpus)
            result.files += matches
        else:
            plan.paths.near_duplicates.unlink(missing_ok=True)
        result.cuts = hold_out_tokens(fates, corpus, pins)
        if plan.continued:
            result.files.append(honour_past(fates, corpus))
        spare_edited_copies(fates, corpus, result.cuts)
        if plan.block_lists:
            result.takedown = drop_blocked(fates, corpus)
        _drop_contaminated(fates, corpus)
        sources = result.sources = {
            name: SelectedSource(corpus.places(name).start, tally(fates, corpus, name))
            for name in plan.sources
        }
        problems = Problems(verdicts.emptied(effects, sources))
        Problems([*problems, *oversized_holdouts(fates, corpus, sources)]).raise_any(TokenmillError)
        result.notices += [*verdicts.notices(plan, effects, sources), *_empty_splits(plan, sources)]
        result.notices += drifted_holdouts(plan, sources, pins)
        result.budget = assign_shares(plan, sources)
        for name, source in sources.items():
            _cut_to_budget(fates, corpus, name, source)
            source.lengths = _lengths(fates, corpus, name)
            source.examples = _examples(fates, corpus.places(name), source)
        if plan.order is None:
            count_epochs(plan, sources)
        else:
            result.files += [store_held_hashes(fates, corpus, *each) for each in sources.items()]
        for name, source in sources.items() if plan.continued else ():
            (source.first_epoch,) = first_epochs_of(fates, corpus, name, None, None)
        Problems(drawn_twice(fates, corpus, sources)).raise_any(TokenmillError)
    result.notices += unrepeated(plan, sources)
    result.notices += dict.fromkeys(t for s in plan.read_all("overlap", Step) for t in s.notices)
    result.files.insert(0, Stored.of(plan.paths.fates, checksum(plan.paths.fates)))
    return result


def select(plan: Plan) -> Selection:
    pins = read_pins(plan)
    content = plan.steps["select"], Survey(plan).made_from("select"), pins
    result = reuse_or_build(plan, "select", Selection, content, lambda: choose(plan, pins))
    store_pins(plan, result.cuts)
    return result
