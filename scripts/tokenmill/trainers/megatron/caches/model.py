"""Describe a cache: what the trainer calls its files, and the recipe for the arrays in them.

A recipe does not depend on how the data's path is spelled, but names and descriptions do.
"""

import hashlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.bundle.order import Order
    from tokenmill.formats.indexed import Indexed

HASH = "{hash}"
LONG_SENTENCE = 512  # BERT passes over a document that has a longer sentence.


@dataclass(frozen=True)
class GptRecipe:
    data: "Indexed"
    start: int
    stop: int
    tokens: int
    target: int | None
    length: int
    seed: int
    wide: bool
    exact_epochs: int = 0  # With 0, the target decides the epochs.

    @property
    def epochs(self) -> int:
        needed = (self.target or 0) * self.length + 1
        return self.exact_epochs or -(-needed // self.tokens)

    def samples_in(self, epochs: int) -> int:
        return (epochs * self.tokens - 1) // self.length

    @property
    def samples(self) -> int:
        return self.samples_in(self.epochs)

    @property
    def separate_last_epoch(self) -> bool:
        if self.epochs == 1 or self.target is None:
            return False
        return self.target - self.samples_in(self.epochs - 1) < int(0.8 * self.samples_in(1))


@dataclass(frozen=True)
class SegmentRecipe(GptRecipe):
    """A segment of an order. See arrays/ordered.py."""

    alone: "Order | None" = None  # It is set if no blend leads to the segment.

    @property
    def samples(self) -> int:
        return 2 * self.data.documents


@dataclass(frozen=True)
class MaskedRecipe:
    data: "Indexed"
    start: int
    stop: int
    target: int
    length: int
    short_probability: float
    seed: int
    least_sentences: int
    exact_epochs: int = 0  # With 0, the target decides the epochs.


@dataclass(frozen=True)
class BlendRecipe:
    parts: list["Cache"]
    weights: list[float]
    size: int
    dtype: str
    exhaustive: bool = False  # If set, the blend takes every sample of every part once.
    order: "Order | None" = None  # If set, it says which part gives each sample.


@dataclass(frozen=True)
class Cache:
    split: str
    recipe: GptRecipe | MaskedRecipe | BlendRecipe
    folder: str | None  # This is None if the trainer keeps the cache in memory only.
    arrays: list[str]  # The files' names, in which {hash} stands for the description's hash.
    description: str | None = None
    description_name: str | None = None
    prefix: str = ""
    phase: int = 0
    # The trainer looks in these folders before it looks in `folder`.
    looked_at_first: list[str] = field(default_factory=list)

    def named(self, template: str) -> str:
        return fill_name(template, self.description)


def fill_name(template: str, description: str | None) -> str:
    if description is None:
        return template
    text = description.encode(errors="surrogateescape")
    return template.replace(HASH, hashlib.md5(text, usedforsecurity=False).hexdigest())
