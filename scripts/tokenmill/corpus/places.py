"""A document's place is its number in the run, in input order. This finds each shard's places."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from tokenmill.base.files import text_hash
from tokenmill.base.ranking import ranks
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import read_sidecar
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.attributes import ShardColumns
from tokenmill.steps.records import Checked

Rows = Iterator[tuple[int, dict[str, Array]]]


class Places:
    def __init__(self, plan: Plan, checked: Checked) -> None:
        self.plan, self.checked, self.documents = plan, checked, 0
        self.of_shard: dict[str, range] = {}
        self.signatures = cache(lambda shard: ShardColumns(plan, shard).stored("signature"))
        for name, source in checked.sources.items():
            for shard, found in zip(plan.sources[name].shards, source.shards, strict=True):
                self.of_shard[shard] = range(self.documents, self.documents + found.documents)
                self.documents += found.documents

    def first_of(self, shards: list[str]) -> int:
        return self.of_shard[shards[0]].start

    def rows(self, name: str, *columns: str) -> Rows:
        """Yield (first place, sidecar columns) for a source. The column `rank` is computed."""
        plan, shards = self.plan, self.plan.sources[name].shards
        stored = [c for each in columns for c in (("file", "line") if each == "rank" else [each])]
        for shard, found in zip(shards, self.checked.sources[name].shards, strict=True):
            seeded = [f"{plan.config.sample.seed} {file.name}" for file in plan.shards[shard].files]
            keys, bases = np.array(list(map(text_hash, seeded)), np.uint64), np.array(found.bases)
            first = self.of_shard[shard].start
            for rows in read_sidecar(sidecar_path(plan.paths.shard(shard)), stored):
                if "rank" in columns:
                    rows["rank"] = ranks(keys[rows["file"]], bases[rows["file"]] + rows["line"])
                yield first, rows
                first += len(rows[stored[0]])

    def screened(self) -> Iterator[tuple[str, Array]]:
        """Each shard, with the fate that screening gave each of its documents, or zero."""
        for step in self.plan.named("screen"):
            shards = self.plan.batches[step.partition("/")[2]]
            fates = np.load(self.plan.read(step, Step).files[0].path, allow_pickle=False)
            for shard in shards:
                start = self.of_shard[shard].start - self.first_of(shards)
                yield shard, fates[start : start + len(self.of_shard[shard])]
