"""One job pinned to each node, and what became of it."""

import math
import secrets
import sys
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill import slurm
from tokenmill.errors import TokenmillError, exit_on_error
from tokenmill.files import HOST, find_record, stamp
from tokenmill.plan.logs import read_log
from tokenmill.plan.nodes import Nodes, find_nodes, named_nodes, record_failure, unreachable
from tokenmill.plan.records import NodeResult
from tokenmill.runner.run import Run

STATES_SECONDS = 5  # for which one answer of sinfo serves every node
HOPELESS_SECONDS = 30  # a deadline shorter than any job, so SLURM ends the job at once


class Publishing:
    def __init__(self, run: Run) -> None:
        self.run, self.workflow, self.paths = run, run.workflow, run.paths
        self.settings = run.config.publish
        self._results_before: dict[str, str | None] = {}
        self._states: tuple[float, dict[str, tuple[str, str]]] = (-math.inf, {})
        # Snakemake cannot see a node's disk, so each run publishes under a new name.
        self.token = secrets.token_hex(4)
        if self.workflow.is_main_process:
            copies = self.settings.parallel if self.settings else 1
            self.workflow.register_resource("copies", copies)

    @cached_property
    def nodes(self) -> Nodes:
        if self.settings is None or not self.workflow.is_main_process:
            return Nodes()
        submits = self.run.submits and (slurm.available() or not self.run.asked.looking_only)
        if self.run.asked.looking_only and not submits and (names := named_nodes(self.settings)):
            return Nodes(partitions=dict.fromkeys(names, ""))
        with exit_on_error():
            return find_nodes(self.settings, submits)

    def _state(self, node: str) -> tuple[str, str]:
        """The node's state and partition now: it may be days since the run began."""
        asked, states = self._states
        if (
            self.settings
            and self.run.submits
            and slurm.available()
            and time.monotonic() > asked + STATES_SECONDS
        ):
            with suppress(TokenmillError):
                states = slurm.node_states(self.settings.partition)
            self._states = time.monotonic(), states
        return states.get(node, ("idle", ""))

    def _marker(self, node: str) -> str:
        return self.run.marker(
            f"publish/{self.token}/{'here' if self.nodes.here else f'nodes/{node}'}"
        )

    def markers(self, wildcards: Any) -> list[str]:
        return [
            self._marker(node) for node in ([HOST] if self.nodes.here else self.nodes.partitions)
        ]

    def published(self, wildcards: Any) -> list[str]:
        return [self.run.marker(f"publish/{self.token}/all")] if self.settings else []

    def names(self, wildcards: Any) -> list[str]:
        return self.nodes.names

    def partition(self, wildcards: Any) -> str:
        return self._state(wildcards.node)[1].rstrip("*")

    def pin(
        self, wildcards: Any, input: Any, attempt: int, threads: int, rulename: str, async_run: Any
    ) -> str:
        """Without a deadline, a job pinned to a node that has just gone would pend for ever."""
        log = read_log(self.paths.log(f"publish/{wildcards.token}/nodes/{wildcards.node}"))
        waited = slurm.OVERDUE in log.text  # a retry does not wait all over again
        if waited or not slurm.usable(self._state(wildcards.node)[0]):
            return f"--nodelist={wildcards.node} --deadline=now+{HOPELESS_SECONDS}"
        runtime = self.workflow.get_rule(rulename).resources["runtime"]  # --set-resources too
        minutes = runtime.evaluate(
            wildcards,
            input=input,
            attempt=attempt,
            threads=threads,
            rulename=rulename,
            async_run=async_run,
        ).value
        wait = self.settings.wait_minutes if self.settings else 0
        return f"--nodelist={wildcards.node} --deadline=now+{math.ceil(60 * (wait + minutes))}"

    def on_start(self) -> None:
        results = self.paths.node_result("any").parent.glob("*.json")
        self._results_before = {path.stem: stamp(path) for path in results}
        for node, reason in self._asked_nodes().unreachable.items():
            record_failure(self.paths, node, reason)

    def on_error(self) -> None:
        errors = dict(self._asked_nodes().unreachable)
        for job in self.workflow.scheduler.failed:
            if not job.is_group() and "stage_" in job.rule.name and job.wildcards.get("token"):
                node = job.wildcards.get("node") or HOST
                errors[node] = self._error(node, Path(job.log[0]))
                record_failure(self.paths, node, errors[node])
        for node, error in sorted(errors.items()):
            print(f"error: {node} is not ready: {error}", file=sys.stderr)

    def _error(self, node: str, log: Path) -> str:
        path = self.paths.node_result(node)
        result = find_record(path, NodeResult)
        if not slurm.usable(state := self._state(node)[0]):
            return unreachable(state)
        if result and result.error and stamp(path) != self._results_before.get(node):
            return result.error
        return read_log(log).error or "its job was killed. Run again."

    def _asked_nodes(self) -> Nodes:
        """The nodes, if this run publishes at all."""
        return self.nodes if "nodes" in vars(self) else Nodes()
