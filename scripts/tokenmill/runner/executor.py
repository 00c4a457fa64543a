"""What Snakemake's SLURM executor lacks for a long run. The head adds it when the run starts."""

from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from tokenmill import slurm
from tokenmill.errors import TokenmillError
from tokenmill.files import write_bytes
from tokenmill.plan.logs import read_log

LONGEST_POLL = 3  # times the profile's interval; the executor alone backs off to three minutes
POLLS_PER_AUDIT = 6


def _explain(job: Any, message: str) -> None:
    """A job that was killed, or never began, cannot log why. `status` reads only that log."""
    own = (job.aux or {}).get("slurm_logfile")
    cause = slurm.explain(f"{message}\n{read_log(own).text if own else ''}")
    for path in map(Path, job.job.log):
        log = read_log(path)
        ran = job.external_jobid is not None and log.job == job.external_jobid
        if not (ran and log.error):
            name = f"SLURM job {job.external_jobid}" if job.external_jobid else "SLURM"
            see = f" See {own}." if own and own.exists() else ""
            before = log.text.rstrip("\n") + "\n" if ran else ""
            write_bytes(path, f"{before}error: {name} {cause}.{see}\n".encode())


def _lost(run: str, jobs: list[Any], requeues: bool) -> dict[str, str]:
    """The jobs that the executor would await for ever, each with its state."""
    try:
        states = {job.id: job.state for job in slurm.run_jobs(run, ended_too=True)}
    except TokenmillError:  # the jobs outlive a restart of the controller
        return {}
    found = {job.external_jobid: states.get(job.external_jobid, "FORGOTTEN") for job in jobs}
    final = ("FORGOTTEN",) if requeues else ("FORGOTTEN", "PREEMPTED")
    return {job: state for job, state in found.items() if state in final}


def watch(executor: Any, settings: Any) -> None:
    check, report, polls = executor.check_active_jobs, executor.report_job_error, count(1)

    def report_job_error(job: Any, msg: str | None = None, **details: Any) -> None:
        if not job.job.is_group():
            with suppress(OSError):  # a full disk must not hide the failure itself
                _explain(job, msg or "")
        report(job, msg=msg, **details)

    async def check_active_jobs(jobs: list[Any]) -> AsyncIterator[Any]:
        waiting = [job async for job in check(jobs)]
        executor.next_seconds_between_status_checks = min(
            executor.next_seconds_between_status_checks,
            LONGEST_POLL * settings.init_seconds_before_status_checks,
        )
        due = waiting and settings.status_command == "squeue" and next(polls) % POLLS_PER_AUDIT == 0
        lost = _lost(executor.run_uuid, waiting, settings.requeue) if due else {}
        for job in waiting:
            if state := lost.get(job.external_jobid):
                report_job_error(job, f"SLURM-job '{job.external_jobid}' is '{state}'. ")
            else:
                yield job

    executor.report_job_error, executor.check_active_jobs = report_job_error, check_active_jobs
