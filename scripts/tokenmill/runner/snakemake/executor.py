"""Snakemake's SLURM executor, with what a long run needs: causes in logs, and bounded waits.

This is loaded only by a head that submits jobs.
"""

import os
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake_executor_plugin_slurm import Executor
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import write_bytes
from tokenmill.runner.snakemake.private import overriding
from tokenmill.steps.logs import FINAL, read_log

LONGEST_POLL = 3  # Times the profile's interval. The executor alone backs off to three minutes.
POLLS_PER_AUDIT = 6


def _logs(job: Any) -> list[Path]:
    return [] if job.is_group() else [Path(log) for log in job.log]


def _explain(submitted: Any, report: str, slurm_log: Path | None) -> None:
    """A job that was killed, or never began, cannot log why. `status` reads only that log."""
    id = submitted.external_jobid  # It is None if sbatch refused the job.
    for path in _logs(submitted.job):
        log = read_log(path)
        ran = id is not None and log.job == id
        if not (ran and log.error):
            name = f"SLURM job {id}" if id else "SLURM" if "sbatch failed" in report else "its job"
            see = f" See {slurm_log}." if slurm_log and slurm_log.exists() else ""
            before = log.text.rstrip("\n") + "\n" if ran else ""
            before += FINAL if slurm.ending_of(report) == "deadline" else ""
            write_bytes(path, f"{before}error: {name} {slurm.explain(report)}.{see}\n".encode())


@overriding
class WatchfulExecutor(Executor):  # type: ignore[misc]
    # The logs of the jobs whose nodes are out of service. Such a job would only wait in vain.
    hopeless: set[Path]

    def __init__(self, workflow: Any, logger: Any) -> None:
        self.hopeless, self._ended = set(), set[str]()
        self._polls, self._site = 0, slurm.site_variables()
        super().__init__(workflow, logger)

    def __post_init__(self, *arguments: Any, **options: Any) -> None:
        os.environ.update(self._site)  # If the head is a job, every SLURM_* has just been dropped.
        super().__post_init__(*arguments, **options)

    def get_python_executable(self) -> str:
        """Without -P, each job's Snakemake would search every data folder for plugins."""
        return f"{super().get_python_executable()} -P"

    def run_job(self, job: Any) -> None:
        if self.hopeless.isdisjoint(_logs(job)):
            super().run_job(job)
        else:
            message = "It was not submitted, since it would end as 'DEADLINE'. "
            self._report_job_error_threadsafe(SubmittedJobInfo(job), message)

    def report_job_success(self, job_info: Any) -> None:
        self._ended.add(job_info.external_jobid)
        super().report_job_success(job_info)

    def report_job_error(self, job_info: Any, msg: str | None = None, **details: Any) -> None:
        self._ended.add(job_info.external_jobid)
        with suppress(OSError):  # A full disk must not hide the failure itself.
            slurm_log = (job_info.aux or {}).get("slurm_logfile")
            report = f"{msg or ''}\n{read_log(slurm_log).text if slurm_log else ''}"
            _explain(job_info, report, slurm_log)
        super().report_job_error(job_info, msg=msg, **details)

    def _lost(self, ids: list[str]) -> dict[str, str]:
        """The jobs that the executor would await for ever, each with its state."""
        settings, self._polls = self.workflow.executor_settings, self._polls + 1
        if not ids or settings.status_command != "squeue" or self._polls % POLLS_PER_AUDIT:
            return {}
        try:
            states = {job.id: job.state for job in slurm.run_jobs(self.run_uuid, ended_too=True)}
        except TokenmillError:  # The jobs outlive a restart of SLURM's controller.
            return {}
        final = ("FORGOTTEN",) if settings.requeue else ("FORGOTTEN", "PREEMPTED")
        return {id: state for id in ids if (state := states.get(id, "FORGOTTEN")) in final}

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        # The executor's own answer is not used. If SLURM does not answer a poll, it leaves out
        # every job, and the run would wait for them for ever.
        async for _ in super().check_active_jobs(active_jobs):
            pass
        longest = LONGEST_POLL * self.workflow.executor_settings.init_seconds_before_status_checks
        wait: float = self.next_seconds_between_status_checks
        self.next_seconds_between_status_checks: float = min(wait, longest)
        waiting = [job for job in active_jobs if job.external_jobid not in self._ended]
        states = self._lost([job.external_jobid for job in waiting])
        for job in waiting:
            if state := states.get(job.external_jobid):
                self.report_job_error(job, f"SLURM-job '{job.external_jobid}' is '{state}'. ")
            else:
                yield job
