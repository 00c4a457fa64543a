"""Every use of a private name of Snakemake's two SLURM plugins. See also compat.py."""

import os
import re
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

# These tell SLURM's commands how to reach the controller. The other SLURM_* describe one job.
SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def keep_site_variables() -> None:
    """Both SLURM plugins drop every SLURM_* variable: before `srun`, and if the head is a job."""
    if not (kept := {name: os.environ[name] for name in SITE_VARIABLES if name in os.environ}):
        return
    if executor := sys.modules.get("snakemake_executor_plugin_slurm"):
        delete = executor.delete_slurm_environment

        def delete_the_others() -> None:
            delete()
            os.environ.update(kept)

        vars(executor)["delete_slurm_environment"] = delete_the_others
    if job_step := sys.modules.get("snakemake_executor_plugin_slurm_jobstep"):

        def start(*arguments: Any, **options: Any) -> Any:
            options["env"] = options.get("env") and options["env"] | kept
            return subprocess.Popen(*arguments, **options)

        vars(job_step)["subprocess"] = SimpleNamespace(**vars(subprocess) | {"Popen": start})


def keep_jobs_out_of_data() -> None:
    """Start jobs with `python -P`, or Snakemake would search every data folder for plugins."""
    for name in "snakemake_executor_plugin_slurm", "snakemake_executor_plugin_slurm_jobstep":
        if plugin := sys.modules.get(name):
            usual = plugin.Executor.get_python_executable
            plugin.Executor.get_python_executable = lambda self, usual=usual: f"{usual(self)} -P"


class SlurmJob(NamedTuple):
    id: str | None  # None if sbatch refused it.
    logs: list[Path]
    slurm_log: Path | None


class SlurmExecutor:
    def __init__(self, executor: Any, settings: Any) -> None:
        self._executor = executor
        self.run_name: str = executor.run_uuid  # SLURM's name for every job of this run.
        self.poll_seconds: int = settings.init_seconds_before_status_checks
        self.polls_squeue: bool = settings.status_command == "squeue"
        self.requeues: bool = settings.requeue

    def on_failure(self, callback: Callable[[SlurmJob, str], None]) -> None:
        """Call back with each job that fails and the executor's message, before it is reported."""
        report = self._executor.report_job_error

        def report_job_error(submitted: Any, msg: str | None = None, **details: Any) -> None:
            if not submitted.job.is_group():
                logs = [Path(log) for log in submitted.job.log]
                own = (submitted.aux or {}).get("slurm_logfile")
                callback(SlurmJob(submitted.external_jobid, logs, own), msg or "")
            report(submitted, msg=msg, **details)

        self._executor.report_job_error = report_job_error

    def before_submission(self, refusal: Callable[[list[Path]], str | None]) -> None:
        """Fail a job without submitting it, if `refusal` gives a message for its logs."""
        from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

        executor, submit = self._executor, self._executor.run_job

        def run_job(job: Any) -> None:
            if not job.is_group() and (message := refusal([Path(log) for log in job.log])):
                executor._report_job_error_threadsafe(SubmittedJobInfo(job), message)
            else:
                submit(job)

        executor.run_job = run_job

    def after_poll(self, longest_wait: int, lost: Callable[[list[str]], dict[str, str]]) -> None:
        """Limit the wait between polls, and fail the jobs for which `lost` gives a state."""
        executor, check = self._executor, self._executor.check_active_jobs
        ended: set[str] = set()

        def noting_the_end(report: Callable[..., None]) -> Callable[..., None]:
            def report_end(job: Any, *arguments: Any, **details: Any) -> None:
                ended.add(job.external_jobid)
                report(job, *arguments, **details)

            return report_end

        async def check_active_jobs(jobs: list[Any]) -> AsyncIterator[Any]:
            # The executor's own answer is not used. If SLURM does not answer a poll, it leaves out
            # every job, and the run would wait for them for ever.
            async for _ in check(jobs):
                pass
            waiting = [job for job in jobs if job.external_jobid not in ended]
            wait = executor.next_seconds_between_status_checks
            executor.next_seconds_between_status_checks = min(wait, longest_wait)
            states = lost([job.external_jobid for job in waiting])
            for job in waiting:
                if state := states.get(job.external_jobid):
                    executor.report_job_error(
                        job, f"SLURM-job '{job.external_jobid}' is '{state}'. "
                    )
                else:
                    yield job

        executor.report_job_success = noting_the_end(executor.report_job_success)
        executor.report_job_error = noting_the_end(executor.report_job_error)
        executor.check_active_jobs = check_active_jobs
