"""The building blocks of the config: a base class for its sections, and its kinds of numbers."""

from typing import Annotated, Any

from msgspec import Meta, Struct

AMOUNT = "A number, with a unit if you like: 2B tokens, 256MiB."
Size = Annotated[int, Meta(ge=1, extra={"units": "bytes"}, description=AMOUNT)]
Count = Annotated[int, Meta(ge=0, extra={"units": "count"}, description=AMOUNT)]
Positive = Annotated[int, Meta(ge=1, extra={"units": "count"}, description=AMOUNT)]
Fraction = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(gt=0, lt=1e30)]
NAME_PATTERN = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
Value = str | int | float | bool


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


class Section(Struct, kw_only=True):
    """config/load.py refuses unknown keys in a user's file. A stored plan may hold them."""
