"""Put a source's training documents in groups, by one column of `group_by` after another."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError, printable
from tokenmill.base.files import Record, digest, find_record, write_json
from tokenmill.base.ranking import mix
from tokenmill.config.groups import MOST_GROUPS, NO_VALUE, Grouping, too_many_values
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.corpus.rounds import selected
from tokenmill.curate.conditions import NO_VALUE as EMPTY_CELLS
from tokenmill.curate.conditions import column_of, within
from tokenmill.curate.near.clusters import count_clusters
from tokenmill.formats.attributes import Values
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import BLOCK, Fates, new_fates
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.shard import Array
from tokenmill.plan.attributes import counts_clusters, uses_clusters
from tokenmill.plan.model import Plan
from tokenmill.readers.where import as_text
from tokenmill.sources.lockfile import LockFile
from tokenmill.steps.records import Group

SAMPLED = 1 << 22  # Quantiles are cut by at most about this many documents, chosen by their hashes.
# For each column's key, the edges within each group above.
Cuts = dict[str, dict[str, list[float]]]


class PinnedCuts(Record, kw_only=True):
    cuts: Cuts


def read_cuts(plan: Plan) -> Cuts:
    """Users delete the lock file to take up new files, so the results have the cuts too."""
    stored = find_record(plan.paths.quantiles, PinnedCuts)
    return (stored.cuts if stored else {}) | LockFile().pins.quantiles


def store_cuts(plan: Plan, cuts: Cuts) -> None:
    if cuts:
        write_json(plan.paths.quantiles, PinnedCuts(cuts=cuts))
        (lock := LockFile()).pin_quantiles(cuts)
        lock.save()


@contextmanager
def cluster_sizes(corpus: Corpus, folder: Path) -> Iterator[Fates | None]:
    if not uses_clusters(corpus.plan.config):
        yield None
        return
    with new_fates(folder / "sizes.npy", corpus.documents, sync=False, dtype="<u4") as sizes:
        matches = SortedFiles(selected(corpus.plan, corpus.plan.paths.near_duplicates))
        count_clusters(matches, corpus.documents, sizes, folder)
        yield sizes


def _label(value: object) -> str:
    """A name's parts are told apart by slashes, and a star stands for any."""
    if isinstance(value, float):
        is_float32 = value == float(np.float32(value)) and not value.is_integer()
        value = int(value) if value.is_integer() else np.float32(value) if is_float32 else value
    text = printable(as_text(value).strip()).replace("%", "%25")
    return text.replace("/", "%2F").replace("*", "%2A")


def _numbers_in(values: Values, chosen: Array, column: str) -> Array:
    numbers: Array = values.numbers[chosen]
    for row in chosen[np.isnan(numbers) & values.present()[chosen]][:1000].tolist():
        if str(values[row]).strip().lower() not in EMPTY_CELLS:
            raise TokenmillError(
                f"group_by.{column}: {str(values[row])[:60]!r} is no number, so it fits no "
                f"bucket. For a group of each value, write `{column}: {{}}`."
            )
    return numbers


def _naturally(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split("([0-9]+)", name)]


