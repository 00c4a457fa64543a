"""The job behind the rule select_documents: give every document a fate, from sidecars alone."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tokenmill.config.model import Sample
from tokenmill.errors import TokenmillError, name_some
from tokenmill.files import Stored, checksum
from tokenmill.formats.fate_names import CODE, SPLIT_FATES, fate_codes
from tokenmill.formats.fates import Fates, new_fates
from tokenmill.plan.effects import effects_of
from tokenmill.plan.model import Plan
from tokenmill.plan.places import Places
from tokenmill.plan.records import Checked, SelectedSource, Selection, Step, Tally
from tokenmill.plan.staleness import Survey
from tokenmill.plan.work import reuse_or_build
from tokenmill.sample.budgets import apply_budget
from tokenmill.sample.continuing import honour_past
from tokenmill.sample.duplicates import drop_exact, drop_near
from tokenmill.sample.holdouts import hold_out_tokens, split_by_text
from tokenmill.sample.screen import fates_by_length
from tokenmill.sample.shares import assign_shares, count_epochs, unrepeated
from tokenmill.sources.lockfile import LOCK_FILE, LockFile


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


def _tally(fates: Fates, places: Places, name: str) -> dict[str, Tally]:
    documents, tokens = np.zeros((2, 256), np.int64)
    for first, columns in places.rows(name, "tokens"):
        found = fates.read(first, len(columns["tokens"]))
        documents += np.bincount(found, minlength=256)
        tokens += np.bincount(found, columns["tokens"], 256).astype(np.int64)
    codes = fate_codes(places.plan.config.sources[name].keep)
    return {fate: Tally(int(documents[code]), int(tokens[code])) for fate, code in codes.items()}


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


def _odd_values(plan: Plan, checked: Checked) -> Iterator[str]:
    for name, effects in effects_of(plan).items():
        for effect in effects:
            field, odd = effect.fate.removeprefix("keep:"), effect.witnesses.get("not comparable")
            if effect.lacking == checked.sources[name].documents:
                raise TokenmillError(
                    f"sources.{name}: no value of {field!r} can be compared with "
                    f"`{effect.setting}`. Give numbers a number, and dates as in 2024-06-01."
                )
            if effect.lacking:
                yield (
                    f"sources.{name}: {effect.lacking:,} documents have no {field!r} to compare, "
                    f"and are dropped{f' (one holds {odd.value!r})' if odd else ''}"
                )
            if effect.unmatched:
                seen = sorted(effect.values, key=lambda value: -sum(effect.values[value]))
                yield (
                    f"sources.{name}: no {field!r} is {name_some(map(repr, effect.unmatched))}. "
                    f"Its commonest values are {name_some(map(repr, seen), 4)}"
                )


def _mass_removals(plan: Plan, sources: dict[str, SelectedSource]) -> Iterator[str]:
    for name, source in sources.items() if plan.config.sample.dedup else ():
        removed = sum(source.fates[fate].documents for fate in ("duplicate", "near_duplicate"))
        others = (*SPLIT_FATES, "contaminated", "held_out_elsewhere", "held_out_earlier")
        if removed > (left := sum(source.fates[fate].documents for fate in others)):
            yield (
                f"sources.{name}: {removed:,} of {removed + left:,} documents are removed as "
                "duplicates, which is more than half. Look at them in the report"
            )


def _drifted_holdouts(settings: Sample, sources: dict[str, SelectedSource]) -> Iterator[str]:
    for split, wanted in settings.holdout.tokens.items():
        for name, source in sources.items():
            tally = source.fates[split]
            surplus = tally.tokens - tally.tokens / max(1, tally.documents) * 2
            if tally.tokens and not (wanted / 2 <= tally.tokens and surplus <= 2 * wanted):
                yield (
                    f"sources.{name} gives {tally.tokens:,} {split} tokens, not {wanted:,}. If its "
                    f"files have changed, delete its cut from {LOCK_FILE} to cut afresh"
                )


def choose(plan: Plan, checked: Checked) -> Selection:
    settings, places = plan.config.sample, Places(plan, checked)
    result = Selection(vocab_size=checked.vocab_size, budget=None, sources={})
    result.notices += _odd_values(plan, checked)
    with new_fates(plan.paths.fates, places.documents) as fates:
        _first_fates(fates, places)
        if settings.dedup:
            drop_exact(fates, places)
        if settings.near:
            matches, result.clusters = drop_near(fates, places)
            result.files.append(matches)
        else:
            plan.paths.near_duplicates.unlink(missing_ok=True)
        result.cuts = hold_out_tokens(fates, places)
        if plan.continued:
            result.files.append(honour_past(fates, places))
        _drop_contaminated(fates, places)
        sources = result.sources = {
            name: SelectedSource(places.first_of(source.shards), _tally(fates, places, name))
            for name, source in plan.sources.items()
        }
        result.notices += [*_mass_removals(plan, sources), *_empty_splits(plan, sources)]
        if plan.continued is None:
            result.notices += _drifted_holdouts(settings, sources)
        result.budget = assign_shares(plan, sources)
        for name, source in sources.items():
            _cut_to_budget(fates, places, name, source)
        if plan.order is None:
            count_epochs(plan, sources)
    if result.cuts:
        (lock := LockFile()).pin_holdouts(result.cuts)
        lock.save()
    result.notices += unrepeated(plan, sources)
    result.notices += dict.fromkeys(t for s in plan.read_all("overlap", Step) for t in s.notices)
    result.files.insert(0, Stored.of(plan.paths.fates, checksum(plan.paths.fates)))
    return result


def select(plan: Plan) -> Selection:
    pins = LockFile().pins.holdouts if plan.config.sample.holdout.tokens else None
    content = plan.steps["select"], Survey(plan).made_from("select"), pins
    return reuse_or_build(
        plan, "select", Selection, content, lambda: choose(plan, plan.read("check", Checked))
    )
