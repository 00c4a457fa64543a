"""The job behind the rule select_documents: give every document a fate, from sidecars alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.base.errors import Problems, TokenmillError
from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.places import Places
from tokenmill.curate import verdicts
from tokenmill.curate.continuing import honour_past
from tokenmill.curate.duplicates import drop_exact, drop_near
from tokenmill.curate.screen import fates_by_length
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
    split_by_text,
    store_pins,
)
from tokenmill.sample.shares import assign_shares, count_epochs, unrepeated
from tokenmill.sample.twice import drawn_twice
from tokenmill.steps.effects import effects_of
from tokenmill.steps.records import Checked, SelectedSource, Selection, Tally
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.staleness import Survey


def _first_fates(fates: Fates, places: Places) -> None:
    settings = places.plan.config.sample
    for name in places.plan.sources:
        for first, rows in places.rows(name, "hash", "tokens"):
            drops = fates_by_length(rows["tokens"], settings)
            fates.write(
                first, np.where(drops, drops, split_by_text(rows["hash"], settings.holdout))
            )
    for shard, drops in places.screened():
        first = places.of_shard[shard].start
        fates.write(first, np.where(drops, drops, fates.read(first, len(drops))))


def _drop_contaminated(fates: Fates, places: Places) -> None:
    plan = places.plan
    for step in plan.named("overlap"):
        found = np.load(plan.read(step, Step).files[0].path, allow_pickle=False)
        if len(found := found + places.first_of(plan.batches[step.partition("/")[2]])):
            fates.set(found[fates.get(found) == CODE["train"]], CODE["contaminated"])


def _cut_to_budget(fates: Fates, places: Places, name: str, source: SelectedSource) -> None:
    train = source.fates["train"]
    if source.wanted_tokens is not None and source.wanted_tokens < train.tokens:
        rows = partial(places.rows, name, "tokens", "rank")
        over = source.fates["over_budget"] = apply_budget(fates, rows, source.wanted_tokens)
        source.fates["train"] = Tally(train.documents - over.documents, train.tokens - over.tokens)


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


def choose(plan: Plan, checked: Checked, pins: Pins) -> Selection:
    settings, places = plan.config.sample, Places(plan, checked)
    result, effects = (
        Selection(vocab_size=checked.vocab_size, budget=None, sources={}),
        effects_of(plan),
    )
    refusals = *verdicts.misapplied(plan, effects), *verdicts.overfiltered(plan, effects, checked)
    Problems(refusals).raise_any(TokenmillError)
    with new_fates(plan.paths.fates, places.documents) as fates:
        _first_fates(fates, places)
        if settings.dedup:
            drop_exact(fates, places)
        if settings.near:
            matches, result.clusters = drop_near(fates, places)
            result.files.append(matches)
        else:
            plan.paths.near_duplicates.unlink(missing_ok=True)
        result.cuts = hold_out_tokens(fates, places, pins)
        if plan.continued:
            result.files.append(honour_past(fates, places))
        _drop_contaminated(fates, places)
        sources = result.sources = {
            name: SelectedSource(places.first_of(source.shards), tally(fates, places, name))
            for name, source in plan.sources.items()
        }
        problems = Problems(verdicts.emptied(effects, sources))
        Problems([*problems, *oversized_holdouts(fates, places, sources)]).raise_any(TokenmillError)
        result.notices += [*verdicts.notices(plan, effects, sources), *_empty_splits(plan, sources)]
        result.notices += drifted_holdouts(plan, sources, pins)
        result.budget = assign_shares(plan, sources)
        for name, source in sources.items():
            _cut_to_budget(fates, places, name, source)
        if plan.order is None:
            count_epochs(plan, sources)
        Problems(drawn_twice(fates, places, sources)).raise_any(TokenmillError)
    result.notices += unrepeated(plan, sources)
    result.notices += dict.fromkeys(t for s in plan.read_all("overlap", Step) for t in s.notices)
    result.files.insert(0, Stored.of(plan.paths.fates, checksum(plan.paths.fates)))
    return result


def select(plan: Plan) -> Selection:
    pins = read_pins(plan)
    content, checked = (
        (plan.steps["select"], Survey(plan).made_from("select"), pins),
        plan.read("check", Checked),
    )
    result = reuse_or_build(plan, "select", Selection, content, lambda: choose(plan, checked, pins))
    store_pins(plan, result.cuts)
    return result
