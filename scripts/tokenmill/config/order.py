"""The settings under `order`: the phases of a run, and how it goes on from an earlier one."""

from typing import Annotated, Literal

from msgspec import Meta

from tokenmill.base.sections import NAME_PATTERN, Count, Positive, Section

Packing = Literal["concat", "best-fit"]


class PhaseSettings(Section, kw_only=True):
    tokens: Positive
    name: Annotated[str, Meta(pattern=NAME_PATTERN)] | None = None
    mix: dict[str, Annotated[float, Meta(ge=0, lt=1e30)]] | None = None
    length: Positive | None = None
    packing: Packing | None = None


class DroppedRange(Section, kw_only=True):
    samples: Annotated[list[Count], Meta(min_length=2, max_length=2)]


class ContinueFrom(Section, kw_only=True):
    bundle: str
    samples: Count


class OrderSettings(Section, kw_only=True):
    phases: Annotated[list[PhaseSettings], Meta(min_length=1)]
    length: Positive | None = None
    packing: Packing = "concat"
    drop: list[DroppedRange] = []
    continue_from: ContinueFrom | None = None
