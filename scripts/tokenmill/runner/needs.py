"""NEEDS in the rules: each job's memory and time. A retry doubles both, within the partition."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from tokenmill import slurm
from tokenmill.errors import TokenmillError
from tokenmill.runner.publishing import Publishing
from tokenmill.runner.run import Run
from tokenmill.sources.estimates import SLOW_BYTES_PER_SECOND

SNAKEMAKE_MB = 500  # Each SLURM job also runs two Snakemake processes.
TRAINING_BYTES_PER_BYTE = 20
COPY_BYTES_PER_SECOND = 20e6  # This is the speed of a busy shared file system.


@dataclass
class Needs:
    run: Run
    nodes: Publishing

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

    def _minutes(self, seconds: float, rule: str, wildcards: Any, attempt: int) -> int:
        wanted = int((10 + math.ceil(seconds / 60)) * 2 ** (attempt - 1))
        limits = self._limits(rule, wildcards)
        return min(wanted, limits.minutes) if limits and limits.minutes else wanted

    def mem_mb(self, own: int, per_thread: int = 0) -> Callable[..., int]:
        def megabytes(wildcards: Any, threads: int, attempt: int, rulename: str) -> int:
            wanted = int((SNAKEMAKE_MB + own + per_thread * threads) * 2 ** (attempt - 1))
            limits = self._limits(rulename, wildcards)
            return min(wanted, limits.mem_mb) if limits else wanted

        return megabytes

    def runtime(self, share: float = 1.0, minutes: int = 0) -> Callable[..., int]:
        """For a job that copies `share` of the run's tokens, and works `minutes` besides."""

        def limit(wildcards: Any, attempt: int, rulename: str) -> int:
            seconds = 60 * minutes + self._text_bytes * share / COPY_BYTES_PER_SECOND
            return self._minutes(seconds, rulename, wildcards, attempt)

        return limit

    def training_mem_mb(self, wildcards: Any, attempt: int, rulename: str) -> int:
        train = self.run.config.tokenizer.train
        text = min(self._text_bytes, train.text_size if train else 0)
        own = 500 + int(text * TRAINING_BYTES_PER_BYTE / 1e6)
        return self.mem_mb(own)(wildcards, 1, attempt, rulename)

    def runtime_each(self, kind: str) -> Callable[..., int]:
        """For jobs that share the run's tokens. One of them may get four times the average."""
        count = cache(lambda: len(self.run.plan.named(kind)))
        return lambda wildcards, attempt, rulename: self.runtime(4 / max(4, count()))(
            wildcards, attempt, rulename
        )

    def shard_runtime(self, wildcards: Any, attempt: int, rulename: str) -> int:
        seconds = self.run.plan.shards[wildcards.shard].text_bytes / SLOW_BYTES_PER_SECOND
        return self._minutes(seconds, rulename, wildcards, attempt)

    @cached_property
    def _text_bytes(self) -> float:
        return sum(shard.text_bytes for shard in self.run.plan.shards.values())
