"""How far a run has come, from its jobs' starts and ends, and from the records that they write."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from tokenmill.base.files import find_record, stamp
from tokenmill.base.progress import Progress
from tokenmill.base.units import format_bytes, format_count, format_seconds
from tokenmill.formats.receipt import ReceiptHeader, receipt_path
from tokenmill.plan.model import Plan
from tokenmill.steps.kinds import StepKind
from tokenmill.steps.table import KINDS, output_of, split_step

WATCHED = 8  # A shared job does its steps in order, so only the next few can have ended.


@dataclass
class Line:
    """The steps that have one label."""

    name: str
    unit: str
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
        count = f"{self.done:,}/{self.total:,} {self.unit}"
        count += f", {len(self.failed)} failed" if self.failed else ""
        if self.began is None or not (self.ended or self.running or self.failed):
            return [self.name, count, "", "", "", "waiting"]
        seconds = (self.ended or time.monotonic()) - self.began
        read = self.size_done + sum(self.partial.values())
        # Plain jobs are too unlike each other to foresee the end from.
        share = read / self.size if self.size else self.done / self.total
        is_foreseen = self.unit != "jobs" and 0 < share < 1
        left = f"{format_seconds(seconds * (1 - share) / share)} left" if is_foreseen else ""
        whole = "" if self.ended else f" of {format_bytes(self.size)}"
        return [
            self.name,
            count,
            format_bytes(read) + whole if self.size else "",
            f"{format_count(self.tokens)} tokens" if self.tokens else "",
            f"{format_bytes(read / max(seconds, 1e-3))}/s" if read else "",
            f"in {format_seconds(seconds)}" if self.ended else left,
        ]


def _kind_of(step: str) -> StepKind:
    return KINDS["stage"] if step.startswith("publish/") else split_step(step)[0]


def _label(kind: StepKind) -> str:
    return kind.label or kind.target or kind.name


class Tracker:
    def __init__(self, plan: Plan, jobs: dict[int, str]) -> None:
        """`jobs` has the step, or the shared job, of each of Snakemake's job ids."""
        self.plan, self.began = plan, time.time_ns()
        self.left = {id: list(plan.shared.get(job, [job])) for id, job in jobs.items()}
        self.by_label = {_label(kind): Line(_label(kind), kind.unit) for kind in KINDS.values()}
        self.running: dict[int, float] = {}  # When each running job was started.
        for step in (step for steps in self.left.values() for step in steps):
            line, (count, size) = self._line(step), self._amount(step)
            line.total, line.size = line.total + count, line.size + size
        self.lines = [line for line in self.by_label.values() if line.total]

    def _line(self, step: str) -> Line:
        return self.by_label[_label(_kind_of(step))]

    def _amount(self, step: str) -> tuple[int, int]:
        """The step's files, shards or jobs, and its bytes of input."""
        kind, instance = _kind_of(step), step.partition("/")[2]
        if kind.unit == "files":
            files = self.plan.files_of(instance)
            return len(files), sum(file.size or 0 for file in files)
        if kind.unit == "shards" and kind.reads:
            shards = kind.reads(self.plan, instance)
            return len(shards), sum(self.plan.shards[shard].size for shard in shards)
        return 1, 0

    def _record(self, step: str) -> Path:
        kind, instance = split_step(step)
        if kind.name == "tokenize":
            return receipt_path(self.plan.paths.shard(instance))
        return output_of(self.plan, step)

    def _begin(self, id: int, step: str) -> Line:
        line = self._line(step)
        line.began = line.began or self.running.get(id, time.monotonic())
        line.running.add(id)
        return line

    def _count(self, id: int, step: str) -> None:
        line, (count, size) = self._begin(id, step), self._amount(step)
        line.done, line.size_done = line.done + count, line.size_done + size
        line.partial.pop(step, None)
        if line.name == "tokenize" and (receipt := find_record(self._record(step), ReceiptHeader)):
            line.tokens += receipt.tokens
        if line.done == line.total:
            line.ended = time.monotonic()

    def _end(self, id: int) -> None:
        self.running.pop(id, None)
        for line in self.lines:
            line.running.discard(id)
            line.failed.discard(id)

    def start(self, id: int) -> None:
        if id in self.left:
            self._end(id)
            self.running[id] = time.monotonic()
            for step in self.left[id][:1]:
                self._begin(id, step)

    def fail(self, id: int) -> None:
        if id in self.left:
            self._look_at(id, len(self.left[id]))
            lines = [self._begin(id, step) for step in self.left[id][:1]]
            self._end(id)
            for line in lines:
                line.failed.add(id)

    def finish(self, id: int) -> None:
        if id in self.left:
            for step in self.left.pop(id):
                self._count(id, step)
            self._end(id)

    def _is_new(self, path: Path) -> bool:
        """An earlier run's record may still be there."""
        return int((stamp(path) or "0:0").partition(":")[2]) >= self.began

    def _look_at(self, id: int, most: int) -> None:
        steps, passed = self.left[id], 0
        is_plain_job = len(steps) == 1 and _kind_of(steps[0]).unit == "jobs"
        for step in () if is_plain_job else list(steps):
            path = self.plan.paths.progress(step)
            if self._is_new(self._record(step)):
                steps.remove(step)
                self._count(id, step)
            elif self._is_new(path) and (found := find_record(path, Progress)):
                self._begin(id, step).partial[step] = self._amount(step)[1] * found.share
            elif self._is_new(self.plan.paths.log(step)):
                self._begin(id, step)
            elif (passed := passed + 1) >= most:
                return

    def look(self) -> None:
        """Count what the running jobs have done so far."""
        for id in self.running:
            self._look_at(id, WATCHED)
