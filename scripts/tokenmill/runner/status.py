"""Where a run stands: each shard, step and node, and why any of them failed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import psutil

from tokenmill import slurm
from tokenmill.errors import TokenmillError, notice
from tokenmill.files import HOST, checksum, read_record
from tokenmill.formats.receipt import Receipt, receipt_path, set_aside_path
from tokenmill.locks import is_held
from tokenmill.plan.logs import Log, read_log
from tokenmill.plan.model import STAGES, Plan
from tokenmill.plan.nodes import named_nodes
from tokenmill.plan.records import Bundled, NodeResult, Scan, Step
from tokenmill.report.summary import node_results
from tokenmill.runner.head import current_receipt, slurm_run, tokenizer_digest

STATES = ("done", "running", "failed", "missing", "corrupt")
RULES = {
    "download": "download_files",
    "tokenize": "tokenize_shard",
    "scan": "scan_shards",
    "overlap": "find_overlap",
    "select": "select_documents",
    "export": "export_part",
    "convert": "convert_sample",
    "index": "build_index",
    "node": "stage_on_node",
}
KILLED = "it was killed, or its machine went down. Run it again."
ANY_TOKEN = "00000000"  # the head clears every publish marker, so any token gives a fresh job


@dataclass
class Entry:
    name: str
    state: str
    cause: str | None = None
    log: str | None = None
    target: str | None = None  # what to ask Snakemake for, to redo just this


@dataclass
class Status:
    shards: list[Entry] = field(default_factory=list)
    steps: list[Entry] = field(default_factory=list)
    nodes: list[Entry] = field(default_factory=list)


class Inspector:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        scans = [plan.find(step, Scan) for step in plan.named("scan")]
        self.scanned = {file.path: file for scan in scans if scan for file in scan.files}
        self.tokenizer = tokenizer_digest(plan)

    @cached_property
    def _queue(self) -> dict[str, slurm.Job]:
        """The last run's jobs that wait or run, by Snakemake's comment, less a node's token."""
        run = slurm_run(self.plan.paths)
        try:
            jobs = slurm.run_jobs(run) if run else []
        except TokenmillError as error:
            notice(f"{error} Jobs that run may be shown as failed.")
            return {}
        return {re.sub(r"(?<=_node_wildcards_)[0-9a-f]{8}_", "", job.comment): job for job in jobs}

    def _queued(self, step: str) -> slurm.Job | None:
        family, _, wildcard = step.partition("/")
        wildcards = f"_wildcards_{wildcard.replace('/', '_')}" if wildcard else ""
        return self._queue.get(f"rule_{RULES.get(family, family)}{wildcards}")

    @cached_property
    def _jobs(self) -> set[str]:
        try:
            return slurm.live_jobs() if slurm.available() else set()
        except TokenmillError:
            return set()

    def _is_running(self, log: Log) -> bool:
        if log.host == HOST:
            try:
                return any("launch.py" in word for word in psutil.Process(log.pid).cmdline())
            except psutil.Error:
                return False
        return log.job in self._jobs if log.job else is_held(self.plan.paths.head_lock)

    def unfinished(self, name: str, step: str, path: Path, target: Path | str) -> Entry:
        log = read_log(path)
        if job := self._queued(step):  # the log may still be that of an earlier attempt
            where = f"SLURM job {job.id} is {job.state.lower()}"
            return Entry(name, "running", where, str(path) if log.job == job.id else None)
        if log.error:
            return Entry(name, "failed", log.error, str(path), str(target))
        if not log.unfinished:
            return Entry(name, "missing", target=str(target))
        if self._is_running(log):
            return Entry(name, "running", f"process {log.pid} on {log.host}", str(path))
        return Entry(name, "failed", KILLED, str(path), str(target))

    def _differs(self, path: Path, size: int, verify: bool) -> bool:
        """Only a shard that was written to since its check, or its receipt, is read again."""
        status, scanned = path.stat(), self.scanned.get(str(path))
        if status.st_size != size:
            return True
        if scanned:
            doubted = not scanned.untouched()
        else:
            doubted = status.st_mtime_ns > receipt_path(path).stat().st_mtime_ns
        if not (verify or doubted):
            return False
        return checksum(path) != read_record(receipt_path(path), Receipt).checksum

    @cached_property
    def _findings(self) -> list[str]:
        return read_log(self.plan.paths.log("check")).text.splitlines()

    def shard(self, shard: str, verify: bool) -> Entry:
        paths = self.plan.paths
        path, download = paths.shard(shard), self.plan.shards[shard].download
        name = str(path)
        if receipt := current_receipt(self.plan, shard, self.tokenizer):
            if self._differs(path, receipt.size, verify):
                cause = "its bytes differ from its receipt"
                return Entry(name, "corrupt", cause, str(paths.shard_log(shard)), name)
            return Entry(name, "done")
        entry = self.unfinished(name, f"tokenize/{shard}", paths.shard_log(shard), path)
        if entry.state == "missing" and set_aside_path(path).exists():
            found = (line.removeprefix(f"{name}: ") for line in self._findings if name in line)
            cause = f"the check set it aside: {next(found, 'it was damaged')}"
            return Entry(name, "corrupt", cause, str(paths.log("check")), name)
        if entry.state == "missing" and download:
            step = f"download/{download}"
            return self.unfinished(name, step, paths.log(step), path)
        return entry

    def steps(self, shards_done: bool) -> Iterator[Entry]:
        """A step is out of date if an earlier one is, or ended after it."""
        paths, newest = self.plan.paths, 0.0
        for family in (family for families in STAGES.values() for family in families):
            times = [newest if shards_done else math.inf]
            for name in self.plan.named(family):
                step, marker = self.plan.find(name, Step), paths.marker(name)
                times.append(marker.stat().st_mtime if step and step.intact() else math.inf)
                if newest <= times[-1] < math.inf:
                    yield Entry(name, "done")
                else:
                    times.append(math.inf)
                    yield self.unfinished(name, name, paths.log(name), marker)
            newest = max(times)

    def nodes(self, bundle_done: bool) -> list[Entry]:
        settings, paths = self.plan.config.publish, self.plan.paths
        if settings is None:
            return []
        results = {result.node: result for result in node_results(self.plan)}
        folder = paths.log("publish/any").parent
        logs = {log.stem: log for log in folder.glob("*/nodes/*.log")}
        names = named_nodes(settings) or sorted({*results, *logs})
        here = next(folder.glob("*/here.log"), None)
        bundled = self.plan.find("bundle", Bundled)
        bundle = Path(bundled.folder).name if bundled and bundle_done else None
        return [self._node(name, results.get(name), logs.get(name, here), bundle) for name in names]

    def _node(
        self, name: str, result: NodeResult | None, log: Path | None, bundle: str | None
    ) -> Entry:
        paths, step = self.plan.paths, f"publish/{ANY_TOKEN}/nodes/{name}"
        pinned = self.plan.config.publish and self.plan.config.publish.nodes and name != HOST
        target = str(paths.marker(step)) if pinned else "publish"
        entry = self.unfinished(name, f"node/{name}", log or paths.log(step), target)
        if entry.state == "running" or result is None:
            return entry
        if result.error:
            return Entry(name, "failed", result.error, str(log) if log else None, target)
        if entry.state == "failed":
            return entry
        if result.bundle == bundle:
            return Entry(name, "done", f"{result.data}, as of {result.time}")
        return Entry(name, "missing", "it has an older bundle", target=target)


def inspect(plan: Plan, verify: bool) -> Status:
    inspector = Inspector(plan)
    shards = [inspector.shard(shard, verify) for shard in plan.shards]
    steps = list(inspector.steps(all(shard.state == "done" for shard in shards)))
    if plan.config.tokenizer.train and not plan.tokenizer.path.exists():
        name = "train_tokenizer"
        steps.insert(0, inspector.unfinished(name, name, plan.paths.log(name), plan.tokenizer.path))
    return Status(shards, steps, inspector.nodes(steps[-1].state == "done"))
