"""NEEDS in the rules: each job's memory and time. A retry doubles both, within the partition."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tokenmill.base import slurm
from tokenmill.base.files import stamp
from tokenmill.runner.snakemake.publishing import Publishing
from tokenmill.runner.snakemake.run import Run
from tokenmill.steps.sizes import LEAST_MINUTES, SNAKEMAKE_MB, Cost, Sizes
from tokenmill.steps.waves import cost_of_job


@dataclass
class Needs:
    run: Run
    nodes: Publishing
    _costs: Callable[[str, int], Cost] | None = None
    _counted: list[str | None] | None = None

    def _limits(self, rule: str, wildcards: Any) -> slurm.Limits | None:
        """A job that asks for more than its partition has is refused, or pends for ever."""
        if not self.run.partitions:
            return None
        if wildcards.get("node"):
            return self.run.partitions.get(self.nodes.partition(wildcards))
        partition = self.run.workflow.resource(rule, "slurm_partition", wildcards)
        return self.run.partitions.get(partition or "")

    def _cost(self, step: str, threads: int) -> Cost:
        """Snakemake asks again when a job is ready, and by then the data has been counted."""
        if not self.run.workflow.is_head:  # The job has been given its resources already.
            return Cost(0, 0)
        counted = [stamp(self.run.marker(name)) for name in ("check", "select")]
        if self._costs is None or counted != self._counted:
            self._costs, self._counted = cache(partial(cost_of_job, Sizes(self.run.plan))), counted
        return self._costs(step, threads)

    def memory(self, step: str) -> Callable[..., int]:
        def megabytes(wildcards: Any, threads: int, attempt: int, rulename: str) -> int:
            own = self._cost(step.format(**wildcards), threads).memory / 1e6
            beside = SNAKEMAKE_MB if self.run.executor else 0
            wanted = int((beside + own) * 2 ** (attempt - 1))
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
