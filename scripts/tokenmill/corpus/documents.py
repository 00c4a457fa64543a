"""The corpus: all documents that a run has tokenized and checked, and where each is stored.

A document's place is its number in the run, in input order. Fates, matches and marks all go by it.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import itemgetter
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, find_record, text_hash
from tokenmill.base.ranking import ranks
from tokenmill.bundle.origins import InputName
from tokenmill.formats.attributes import value_at
from tokenmill.formats.receipt import ReceiptHeader, receipt_path, sidecar_path
from tokenmill.formats.shard import Array, Shard
from tokenmill.formats.sidecar import EDITED, file_and_line, read_sidecar
from tokenmill.formats.tables import Table
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.attributes import ShardColumns
from tokenmill.steps.records import Checked, CheckedShard

Rows = Iterator[tuple[int, dict[str, Array]]]


def overlap(places: range, first: int, count: int) -> slice | None:
    """Which of `count` documents from the place `first` on are among `places`, if any are."""
    start, stop = max(0, places.start - first), min(count, places.stop - first)
    return slice(start, stop) if start < stop else None


@dataclass(frozen=True)
class StoredShard:
    plan: Plan
    source: str
    number: int  # It counts the shards of its source.
    checked: CheckedShard
    places: range
    first_token: int  # It counts the tokens of all earlier shards.

    @cached_property
    def name(self) -> str:
        # The results may have moved since the check, so only the end of its path counts.
        return "/".join(self.checked.path.split("/")[-3:]).removesuffix(".npy")

    @property
    def path(self) -> Path:
        return self.plan.paths.shard(self.name)

    @cached_property
    def attributes(self) -> ShardColumns:
        return ShardColumns(self.plan, self.name)

    @property
    def column_paths(self) -> dict[str, str]:
        return {name: file.path for name, file in self.attributes.columns.items()}

    @property
    def sidecar(self) -> Stored:
        return Stored.of(sidecar_path(self.path), self.checked.sidecar_checksum)

    def inputs(self) -> list[InputName]:
        receipt = find_record(receipt_path(self.path), ReceiptHeader)
        if receipt is None or receipt.sidecar_checksum != self.checked.sidecar_checksum:
            raise TokenmillError(f"{self.path} changed after it was sampled. Run `prepare` first.")
        pairs = zip(receipt.inputs, self.checked.bases, strict=True)
        return [InputName(each.path, each.unit, base) for each, base in pairs]

    def columns(self, *names: str, among: range | None = None) -> Rows:
        """Yield blocks of the sidecar, each after its first place. `rank` is computed."""
        stored = [c for name in names for c in (("file", "line") if name == "rank" else [name])]
        own = self.rows_among(among or self.places)
        first = self.places.start + own.start
        for rows in read_sidecar(sidecar_path(self.path), stored, own):
            if "rank" in names:
                rows["rank"] = self._ranks(rows["file"], rows["line"])
            yield first, rows
            first += len(rows[stored[0]])

    def rows_among(self, places: range) -> range:
        count = len(self.places)
        return range(count)[overlap(places, self.places.start, count) or slice(0)]

    def extents(self) -> tuple[Array, Array]:
        """Where each document starts among the corpus's tokens, and its length."""
        blocks = (rows["tokens"] for _, rows in self.columns("tokens"))
        lengths = np.concatenate([np.empty(0, np.int64), *blocks])
        return self.first_token + np.cumsum(lengths) - lengths, lengths

    def _ranks(self, files: Array, lines: Array) -> Array:
        seed, planned = self.plan.config.sample.seed, self.plan.shards[self.name].files
        keys = np.array([text_hash(f"{seed} {file.name}") for file in planned], np.uint64)
        return ranks(keys[files], np.array(self.checked.bases)[files] + lines)


@dataclass(frozen=True)
class Document:
    shard: StoredShard
    number: int  # It counts the documents of its shard.
    file: str
    unit: str
    line: int

    @property
    def source(self) -> str:
        return self.shard.source

    def tokens(self) -> Array:
        shard = Shard(self.shard.path)
        start = int(shard.lengths[: self.number].sum(dtype="int64"))
        return shard.tokens[start : start + int(shard.lengths[self.number])]

    def fields(self) -> dict[str, object]:
        """The stored fields and computed columns, if its source has any."""
        columns = self.shard.attributes.columns.items()
        return {name: value_at(Path(file.path), name, self.number) for name, file in columns}


