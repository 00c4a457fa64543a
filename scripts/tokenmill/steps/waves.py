"""On a cluster, let small steps share a job, since every job in a row means another wait.

A wave is a set of steps that need only earlier waves. Neighbouring waves go into one job for as
long as that job does each of them nearly as fast as a job for each step would. As in sharing.py,
only what is left is shared out, and no path or record depends on it.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial

from tokenmill.base.slurm import Limits
from tokenmill.plan.model import Plan
from tokenmill.steps.instances import TARGETS
from tokenmill.steps.sizes import LEAST_MINUTES, SNAKEMAKE_MB, Cost, Sizes
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import MIXED, cost_of, needs_of, split_step, steps_through

# These are in the seconds that jobs ask for, which are many times those that they take.
WORTH_A_WAIT = 1800  # For sharing a job, a wave may take this much longer, or twice as long.
WORTH_MORE_CORES = 600  # A job that asks for more cores waits longer, so they must save this much.
STEP_SECONDS = 1  # For starting a step.
HEAD_STEP = Cost(500e6, 0)  # For a step that the head would do itself.
Graph = dict[str, list[str]]  # Each step with those that it waits for, which come before it.


@dataclass(frozen=True)
class Room:
    """The most that a shared job may ask for."""

    threads: int = 8
    memory: float = 15e9
    seconds: float = 4 * 3600 - 60 * LEAST_MINUTES


def room_in(limits: Limits | None) -> Room:
    usual = Room()
    if limits is None:
        return usual
    return Room(
        min(usual.threads, limits.cores),
        min(usual.memory, 1e6 * (limits.mem_mb - SNAKEMAKE_MB)),
        min(usual.seconds, 60 * (limits.minutes or math.inf) / 2),
    )


def goals_of(plan: Plan, target: str) -> list[str]:
    """The steps that one of the workflow's targets asks for, less its summary and report."""
    if target == "download":
        return plan.named("download")
    if target in ("tokenize", "annotate"):
        annotated = [*plan.named("annotate"), *plan.named("attributes")]
        shards = [f"tokenize/{shard}" for shard in plan.shards]
        return shards + annotated if target == "annotate" else shards
    return steps_through(plan, target if target in TARGETS else TARGETS[-1])


def steps_left(survey: Survey, goals: Iterable[str]) -> Graph:
    """What must be done to reach `goals`."""
    graph: Graph = {}

    @cache
    def is_left(step: str) -> bool:
        if survey.will_run(step):
            needs = needs_of(survey.plan, step)
            graph[step] = [n for n in needs if survey.waits_for(step, n) and is_left(n)]
        return step in graph

    for step in goals:
        is_left(step)
    return graph


def among(plan: Plan, steps: list[str]) -> Graph:
    own = set(steps)
    return {step: [need for need in needs_of(plan, step) if need in own] for step in steps}


def waves_of(graph: Graph) -> list[list[str]]:
    """Needs that are not in `graph` count as met."""
    depths: dict[str, int] = {}
    waves: dict[int, list[str]] = {}
    for step, needs in graph.items():
        depths[step] = 1 + max((depths.get(need, 0) for need in needs), default=0)
        waves.setdefault(depths[step], []).append(step)
    return list(waves.values())


def _cost(sizes: Sizes, step: str) -> Cost:
    cost = cost_of(sizes, step) if split_step(step)[0].cost else HEAD_STEP
    return Cost(cost.memory, cost.seconds + STEP_SECONDS)


def _together(waves: Iterable[list[Cost]], threads: int) -> Cost:
    """Of doing one wave after another, with each step on the first thread that is free."""
    memory = seconds = 0.0
    for wave in waves:
        ends = [0.0] * threads
        for cost in wave:
            heapq.heapreplace(ends, ends[0] + cost.seconds)
        seconds += max(ends)
        memory = max(memory, sum(heapq.nlargest(threads, (cost.memory for cost in wave))))
    return Cost(memory, seconds)


