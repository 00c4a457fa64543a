"""The memory and time that each job may need. scripts/benchmarks/resources.py checks them.

A job's time is its CPU time, as scripts/benchmarks/scaling.py has measured it, with a margin, and
the time for its bytes to pass through a busy shared file system.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tokenmill.config.exports import EXPORTS
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.sources.estimates import BYTES_PER_TOKEN, SLOW_BYTES_PER_SECOND
from tokenmill.steps import spread
from tokenmill.steps.bands import band_width, bands_by_job, searches
from tokenmill.steps.instances import parts_of_conversion, shares_files
from tokenmill.steps.records import Selection
from tokenmill.steps.sizes import Amount, Cost, Job

COPY_BYTES_PER_SECOND = 50e6  # For large reads and writes, on a busy shared file system.
RANDOM_READS_PER_SECOND = 5000
CPU_MARGIN = 3
LONGEST_STAGING = 3.5 * 3600  # A node's disk bounds the copy, and a second try goes on from there.
DOWNLOAD_BYTES_PER_SECOND = 5e6
LEAST_FAST_BYTES_PER_SECOND = 4e6  # This is the slowest of the fast engines, on a busy node.
MATCHED_BYTES_PER_SECOND = 8e6  # Decontamination by words does 10 MB/s on a slow core.
TRAINING_BYTES_PER_BYTE = 20
MB = 1e6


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
    return Cost(500 * MB, job.opening + 1.5 * job.text / COPY_BYTES_PER_SECOND)


def annotating(job: Job) -> Cost:
    """Nothing is known of the user's own function, so it is taken for a small model."""
    source = job.plan.sources[job.plan.shards[job.shards[0]].source]
    kinds = {attribute.kind for attribute in source.attributes}
    speed = 0.1 * MB if "function" in kinds else 1 * MB if "language" in kinds else 5 * MB
    return Cost((4000 if "function" in kinds else 1500) * MB, job.opening + job.text / speed)


def screening(job: Job) -> Cost:
    return Cost(1000 * MB + job.text / 100, job.opening + job.text / (200 * MB))


@dataclass(frozen=True)
class Rate:
    """What a pass takes for each document."""

    microseconds: float
    size: float  # The bytes that it reads and writes.

    def seconds(self, documents: float) -> float:
        return documents * (
            CPU_MARGIN * self.microseconds / 1e6 + self.size / COPY_BYTES_PER_SECOND
        )


# Those of the near-duplicates are for one band, in which a third of the documents share a bucket.
RATES = {
    "texts": Rate(0.2, 70),
    "served": Rate(0.5, 100),
    "history": Rate(0.3, 100),
    "hashes": Rate(0.18, 30),
    "repeats": Rate(0.2, 70),
    "seeds": Rate(0.1, 14),
    "buckets": Rate(0.14, 33),
    "shared": Rate(0.2, 56),
    "candidates": Rate(0.1, 64),
    "matches": Rate(0.1, 52),
    "near": Rate(0.04, 5),
    "sidecars": Rate(0.03, 12),
    "judge": Rate(0.08, 35),
    "examples": Rate(0.005, 6),
    "clusters": Rate(0.03, 8),
    "groups": Rate(0.2, 25),
    "spans": Rate(0.3, 60),
    "ranked": Rate(0.5, 290),
    "sorted": Rate(0.3, 230),
    "pack": Rate(0.25, 130),
    "requests": Rate(0.4, 110),
    "scatter": Rate(1.5, 120),
    "segment": Rate(1.3, 220),
}
RECALL = ("texts", "served", "history")
NEAR = ("buckets", "shared", "candidates", "matches", "near")
SIGNED_TOKENS_PER_SECOND = 1e6


def _passes(job: Job, kinds: tuple[str, ...], documents: float, jobs: int = 1) -> Cost:
    seconds = job.opening_all + sum(RATES[kind].seconds(documents) for kind in kinds)
    return Cost(2000 * MB + job.listing, seconds / jobs)


def keeping(job: Job) -> Cost:
    """Only files that may have changed are read, and by other jobs if there are many."""
    jobs = len(job.plan.named("verified"))
    doubted = 0 if jobs and not job.instance else spread.doubted_bytes(job.plan) / max(1, jobs)
    return Cost(500 * MB + job.listing, job.opening_all + 1.2 * doubted / COPY_BYTES_PER_SECOND)


def _recalling(kinds: tuple[str, ...], job: Job) -> Cost:
    """A twentieth of a source's texts is taken to be gone, unless the whole source is."""
    plan, gone = job.plan, 0.0
    for phase in plan.order.phases if plan.order and plan.least_similarity else ():
        if plan.continued and phase.stop <= plan.continued.rows and "history" in kinds:
            shares = (w / 20 if name in plan.sources else w for name, w in phase.mix.items())
            gone += sum(shares) * (phase.stop - phase.start) * phase.length
    jobs = len(plan.named("history")) or 1
    cost = _passes(job, kinds, job.sizes.whole.documents + job.sizes.kept.documents, jobs)
    return Cost(cost.memory, cost.seconds + gone / SIGNED_TOKENS_PER_SECOND / jobs)


