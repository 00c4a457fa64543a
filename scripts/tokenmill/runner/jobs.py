"""What the rules run: `launch.py PLAN JOB ARGUMENTS`. Each job imports only what it needs."""

import os
import sys
from importlib import import_module
from pathlib import Path

from tokenmill.errors import exit_on_error
from tokenmill.files import HOST, read_record
from tokenmill.locks import exclusive, lock_beside
from tokenmill.plan.model import Plan
from tokenmill.plan.staleness import Survey
from tokenmill.plan.steps import KINDS
from tokenmill.plan.work import store_record


def run_job(plan: Plan, job: str, *arguments: str) -> None:
    kind = next(kind for kind in KINDS.values() if job in (kind.name, kind.command))
    module, name = kind.job.split(":")
    work = getattr(import_module(f"tokenmill.{module}"), name)
    if not kind.recorded:
        work(plan, *arguments)
        return
    step = kind.step(*arguments)
    with exclusive(lock_beside(plan.paths.marker(step)), "a job that is doing the same step"):
        made_from = Survey(plan).made_from(step)
        store_record(plan, step, work(plan, *arguments), made_from)


def main() -> None:
    # `tokenmill status` reads the first and last lines of a log.
    slurm_job = f", SLURM job {job}" if (job := os.environ.get("SLURM_JOB_ID")) else ""
    print(f"started on {HOST}, process {os.getpid()}{slurm_job}", file=sys.stderr, flush=True)
    with exit_on_error():
        run_job(read_record(Path(sys.argv[1]), Plan), *sys.argv[2:])
    print("finished", file=sys.stderr)
