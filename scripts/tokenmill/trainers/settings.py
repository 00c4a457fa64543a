"""The settings of one entry under `trainers` in the config."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from tokenmill.base.sections import Count, Positive, Section, Value
from tokenmill.trainers import BACKENDS


class WindowCounts(Section, kw_only=True):
    train: Count = 0
    test: Count = 0
    retrieval: Count = 0


class TrainerSettings(Section, kw_only=True):
    kind: Annotated[str, Meta(extra_json_schema={"enum": list(BACKENDS)})]
    # For Megatron.
    version: str | None = None
    args: str | list[Value] = ""
    description: str | dict[str, Any] | None = None
    tokenizer_object: str | dict[str, Any] | None = None
    # For CEPE.
    mode: Literal["concat", "ab"] = "concat"
    previous: Positive = 4096
    decoder: Positive = 4096
    passage: Positive = 512
    counts: WindowCounts = field(default_factory=WindowCounts)
