"""How many jobs share each piece of work that would otherwise grow with the corpus.

Such work goes in passes. Each job of a pass reads its part of the input and files its records by a
key, and each job of the next pass takes one range of those keys. A run that is too small to be
spread has no passes: the job that needs the result does them all, one inside the other.
"""

import math
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path

from tokenmill.base.files import digest
from tokenmill.bundle.manifest import is_as_bundled
from tokenmill.bundle.order import Phase, Segment
from tokenmill.plan.attributes import uses_clusters
from tokenmill.plan.model import Plan
from tokenmill.sources.estimates import BYTES_PER_TOKEN
from tokenmill.steps.bands import searches

MOST_JOBS = 1000
# A job that reads only sidecars takes on this many times `shards.job_size`.
SIDECAR_SIZES = 3
JUDGED_SIZES = 3 * SIDECAR_SIZES  # Selection writes next to nothing, so its jobs take on more.
# Segments are written from one read of the shards once they are this share of `shards.job_size`.
SCATTERED_FROM = 1 / 4
# The jobs that move tokens hold this much in memory. More makes their reads and writes larger.
LEAST_BYTES, MOST_BYTES, SLICE_BYTES = 256 << 20, 4 << 30, 256 << 10
BYTES_PER_PIECE = 64  # What sorting a piece of a document takes, beside its tokens.


def _jobs(plan: Plan, text: float, sizes: int = SIDECAR_SIZES) -> int:
    return min(MOST_JOBS, math.ceil(text / (sizes * plan.config.shards.job_size)))


def _text(plan: Plan, shards: Iterable[str]) -> float:
    return sum(plan.shards[shard].text_bytes for shard in shards)


def _numbered(count: int, settings: object, source: str = "") -> dict[str, object]:
    names = (f"{source}-{number:03d}".removeprefix("-") for number in range(count))
    return dict.fromkeys(names if count > 1 else (), digest(count, settings))


def jobs_of(plan: Plan, kind: str, source: str = "") -> list[str]:
    """The steps of a kind, or those of them that work on one source."""
    return [s for s in plan.named(kind) if s.partition("/")[2].rpartition("-")[0] == source]


def kept_segments(plan: Plan) -> list[Segment]:
    return [each for each in plan.order.segments if each.checksum] if plan.order else []


def new_segments(plan: Plan) -> list[Segment]:
    return [each for each in plan.order.segments if not each.checksum] if plan.order else []


def tokens_in(segments: Iterable[Segment]) -> int:
    return sum((each.stop - each.start) * each.length for each in segments)


def kept_tokens(plan: Plan) -> int:
    return tokens_in(kept_segments(plan))


def new_phases(plan: Plan) -> list[Phase]:
    kept = plan.continued.rows if plan.continued else 0
    return [phase for phase in plan.order.phases if phase.start >= kept] if plan.order else []


def new_tokens_of(plan: Plan, source: str) -> float:
    """About how many tokens the rows that are not kept take of a source."""
    return sum(p.mix.get(source, 0) * (p.stop - p.start) * p.length for p in new_phases(plan))


def queue_settings(plan: Plan, source: str) -> object:
    config = plan.config
    return (
        new_phases(plan),
        config.sample.seed,
        config.max_epochs_of(source),
        config.sources[source].upsample,
    )


def pool_bytes(total_bytes: float) -> int:
    return int(min(max(math.sqrt(total_bytes * SLICE_BYTES), LEAST_BYTES), MOST_BYTES))


def link_tokens(plan: Plan) -> int:
    """How many tokens of a source one job packs into rows."""
    return math.ceil(SIDECAR_SIZES * plan.config.shards.job_size / BYTES_PER_TOKEN)


def is_large_sample(plan: Plan) -> bool:
    text, budget = _text(plan, plan.shards), plan.config.sample.tokens
    if plan.order:
        text = tokens_in(plan.order.segments) * BYTES_PER_TOKEN
    elif isinstance(budget, int):
        text = min(text, budget * BYTES_PER_TOKEN)
    return _jobs(plan, text) > 1


def exact(plan: Plan) -> dict[str, object]:
    sample = plan.config.sample
    jobs = _jobs(plan, _text(plan, plan.shards)) if sample.dedup else 0
    return _numbered(jobs, (sample.min_tokens, sample.max_tokens, plan.config.outside_dedup))


