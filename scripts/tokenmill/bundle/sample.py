"""The exported sample as other formats are made from it, and what making one gives back."""

from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from tokenmill.base.files import Stored
from tokenmill.bundle.manifest import SPLITS, Part
from tokenmill.bundle.order import Order
from tokenmill.tokenizer.vocabulary import DataTokenizer


@dataclass(frozen=True)
class ExportedSample:
    folder: Path  # The parts' prefixes are relative to this.
    splits: dict[str, list[Part]]
    shares: dict[str, float]  # Every source, in order, with its share of training.
    weighted: bool  # Whether the user gave the shares. If not, they follow the sources' sizes.
    seed: int
    vocab_size: int
    tokenizer: DataTokenizer
    order: Order | None = None  # With one, the train split's parts are its segments.

    @property
    def trained_splits(self) -> dict[str, list[Part]]:
        """The splits without CEPE's retrieval corpus, which no trainer reads as documents."""
        return {split: self.splits[split] for split in SPLITS if split in self.splits}


class Conversion(Struct, kw_only=True):
    """The sample in one other format."""

    folder: str
    files: list[Stored] = []
    notices: list[str] = []
    ledger: dict[str, dict[str, int]] = {}  # Counts for each split.
    parts: dict[str, Part] = {}  # Where each split or source lies, if it makes Megatron prefixes.
