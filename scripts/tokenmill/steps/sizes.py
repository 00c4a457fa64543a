"""How large a run and each of its jobs are, for working out what the jobs need."""

from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import msgspec

from tokenmill.bundle.order import Segment
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import exact_engines_of
from tokenmill.sources.estimates import BYTES_PER_TOKEN
from tokenmill.steps import spread

SNAKEMAKE_MB = 500  # Each job on a cluster also runs two Snakemake processes.
LEAST_MINUTES = 10  # Each job asks for this much more than its cost.
SECONDS_PER_SHARD = 0.5  # For opening and syncing its files on a shared file system.
SECONDS_PER_READ_SHARD = 0.05  # For opening them only.
BYTES_PER_SHARD = 4000  # For its entries in the plan and in the check's record.
TOKENS_PER_DOCUMENT = 600  # About FineWeb's. It is used until the documents have been counted.
TOKENS_PER_SENTENCE = 10


class Amount(msgspec.Struct):
    documents: float
    tokens: float


class _Counted(Step, kw_only=True):
    """The check's record, without the long lists of shards."""

    sources: dict[str, Amount]


@dataclass(frozen=True)
class Cost:
    memory: float  # In bytes.
    seconds: float


@dataclass
class Sizes:
    """A run's sizes, by the counts that steps have recorded, or else by its files' sizes."""

    plan: Plan
    is_counted: bool = True  # If not, the counts that are there are of other files.

    @cached_property
    def sources(self) -> dict[str, Amount]:
        if counted := self.is_counted and self.plan.find("check", _Counted):
            return counted.sources
        tokens = {n: self.text(s.shards) / BYTES_PER_TOKEN for n, s in self.plan.sources.items()}
        return {name: Amount(some / TOKENS_PER_DOCUMENT, some) for name, some in tokens.items()}

    @cached_property
    def whole(self) -> Amount:
        amounts = self.sources.values()
        return Amount(sum(a.documents for a in amounts), sum(a.tokens for a in amounts))

    @cached_property
    def part(self) -> Amount:
        """The most that one exported part can hold."""
        pairs = [(self.sources[name], source.parts) for name, source in self.plan.sources.items()]
        return Amount(max(a.documents / n for a, n in pairs), max(a.tokens / n for a, n in pairs))

    @cached_property
    def has_fast_engine(self) -> bool:
        settings = self.plan.config.tokenizer
        plain = settings.engine == "auto" and settings.unit == "document" and not settings.train
        return plain and any(map(find_spec, exact_engines_of(self.plan.tokenizer.path)))

    def text(self, shards: list[str]) -> float:
        return sum(self.plan.shards[shard].text_bytes for shard in shards)

    def sequences(self, amount: Amount) -> float:
        if self.plan.config.tokenizer.unit == "sentence":
            return amount.documents + amount.tokens / TOKENS_PER_SENTENCE
        return amount.documents

    @cached_property
    def width(self) -> int:
        """The bytes of a token, as trainers read it."""
        special = self.plan.tokenizer.special
        return 2 if special and special.vocab_size < 65500 else 4

    def of_tokens(self, tokens: float) -> Amount:
        return Amount(tokens * self.whole.documents / max(1, self.whole.tokens), tokens)

    @cached_property
    def kept(self) -> Amount:
        return self.of_tokens(spread.kept_tokens(self.plan))

    @cached_property
    def segments(self) -> dict[str, Segment]:
        return {Path(each.prefix).name: each for each in spread.new_segments(self.plan)}

    @cached_property
    def pool_bytes(self) -> int:
        """What the jobs that move an order's tokens hold in memory."""
        new = self.of_tokens(spread.tokens_in(self.segments.values()))
        return spread.pool_bytes(self.width * new.tokens + spread.BYTES_PER_PIECE * new.documents)


class Job:
    """One job, as the `cost` of its kind of step sees it."""

    def __init__(self, sizes: Sizes, instance: str, shards: list[str], threads: int) -> None:
        self.sizes, self.plan, self.instance, self.threads = sizes, sizes.plan, instance, threads
        self.shards, self.text = shards, sizes.text(shards)  # What it reads of the corpus.
        self.opening = SECONDS_PER_SHARD * len(shards)
        # What it takes to hold the list of all shards, and to open each.
        self.listing = BYTES_PER_SHARD * len(self.plan.shards)
        self.opening_all = SECONDS_PER_READ_SHARD * len(self.plan.shards)
