"""One job's share of the documents in a large run's selection or grouping, which go in rounds.

All jobs run the same code, each on its own documents. Where that code needs to know something of
all documents, it calls `gather`. A job stores its part at the first `gather` that no earlier round
has answered, and ends. So each round gets one `gather` further, and the last has none left.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from io import BytesIO
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokenmill.base.files import Stored, remove, temporary_folder, write_bytes
from tokenmill.corpus.documents import Corpus
from tokenmill.formats.fates import Fates, open_fates
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Plan, S, Step
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.spread import jobs_of, last_round
from tokenmill.steps.staleness import Survey

FOLDERS = {"judge": "selected", "group": "grouped"}  # Each kind's, under the sample's folder.


class _EndOfRound(Exception):
    def __init__(self, part: Stored) -> None:
        self.part = part


def _folder(plan: Plan, step: str) -> Path:
    return plan.paths.sample / FOLDERS[step.partition("/")[0]] / step.rpartition("-")[2]


def selected(plan: Plan, path: Path) -> list[Path]:
    """A file that selection writes for all documents, or in a large run its parts, in order."""
    return [_folder(plan, step) / path.name for step in last_round(plan, "judge")] or [path]


def selected_fates(plan: Plan) -> AbstractContextManager[Fates]:
    return open_fates(*selected(plan, plan.paths.fates))


def remove_others(plan: Plan) -> None:
    """Remove what an earlier selection with another number of jobs wrote, and its matches."""
    steps, paths = last_round(plan, "judge"), plan.paths
    folders = {*paths.sample.glob("selected/[0-9][0-9][0-9]")} - {_folder(plan, s) for s in steps}
    for path in *folders, paths.near_duplicates, *([paths.fates] if steps else []):
        remove(path)


class CorpusShare(Corpus):
    def __init__(self, plan: Plan, step: str, scratch: Path) -> None:
        super().__init__(plan)
        self.step, (self.kind, _, instance) = step, step.partition("/")
        self.round, number = map(int, instance.split("-"))
        self.own = self.part(number, len(last_round(plan, self.kind)))
        self.is_last, self.answered = step in last_round(plan, self.kind), 0
        self.folder = _folder(plan, step) if self.is_last else scratch

    def own_path(self, path: Path) -> Path:
        return self.folder / path.name

    def gather(self, own_part: Callable[[], list[Array]]) -> list[Array]:
        plan = self.plan
        if self.answered == self.round:
            assert not self.is_last, "steps/spread.py has planned too few rounds"
            np.savez(part := BytesIO(), *own_part())
            path = _folder(plan, self.step) / f"round-{self.round}.npz"
            raise _EndOfRound(write_bytes(path, part.getvalue()))
        parts = []
        for step in jobs_of(plan, self.kind, str(self.answered)):
            with np.load(plan.read(step, Step).file(".npz").path, allow_pickle=False) as arrays:
                parts.append(list(arrays.values()))
        self.answered += 1
        return list(map(np.concatenate, zip(*parts, strict=True)))


def do_round(plan: Plan, step: str, work: Callable[[Corpus], S], unfinished: S) -> S:
    """The job of one round. Before the last, its record is `unfinished`, with the job's part."""

    def build() -> S:
        with temporary_folder(plan.paths.sample / step.replace("/", "-")) as scratch:
            try:
                record = work(corpus := CorpusShare(plan, step, scratch))
            except _EndOfRound as end:
                return replace(unfinished, files=[end.part])
        assert corpus.is_last, "steps/spread.py has planned too many rounds"
        return record

    content = plan.steps[step], Survey(plan).made_from(step), unfinished
    return reuse_or_build(plan, step, type(unfinished), content, build)
