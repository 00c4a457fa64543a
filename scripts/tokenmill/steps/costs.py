"""The memory and time that each job may need. scripts/benchmarks/resources.py checks them."""

import math
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec

import msgspec

from tokenmill.config.exports import EXPORTS
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import exact_engines_of
from tokenmill.sources.estimates import BYTES_PER_TOKEN, SLOW_BYTES_PER_SECOND
from tokenmill.steps.bands import bands_by_job, searches
from tokenmill.steps.instances import parts_of_conversion
from tokenmill.steps.records import Selection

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
class Sizes:
    """A run's sizes, by the counts that steps have recorded, or else by its files' sizes."""

    plan: Plan

    @cached_property
    def sources(self) -> dict[str, Amount]:
        if counted := self.plan.find("check", _Counted):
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

    @property
    def kept_bytes(self) -> int:
        files = self.plan.continued.files.values() if self.plan.continued else ()
        return sum(file.size for file in files)


class Job:
    """One job, as the functions below see it. Each of those is the `cost` of a kind of step."""

    def __init__(self, sizes: Sizes, instance: str, shards: list[str], threads: int) -> None:
        self.sizes, self.plan, self.instance, self.threads = sizes, sizes.plan, instance, threads
        self.shards, self.text = shards, sizes.text(shards)  # What it reads of the corpus.
        self.opening = SECONDS_PER_SHARD * len(shards)
        # What it takes to hold the list of all shards, and to open each.
        self.listing = BYTES_PER_SHARD * len(self.plan.shards)
        self.opening_all = SECONDS_PER_SHARD * len(self.plan.shards)


def downloading(job: Job) -> Cost:
    return Cost(300 * MB, job.opening + job.text / DOWNLOAD_BYTES_PER_SECOND)


def training(job: Job) -> Cost:
    train = job.plan.config.tokenizer.train
    text = min(job.sizes.text(list(job.plan.shards)), train.text_size if train else 0)
    return Cost(500 * MB + text * TRAINING_BYTES_PER_BYTE, 3600)


def tokenizing(job: Job) -> Cost:
    seconds = max(job.sizes.text([shard]) for shard in job.shards) / SLOW_BYTES_PER_SECOND
    if len(job.shards) > 1:
        speed = LEAST_FAST_BYTES_PER_SECOND if job.sizes.has_fast_engine else SLOW_BYTES_PER_SECOND
        seconds += (job.text / speed + job.opening) / job.threads
    return Cost((600 + 400 * job.threads) * MB, seconds)


def scanning(job: Job) -> Cost:
    return Cost(500 * MB, job.opening + 2 * job.text / COPY_BYTES_PER_SECOND)


def annotating(job: Job) -> Cost:
    """Nothing is known of the user's own function, so it is taken for a small model."""
    source = job.plan.sources[job.plan.shards[job.shards[0]].source]
    kinds = {attribute.kind for attribute in source.attributes}
    speed = 0.1 * MB if "function" in kinds else 1 * MB if "language" in kinds else 5 * MB
    return Cost((4000 if "function" in kinds else 1500) * MB, job.opening + job.text / speed)


def screening(job: Job) -> Cost:
    return Cost(1000 * MB + job.text / 50, job.opening + job.text / (200 * MB))


def keeping(job: Job) -> Cost:
    return Cost(500 * MB, 2 * job.sizes.kept_bytes / COPY_BYTES_PER_SECOND)


def recalling(job: Job) -> Cost:
    """A twentieth of a source's texts is taken to be gone, unless the whole source is."""
    plan, gone = job.plan, 0.0
    for phase in plan.order.phases if plan.order and plan.least_similarity else ():
        if plan.continued and phase.stop <= plan.continued.rows:
            shares = (w / 20 if name in plan.sources else w for name, w in phase.mix.items())
            gone += sum(shares) * (phase.stop - phase.start) * phase.length
    rows = job.sizes.whole.documents + job.sizes.kept_bytes / TOKENS_PER_DOCUMENT
    return Cost(2000 * MB + job.listing, job.opening_all + rows / 200_000 + gone / 1_000_000)


