"""The training set: what a run delivers, as splits of Megatron prefixes in one folder.

Without an order, every split is parts, which hold documents. With one, the train split is segments,
which hold rows. Readers ask for prefixes or datasets, and need not know which it is. Jobs that
never read tokens import this too, so numpy is loaded only by the methods that do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from tokenmill.base.files import Stored, read_record
from tokenmill.bundle.manifest import CONTENTS, SPLITS, Contents, Part
from tokenmill.bundle.order import Order, find_order

if TYPE_CHECKING:
    from tokenmill.bundle.blocks import Dataset
    from tokenmill.tokenizer.vocabulary import DataTokenizer


@dataclass(frozen=True)
class TrainingSet:
    folder: Path  # The prefixes are relative to this.
    splits: dict[str, list[Part]]
    order: Order | None

    @staticmethod
    def open(data: Path) -> "TrainingSet":
        """The set in a bundle's data folder, or in a staged copy."""
        return TrainingSet(data, read_record(data / CONTENTS, Contents).splits, find_order(data))

    @property
    def trained_splits(self) -> list[str]:
        """The splits without CEPE's retrieval corpus, which no trainer reads as documents."""
        return [split for split in SPLITS if split in self.splits]

    @property
    def has_masks(self) -> bool:
        return any(part.has_mask for parts in self.splits.values() for part in parts)

    @property
    def row_width(self) -> int | None:
        """The tokens in the first training row, or None if the set holds documents."""
        return self.order.phases[0].length + 1 if self.order else None

    def prefixes(self, split: str) -> list[Part]:
        """The runs of records that a split serves, in order. An order's `drop` is left out."""
        if not (self.order and split == "train"):
            return self.splits[split]
        segments, runs = self.order.segments, self.order.runs()
        return [Part("", segments[run.segment].prefix, run.rows, 0, 0, run.row) for run in runs]

    def datasets(self) -> Iterator["Dataset"]:
        """Every split's records in blocks: the one stream that all exports read."""
        from tokenmill.bundle.blocks import document_dataset, row_datasets

        for split in self.trained_splits:
            if self.order and split == "train":
                yield from row_datasets(self.folder, self.order)
            else:
                yield document_dataset(self.folder, split, self.splits[split])


@dataclass(frozen=True)
class MixedSet(TrainingSet):
    """A training set while its run is under way, with the mix and tokenizer that it was made by."""

    shares: dict[str, float]  # Every source, in order, with its share of training.
    weighted: bool  # Whether the user gave the shares. If not, they follow the sources' sizes.
    seed: int
    vocab_size: int
    tokenizer: "DataTokenizer"


class Conversion(Struct, kw_only=True):
    """The training set in one other format."""

    folder: str
    files: list[Stored] = []
    notices: list[str] = []
    ledger: dict[str, dict[str, int]] = {}  # Counts for each split.
    parts: dict[str, Part] = {}  # Where each split or source lies, if it makes Megatron prefixes.
