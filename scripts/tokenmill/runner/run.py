"""Each rule's paths and inputs, and the start and end of a run."""

import os
import sys
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.errors import exit_on_error
from tokenmill.files import write_bytes
from tokenmill.plan.logs import read_log
from tokenmill.plan.model import STAGES
from tokenmill.runner.start import command_line, find_plan

LAUNCHER = Path(__file__).resolve().parents[1] / "launch.py"
ERRORS_SHOWN = 10


class Run:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self.asked = command_line(workflow)
        with exit_on_error():
            self.plan, self.plan_path = find_plan(workflow, config, self.asked)
        self.workflow, self.paths, self.config = workflow, self.plan.paths, self.plan.config
        if workflow.is_main_process:
            workflow.register_resource("downloads", self.config.download.parallel)

    @property
    def submits(self) -> bool:
        """Whether this process sends jobs to SLURM, or would if it were not only looking."""
        if self.asked.looking_only or self.workflow.executor_plugin is None:
            return self.asked.executor == "slurm"
        return bool(self.workflow.is_main_process and self.workflow.non_local_exec)

    # Taking `output` marks this as derived, so a new plan or environment reruns nothing.
    def job(self, wildcards: Any, output: Any) -> list[str]:
        methods = self.workflow.deployment_settings.deployment_method
        in_conda = any(method.name == "CONDA" for method in methods)
        return ["python" if in_conda else sys.executable, "-P", str(LAUNCHER), str(self.plan_path)]

    def marker(self, step: str) -> str:
        return str(self.paths.marker(step))

    def markers(self, *families: str) -> Callable[[Any], list[str]]:
        return lambda _: [self.marker(step) for name in families for step in self.plan.named(name)]

    def log(self, step: str) -> str:
        return str(self.paths.log(step))

    def settings(self, step: str) -> Callable[[Any], str]:
        return lambda wildcards: self.plan.steps[step.format(**wildcards)]

    @cached_property
    def _current(self) -> Callable[[str], object]:
        from tokenmill.runner.head import current_receipt, tokenizer_digest

        tokenizer = tokenizer_digest(self.plan)
        return lambda shard: current_receipt(self.plan, shard, tokenizer)

    def shard_stamp(self, wildcards: Any) -> str:
        return self.plan.shards[wildcards.shard].stamp

    def shard_download(self, wildcards: Any) -> list[str]:
        if wildcards.shard not in self.plan.shards:
            sys.exit(f"error: {self.paths.shard(wildcards.shard)} is not a shard of this run.")
        download = self.plan.shards[wildcards.shard].download
        if not download or not self.workflow.is_main_process:
            return []
        # A finished shard needs no raw file, even when a sibling has it fetched again.
        marker = self.marker(f"download/{download}")
        needless = not os.path.exists(marker) and self._current(wildcards.shard)
        return [] if needless and not self._forced(wildcards.shard) else [marker]

    def _forced(self, shard: str) -> bool:
        asked = self.workflow.dag_settings
        named = {*asked.forcerun, *(asked.targets if asked.forcetargets else ())}
        return bool(asked.forceall or named & {str(self.paths.shard(shard)), "tokenize_shard"})

    def trained_tokenizer(self, wildcards: Any) -> list[str]:
        return [str(self.plan.tokenizer.path)] if self.config.tokenizer.train else []

    def training_downloads(self, wildcards: Any) -> list[str]:
        train = self.config.tokenizer.train
        if not train or self.plan.tokenizer.path.exists():
            return []
        shards = [s for s in self.plan.shards.values() if s.source in (train.sources or [s.source])]
        return [self.marker(f"download/{shard.download}") for shard in shards if shard.download]

    def shards(self, wildcards: Any) -> list[str]:
        return [str(self.paths.shard(shard)) for shard in self.plan.shards]

    def batch(self, wildcards: Any) -> list[str]:
        return [str(self.paths.shard(shard)) for shard in self.plan.batches[wildcards.batch]]

    def steps_through(self, stage: str) -> list[str]:
        stages = list(STAGES)[: list(STAGES).index(stage) + 1]
        return self.markers(*(family for name in stages for family in STAGES[name]))(None)

    def summarized(self, wildcards: Any) -> list[str]:
        return self.steps_through(wildcards.stage)

    def target(self, stage: str) -> Callable[[Any], list[str]]:
        """Every file is a direct input of a target, or a deleted one would never be rebuilt."""
        return lambda _: [
            *self.shards(None),
            *self.steps_through(stage),
            self.marker(f"summary/{stage}"),
        ]

    def on_start(self) -> None:
        from tokenmill.runner.executor import watch
        from tokenmill.runner.head import slurm_run_file

        executor = self.workflow.scheduler._executor
        if type(executor).__module__ == "snakemake_executor_plugin_slurm":
            write_bytes(slurm_run_file(self.paths), executor.run_uuid.encode())
            watch(executor, self.workflow.executor_settings)

    def on_success(self) -> None:
        from tokenmill.runner.head import slurm_run_file

        slurm_run_file(self.paths).unlink(missing_ok=True)
        if self.paths.outcome.exists():
            print(f"\n{self.paths.outcome.read_text()}", flush=True)

    def on_error(self) -> None:
        """The causes come last, or Snakemake's own reports would bury them."""
        jobs = [job for job in self.workflow.scheduler.failed if not job.is_group()]
        logs = [Path(log) for job in jobs if not job.wildcards.get("token") for log in job.log]
        errors = sorted({error for log in logs if (error := read_log(log).error)})
        for error in errors[:ERRORS_SHOWN]:
            print(f"error: {error}", file=sys.stderr)
        print("`tokenmill status` shows what failed, why, and how to rerun it.", file=sys.stderr)
