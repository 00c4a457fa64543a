"""NODES in the rules: one job that is pinned to each node, and what became of those jobs."""

import math
import secrets
import time
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError, exit_on_error, notice, require, show_error
from tokenmill.base.files import HOST, find_record, stamp
from tokenmill.config.model import Publish
from tokenmill.runner.snakemake.run import Run
from tokenmill.steps.logs import read_log
from tokenmill.steps.nodes import (
    Nodes,
    find_nodes,
    named_nodes,
    record_failure,
    refuse_scratch_of_one_job,
    unreachable,
)
from tokenmill.steps.records import NodeResult

STATES_SECONDS = 5  # For this long, one answer from sinfo serves every node.


class Publishing:
    def __init__(self, run: Run) -> None:
        self.run, self.workflow, self.paths = run, run.workflow, run.paths
        self.settings = run.config.publish
        self._has_guessed = False
        self._results_before: dict[str, str | None] = {}
        self._states: tuple[float, dict[str, slurm.Node]] = (-math.inf, {})
        # Snakemake cannot see a node's disk, so each run publishes under a new name.
        self.token = secrets.token_hex(4)
        self.workflow.limit_resource("copies", self.settings.parallel if self.settings else 1)
        self._extra = self.workflow.given_resource("stage_on_node", "slurm_extra", demote=True)
        self._usual_partition = self.workflow.given_resource("stage_on_node", "slurm_partition")
        asked = self.settings or Publish(scratch="")
        site = {
            "gres": asked.gres,
            "slurm_account": asked.account,
            "qos": asked.qos,
            "constraint": asked.constraint,
        }
        self.site_resources = {name: value for name, value in site.items() if value}
        if asked.qos:
            self.workflow.let_rules_choose_qos()

    @cached_property
    def nodes(self) -> Nodes:
        if self.settings is None or not self.workflow.is_head:
            return Nodes()
        with exit_on_error():
            refuse_scratch_of_one_job(self.settings)
            require(
                not (self.settings.nodes and self.run.executor not in (None, "slurm")),
                f"publish.nodes: the executor {self.run.executor} cannot pin a job to a node. Ask "
                "for the target `prepare`, and start the trainer with `tokenmill exec`, which "
                "stages in its job.",
            )
            # A dry run must also work away from the cluster, where it takes the nodes as named.
            submits = self.run.submits and (slurm.available() or self.run.started)
            if not (self.run.started or submits) and (names := named_nodes(self.settings)):
                return Nodes(usable=names)
            return find_nodes(self.settings, submits)

    def _state(self, node: str) -> slurm.Node:
        """The node's state and partitions now: it may be days since the run began."""
        asked, states = self._states
        is_old = time.monotonic() > asked + STATES_SECONDS
        if is_old and self.settings and self.run.submits and slurm.available():
            with suppress(TokenmillError):
                states = slurm.node_states(self.settings.partition)
            self._states = time.monotonic(), states
        return states.get(node, slurm.Node("idle", []))

    def markers(self, wildcards: Any) -> list[str]:
        jobs = ["here"] if self.nodes.here else [f"nodes/{node}" for node in self.nodes.usable]
        return [self.run.marker(f"publish/{self.token}/{job}") for job in jobs]

    def published(self, wildcards: Any) -> list[str]:
        return [self.run.marker(f"publish/{self.token}/all")] if self.settings else []

    def names(self, wildcards: Any) -> list[str]:
        return self.nodes.names

    def partition(self, wildcards: Any) -> str:
        """`publish.partition`, or else the profile's if that has the node, or else the default."""
        holders = self._state(wildcards.node).partitions
        usual = str(self._usual_partition(wildcards) or "").split(",")
        if chosen := [name for name in usual if name in holders]:
            return ",".join(chosen)
        if len(holders) > 1 and not self._has_guessed:
            self._has_guessed = True
            notice(
                f"{wildcards.node} is in the partitions {', '.join(holders)}, and its job goes to "
                f"{holders[0]}. Set `publish.partition` for another"
            )
        return holders[0] if holders else ""

    def pin(self, wildcards: Any, attempt: int, rulename: str) -> str:
        """Without a deadline, a job pinned to a node that has just gone would pend for ever."""
        log = self.paths.log(f"publish/{wildcards.token}/nodes/{wildcards.node}")
        hopeless = self.run.hopeless_logs
        (hopeless.discard if slurm.usable(self._state(wildcards.node).state) else hopeless.add)(log)
        minutes = self.workflow.resource(rulename, "runtime", wildcards, attempt)
        wait = self.settings.wait_minutes if self.settings else 0
        own = f"--nodelist={wildcards.node} --deadline=now+{math.ceil(60 * (wait + minutes))}"
        return f"{self._extra(wildcards) or ''} {own}".lstrip()

    def on_start(self) -> None:
        results = self.paths.node_result("any").parent.glob("*.json")
        self._results_before = {path.stem: stamp(path) for path in results}
        for node, reason in self._asked_nodes().unreachable.items():
            record_failure(self.paths, node, reason)

    def on_error(self) -> None:
        errors = dict(self._asked_nodes().unreachable)
        for job in self.workflow.failed_jobs():
            if "node" in job.wildcards or job.log == self.paths.log(f"publish/{self.token}/here"):
                node = job.wildcards.get("node", HOST)
                errors[node] = self._error(node, job.log)
                record_failure(self.paths, node, errors[node])
        for node, error in sorted(errors.items()):
            show_error(f"{node} is not ready: {error}")

    def _error(self, node: str, log: Path) -> str:
        path = self.paths.node_result(node)
        result = find_record(path, NodeResult)
        if not slurm.usable(state := self._state(node).state):
            return unreachable(state)
        if result and result.error and stamp(path) != self._results_before.get(node):
            return result.error
        return read_log(log).error or "its job was killed. Run again."

    def _asked_nodes(self) -> Nodes:
        """The nodes, if this run publishes at all."""
        return self.nodes if self.run.started and "nodes" in vars(self) else Nodes()