def searching_bands(job: Job) -> Cost:
    bands = len(bands_by_job(job.plan)[job.instance]) * len(searches(job.plan))
    seconds = job.opening_all + job.sizes.whole.documents / 100_000
    return Cost(2000 * MB + job.listing, bands * seconds)


def searching_overlap(job: Job) -> Cost:
    return Cost(2000 * MB, job.opening + 4 * job.text / COPY_BYTES_PER_SECOND)


def selecting(job: Job) -> Cost:
    documents = job.sizes.whole.documents
    return Cost(2000 * MB + job.listing + 0.1 * documents, job.opening_all + documents / 500_000)


def queueing(job: Job) -> Cost:
    amount, phases = (
        job.sizes.sources[job.instance],
        job.plan.order.phases if job.plan.order else [],
    )
    wanted = sum(p.mix.get(job.instance, 0) * (p.stop - p.start) * p.length for p in phases)
    sorted_rows = amount.documents * (2 + wanted / max(1, amount.tokens))
    sorted_rows += job.sizes.kept_bytes / TOKENS_PER_DOCUMENT
    return Cost(2000 * MB + job.listing, job.opening_all + sorted_rows / 100_000)


def gathering(job: Job) -> Cost:
    assert job.plan.order is not None
    segment = next(s for s in job.plan.order.segments if s.prefix.endswith(job.instance))
    tokens, whole = (segment.stop - segment.start) * segment.length, job.sizes.whole
    reads = tokens * whole.documents / max(1, whole.tokens)
    seconds = 4 * tokens / COPY_BYTES_PER_SECOND + reads / RANDOM_READS_PER_SECOND
    return Cost(1500 * MB + job.listing, seconds)


def finishing_order(job: Job) -> Cost:
    return Cost(1000 * MB + 2 * job.listing, len(job.plan.shards) / 10)


def exporting(job: Job) -> Cost:
    part = job.sizes.part
    memory = 1500 * MB + job.listing + 6 * job.sizes.sequences(part)
    return Cost(memory, 8 * part.tokens / COPY_BYTES_PER_SECOND)


def converting(job: Job) -> Cost:
    (name, _, number), sizes = job.instance.partition("-"), job.sizes
    is_export = name in job.plan.config.exports
    jobs = len(parts_of_conversion(job.plan, name)) if is_export and number else 1
    held = sizes.part if is_export and not EXPORTS[name].opens_all else sizes.whole
    tokens = sizes.whole.tokens / jobs
    if order := job.plan.order:
        segments = [(segment.stop - segment.start) * segment.length for segment in order.segments]
        held, tokens = Amount(0, 0), max(sum(segments) / jobs, *segments)
    return Cost(2500 * MB + 48 * sizes.sequences(held), 8 * tokens / COPY_BYTES_PER_SECOND)


def indexing(job: Job) -> Cost:
    plan, sizes, whole = job.plan, job.sizes, job.sizes.whole
    demand = next(each for each in plan.configured_trainers() if each.name == job.instance).demand
    selection = plan.find("select", Selection)
    epochs = [source.epochs for source in selection.sources.values()] if selection else []
    repeats = math.ceil(max(1, (demand.tokens_read or 0) / max(1, whole.tokens), *epochs))
    # A trainer that reads no weights gets all the data as one prefix.
    part = sizes.part if demand.reads_weights else whole
    if order := plan.order:
        tokens = max((each.stop - each.start) * each.length for each in order.segments)
        part, repeats = Amount(tokens * whole.documents / max(1, whole.tokens), 2 * tokens), 1
    memory = demand.index_bytes(repeats * sizes.sequences(part), repeats * part.tokens)
    written = demand.index_bytes(repeats * sizes.sequences(whole), repeats * whole.tokens)
    return Cost(2000 * MB + memory, written / (COPY_BYTES_PER_SECOND / 2))


def staging(job: Job) -> Cost:
    return Cost(300 * MB, 4 * job.sizes.whole.tokens / COPY_BYTES_PER_SECOND)
