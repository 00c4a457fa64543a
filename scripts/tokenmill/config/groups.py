"""The settings that split a source into groups, and the patterns that name them.

A group's name is its source and its values, as in web/science/2. A pattern names all the groups
under it, and * stands for one part.
"""

from typing import Annotated

from msgspec import Meta

from tokenmill.base.sections import Section

MOST_GROUPS = 10_000
NO_VALUE = "(none)"
CLUSTER_SIZE = "cluster_size"  # With `dedup: near`, this column is computed.


class Grouping(Section, kw_only=True, omit_defaults=True):
    edges: Annotated[list[float], Meta(min_length=1, max_length=1000)] | None = None
    quantiles: Annotated[int, Meta(ge=2, le=1000)] | None = None

    @property
    def buckets(self) -> int | None:
        """None if each value is a group."""
        return len(self.edges) + 1 if self.edges else self.quantiles


def source_in(pattern: str) -> str:
    return pattern.partition("/")[0]


def names_group(pattern: str, group: str) -> bool:
    pairs = zip(pattern.split("/"), group.split("/"), strict=False)
    return pattern.count("/") <= group.count("/") and all(a in ("*", b) for a, b in pairs)


def too_many_values(column: str) -> str:
    return (
        f"group_by.{column} makes over {MOST_GROUPS:,} groups, which is the limit. For numbers, "
        f"write `{column}: {{quantiles: 10}}` or give `edges`. For others, make a coarser column."
    )
