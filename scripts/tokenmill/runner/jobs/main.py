"""What the rules run: `launch.py PLAN JOB ARGUMENTS`. Each job imports only what it needs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from tokenmill.base.allocation import allocated_megabytes
from tokenmill.base.errors import Interrupted, TokenmillError, exit_on_error, is_final
from tokenmill.base.files import HOST, write_json
from tokenmill.base.locks import exclusive, lock_beside
from tokenmill.base.progress import recorded_at
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.kinds import StepKind, no_shards
from tokenmill.steps.logs import FINAL, read_log
from tokenmill.steps.reuse import store_record
from tokenmill.steps.slices import CORE, read_slice
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import KINDS, MIXED, SHARED_KINDS, SHARED_RULES, output_of, split_step

ERRORS_SHOWN = 20


def _module_of(kind: StepKind) -> ModuleType:
    return import_module(f"tokenmill.{kind.job.partition(':')[0]}")


def run_job(plan: Plan, job: str, *arguments: str) -> None:
    kind = KINDS[job]
    work = attrgetter(kind.job.partition(":")[2])(_module_of(kind))
    step = kind.step(*arguments[:1])
    arguments = (kind.name, *arguments) if kind.is_pass else arguments
    with recorded_at(plan.paths.progress(step)) if kind.unit != "jobs" else nullcontext():
        if not kind.recorded:
            work(plan, *arguments)
            return
        with exclusive(lock_beside(plan.paths.marker(step)), "a job that is doing the same step"):
            made_from = Survey(plan).made_from(step)
            store_record(plan, step, work(plan, *arguments), made_from)


def _preload(plan: Plan, kind: StepKind) -> None:
    """Load what all steps of a kind need. A process that is forked afterwards has it too."""
    getattr(_module_of(kind), "preload", lambda plan: None)(plan)


def _run_steps(plan: Plan, steps: list[str], threads: int) -> dict[str, str]:
    """Do steps that do not need each other. Returns why any failed."""
    from tokenmill.runner.jobs.pool import run_each

    def work(step: str) -> None:
        kind, instance = split_step(step)
        words = [instance] if instance else []
        words += [str(max(1, threads // len(steps)))] if kind.name == "tokenize" else []
        with logged():
            if kind.recorded and step in plan.forced:  # If it fails, it must not count as done.
                plan.paths.marker(step).unlink(missing_ok=True)
            _preload(plan, kind)
            run_job(plan, kind.name, *words)

    return run_each({step: plan.paths.log(step) for step in steps}, work, threads)


def _fail(plan: Plan, failed: dict[str, str], lines: list[str]) -> NoReturn:
    are_final = all(read_log(plan.paths.log(step)).is_final for step in failed)
    raise (TokenmillError if are_final else Interrupted)("\n".join(lines[: ERRORS_SHOWN + 1]))


def run_shared_job(plan: Plan, job: str, threads: int) -> None:
    """Do each of the job's steps that is not done yet, whatever becomes of the others."""
    kind, survey = SHARED_KINDS[job.partition("/")[0]], Survey(plan)
    left = [step for step in plan.shared[job] if step in plan.forced or not survey.is_current(step)]
    if left:
        _preload(plan, kind)
    failed = _run_steps(plan, left, threads)
    if failed and not kind.disposable:
        heading = f"{len(failed):,} of this job's {len(plan.shared[job]):,} shards failed."
        _fail(plan, failed, [heading, *(f"{output_of(plan, s)}: {failed[s]}" for s in failed)])
    # The shards of a file that could not be fetched will fail alone, when they are tokenized.
    write_json(plan.paths.marker(job), Step(notices=list(failed.values())))


def run_mixed_job(plan: Plan, job: str, threads: int) -> None:
    """Do the job's waves in turn. A step that fails holds up only the steps that need it."""
    from tokenmill.steps.waves import among, steps_left, waves_of

    graph, failed, skipped = among(plan, plan.shared[job]), dict[str, str](), set[str]()
    # This file lists the steps that an earlier attempt got through.
    ended = plan.paths.marker(job).with_suffix(".txt")
    ended.parent.mkdir(parents=True, exist_ok=True)
    if plan.forced and ended.exists():
        plan.forced &= {*graph} - {*ended.read_text().splitlines()}
    # In a second attempt, a pass whose files have been used and deleted is not wanted any more.
    used = {need for needs in graph.values() for need in needs if split_step(need)[0].disposable}
    left = steps_left(Survey(plan), (step for step in graph if step not in used))
    for wave in waves_of(graph):
        skipped |= {s for s in wave if any(n in failed or n in skipped for n in graph[s])}
        failed |= _run_steps(plan, [s for s in wave if s in left and s not in skipped], threads)
        if plan.forced and not failed:
            with ended.open("a") as file:
                file.writelines(f"{step}\n" for step in wave)
    if failed:
        _fail(plan, failed, list(dict.fromkeys(failed.values())))
    write_json(plan.paths.marker(job), Step())


@contextmanager
def logged() -> Iterator[None]:
    """`tokenmill status` reads the first and last lines of a log."""
    slurm_job = f", SLURM job {job}" if (job := os.environ.get("SLURM_JOB_ID")) else ""
    slurm_job += f" of {memory} MB" if job and (memory := allocated_megabytes()) else ""
    print(f"started on {HOST}, process {os.getpid()}{slurm_job}", file=sys.stderr, flush=True)
    with exit_on_error():
        try:
            yield
        except (TokenmillError, OSError) as error:
            print(end=FINAL if is_final(error) else "", file=sys.stderr)
            raise
    print("finished", file=sys.stderr)


def main() -> None:
    path, (job, *arguments) = Path(sys.argv[1]), sys.argv[2:]
    with logged():
        if job in SHARED_RULES:
            step, run = f"{job}/{arguments[0]}", run_mixed_job if job == MIXED else run_shared_job
            run(read_slice(path, step), step, int(arguments[1]) if arguments[1:] else 1)
        else:
            kind = KINDS[job]
            part = CORE if kind.reads is no_shards else kind.step(*arguments[:1])
            run_job(read_slice(path, part), job, *arguments)
