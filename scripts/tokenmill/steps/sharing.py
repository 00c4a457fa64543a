"""Keep a large run to a bounded number of jobs, by letting neighbouring shards share one.

Only the work that is left is shared out, afresh at each start. No path or record depends on it, so
a run that must redo three of its 100,000 shards has three small jobs.
"""

from collections.abc import Container
from itertools import accumulate

from tokenmill.plan.model import Plan
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import KINDS, needs_of

SHARD_OVERHEAD = 1e6  # A shard's fixed costs are about those of this many bytes of text.


def shares_jobs(plan: Plan) -> bool:
    return len(plan.shards) > plan.config.shards.max_jobs


def _cut_evenly(weights: dict[str, float], most: int) -> list[list[str]]:
    """At most `most` runs of neighbours, of about equal weight."""
    if len(weights) <= most:
        return [[step] for step in weights]
    total = sum(weights.values())
    runs: dict[int, list[str]] = {}
    for (step, weight), end in zip(weights.items(), accumulate(weights.values()), strict=True):
        runs.setdefault(int(most * (end - weight / 2) / total), []).append(step)
    return list(runs.values())


def jobs_left(plan: Plan, survey: Survey, alone: Container[str] = ()) -> dict[str, list[str]]:
    """The jobs that download and tokenize what is left, each with its steps.

    A job that has one step is named as that step. The steps in `alone` get such a job, and so do
    their downloads.
    """
    jobs: dict[str, list[str]] = {}
    tokenize: dict[str, float] = {}
    needed: dict[str, float] = {}
    spare: dict[str, float] = {}  # Only the target `download` fetches a finished shard's files.

    def is_left(step: str) -> bool:
        return step in plan.forced or not survey.is_current(step)

    annotated = {need for step in plan.named("annotate") for need in needs_of(plan, step)}
    for name, shard in plan.shards.items():
        step, download = f"tokenize/{name}", shard.download and f"download/{shard.download}"
        forced = plan.forced and not plan.forced.isdisjoint(needs_of(plan, step))
        left, weight = forced or is_left(step), SHARD_OVERHEAD + shard.text_bytes
        if download and is_left(download):
            (needed if left or download in annotated else spare)[download] = weight
            if download in alone or step in alone:
                jobs[download] = [download]
        if step in alone:
            jobs[step] = [step]
        elif left:
            tokenize[step] = weight
    spare = {step: weight for step, weight in spare.items() if step not in needed}
    for kind, lists in ("download", (needed, spare)), ("tokenize", (tokenize,)):
        unplaced = ({s: w for s, w in weights.items() if s not in jobs} for weights in lists)
        runs = [run for some in unplaced for run in _cut_evenly(some, plan.config.shards.max_jobs)]
        for number, run in enumerate(runs):
            jobs[f"{KINDS[kind].shared_as}/{number:03d}" if len(run) > 1 else run[0]] = run
    return jobs


def only_shared(jobs: dict[str, list[str]]) -> dict[str, list[str]]:
    return {job: steps for job, steps in jobs.items() if len(steps) > 1}
