"""Look at what the thresholds did to each source, and refuse what cannot have been meant."""

import json
import os
from collections.abc import Iterator

from tokenmill.base.errors import name_some
from tokenmill.config.curation import at_defaults
from tokenmill.formats.fate_names import SPLIT_FATES
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Checked, Effect, SelectedSource, Tally

MOST_AT_DEFAULTS = 0.9
COPIES = ("duplicate", "near_duplicate")
PLACED = (*SPLIT_FATES, "held_out_elsewhere", "held_out_earlier")
Effects = dict[str, list[Effect]]
Sources = dict[str, SelectedSource]


def _each(effects: Effects) -> Iterator[tuple[str, str, Effect]]:
    """Each threshold's effect, after the start of a message about it, and its field."""
    for name, some in effects.items():
        yield from ((f"sources.{name}:", each.fate.removeprefix("keep:"), each) for each in some)


def misapplied(plan: Plan, effects: Effects) -> Iterator[str]:
    for lead, field, effect in _each(effects):
        if odd := effect.witnesses.get("not comparable"):
            yield (
                f"{lead} {field!r} holds values that cannot be compared with `{effect.setting}`, "
                f"such as {odd.value!r} in {plan.shards[odd.shard].files[0].path}. Numbers must be "
                "written as in 0.5, and dates as in 2024-06-01, in the data and in `keep` alike."
            )
        if paths := effect.files_without:
            yield (
                f"{lead} no record of {name_some(paths)} has a value for {field!r}, so `keep` "
                f"cannot judge them. Add {json.dumps(paths, ensure_ascii=False)} to `skip`, and "
                "give them a source of their own."
            )
        seen = {value.casefold(): value for value in effect.values}
        for value in effect.unmatched:
            if (near := seen.get(value.casefold(), value)) != value:
                yield f"{lead} no {field!r} is {value!r}, but some are {near!r}. Write it that way."
            elif os.path.isfile(value):
                yield f"{lead} `keep` does not read {value} as a file. List its values there."


def describe_fates(fates: dict[str, Tally]) -> str:
    return ", ".join(
        f"{fate} ({each.documents:,})" for fate, each in fates.items() if each.documents
    )


def no_document_left(name: str, source: SelectedSource) -> str:
    remedy = "Loosen the filters or the holdout"
    if any(source.fates[fate].documents for fate in COPIES):
        remedy = "Of duplicates, the earliest source keeps its own, so list this one first"
    return (
        f"sources.{name} has no document left for training: they went to "
        f"{describe_fates(source.fates)}. {remedy}, or remove the source."
    )


def overfiltered(plan: Plan, effects: Effects, checked: Checked) -> Iterator[str]:
    for name, source in checked.sources.items():
        usual = at_defaults(plan.config.sources[name].filters)
        criteria = [effect for effect in effects.get(name, []) if effect.fate in usual]
        removed, total = sum(effect.removed for effect in criteria), source.documents
        if criteria and removed >= MOST_AT_DEFAULTS * total:
            worst = max(criteria, key=lambda effect: effect.removed)
            setting = f"{worst.fate}: {{{worst.setting.partition(' (')[0]}}}"
            yield (
                f"sources.{name}: at their defaults, which suit English web pages, its filters "
                f"remove {removed:,} of {total:,} documents; {worst.fate} removes "
                f"{worst.removed:,} by `{worst.setting}`. Remove that filter, or state the "
                f"threshold that you mean, as in `{setting}`."
            )


def emptied(effects: Effects, sources: Sources) -> Iterator[str]:
    for name, source in sources.items():
        if not any(source.fates[fate].documents for fate in PLACED):
            unmatched = (text for lead, text in _unmatched(effects) if lead == f"sources.{name}:")
            yield " ".join(
                [no_document_left(name, source), *(f"{t[0].upper()}{t[1:]}." for t in unmatched)]
            )


def _unmatched(effects: Effects) -> Iterator[tuple[str, str]]:
    for lead, field, effect in _each(effects):
        if effect.unmatched:
            seen = sorted(effect.values, key=lambda value: -sum(effect.values[value]))
            commonest = f"Its commonest values are {name_some(map(repr, seen), 4)}"
            yield lead, f"no {field!r} is {name_some(map(repr, effect.unmatched))}. {commonest}"


def notices(plan: Plan, effects: Effects, sources: Sources) -> Iterator[str]:
    for lead, field, effect in _each(effects):
        if effect.lacking:
            yield f"{lead} {effect.lacking:,} documents have no {field!r} and are dropped"
    yield from map(" ".join, _unmatched(effects))
    for name, source in sources.items() if plan.config.sample.dedup else ():
        removed = sum(source.fates[fate].documents for fate in COPIES)
        if removed > (left := sum(source.fates[f].documents for f in (*PLACED, "contaminated"))):
            yield (
                f"sources.{name}: {removed:,} of {removed + left:,} documents are removed as "
                "duplicates, which is more than half. Look at them in the report"
            )
