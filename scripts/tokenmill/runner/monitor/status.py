"""`tokenmill status`: the state of each shard, step and node, and why any of them failed."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

import psutil

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError, notice
from tokenmill.base.files import HOST, checksum, read_record
from tokenmill.base.locks import is_held
from tokenmill.base.slurm import job_comment, without_token
from tokenmill.formats.receipt import ReceiptHeader, receipt_path, set_aside_path
from tokenmill.plan.model import Plan
from tokenmill.runner.jobs.head import slurm_run
from tokenmill.steps.instances import TARGETS
from tokenmill.steps.logs import Log, read_log
from tokenmill.steps.nodes import named_nodes, node_results
from tokenmill.steps.records import Bundled, NodeResult, Scan
from tokenmill.steps.sharing import jobs_left, only_shared, shares_jobs
from tokenmill.steps.staleness import MISSING, Survey
from tokenmill.steps.table import needs_of, split_step, steps_through

STATES = ("done", "running", "failed", "missing", "corrupt")
KILLED = "it was killed"
ANY_TOKEN = "00000000"  # A publishing job always runs, so its path may have any token.


def _killed(log: Log) -> str:
    if not log.memory:
        return f"{KILLED}, or its machine went down. Run it again."
    return (
        f"{KILLED} with SLURM job {log.job}, which had {log.memory:,} MB. If the job ran out "
        "of memory or time, submit it with a larger --mem or --time."
    )


@dataclass
class Entry:
    name: str
    state: str
    cause: str | None = None
    log: str | None = None
    target: str | None = None  # The target that makes Snakemake redo just this.
    job: str | None = None  # The shared job that is making this shard, or that will.


@dataclass
class Status:
    shards: list[Entry]
    steps: list[Entry]
    nodes: list[Entry]
    tokens: int  # In the shards that are done.


class Inspector:
    def __init__(self, plan: Plan, last_settings: Mapping[str, str]) -> None:
        self.plan, self.last_settings = plan, last_settings
        scans = [plan.find(step, Scan) for step in plan.named("scan")]
        self.scanned = {file.path: file for scan in scans if scan for file in scan.files}
        found = (shard for scan in scans if scan for shard in scan.shards)
        self.problems = {plan.paths.checked_shard(s.path): s.problem for s in found if s.problem}
        self.survey, self.tokens = Survey(plan), 0
        coming = only_shared(jobs_left(plan, self.survey)) if shares_jobs(plan) else {}
        self.last_job, self.next_job = (
            {step: job for job, steps in shared.items() for step in steps}
            for shared in (plan.shared, coming)
        )
        self._shared_log = cache(lambda job: read_log(plan.paths.log(job)))

    @cached_property
    def _queue(self) -> dict[str, slurm.Job]:
        """The last run's SLURM jobs that wait or run, each under its comment."""
        run = slurm_run(self.plan.paths)
        try:
            jobs = slurm.run_jobs(run) if run else []
        except TokenmillError as error:
            notice(f"{error} Jobs that run may be shown as failed.")
            return {}
        return {without_token(job.comment): job for job in jobs}

    def _queued(self, step: str) -> slurm.Job | None:
        if shared := self.last_job.get(step):
            return self._queue.get(job_comment(*shared.split("/")))
        kind, instance = split_step(step)
        return self._queue.get(job_comment(kind.rule, instance))

    def _why_stale(self, step: str) -> str | None:
        """None for a step that has simply not been done yet."""
        known = step in self.plan.steps or step.startswith("tokenize/")
        cause = self.survey.cause(step) if known else None
        return None if cause == MISSING else cause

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

    def unfinished(self, name: str, step: str, target: str, path: Path | None = None) -> Entry:
        """The entry of a step that is not done. `path` is its log, if not the usual one."""
        entry = self._by_log(name, step, path or self.plan.paths.log(step), target)
        was_killed = (entry.cause or "").startswith(KILLED)
        shared = self.last_job.get(step)
        if shared and (was_killed or entry.cause in (None, self._why_stale(step))):
            log, place = self._shared_log(shared), str(self.plan.paths.log(shared))
            if log.unfinished and not log.error and self._is_running(log):
                cause = f"it waits in process {log.pid} on {log.host}"
                entry = Entry(name, "running", cause, place)
            elif log.error and (was_killed or not log.host):  # SLURM ended or refused it.
                entry = Entry(name, "failed", log.error, place, target)
        entry.job = (self.last_job if entry.state == "running" else self.next_job).get(step)
        return entry

    def _by_log(self, name: str, step: str, path: Path, target: str) -> Entry:
        log, job = read_log(path), self._queued(step)
        # The log may still be that of an earlier attempt.
        if job and not (log.error and log.job == job.id and step in self.last_job):
            where = f"SLURM job {job.id} is {job.state.lower()}"
            return Entry(name, "running", where, str(path) if log.job == job.id else None)
        settings = self.plan.steps.get(step)
        if log.error and settings and self.last_settings.get(step, settings) != settings:
            return Entry(name, "missing", "it failed with other settings", target=target)
        if log.error:
            return Entry(name, "failed", log.error, str(path), target)
        if not log.unfinished:
            return Entry(name, "missing", self._why_stale(step), target=target)
        if self._is_running(log):
            return Entry(name, "running", f"process {log.pid} on {log.host}", str(path))
        return Entry(name, "failed", _killed(log), str(path), target)

    def _differs(self, path: Path, receipt: ReceiptHeader, verify: bool) -> bool:
        """Only a shard that was written to since its check, or its receipt, is read again."""
        status, scanned = path.stat(), self.scanned.get(str(path))
        if status.st_size != receipt.size:
            return True
        if scanned:
            doubted = not scanned.untouched()
        else:
            doubted = status.st_mtime_ns > receipt_path(path).stat().st_mtime_ns
        return (verify or doubted) and checksum(path) != receipt.checksum

    def shard(self, shard: str, verify: bool) -> Entry:
        paths = self.plan.paths
        path, download = paths.shard(shard), self.plan.shards[shard].download
        name, step = str(path), f"tokenize/{shard}"
        if self.survey.is_current(step):
            receipt = read_record(receipt_path(path), ReceiptHeader)
            if self._differs(path, receipt, verify):
                cause = "its bytes differ from its receipt"
                return Entry(name, "corrupt", cause, str(paths.log(step)), name)
            self.tokens += receipt.tokens
            return Entry(name, "done")
        entry = self.unfinished(name, step, target=name)
        if entry.state == "missing" and set_aside_path(path).exists():
            problem = self.problems.get(path, "it was damaged").removeprefix(f"{name}: ")
            cause = f"the check set it aside: {problem}"
            return Entry(name, "corrupt", cause, str(paths.log("check")), name)
        if entry.state == "missing" and download:
            fetching = self.unfinished(name, f"download/{download}", target=name)
            return entry if fetching.state == "missing" else fetching
        return entry

    def steps(self, any_corrupt: bool) -> Iterator[Entry]:
        paths, seen = self.plan.paths, set[str]()

        def entries(step: str) -> Iterator[Entry]:
            """A pass is shown only while a step that is not done waits for it."""
            if self.survey.is_current(step) and not any_corrupt:
                yield Entry(step, "done")
                return
            for need in needs_of(self.plan, step):
                if need not in seen and (kind := split_step(need)[0]).disposable:
                    seen.add(need)
                    yield from () if kind.shared_as else entries(need)
            yield self.unfinished(step, step, str(paths.marker(step)))

        for step in steps_through(self.plan, TARGETS[-1]):
            yield from entries(step)

    def nodes(self, bundle_done: bool) -> list[Entry]:
        settings, paths = self.plan.config.publish, self.plan.paths
        if settings is None:
            return []
        results = {result.node: result for result in node_results(self.plan.paths)}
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
        entry = self.unfinished(name, f"stage/{name}", target, log or paths.log(step))
        if entry.state == "running" or result is None:
            return entry
        if result.error:
            return Entry(name, "failed", result.error, str(log) if log else None, target)
        if entry.state == "failed":
            return entry
        if result.bundle == bundle:
            return Entry(name, "done", f"{result.data}, as of {result.time}")
        return Entry(name, "missing", "it has an older bundle", target=target)


def inspect(plan: Plan, last_settings: Mapping[str, str], verify: bool) -> Status:
    """`plan.shared` and `last_settings` are those of the last start, whose jobs may still run."""
    inspector = Inspector(plan, last_settings)
    shards = [inspector.shard(shard, verify) for shard in plan.shards]
    steps = list(inspector.steps(any(shard.state == "corrupt" for shard in shards)))
    if plan.config.tokenizer.train and not plan.tokenizer.path.exists():
        name = "train_tokenizer"
        steps.insert(0, inspector.unfinished(name, name, str(plan.tokenizer.path)))
    return Status(shards, steps, inspector.nodes(steps[-1].state == "done"), inspector.tokens)
