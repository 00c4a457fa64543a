"""Add what Snakemake's SLURM executor lacks for a long run: causes in logs, and bounded waits."""

from contextlib import suppress
from itertools import count
from pathlib import Path

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import write_bytes
from tokenmill.runner.snakemake.private_slurm import SlurmExecutor, SlurmJob
from tokenmill.steps.logs import read_log

LONGEST_POLL = 3  # Times the profile's interval. The executor alone backs off to three minutes.
POLLS_PER_AUDIT = 6


def _explain(job: SlurmJob, cause: str, refused: bool) -> None:
    """A job that was killed, or never began, cannot log why. `status` reads only that log."""
    for path in job.logs:
        log = read_log(path)
        ran = job.id is not None and log.job == job.id
        if not (ran and log.error):
            name = f"SLURM job {job.id}" if job.id else "SLURM" if refused else "its job"
            see = f" See {job.slurm_log}." if job.slurm_log and job.slurm_log.exists() else ""
            before = log.text.rstrip("\n") + "\n" if ran else ""
            write_bytes(path, f"{before}error: {name} {cause}.{see}\n".encode())


def watch(executor: SlurmExecutor, overdue: set[Path], hopeless: set[Path]) -> None:
    """Jobs are known by their logs. Those that miss their deadline are added to `overdue`.

    An overdue or `hopeless` job fails at once, since a retry would only wait all over again.
    """
    polls = count(1)

    def explain(job: SlurmJob, message: str) -> None:
        with suppress(OSError):  # A full disk must not hide the failure itself.
            report = f"{message}\n{read_log(job.slurm_log).text if job.slurm_log else ''}"
            if slurm.ending_of(report) == "deadline":
                overdue.update(job.logs)
            _explain(job, slurm.explain(report), "sbatch failed" in report)

    def lost(jobs: list[str]) -> dict[str, str]:
        """The jobs that the executor would await for ever, each with its state."""
        if not (jobs and executor.polls_squeue and next(polls) % POLLS_PER_AUDIT == 0):
            return {}
        try:
            states = {
                job.id: job.state for job in slurm.run_jobs(executor.run_name, ended_too=True)
            }
        except TokenmillError:  # The jobs outlive a restart of SLURM's controller.
            return {}
        final = ("FORGOTTEN",) if executor.requeues else ("FORGOTTEN", "PREEMPTED")
        return {job: state for job in jobs if (state := states.get(job, "FORGOTTEN")) in final}

    def refusal(logs: list[Path]) -> str | None:
        late = any(log in overdue or log in hopeless for log in logs)
        return "It was not submitted, since it would end as 'DEADLINE'. " if late else None

    executor.before_submission(refusal)
    executor.on_failure(explain)
    executor.after_poll(LONGEST_POLL * executor.poll_seconds, lost)
