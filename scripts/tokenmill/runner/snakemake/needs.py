"""NEEDS in the rules: each job's memory and time. A retry doubles both, within the partition."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import stamp
from tokenmill.runner.snakemake.publishing import Publishing
from tokenmill.runner.snakemake.run import Run
from tokenmill.steps.sizes import Cost, Sizes
from tokenmill.steps.table import cost_of

SNAKEMAKE_MB = 500  # Each SLURM job also runs two Snakemake processes.
LEAST_MINUTES = 10


@dataclass
class Needs:
    run: Run
    nodes: Publishing
    _costs: Callable[[str, int], Cost] | None = None
    _counted: list[str | None] | None = None

    @cached_property
    def _partitions(self) -> dict[str, slurm.Limits]:
        if not (self.run.submits and slurm.available()):
            return {}
        with suppress(TokenmillError):  # If SLURM is down, sbatch will say so.
            return slurm.partition_limits()
        return {}

    def _limits(self, rule: str, wildcards: Any) -> slurm.Limits | None:
        """A job that asks for more than its partition has is refused, or pends for ever."""
        if not self._partitions:
            return None
        if wildcards.get("node"):
            return self._partitions.get(self.nodes.partition(wildcards))
        partition = self.run.workflow.resource(rule, "slurm_partition", wildcards)
        return self._partitions.get(partition or "")

    def _cost(self, step: str, threads: int) -> Cost:
        """Snakemake asks again when a job is ready, and by then the data has been counted."""
        if not self.run.workflow.is_head:  # The job has been given its resources already.
            return Cost(0, 0)
        counted = [stamp(self.run.marker(name)) for name in ("check", "select")]
        if self._costs is None or counted != self._counted:
            self._costs, self._counted = cache(partial(cost_of, Sizes(self.run.plan))), counted
        return self._costs(step, threads)

    def memory(self, step: str) -> Callable[..., int]:
        def megabytes(wildcards: Any, threads: int, attempt: int, rulename: str) -> int:
            own = self._cost(step.format(**wildcards), threads).memory / 1e6
            wanted = int((SNAKEMAKE_MB + own) * 2 ** (attempt - 1))
            limits = self._limits(rulename, wildcards)
            return min(wanted, limits.mem_mb) if limits else wanted

        return megabytes

    def time(self, step: str) -> Callable[..., int]:
        def minutes(wildcards: Any, threads: int, attempt: int, rulename: str) -> int:
            seconds = self._cost(step.format(**wildcards), threads).seconds
            wanted = int((LEAST_MINUTES + math.ceil(seconds / 60)) * 2 ** (attempt - 1))
            limits = self._limits(rulename, wildcards)
            return min(wanted, limits.minutes) if limits and limits.minutes else wanted

        return minutes
