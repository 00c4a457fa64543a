"""NEEDS as copies of the first release's rules use it. The figures that they pass are floors."""

from collections.abc import Callable
from typing import Any

from tokenmill.plan.steps import KINDS
from tokenmill.runner import needs


def _step(rule: str, wildcards: Any) -> str | None:
    kind = next((kind for kind in KINDS.values() if kind.rule == rule), None)
    return kind.step(*list(wildcards)[-1:]) if kind else None


class Needs(needs.Needs):
    def mem_mb(self, own: int, per_thread: int = 0) -> Callable[..., int]:
        def megabytes(wildcards: Any, threads: int, attempt: int, rulename: str) -> int:
            floor = needs.SNAKEMAKE_MB + own + per_thread * threads
            if step := _step(rulename, wildcards):
                return max(floor, self.memory(step)(wildcards, threads, attempt, rulename))
            return int(floor * 2 ** (attempt - 1))

        return megabytes

    def runtime(self, share: float = 1.0, minutes: int = 0) -> Callable[..., int]:
        def limit(wildcards: Any, attempt: int, rulename: str) -> int:
            step = _step(rulename, wildcards) or "stage"  # A user's own rule may copy all the data.
            return max(minutes, self.time(step)(wildcards, 1, attempt, rulename))

        return limit

    def runtime_each(self, kind: str) -> Callable[..., int]:
        return self.runtime()

    def shard_runtime(self, wildcards: Any, attempt: int, rulename: str) -> int:
        return self.runtime()(wildcards, attempt, rulename)

    def training_mem_mb(self, wildcards: Any, attempt: int, rulename: str) -> int:
        return self.mem_mb(0)(wildcards, 1, attempt, rulename)
