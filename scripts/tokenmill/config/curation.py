"""The settings that decide which documents are kept: `keep`, `filters`, `annotate` and `dedup`."""

import re
from typing import Annotated

from msgspec import Meta, field

from tokenmill.base.errors import about, require, suggest
from tokenmill.base.sections import Section, Value, listed
from tokenmill.base.units import COUNT_UNITS, parse_amount
from tokenmill.config.filters import FILTERS, Criterion
from tokenmill.readers.where import NUMBER

MOST_CONDITIONS = 200  # Each needs a fate of its own, and a fate is one byte.
FUNCTION = re.compile(r"(?P<module>\w+(\.\w+)*):(?P<name>\w+)(@(?P<version>.+))?")
COMPARISON = re.compile(r"\s*(?P<sign>[<>]=?|[≤≥])\s*(?P<limit>[-+]?[\d.]+)\s*")
LIST_FILE = re.compile(r".+\.(txt|lst|list|csv|tsv|jsonl?|ya?ml)", re.IGNORECASE)
# Decimal commas, and dates that start with a day or a month, or do not pad their numbers.
MISORDERED = re.compile(
    r"[-+]?\d+,\d|\d\d?[-./]\d\d?[-./]\d\d|\d{4}[-./](\d\b|\d\d[-./]\d\b)"
    r"|(\d\d?\.? )?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.? \d",
    re.IGNORECASE,
)
Thresholds = dict[str, dict[str, float | None] | None]
Filters = list[str | Thresholds] | Thresholds | str


class Condition(Section, kw_only=True, omit_defaults=True):
    min: float | str | None = None
    max: float | str | None = None
    among: list[Value] | Value | None = field(default=None, name="in")
    not_in: list[Value] | Value | None = None

    def __post_init__(self) -> None:
        # Snakemake's --config gives numbers as text, and so does YAML for 1e-3.
        for bound in "min", "max":
            if isinstance(limit := getattr(self, bound), str) and NUMBER.fullmatch(limit):
                setattr(self, bound, float(limit))
            elif isinstance(limit, str) and (amount := parse_amount(limit, COUNT_UNITS)):
                setattr(self, bound, float(amount))


class NearDuplicates(Section, kw_only=True):
    similarity: Annotated[float, Meta(ge=0.5, le=1)] = 0.8


def _thresholds(filters: Filters) -> Thresholds:
    entries = ({entry: None} if isinstance(entry, str) else entry for entry in listed(filters))
    return {name: changed for entry in entries for name, changed in entry.items()}


def at_defaults(filters: Filters) -> list[str]:
    """The filters for which the config states no threshold."""
    return [name for name, changed in _thresholds(filters).items() if not changed]


def filter_limits(filters: Filters) -> list[tuple[str, Criterion, float]]:
    """Each criterion that is on, with its filter's name and its limit, in the order of trying."""
    return [
        (name, criterion, limit)
        for name, changed in _thresholds(filters).items()
        for criterion in FILTERS[name]
        if (limit := (changed or {}).get(criterion.setting, criterion.default)) is not None
    ]


def names_function(name: str) -> bool:
    """Whether `name` is MODULE:FUNCTION, and not the likely mistake FILE.py:FUNCTION."""
    return bool(FUNCTION.fullmatch(name)) and ".py:" not in name


def _check_condition(condition: Condition) -> None:
    low, high = condition.min, condition.max
    require(condition != Condition(), "it needs one of min, max, in and not_in.")
    require(condition.among != [], "`in` is empty, so nothing would be kept. List some values.")
    require(low == low and high == high, "a limit is NaN. Give a number.")
    for limit in (limit for limit in (low, high) if isinstance(limit, str)):
        require(
            not MISORDERED.match(limit),
            f"{limit!r} would be compared letter by letter. Write a number as in 0.5, and a date "
            "as in 2024-06-01.",
        )
    for key, choices in ("in", condition.among), ("not_in", condition.not_in):
        require(
            not (isinstance(choices, str) and LIST_FILE.fullmatch(choices)),
            f"`{key}` takes values, and would not read {choices} as a file. List the values here, "
            f"or if that is the one value, write `{key}: [{choices}]`.",
        )
    if low is not None and high is not None:
        require(type(low) is type(high), "min and max must both be numbers, or both text.")
        require(sorted([low, high])[0] == low, "min is above max. Swap them.")


def check_curation(keep: dict[str, Condition], filters: Filters, annotate: list[str]) -> None:
    require(len(keep) <= MOST_CONDITIONS, f"`keep` may name at most {MOST_CONDITIONS} fields.")
    for name, condition in keep.items():
        with about(f"keep.{name}"):
            _check_condition(condition)
    for name, changed in _thresholds(filters).items():
        require(name in FILTERS, f"there is no filter {name!r}. {suggest(name, FILTERS)}")
        known = [criterion.setting for criterion in FILTERS[name]]
        for setting, limit in (changed or {}).items():
            remedy = suggest(setting, known)
            require(setting in known, f"filters.{name} has no threshold {setting!r}. {remedy}")
            require(limit == limit, f"filters.{name}.{setting} is NaN. Give a number, or null.")
    for name in annotate:
        require(
            name == "language" or name in FILTERS or names_function(name),
            f"annotate: {name!r} is neither `language`, nor a filter, nor MODULE:FUNCTION. For "
            'scores.py, write such as "scores:toxicity".',
        )


def comparisons_in(where: dict[str, Value | list[Value]]) -> list[str]:
    """Advice for each value of `where` that looks like a comparison, which it cannot make."""
    found = ((k, COMPARISON.fullmatch(str(v))) for k, some in where.items() for v in listed(some))
    return [
        f"`where` takes {match[0]!r} as that very text. To compare numbers, write `keep: "
        f"{{{key}: {{{'max' if match['sign'][0] in '<≤' else 'min'}: {match['limit']}}}}}`"
        for key, match in found
        if match
    ]