def searching(kind: str, plan: Plan) -> dict[str, object]:
    """The jobs of `near` or `past`. The second passes over most texts, so its jobs take on more."""
    text, wanted = _text(plan, plan.shards), searches(plan, kind)
    jobs = _jobs(plan, text * len(wanted), 1 if kind == "near" else SIDECAR_SIZES)
    return _numbered(jobs if _jobs(plan, text) > 1 else 0, (wanted, plan.config.outside_dedup))


def doubted_bytes(plan: Plan) -> int:
    """How much of a continued bundle's data is newer than its manifest, as in a fresh copy."""
    if not plan.continued:
        return 0
    bundle, files = Path(plan.continued.bundle), plan.continued.files.values()
    return sum(f.size for f in files if not is_as_bundled(bundle, bundle / "data" / f.path, f))


def verifying(plan: Plan, settings: object) -> dict[str, object]:
    return _numbered(_jobs(plan, doubted_bytes(plan), 1), settings)


def in_rounds(plan: Plan, rounds: int, settings: Callable[[], object]) -> dict[str, object]:
    """The steps ROUND-NUMBER of work that is shared by place. corpus/rounds.py explains those."""
    if (count := _jobs(plan, _text(plan, plan.shards), JUDGED_SIZES)) <= 1 or not rounds:
        return {}
    names = (f"{round}-{number:03d}" for round in range(rounds) for number in range(count))
    return dict.fromkeys(names, digest(count, rounds, settings()))


def grouping_rounds(plan: Plan) -> int:
    """Zero if clusters are counted, since a job would have to go through all matches anyway."""
    gathers = 0
    for source in filter(attrgetter("group_by"), plan.config.sources.values()):
        gathers += sum(2 if each.quantiles else 1 for each in source.group_by.values())
        gathers += 1 if plan.continued else 0
    return gathers + 1 if gathers and not uses_clusters(plan.config) else 0


def selection_rounds(plan: Plan) -> int:
    """One more than the times that sample/judge.py gathers something from all jobs."""
    config = plan.config
    gathers = 3 * len(config.sample.holdout.tokens)
    if plan.continued:
        gathers += 1
    if any(source.composition.edits for source in plan.sources.values()):
        gathers += 1
    if plan.block_lists:
        gathers += 4 if config.sample.near else 1
    if config.sample.tokens is not None and not config.order:
        gathers += 3
    return gathers + 1


def round_before(plan: Plan, kind: str, instance: str) -> list[str]:
    return jobs_of(plan, kind, str(int(instance.partition("-")[0]) - 1))


def last_round(plan: Plan, kind: str) -> list[str]:
    """The steps that keep the result of work that goes in rounds. A small run has none."""
    steps = plan.named(kind)
    return steps and jobs_of(plan, kind, steps[-1].partition("/")[2].partition("-")[0])


def recall(plan: Plan) -> dict[str, object]:
    if not plan.continued:
        return {}
    text = _text(plan, plan.shards) + kept_tokens(plan) * BYTES_PER_TOKEN
    return _numbered(_jobs(plan, text), plan.continued.similarity)


def shuffles(plan: Plan) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, source in plan.sources.items():
        if wanted := new_tokens_of(plan, name):
            jobs = _jobs(plan, max(_text(plan, source.shards), wanted * BYTES_PER_TOKEN))
            found |= _numbered(jobs, queue_settings(plan, name), name)
    return found


def links(plan: Plan) -> dict[str, object]:
    """The jobs that pack a source's rows, one after the other. Its queue's job is the last."""
    size = link_tokens(plan)
    return {
        f"{name}-{number:03d}": (size, queue_settings(plan, name))
        for name in plan.sources
        for number in range(min(MOST_JOBS, math.ceil(new_tokens_of(plan, name) / size)) - 1)
    }


def requests(plan: Plan) -> dict[str, object]:
    segments = new_segments(plan)
    if tokens_in(segments) * BYTES_PER_TOKEN <= SCATTERED_FROM * plan.config.shards.job_size:
        return {}
    key = digest(segments, _scatter_jobs(plan))
    return {Path(segment.prefix).name: key for segment in segments}


def _scatter_jobs(plan: Plan) -> int:
    sizes = (
        max(_text(plan, source.shards), wanted * BYTES_PER_TOKEN)
        for name, source in plan.sources.items()
        if (wanted := new_tokens_of(plan, name))
    )
    return _jobs(plan, sum(sizes), 1)


def scatters(plan: Plan) -> dict[str, object]:
    key = next(iter(requests(plan).values()), None)
    return {f"{number:03d}": key for number in range(_scatter_jobs(plan) if key else 0)}
