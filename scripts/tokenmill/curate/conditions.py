"""Judge documents by one threshold: a criterion of a filter, or an entry of `keep`."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.base.errors import name_some
from tokenmill.base.sections import listed
from tokenmill.config.curation import Condition, filter_limits
from tokenmill.config.filters import Criterion
from tokenmill.config.model import Source
from tokenmill.formats.attributes import Values, read_integers, read_values
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import read_sidecar
from tokenmill.readers.where import LARGEST_FLOAT32, as_text, wanted
from tokenmill.steps.attributes import ShardColumns

FEW_CHOICES = 20
DATE = re.compile(r"\d{4}-\d\d(?!\d)(?!-\d\b)")
DIGITS = str.maketrans("123456789", "0" * 9)
NO_VALUE = {"na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-"}  # As tables spell it.


class Verdicts(NamedTuple):
    passed: Array
    lacking: Array  # These fail for having no value that the condition can compare.
    odd: Array  # Of those, the ones that do have a value.


def within(numbers: Array, limit: float, bound: str) -> Array:
    within: Array = numbers >= limit if bound == "min" else numbers <= limit
    # A float32 column holds 0.7 as 0.699999988, which must still meet `min: 0.7`.
    if abs(limit) < LARGEST_FLOAT32 and not limit.is_integer():
        within |= numbers == float(np.float32(limit))
    return within


def _text_within(value: object, limit: str, bound: str) -> bool:
    if not isinstance(value, str):
        return False
    if DATE.match(limit):  # A day includes all its hours, and a space may stand for the T.
        value, limit = (text.replace(" ", "T")[: len(limit)] for text in (value, limit))
    return value >= limit if bound == "min" else value <= limit


def _is_comparable(value: object, limit: str) -> bool:
    """Text is in the order of its numbers only if those stand at the same places."""
    if not isinstance(value, str) or DATE.match(limit):
        return isinstance(value, str) and bool(DATE.match(value))
    value, limit = (text[: len(limit)].translate(DIGITS) for text in (value, limit))
    return "0" not in limit or re.sub(r"[^\W\d]", "x", value) == re.sub(r"[^\W\d]", "x", limit)


def is_among(values: Values, choices: object) -> Array:
    accepted, (stored, places) = wanted(*map(as_text, listed(choices))), values.distinct
    numbers = np.isin(values.numbers, [*map(float, accepted.numbers), *accepted.floats])
    is_plain = np.array([value is None for value in stored])[places]
    trimmed = (value.strip() if isinstance(value, str) else value for value in stored)
    others = np.array([v is not None and accepted.accepts(v, is_cell=True) for v in trimmed])
    return np.where(is_plain, numbers, others[places])


def only_excludes(condition: Condition) -> bool:
    return condition == Condition(not_in=condition.not_in)


def judge(condition: Condition, values: Values) -> Verdicts:
    comparable = values.present()
    if only_excludes(condition):  # No value is none of those that are listed.
        comparable = np.ones_like(comparable)
    passed = comparable.copy()
    for bound, limit in ("min", condition.min), ("max", condition.max):
        if isinstance(limit, str):  # Dates such as 2024-06-01 compare rightly as text.
            stored, places = values.distinct
            comparable &= np.array([_is_comparable(value, limit) for value in stored])[places]
            passed &= np.array([_text_within(value, limit, bound) for value in stored])[places]
        elif limit is not None:
            comparable &= ~np.isnan(values.numbers)
            passed &= within(values.numbers, limit, bound)
    if condition.among is not None:
        passed &= is_among(values, condition.among)
    if condition.not_in is not None:
        passed &= ~is_among(values, condition.not_in)
    odd = ~comparable & values.present()
    if odd.any():
        stored, places = values.distinct
        has_value = [v is None or str(v).strip().lower() not in NO_VALUE for v in stored]
        odd &= np.array(has_value)[places]
    return Verdicts(passed & comparable, ~comparable, odd)


@dataclass(frozen=True)
class Threshold:
    fate: str
    setting: str  # As the report shows it.
    limits: list[float]
    read: Callable[[ShardColumns], Iterator[Values]]
    judge: Callable[[Values], Verdicts]
    choices: list[str] = field(default_factory=list)  # The values that it lists, if they are few.


def _measures(criterion: Criterion, shard: ShardColumns) -> Iterator[Values]:
    for counts in read_integers(Path(shard.stored("quality").path), criterion.needs, "uint32"):
        yield Values(criterion.measure(counts))


def _judge_criterion(criterion: Criterion, limit: float, values: Values) -> Verdicts:
    passed = values.numbers >= limit if criterion.bound == "min" else values.numbers <= limit
    return Verdicts(passed, np.zeros_like(passed), np.zeros_like(passed))


def _lengths(shard: Path) -> Iterator[Values]:
    for rows in read_sidecar(sidecar_path(shard), ["tokens"]):
        yield Values(rows["tokens"].astype(np.float64))


def column_of(name: str, shard: ShardColumns) -> Iterator[Values]:
    if name == "tokens":
        return _lengths(shard.path)
    return read_values(Path(shard.columns[name].path), name)


def describe(condition: Condition) -> str:
    texts = []
    for key, limit in ("min", condition.min), ("max", condition.max):
        if limit is not None:
            texts.append(f"{key}: {limit:g}" if isinstance(limit, float) else f"{key}: {limit}")
    for key, choices in ("in", condition.among), ("not_in", condition.not_in):
        if choices is not None:
            texts.append(f"{key}: {name_some(map(as_text, listed(choices)))}")
    return "; ".join(texts)


def _few_choices(condition: Condition) -> list[str]:
    """A long list, such as one of blocked sites, is not expected to match in full."""
    choices = [*listed(condition.among), *listed(condition.not_in)]
    return list(map(as_text, choices)) if len(choices) <= FEW_CHOICES else []


def thresholds_of(source: Source) -> list[Threshold]:
    """In the order in which they are tried. The first that fails is a document's reason."""
    criteria = [
        Threshold(
            name,
            f"{criterion.setting}: {limit:g} ({criterion.meaning})",
            [limit],
            partial(_measures, criterion),
            partial(_judge_criterion, criterion, limit),
        )
        for name, criterion, limit in filter_limits(source.filters)
    ]
    return criteria + [
        Threshold(
            f"keep:{name}",
            describe(condition),
            [limit for limit in (condition.min, condition.max) if isinstance(limit, float)],
            partial(column_of, name),
            partial(judge, condition),
            _few_choices(condition),
        )
        for name, condition in source.keep.items()
    ]
