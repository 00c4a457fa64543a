"""The executor that starts `srun` inside each SLURM job. This is loaded only in such a job."""

import subprocess
from types import SimpleNamespace
from typing import Any

import snakemake_executor_plugin_slurm_jobstep as plugin

from tokenmill.base import slurm
from tokenmill.runner.snakemake.private import overriding, require_names


def _start_with_site_variables(command: str, env: dict[str, str], **options: Any) -> Any:
    return subprocess.Popen(command, env=env | slurm.site_variables(), **options)


@overriding
class JobStepExecutor(plugin.Executor):  # type: ignore[misc]
    def get_python_executable(self) -> str:
        """Without -P, the job's next Snakemake would search every data folder for plugins."""
        return f"{super().get_python_executable()} -P"

    def run_job(self, job: Any) -> None:
        # The plugin drops every SLURM_* variable, and offers no way to keep those that srun needs.
        if slurm.site_variables():
            require_names(plugin, "subprocess")
            names = vars(subprocess) | {"Popen": _start_with_site_variables}
            plugin.subprocess = SimpleNamespace(**names)
        super().run_job(job)