@dataclass
class Grouper:
    corpus: Corpus
    source: str
    fates: Fates | None  # Without them, every document counts.
    numbers: Fates  # Each document's group goes here, by its place in the source.
    cluster_sizes: Fates | None
    cuts: Cuts  # Those that are pinned. New ones are added.
    names: list[str] = field(init=False)
    key: str = ""  # A digest of the columns so far.

    def _blocks(self, column: str) -> Iterator[tuple[int, Array, Values, dict[str, Array]]]:
        """Yield a first place in the source, the training documents from it on, and their data."""
        start = self.corpus.places(self.source).start
        for shard in self.corpus.shards_with(self.corpus.own_places(self.source)):
            blocks = [rows for _, rows in shard.columns("hash", "tokens")]
            sidecar, at = {name: np.concatenate([b[name] for b in blocks]) for name in blocks[0]}, 0
            for values in self._values(shard, column):
                first, count = shard.places.start + at, len(values.numbers)
                chosen = np.arange(count)
                if self.fates:
                    chosen = chosen[self.fates.read(first, count) == CODE["train"]]
                yield first - start, chosen, values, {n: c[at + chosen] for n, c in sidecar.items()}
                at += count

    def _values(self, shard: StoredShard, column: str) -> Iterator[Values]:
        if self.cluster_sizes and counts_clusters(self.corpus.plan.config, self.source, column):
            sizes = self.cluster_sizes.read(shard.places.start, len(shard.places))
            return iter([Values(sizes.astype(np.float64))])
        return column_of(column, shard.attributes)

    def _sample(self, column: str, sizes: Array) -> list[Array]:
        """Rows of a group, a value and tokens, unless all cuts are pinned. Also those pins."""
        pinned, found = self.cuts.get(self.key, {}), [np.empty((0, 3))]
        limits = (SAMPLED / max(1, len(sizes)) / sizes.clip(1)).clip(max=1) * 2.0**64
        for first, chosen, values, rows in (
            self._blocks(column) if {*self.names} - {*pinned} else ()
        ):
            groups = self.numbers.read(first, len(values.numbers))[chosen]
            numbers = _numbers_in(values, chosen, column)
            is_taken = (mix(rows["hash"]) <= limits[groups]) & np.isfinite(numbers)
            found.append(np.column_stack([groups, numbers, rows["tokens"]])[is_taken])
        return [np.concatenate(found), np.array([json.dumps(pinned)])]

    def _cut(self, column: str, count: int, sizes: Array) -> None:
        """Find the quantiles of each group that has none pinned."""
        rows, pins = self.corpus.gather(lambda: self._sample(column, sizes))
        if len(set(pins)) > 1:
            raise TokenmillError(
                "the pinned quantiles changed during the run. Run again with "
                "`--forcerun group_share`."
            )
        cuts = self.cuts[self.key] = json.loads(pins[0])
        sample = rows.T
        sample = sample[:, np.lexsort(sample[1::-1])]
        parts = np.split(sample, np.searchsorted(sample[0], range(1, len(self.names))), axis=1)
        for name, (_, numbers, tokens) in zip(self.names, parts, strict=True):
            if len(numbers) and name not in cuts:
                ends = np.cumsum(tokens)
                edges = ends[-1] * np.arange(1, count) / count
                cuts[name] = numbers[np.searchsorted(ends, edges, "right")].tolist()

    def _by_bucket(
        self, numbers: Array, groups: Array, grouping: Grouping
    ) -> tuple[list[str], Array]:
        buckets = np.zeros(len(numbers), np.int64)
        for edge in grouping.edges or ():
            buckets += within(numbers, edge, "min")
        if grouping.quantiles:
            order, cuts = np.argsort(groups, kind="stable"), self.cuts[self.key]
            present, starts = np.unique(groups[order], return_index=True)
            for group, own in zip(present.tolist(), np.split(order, starts)[1:], strict=True):
                edges = cuts.get(self.names[group], [])
                buckets[own] = np.searchsorted(edges, numbers[own], "right")
        labels = [*map(str, range(grouping.buckets or 0)), NO_VALUE]
        return labels, np.where(np.isnan(numbers), len(labels) - 1, buckets)

    def _split(self, column: str, grouping: Grouping) -> Array:
        """Split each group by one more column. Returns the new groups' documents and tokens."""
        found, totals = dict[str, int](), np.zeros((2, MOST_GROUPS), np.int64)
        for first, chosen, values, rows in self._blocks(column):
            block = self.numbers.read(first, len(values.numbers))
            groups = block[chosen].astype(np.int64)
            if grouping.buckets:
                numbers = _numbers_in(values, chosen, column)
                labels, places = self._by_bucket(numbers, groups, grouping)
            else:
                distinct, places = values.tabulated(chosen)
                labels = [NO_VALUE if value is None else _label(value) for value in distinct]
            pairs, among = np.unique(groups * len(labels) + places, return_inverse=True)
            numbered = (divmod(pair, len(labels)) for pair in pairs.tolist())
            names = (f"{self.names[group]}/{labels[label]}" for group, label in numbered)
            groups = np.array([found.setdefault(name, len(found)) for name in names], int)[among]
            if len(found) > MOST_GROUPS:
                raise TokenmillError(too_many_values(column))
            block[chosen] = groups
            self.numbers.write(first, block)
            totals[0] += np.bincount(groups, minlength=MOST_GROUPS)
            totals[1] += np.bincount(groups, rows["tokens"], MOST_GROUPS).astype(np.int64)
        return self._renumber(list(found), totals[:, : len(found)], column)

    def _renumber(self, found: list[str], totals: Array, column: str) -> Array:
        """Number the groups by their names. Other jobs may have met other groups."""
        names, counts = self.corpus.gather(lambda: [np.array(found, str), totals.T])
        self.names = sorted(set(names.tolist()), key=_naturally)
        if len(self.names) > MOST_GROUPS:
            raise TokenmillError(too_many_values(column))
        numbers = {name: number for number, name in enumerate(self.names)}
        new = np.array([numbers[name] for name in found] or [0])
        own, start = self.corpus.own_places(self.source), self.corpus.places(self.source).start
        for first in own[::BLOCK]:
            block = self.numbers.read(first - start, min(BLOCK, own.stop - first))
            # A document that is not trained on may have any number.
            self.numbers.write(first - start, new.take(block, mode="clip"))
        whole = np.zeros((len(self.names), 2), np.int64)
        np.add.at(whole, np.array([numbers[name] for name in names.tolist()], int), counts)
        return whole.T

    def assign(self) -> dict[str, Group]:
        """The groups, in the order of their numbers. No order of the files changes that."""
        plan, places = self.corpus.plan, self.corpus.places(self.source)
        self.names, totals = [self.source], np.array([[len(places)], [0]])
        functions = [a.key for a in plan.sources[self.source].attributes if a.kind == "function"]
        for column, grouping in plan.config.sources[self.source].group_by.items():
            attributes = self.corpus.sources[self.source][0].attributes.files
            is_field = any(attribute.name == column for attribute in attributes)
            self.key = digest(self.key, column, grouping, None if is_field else functions)
            self.key = f"{plan.config.name}/{self.source}/{column}/{self.key}"
            if grouping.quantiles:
                self._cut(column, grouping.quantiles, totals[0])
            totals = self._split(column, grouping)
        return dict(zip(self.names, starmap(Group, totals.T.tolist()), strict=True))