class Corpus:
    def __init__(self, plan: Plan, checked: Checked | None = None) -> None:
        self.plan, self.checked, self.documents = plan, checked or plan.read("check", Checked), 0
        self.sources: dict[str, list[StoredShard]] = {name: [] for name in self.checked.sources}
        self.tokens = 0
        for name, source in self.checked.sources.items():
            for number, found in enumerate(source.shards):
                places = range(self.documents, self.documents + found.documents)
                self.sources[name].append(
                    StoredShard(plan, name, number, found, places, self.tokens)
                )
                self.documents, self.tokens = places.stop, self.tokens + found.tokens
        self._in_order = [shard for shards in self.sources.values() for shard in shards]
        self.own = range(self.documents)  # A job that shares the corpus with others has a part.

    def part(self, number: int, count: int) -> range:
        """The places of one of `count` runs of whole shards, which are about even."""
        edges = (self.documents * n // count for n in (number, number + 1))
        starts = [*(shard.places.start for shard in self._in_order), self.documents]
        return range(*(starts[bisect_left(starts, edge)] for edge in edges))

    def own_places(self, source: str) -> range:
        places = self.places(source)
        return places[overlap(self.own, places.start, len(places)) or slice(0)]

    def own_among(self, places: Array) -> Array:
        own: Array = places[(self.own.start <= places) & (places < self.own.stop)]
        return own

    def own_path(self, path: Path) -> Path:
        """Where this job writes its part of a file that has all documents."""
        return path

    def gather(self, own_part: Callable[[], list[Array]]) -> list[Array]:
        """Each of these arrays, joined over all jobs that share the corpus, in their order."""
        return own_part()

    @cached_property
    def shards(self) -> dict[str, StoredShard]:
        return {shard.name: shard for shard in self._in_order}

    def places(self, source: str) -> range:
        return range(self.sources[source][0].places.start, self.sources[source][-1].places.stop)

    def source_at(self, place: int) -> str:
        return self._in_order[self._holder(place)].source

    def _holder(self, place: int) -> int:
        return bisect_right(self._in_order, place, key=lambda shard: shard.places.stop)

    def shards_with(self, places: range) -> list[StoredShard]:
        """The shards that hold any of these places."""
        some = self._in_order[self._holder(places.start) : self._holder(places.stop - 1) + 1]
        return [shard for shard in some if shard.places and places]

    def columns(self, source: str, *names: str) -> Rows:
        return self.columns_in(self.own_places(source), *names)

    def text_column(self, source: str) -> str:
        """The column that has the hashes of a source's texts as they are trained on."""
        return EDITED if self.plan.sources[source].composition.edits else "hash"

    def columns_in(self, places: range, *names: str) -> Rows:
        for shard in self.shards_with(places):
            yield from shard.columns(*names, among=places)

    def locate(self, place: int) -> Document:
        shard = self._in_order[self._holder(place)]
        inputs, number = shard.inputs(), place - shard.places.start
        file, line = file_and_line(sidecar_path(shard.path), number)
        name = inputs[file]
        return Document(shard, number, name.path, name.unit, name.base + line)

    def batch_results(self, kind: str) -> Iterator[tuple[list[StoredShard], Array]]:
        """For each step of a kind that works on a batch: its shards, and the array that it made."""
        for step in self.plan.named(kind):
            shards = [self.shards[name] for name in self.plan.batches[step.partition("/")[2]]]
            yield shards, np.load(self.plan.read(step, Step).file(".npy").path, allow_pickle=False)

    @cached_property
    def listed(self) -> Array:
        """The places of the documents that `sample.block` names, in order."""
        found = (
            shards[0].places.start + rows[:, 0].astype(np.int64)
            for shards, rows in self.batch_results("block")
        )
        return np.concatenate([np.empty(0, np.int64), *found])

    @cached_property
    def _screens(self) -> list[tuple[int, Table]]:
        """For each batch, its first place and its file."""
        batches = (self.plan.batches[step.partition("/")[2]] for step in self.plan.named("screen"))
        tables = (Table(record.file(".npy").path) for record in self.plan.read_all("screen", Step))
        return [(self.shards[b[0]].places.start, t) for b, t in zip(batches, tables, strict=True)]

    def screened(self, first: int, count: int) -> Array | None:
        """The fates that screening gave documents of one shard, or zeros. None if none is asked."""
        if not self._screens:
            return None
        start, table = self._screens[bisect_right(self._screens, first, key=itemgetter(0)) - 1]
        return table.read(first - start, first - start + count)
