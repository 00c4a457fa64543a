"""What the rules run: `launch.py PLAN JOB ARGUMENTS`. Each job imports only what it needs."""

import os
import sys
from importlib import import_module
from pathlib import Path

from tokenmill.errors import exit_on_error
from tokenmill.files import HOST, read_record
from tokenmill.plan.model import Plan

JOBS = {
    "download": "download.job:download",
    "train": "tokenize.train:train",
    "tokenize": "tokenize.job:tokenize",
    "scan": "check.scan:scan",
    "check": "check.gate:gate",
    "overlap": "sample.overlap:find_overlap",
    "select": "sample.select:select",
    "export": "sample.export:export",
    "convert": "sample.convert:convert",
    "index": "index.job:index",
    "bundle": "publish.bundle:bundle",
    "stage": "publish.job:stage_node",
    "summary": "report.summary:summarize",
    "report": "report.page:write_report",
    "confirm": "report.confirm:confirm",
}


def run_job(plan: Plan, job: str, *arguments: str) -> None:
    module, function = JOBS[job].split(":")
    getattr(import_module(f"tokenmill.{module}"), function)(plan, *arguments)


def main() -> None:
    # `tokenmill status` reads the first and last lines of a log.
    slurm_job = f", SLURM job {job}" if (job := os.environ.get("SLURM_JOB_ID")) else ""
    print(f"started on {HOST}, process {os.getpid()}{slurm_job}", file=sys.stderr, flush=True)
    with exit_on_error():
        run_job(read_record(Path(sys.argv[1]), Plan), *sys.argv[2:])
    print("finished", file=sys.stderr)
