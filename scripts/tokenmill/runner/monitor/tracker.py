"""How far each stage of a run has come, from its jobs' starts and ends, receipts and logs."""

import re
import time
from dataclasses import dataclass, field

from tokenmill.base.files import find_record, stamp
from tokenmill.base.units import format_bytes, format_count, format_seconds
from tokenmill.formats.receipt import ReceiptHeader, receipt_path
from tokenmill.plan.model import Plan
from tokenmill.steps.logs import read_log
from tokenmill.steps.table import split_step

# These kinds of step have lines of their own. The others are counted under their stage.
LINES = {"download": "files", "tokenize": "shards", "annotate": "shards"}
STAGE_OF = {"train_tokenizer": "tokenizer", "summary": "report", "report": "report"}
ORDER = (
    "download",
    "tokenizer",
    "tokenize",
    "check",
    "annotate",
    "sample",
    "index",
    "report",
    "publish",
)
PERCENT = re.compile(r"\((\d+)%\)\n\Z")  # As a job's log ends while it is at work.
WATCHED = 8  # A shared job does its steps in order, so only the next few can have ended.


@dataclass
class Stage:
    name: str
    total: int = 0
    done: int = 0
    size: int = 0  # In bytes of input.
    size_done: int = 0
    tokens: int = 0
    began: float | None = None
    ended: float | None = None
    running: set[int] = field(default_factory=set)
    failed: set[int] = field(default_factory=set)  # Jobs that have not been tried again yet.
    partial: dict[str, float] = field(default_factory=dict)  # Bytes of steps that are under way.

    def cells(self) -> list[str]:
        unit = LINES.get(self.name, "jobs")
        count = f"{self.done:,}/{self.total:,} {unit}" + f", {len(self.failed)} failed" * bool(
            self.failed
        )
        if self.began is None or not (self.ended or self.running or self.failed):
            return [self.name, count, "", "", "", "waiting"]
        seconds, read = (
            (self.ended or time.monotonic()) - self.began,
            self.size_done + sum(self.partial.values()),
        )
        # The jobs of a stage without sizes are too unlike each other to foresee its end from.
        share = read / self.size if self.size else self.done / self.total * (self.name in LINES)
        left = f"{format_seconds(seconds * (1 - share) / share)} left" if 0 < share < 1 else ""
        whole = f" of {format_bytes(self.size)}" * (not self.ended)
        return [
            self.name,
            count,
            (format_bytes(read) + whole) * bool(self.size),
            f"{format_count(self.tokens)} tokens" * bool(self.tokens),
            f"{format_bytes(read / max(seconds, 1e-3))}/s" * bool(read),
            f"in {format_seconds(seconds)}" if self.ended else left,
        ]


class Tracker:
    def __init__(self, plan: Plan, jobs: dict[int, str]) -> None:
        """`jobs` has the step, or the shared job, of each of Snakemake's job ids."""
        self.plan = plan
        self.left = {id: list(plan.shared.get(job, [job])) for id, job in jobs.items()}
        self.stage_of = {id: self._stage_name(steps[0]) for id, steps in self.left.items()}
        self.stages = {name: Stage(name) for name in ORDER if name in self.stage_of.values()}
        self.began = time.time_ns()
        for id, steps in self.left.items():
            stage = self.stages[self.stage_of[id]]
            for count, size in map(self._amount, steps):
                stage.total, stage.size = stage.total + count, stage.size + size

    @staticmethod
    def _stage_name(step: str) -> str:
        if step.startswith("publish/"):
            return "publish"
        kind = split_step(step)[0]
        return (
            kind.name if kind.name in LINES else STAGE_OF.get(kind.name) or kind.stage or "sample"
        )

    def _amount(self, step: str) -> tuple[int, int]:
        """The step's files, shards or jobs, and its bytes of input."""
        kind, _, instance = step.partition("/")
        if kind == "download":
            files = self.plan.files_of(instance)
            return len(files), sum(file.size or 0 for file in files)
        if kind not in LINES:
            return 1, 0
        shards = self.plan.annotated[instance] if kind == "annotate" else [instance]
        return len(shards), sum(self.plan.shards[shard].size for shard in shards)

    def _count(self, stage: Stage, step: str) -> None:
        count, size = self._amount(step)
        stage.done, stage.size_done = stage.done + count, stage.size_done + size
        stage.partial.pop(step, None)
        if stage.name == "tokenize":
            path = receipt_path(self.plan.paths.shard(step.partition("/")[2]))
            stage.tokens += receipt.tokens if (receipt := find_record(path, ReceiptHeader)) else 0
        if stage.done == stage.total:
            stage.ended = time.monotonic()

    def start(self, id: int) -> None:
        if id in self.left:
            stage = self.stages[self.stage_of[id]]
            stage.began = stage.began or time.monotonic()
            stage.running.add(id)
            stage.failed.discard(id)

    def fail(self, id: int) -> None:
        if id in self.left:
            self._look_at(id, len(self.left[id]))
            self.stages[self.stage_of[id]].running.discard(id)
            self.stages[self.stage_of[id]].failed.add(id)

    def finish(self, id: int) -> None:
        if id in self.left:
            (stage := self.stages[self.stage_of[id]]).running.discard(id)
            for step in self.left.pop(id):
                self._count(stage, step)

    def _look_at(self, id: int, most: int) -> None:
        stage, steps, passed = self.stages[self.stage_of[id]], self.left[id], 0
        for step in list(steps) if stage.name in LINES else ():
            path = self.plan.paths.log(step)
            # An earlier run's log may still be there.
            is_new = int((stamp(path) or "0:0").partition(":")[2]) >= self.began
            text = read_log(path).text if is_new else ""
            if text.endswith("finished\n"):
                steps.remove(step)
                self._count(stage, step)
            elif percent := PERCENT.search(text):
                stage.partial[step] = self._amount(step)[1] * int(percent[1]) / 100
            elif not text and (passed := passed + 1) >= most:
                return

    def look(self) -> None:
        """Count what the running jobs have done so far."""
        for id in (id for stage in self.stages.values() for id in stage.running):
            self._look_at(id, WATCHED)
