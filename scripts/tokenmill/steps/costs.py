"""The memory and time that each job may need. scripts/benchmarks/resources.py checks them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import msgspec

from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import exact_engines_of
from tokenmill.sources.estimates import BYTES_PER_TOKEN, SLOW_BYTES_PER_SECOND
from tokenmill.steps.bands import bands_by_job, searches
from tokenmill.steps.instances import parts_of_conversion
from tokenmill.steps.records import Selection
from tokenmill.steps.table import split_step

MB = 1e6
COPY_BYTES_PER_SECOND = 20e6  # This is the speed of a busy shared file system.
RANDOM_READS_PER_SECOND = 5000
DOWNLOAD_BYTES_PER_SECOND = 5e6
LEAST_FAST_BYTES_PER_SECOND = 4e6  # This is the slowest of the fast engines, on a busy node.
SECONDS_PER_SHARD = 0.5  # For opening and syncing its files on a shared file system.
BYTES_PER_SHARD = 4000  # For its entries in the plan and in the check's record.
TOKENS_PER_DOCUMENT = 500  # It is used only until the documents have been counted.
TOKENS_PER_SENTENCE = 10
TRAINING_BYTES_PER_BYTE = 20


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
class Costs:
    """By the counts that earlier steps have recorded, or else by the files' sizes."""

    plan: Plan

    @cached_property
    def sources(self) -> dict[str, Amount]:
        if counted := self.plan.find("check", _Counted):
            return counted.sources
        tokens = {n: self._text(s.shards) / BYTES_PER_TOKEN for n, s in self.plan.sources.items()}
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
    def _fast(self) -> bool:
        settings = self.plan.config.tokenizer
        plain = settings.engine == "auto" and settings.unit == "document" and not settings.train
        return plain and any(map(find_spec, exact_engines_of(self.plan.tokenizer.path)))

    def _text(self, shards: list[str]) -> float:
        return sum(self.plan.shards[shard].text_bytes for shard in shards)

    def of(self, job: str, threads: int = 1) -> Cost:
        pairs = list(map(split_step, self.plan.shared.get(job, [job])))
        kind, instance = pairs[0]
        shards = [s for _, each in pairs if kind.reads for s in kind.reads(self.plan, each)]
        text, opening = self._text(shards), SECONDS_PER_SHARD * len(shards)
        listed = len(self.plan.shards)
        costs: dict[str, Callable[[], Cost]] = {
            "download": lambda: Cost(300 * MB, opening + text / DOWNLOAD_BYTES_PER_SECOND),
            "train_tokenizer": self._training,
            "tokenize": lambda: self._tokenizing(shards, threads),
            "scan": lambda: Cost(500 * MB, opening + 2 * text / COPY_BYTES_PER_SECOND),
            "annotate": lambda: self._annotating(shards),
            "screen": lambda: Cost(1000 * MB + text / 50, opening + text / (200 * MB)),
            "near": lambda: Cost(
                2000 * MB + BYTES_PER_SHARD * listed,
                len(bands_by_job(self.plan)[instance])
                * len(searches(self.plan))
                * (SECONDS_PER_SHARD * listed + self.whole.documents / 100_000),
            ),
            "overlap": lambda: Cost(2000 * MB, opening + 4 * text / COPY_BYTES_PER_SECOND),
            "select": lambda: Cost(
                2000 * MB + BYTES_PER_SHARD * listed + 0.1 * self.whole.documents,
                SECONDS_PER_SHARD * listed + self.whole.documents / 500_000,
            ),
            "export": lambda: Cost(
                1500 * MB + BYTES_PER_SHARD * listed + 6 * self._sequences(self.part),
                8 * self.part.tokens / COPY_BYTES_PER_SECOND,
            ),
            "kept": lambda: Cost(500 * MB, 2 * self._kept_bytes / COPY_BYTES_PER_SECOND),
            "recall": self._recalling,
            "queue": lambda: self._queueing(instance),
            "segment": lambda: self._gathering(instance),
            "order": lambda: Cost(1000 * MB + 2 * BYTES_PER_SHARD * listed, listed / 10),
            "convert_part": lambda: self._converting_part(instance),
            "convert": lambda: self._converting(instance),
            "index": lambda: self._indexing(instance),
            "stage": lambda: Cost(300 * MB, 4 * self.whole.tokens / COPY_BYTES_PER_SECOND),
        }
        return costs[kind.name]()

    def _sequences(self, amount: Amount) -> float:
        by_sentence = self.plan.config.tokenizer.unit == "sentence"
        return amount.documents + by_sentence * amount.tokens / TOKENS_PER_SENTENCE

    def _training(self) -> Cost:
        train = self.plan.config.tokenizer.train
        text = min(self._text(list(self.plan.shards)), train.text_size if train else 0)
        return Cost(500 * MB + text * TRAINING_BYTES_PER_BYTE, 3600)

    def _tokenizing(self, shards: list[str], threads: int) -> Cost:
        seconds = max(self._text([shard]) for shard in shards) / SLOW_BYTES_PER_SECOND
        if len(shards) > 1:
            speed = LEAST_FAST_BYTES_PER_SECOND if self._fast else SLOW_BYTES_PER_SECOND
            seconds += (self._text(shards) / speed + SECONDS_PER_SHARD * len(shards)) / threads
        return Cost((600 + 400 * threads) * MB, seconds)

    def _annotating(self, shards: list[str]) -> Cost:
        """Nothing is known of the user's own function, so it is taken for a small model."""
        source = self.plan.sources[self.plan.shards[shards[0]].source]
        kinds = {attribute.kind for attribute in source.attributes}
        speed = 0.1 * MB if "function" in kinds else 1 * MB if "language" in kinds else 5 * MB
        seconds = SECONDS_PER_SHARD * len(shards) + self._text(shards) / speed
        return Cost((4000 if "function" in kinds else 1500) * MB, seconds)

    @property
    def _kept_bytes(self) -> int:
        files = self.plan.continued.files.values() if self.plan.continued else ()
        return sum(file.size for file in files)

    def _recalling(self) -> Cost:
        """It is guessed that a twentieth of a source's texts is gone, unless the source is."""
        plan, gone = self.plan, 0.0
        for phase in plan.order.phases if plan.order and plan.least_similarity else ():
            if plan.continued and phase.stop <= plan.continued.rows:
                shares = (w / 20 if name in plan.sources else w for name, w in phase.mix.items())
                gone += sum(shares) * (phase.stop - phase.start) * phase.length
        rows = self.whole.documents + self._kept_bytes / TOKENS_PER_DOCUMENT
        seconds = SECONDS_PER_SHARD * len(plan.shards) + rows / 200_000
        return Cost(2000 * MB + BYTES_PER_SHARD * len(plan.shards), seconds + gone / 1_000_000)

    def _queueing(self, source: str) -> Cost:
        amount, phases = self.sources[source], self.plan.order.phases if self.plan.order else []
        wanted = sum(p.mix.get(source, 0) * (p.stop - p.start) * p.length for p in phases)
        sorted_rows = amount.documents * (2 + wanted / max(1, amount.tokens))
        sorted_rows += self._kept_bytes / TOKENS_PER_DOCUMENT
        memory = 2000 * MB + BYTES_PER_SHARD * len(self.plan.shards)
        return Cost(memory, SECONDS_PER_SHARD * len(self.plan.shards) + sorted_rows / 100_000)

    def _gathering(self, name: str) -> Cost:
        assert self.plan.order is not None
        segment = next(each for each in self.plan.order.segments if each.prefix.endswith(name))
        tokens = (segment.stop - segment.start) * segment.length
        reads = tokens * self.whole.documents / max(1, self.whole.tokens)
        seconds = 4 * tokens / COPY_BYTES_PER_SECOND + reads / RANDOM_READS_PER_SECOND
        return Cost(1500 * MB + BYTES_PER_SHARD * len(self.plan.shards), seconds)

    def _converting(self, folder: str, jobs: int = 1) -> Cost:
        # These read one part at a time. The others keep every part's lengths open.
        held = self.part if folder in ("flat", "parquet", "nanotron") else self.whole
        tokens, order = self.whole.tokens / jobs, self.plan.order
        if order:
            sizes = [(segment.stop - segment.start) * segment.length for segment in order.segments]
            held, tokens = Amount(0, 0), max(sum(sizes) / jobs, *sizes)
        return Cost(2500 * MB + 48 * self._sequences(held), 8 * tokens / COPY_BYTES_PER_SECOND)

    def _converting_part(self, instance: str) -> Cost:
        name = instance.partition("-")[0]
        jobs = len(parts_of_conversion(self.plan, name))
        return self._converting(name, jobs)

    def _indexing(self, name: str) -> Cost:
        trainer = next(each for each in self.plan.configured_trainers() if each.name == name)
        selection, demand = self.plan.find("select", Selection), trainer.demand
        epochs = [source.epochs for source in selection.sources.values()] if selection else []
        repeats = math.ceil(max(1, (demand.tokens_read or 0) / max(1, self.whole.tokens), *epochs))
        # A trainer that reads no weights gets all the data as one prefix.
        part = self.part if demand.reads_weights else self.whole
        if order := self.plan.order:
            tokens = max((each.stop - each.start) * each.length for each in order.segments)
            part, repeats = (
                Amount(tokens * self.whole.documents / max(1, self.whole.tokens), 2 * tokens),
                1,
            )
        memory = demand.index_bytes(repeats * self._sequences(part), repeats * part.tokens)
        written = demand.index_bytes(
            repeats * self._sequences(self.whole), repeats * self.whole.tokens
        )
        return Cost(2000 * MB + memory, written / (COPY_BYTES_PER_SECOND / 2))