def cost_of_job(sizes: Sizes, job: str, threads: int) -> Cost:
    if not job.startswith(f"{MIXED}/"):
        return cost_of(sizes, job, threads)
    plan, steps = sizes.plan, sizes.plan.shared[job]
    if "check" in steps and not Survey(plan).is_current("check"):
        sizes = Sizes(plan, is_counted=False)
    waves = waves_of(among(plan, steps))
    return _together(([_cost(sizes, step) for step in wave] for wave in waves), threads)


def _keeps_pace(wave: list[Cost], threads: int) -> bool:
    longest = max(cost.seconds for cost in wave)
    return _together([wave], threads).seconds <= longest + max(longest, WORTH_A_WAIT)


def _threads_for(waves: list[list[Cost]], room: Room) -> int | None:
    """How many threads one job should have for these waves, or None if they do not fit in one."""
    seconds: dict[int, float] = {}
    for threads in range(1, room.threads + 1):
        whole = _together(waves, threads)
        fits = whole.memory <= room.memory and whole.seconds <= room.seconds
        if fits and all(_keeps_pace(wave, threads) for wave in waves):
            seconds[threads] = whole.seconds
    enough = min(seconds.values(), default=0) + WORTH_MORE_CORES
    return next((threads for threads in seconds if seconds[threads] <= enough), None)


def _costs_within(room: Room, cost: Callable[[str], Cost], wave: list[str]) -> list[Cost] | None:
    """None as soon as the wave proves too large for one job, which spares pricing the rest."""
    costs, seconds = [], 0.0
    for step in wave:
        costs.append(cost(step))
        if (seconds := seconds + costs[-1].seconds) > room.threads * room.seconds:
            return None
    return costs


def _stretches(
    graph: Graph, sizes: Sizes, room: Room, alone: Callable[[str], bool]
) -> Iterator[tuple[list[str], int]]:
    """The steps and the threads of each run of waves that fits in one job."""
    steps, costs, threads = list[str](), list[list[Cost]](), 1
    for wave in waves_of(graph):
        own = None if any(map(alone, wave)) else _costs_within(room, partial(_cost, sizes), wave)
        if own and (found := _threads_for([*costs, own], room)):
            steps, costs, threads = steps + wave, [*costs, own], found
            continue
        yield steps, threads
        found = _threads_for([own], room) if own else None
        steps, costs, threads = (wave, [own], found) if own and found else ([], [], 1)
    yield steps, threads


def share_steps(
    plan: Plan, graph: Graph, room: Room, alone: Callable[[str], bool] = lambda step: False
) -> dict[str, tuple[list[str], int]]:
    """The shared jobs, each with its steps in order and its threads.

    A wave that has a step for which `alone` holds keeps a job for each of its steps.
    """
    # Downloads have a limit of their own, and mostly run where the network is.
    graph = {step: needs for step, needs in graph.items() if not step.startswith("download/")}
    jobs: dict[str, tuple[list[str], int]] = {}
    for steps, threads in _stretches(graph, Sizes(plan, "check" not in graph), room, alone):
        taken = {step for step in steps if split_step(step)[0].cost}
        if len(taken) > 1:
            for step in reversed(steps):  # The head keeps those of its steps that come last.
                taken.update(graph[step] if step in taken else ())
            jobs[f"{MIXED}/{len(jobs):03d}"] = [step for step in steps if step in taken], threads
    return jobs


def count_waits(plan: Plan, graph: Graph, shared: dict[str, list[str]]) -> tuple[int, int]:
    """The jobs that are submitted, and the most of them that wait for each other in a row."""
    job_of = {step: job for job, steps in shared.items() for step in steps}
    needs: dict[str, set[str]] = {}
    submitted = set()
    for step in graph:
        job, kind = job_of.get(step, step), split_step(step)[0]
        needs.setdefault(job, set()).update(job_of.get(need, need) for need in graph[step])
        if kind.cost and (kind.name != "download" or plan.config.download.run_on != "login"):
            submitted.add(job)

    @cache
    def waits(job: str) -> int:
        return (job in submitted) + max(map(waits, needs[job] - {job}), default=0)

    return len(submitted), max(map(waits, needs), default=0)