def recalling(job: Job) -> Cost:
    return Cost(500 * MB + job.listing, 0) if job.plan.named("history") else _recalling(RECALL, job)


def _searching(step: str, kind: str, job: Job) -> Cost:
    """One pass of the steps `near` or `past`, in case no bucket can be passed over."""
    bands = sum(SIGNATURE_BYTES // band_width(each) for each in searches(job.plan, step).values())
    return _passes(job, (kind,), bands * job.sizes.whole.documents, len(job.plan.named(step)))


def searching_bands(step: str, job: Job) -> Cost:
    if f"await/{step}" in job.plan.steps:
        return _searching(step, "near", job)
    bands = len(bands_by_job(job.plan, step)[job.instance]) * len(searches(job.plan, step))
    cost = _passes(job, NEAR if step == "near" else ("seeds", *NEAR), job.sizes.whole.documents)
    return Cost(cost.memory, bands * cost.seconds)


def searching_overlap(job: Job) -> Cost:
    return Cost(2000 * MB, job.opening + job.text / MATCHED_BYTES_PER_SECOND)


def _batch_text(job: Job) -> float:
    return job.sizes.text(job.plan.batches[job.instance])


def blocking(job: Job) -> Cost:
    lists = sum(int(each.stamp.partition(":")[0]) for each in job.plan.block_lists)
    documents = job.sizes.of_tokens(_batch_text(job) / BYTES_PER_TOKEN).documents
    seconds = Rate(5, 50).seconds(documents * len(job.plan.block_lists)) + lists / MB
    return Cost(1000 * MB + job.listing + 12 * lists, seconds)


def rereading(job: Job) -> Cost:
    return Cost(1500 * MB + job.listing, _batch_text(job) / (25 * MB))


def _deduplicating(kind: str, job: Job) -> Cost:
    return _passes(job, (kind,), job.sizes.whole.documents, len(job.plan.named(kind)))


def reading_sidecars(job: Job) -> Cost:
    return _passes(job, ("sidecars",), job.sizes.whole.documents)


def judging(job: Job) -> Cost:
    """Each round of selection goes through the sidecars about once more than the one before."""
    plan, documents = job.plan, job.sizes.whole.documents
    jobs, rounds = len(spread.last_round(plan, "judge")) or 1, spread.selection_rounds(plan)
    kinds = ("judge", *("sidecars",) * (rounds - 1), *(("history",) if plan.continued else ()))
    if plan.config.sample.dedup and not plan.named("repeats"):
        kinds += ("hashes", "repeats")
    cost = _passes(job, kinds, documents, jobs)
    # The first job alone follows the clusters of blocked documents.
    follows = plan.block_lists and plan.config.sample.near and job.instance[-3:] in ("", "000")
    seconds = cost.seconds + (RATES["clusters"].seconds(documents) if follows else 0)
    return Cost(cost.memory + 0.1 * documents / jobs, seconds)


def selecting(job: Job) -> Cost:
    """Adding up the rounds reads only sources that share files, or are new to a continued order."""
    plan, sizes = job.plan, job.sizes
    if not (jobs := len(spread.last_round(plan, "judge"))):
        return judging(job)
    seconds = RATES["sidecars"].seconds(sizes.whole.documents) if shares_files(plan) else 0.0
    known = {name for segment in spread.kept_segments(plan) for name in segment.sources}
    for name, source in sizes.sources.items():
        seconds += RATES["examples"].seconds(min(source.documents, sizes.whole.documents / jobs))
        if plan.continued and name not in known:
            seconds += RATES["judge"].seconds(source.documents)
    return Cost(2000 * MB + job.listing, seconds)


def grouping(job: Job) -> Cost:
    sources = job.plan.config.sources.items()
    values = sum(job.sizes.sources[name].documents * len(s.group_by) for name, s in sources)
    jobs = len(spread.last_round(job.plan, "group"))
    kinds = ("groups", "history") if job.plan.continued else ("groups",)
    return _passes(job, () if jobs and not job.instance else kinds, values, jobs or 1)


def _queueing(kinds: tuple[str, ...], source: str, job: Job, jobs: int) -> Cost:
    amount = job.sizes.sources[source]
    epochs = spread.new_tokens_of(job.plan, source) / max(1, amount.tokens)
    sorted_epochs = math.ceil(epochs + 1 if job.plan.continued else epochs)
    times = {
        "spans": 1,
        "ranked": max(1, sorted_epochs / 2),
        "sorted": sorted_epochs,
        "pack": epochs,
    }
    costs = [_passes(job, (kind,), times[kind] * amount.documents, jobs) for kind in kinds]
    return Cost(costs[0].memory, sum(cost.seconds for cost in costs))


def _shuffling(kind: str, job: Job) -> Cost:
    source = job.instance.rpartition("-")[0]
    return _queueing((kind,), source, job, len(spread.jobs_of(job.plan, kind, source)))


def queueing(job: Job) -> Cost:
    own = () if spread.jobs_of(job.plan, "sorted", job.instance) else ("spans", "ranked", "sorted")
    links = len(spread.jobs_of(job.plan, "pack", job.instance))
    return _queueing((*own, "pack"), job.instance, job, max(1, links))


def _moving(job: Job, kinds: tuple[str, ...], amount: Amount, size: float) -> Cost:
    seconds = sum(RATES[kind].seconds(amount.documents) for kind in kinds)
    memory = 1500 * MB + job.listing + job.sizes.pool_bytes
    return Cost(memory, seconds + size / COPY_BYTES_PER_SECOND)


def _segment(job: Job) -> Amount:
    return job.sizes.of_tokens(spread.tokens_in([job.sizes.segments[job.instance]]))


def _requesting(job: Job) -> Cost:
    return Cost(1000 * MB + job.listing, RATES["requests"].seconds(_segment(job).documents))


def _picking_seconds(read: Amount, among: float) -> float:
    """For reading some documents out of that many tokens, straight through or one by one."""
    one_by_one = read.documents / RANDOM_READS_PER_SECOND + 4 * read.tokens / COPY_BYTES_PER_SECOND
    return min(one_by_one, 4 * among / COPY_BYTES_PER_SECOND)


def _scattering(job: Job) -> Cost:
    sizes, jobs = job.sizes, len(job.plan.named("scatter"))
    own = sizes.of_tokens(spread.tokens_in(sizes.segments.values()) / jobs)
    cost = _moving(job, ("scatter",), own, sizes.width * own.tokens)
    return Cost(cost.memory, cost.seconds + _picking_seconds(own, sizes.whole.tokens / jobs))


def gathering(job: Job) -> Cost:
    own, width = _segment(job), job.sizes.width
    if job.plan.named("scatter"):
        return _moving(job, ("segment",), own, 2 * width * own.tokens)
    cost = _moving(job, ("requests", "scatter", "segment"), own, 3 * width * own.tokens)
    return Cost(cost.memory, cost.seconds + _picking_seconds(own, job.sizes.whole.tokens))


def finishing_order(job: Job) -> Cost:
    return Cost(1000 * MB + 2 * job.listing, len(job.plan.shards) / 10)


def exporting(job: Job) -> Cost:
    part, holdout = job.sizes.part, job.plan.config.sample.holdout
    if job.plan.order:
        tokens = part.tokens * sum(holdout.fractions.values()) + sum(holdout.tokens.values())
        held = job.sizes.of_tokens(tokens)
        seconds = RATES["sidecars"].seconds(part.documents) + _picking_seconds(held, part.tokens)
        memory = 1500 * MB + job.listing + 6 * held.documents
        return Cost(memory, seconds + job.sizes.width * tokens / COPY_BYTES_PER_SECOND)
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
    if not number and parts_of_conversion(job.plan, name):  # It only lists what others wrote.
        tokens = 0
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
        whole = sizes.of_tokens(spread.tokens_in(order.segments))
    memory = demand.index_bytes(repeats * sizes.sequences(part), repeats * part.tokens)
    if order:  # Its blend is written a block at a time.
        memory -= demand.index_bytes(0, 0)
    written = demand.index_bytes(repeats * sizes.sequences(whole), repeats * whole.tokens)
    return Cost(2000 * MB + memory, written / COPY_BYTES_PER_SECOND)


def staging(job: Job) -> Cost:
    plan, publish = job.plan, job.plan.config.publish
    size = 4 * (spread.tokens_in(plan.order.segments) if plan.order else job.sizes.whole.tokens)
    size = min(size, (publish and publish.max_size) or size)
    return Cost(300 * MB, min(size / COPY_BYTES_PER_SECOND, LONGEST_STAGING))


PASSES: dict[str, Callable[[Job], Cost]] = {
    **{kind: partial(_recalling, (kind,)) for kind in RECALL},
    **{kind: partial(_searching, "near", kind) for kind in NEAR},
    **{f"past_{kind}": partial(_searching, "past", kind) for kind in ("seeds", *NEAR)},
    **{kind: partial(_deduplicating, kind) for kind in ("hashes", "repeats")},
    **{kind: partial(_shuffling, kind) for kind in ("spans", "ranked", "sorted", "pack")},
    "requests": _requesting,
    "scatter": _scattering,
}
