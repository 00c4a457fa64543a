"""What the rules run: `launch.py PLAN JOB ARGUMENTS`. Each job imports only what it needs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import ModuleType

from tokenmill.base.errors import TokenmillError, exit_on_error
from tokenmill.base.files import HOST, write_json
from tokenmill.base.locks import exclusive, lock_beside
from tokenmill.base.progress import recorded_at
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.kinds import StepKind, no_shards
from tokenmill.steps.reuse import store_record
from tokenmill.steps.slices import CORE, read_slice
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import KINDS, SHARED_KINDS, output_of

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


def run_shared_job(plan: Plan, job: str, threads: int) -> None:
    """Do each of the job's steps that is not done yet, whatever becomes of the others."""
    from tokenmill.runner.jobs.pool import run_each

    kind, survey = SHARED_KINDS[job.partition("/")[0]], Survey(plan)
    left = [step for step in plan.shared[job] if step in plan.forced or not survey.is_current(step)]
    module = _module_of(kind)
    if left and (preload := getattr(module, "preload", None)):
        preload(plan)
    more = [] if kind.recorded else [str(max(1, threads // max(1, len(left))))]

    def work(step: str) -> None:
        with logged():
            run_job(plan, kind.name, step.partition("/")[2], *more)

    failed = run_each({step: plan.paths.log(step) for step in left}, work, threads)
    errors = [f"{output_of(plan, step)}: {cause}" for step, cause in failed.items()]
    if errors and not kind.disposable:
        heading = f"{len(errors):,} of this job's {len(plan.shared[job]):,} shards failed."
        raise TokenmillError("\n".join([heading, *errors[:ERRORS_SHOWN]]))
    # The shards of a file that could not be fetched will fail alone, when they are tokenized.
    write_json(plan.paths.marker(job), Step(notices=list(failed.values())))


@contextmanager
def logged() -> Iterator[None]:
    """`tokenmill status` reads the first and last lines of a log."""
    slurm_job = f", SLURM job {job}" if (job := os.environ.get("SLURM_JOB_ID")) else ""
    print(f"started on {HOST}, process {os.getpid()}{slurm_job}", file=sys.stderr, flush=True)
    with exit_on_error():
        yield
    print("finished", file=sys.stderr)


def main() -> None:
    path, (job, *arguments) = Path(sys.argv[1]), sys.argv[2:]
    with logged():
        if job in SHARED_KINDS:
            step = f"{job}/{arguments[0]}"
            run_shared_job(read_slice(path, step), step, int(arguments[1]) if arguments[1:] else 1)
        else:
            kind = KINDS[job]
            part = CORE if kind.reads is no_shards else kind.step(*arguments[:1])
            run_job(read_slice(path, part), job, *arguments)
