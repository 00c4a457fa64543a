"""One job's share of work that goes in passes. steps/spread.py says when work is spread.

A subclass has a method for each pass, which yields records. A later pass gets them from `received`.
In a small run that just calls the method, so the same code gives the same result at every size.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, remove, temporary_folder
from tokenmill.corpus.documents import Corpus
from tokenmill.formats.exchange import Inbox, Run, send
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import (
    EVERY_HASH,
    Spill,
    by_partition,
    even_partitions,
    part_of,
    partitions_for,
    regrouped,
)
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.reuse import reusable, reuse_or_build
from tokenmill.steps.spread import jobs_of
from tokenmill.steps.table import KINDS


def close(plan: Plan, kind: str) -> Step:
    """The job behind the rule await_pass. Every job of `kind` has read the pass before it."""
    if used := KINDS[kind].follows:
        remove(plan.paths.passed(used))
    return Step(files=[file for record in plan.read_all(kind, Step) for file in record.files])


def passed_files(plan: Plan, kind: str) -> list[Stored]:
    return plan.read(f"await/{kind}", Step).files


def run_of(records: Array, partitions: Array, count: int, channel: int = 0) -> Run:
    order, edges = by_partition(partitions, count)
    parts = np.split(records.take(order, axis=0), edges[1:-1])
    return Run(
        channel, records[:1].nbytes, ([part.reshape(-1).view(np.uint8).data] for part in parts)
    )


class Share(ABC):
    last: ClassVar[str]  # The kind of step that keeps the result.
    prefix: ClassVar[str] = ""  # What the kinds of its passes have before their methods' names.
    record: ClassVar[type[Step]] = Step

    def __init__(self, plan: Plan, instance: str, folder: Path, source: str | None) -> None:
        """With a `source`, which is "" for work on all of them, this job has all the work."""
        self.plan, self.instance, self.folder = plan, instance, folder
        self.source, _, number = instance.rpartition("-") if source is None else (source, "", "")
        is_spread = source is None and f"await/{self.last}" in plan.steps
        self.count = len(jobs_of(plan, self.last, self.source)) if is_spread else 1
        self.number = int(number) if is_spread else 0
        self._inboxes: dict[str, Inbox] = {}

    @abstractmethod
    def content(self) -> object:
        """All that decides the result."""

    @abstractmethod
    def result(self) -> Step: ...

    def channels(self) -> Iterable[int]:
        """Each pass is made once for each of these."""
        return [0]

    def keys(self, kind: str, channel: int) -> range:
        """The range that the keys of a pass's records lie in."""
        return EVERY_HASH

    def sent(self, kind: str, files: list[Stored]) -> Step:
        """The record of a pass."""
        return Step(files=files)

    @cached_property
    def corpus(self) -> Corpus:
        return Corpus(self.plan)

    def own(self, keys: range) -> range:
        return part_of(keys, self.number, self.count)

    def received(
        self, make: Callable[[int], Iterable[Array]], channel: int = 0, as_job: int | None = None
    ) -> Iterable[Array]:
        """The records of a pass whose keys are this job's, or `as_job`'s, sender after sender."""
        if self.count == 1:
            return make(channel)
        number = self.number if as_job is None else as_job
        if (kind := self.prefix + make.__name__) not in self._inboxes:
            sent = (
                (Path(f.path).name.rpartition("-")[0], f) for f in passed_files(self.plan, kind)
            )
            files = [file for source, file in sent if source == self.source]
            if len(files) != 2 * self.count:
                raise TokenmillError(
                    f"a file of {self.last} went while this run was on. Run again."
                )
            self._inboxes[kind] = Inbox(files, range(number, number + 1))
        return self._inboxes[kind].records(number, channel)

    def spill(
        self,
        make: Callable[[int], Iterable[Array]],
        rows: int,
        channel: int = 0,
        row_bytes: int = 8,
    ) -> Spill:
        """What is `received`, in partitions that fit in memory. All jobs together get `rows`."""
        count = partitions_for(rows / self.count, row_bytes)
        keys = self.own(self.keys(make.__name__, channel))
        return Spill(self.folder / make.__name__, self.received(make, channel), count, keys)

    def _runs(self, kind: str) -> Iterator[Run]:
        for channel in self.channels():
            keys = self.keys(kind, channel)
            for records in regrouped(getattr(self, kind)(channel)):
                yield run_of(
                    records, even_partitions(records, keys, self.count), self.count, channel
                )

    @classmethod
    @contextmanager
    def opened(cls, plan: Plan, instance: str = "", source: str | None = None) -> Iterator[Self]:
        with temporary_folder(plan.paths.sample / f"{cls.last}-{source or instance}") as folder:
            yield cls(plan, instance, folder, source)

    @classmethod
    def send(cls, plan: Plan, kind: str, instance: str) -> Step:
        """The job of a pass."""
        with cls.opened(plan, instance) as share:
            content, steps = share.content(), jobs_of(plan, cls.last, share.source)
            if all(reusable(plan, step, cls.record, content) for step in steps):
                return Step()
            path = plan.paths.passed(kind) / instance
            runs = share._runs(kind.removeprefix(cls.prefix))
            return share.sent(kind, send(path, runs, share.count))

    @classmethod
    def keep(cls, plan: Plan, instance: str) -> Step:
        """The job of the step that keeps the result."""
        with cls.opened(plan, instance) as share:
            step = f"{cls.last}/{instance}"
            return reuse_or_build(plan, step, cls.record, share.content(), share.result)
