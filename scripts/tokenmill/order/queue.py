"""A source's unread documents, shuffled anew for each epoch, by sorting partitions on disk.

A document is known by the hash of its text. So its rank does not depend on its file, and what an
earlier bundle has served of it can be found whatever has become of files and sources since.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from tokenmill.base.files import digest, text_hash
from tokenmill.base.ranking import mix, ranks
from tokenmill.corpus.documents import StoredShard, overlap
from tokenmill.corpus.passes import Share
from tokenmill.corpus.past import History
from tokenmill.corpus.rounds import selected
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates, open_fates
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import key_runs, viewed
from tokenmill.formats.tables import Table, TableWriter, table_writer
from tokenmill.plan.groups import GroupMix
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Group, Grouped, Selection, Sorted, SortedEpoch
from tokenmill.steps.spread import jobs_of, new_phases

# The part of a document that is still unread: from `start` to its end.
SPAN = np.dtype(
    [
        ("key", "<u8"),  # What it is being sorted by.
        ("hash", "<u8"),
        ("offset", "<u8"),
        ("shard", "<u4"),
        ("document", "<u4"),
        ("length", "<u4"),
        ("start", "<u4"),
        ("copy", "<u4"),  # It counts the earlier documents of the source that have the same text.
        ("epoch", "<u2"),
        ("group", "<u2"),
    ]
)
# Until a span's copies have been counted, two of its fields say what was served of its text: the
# tokens in its last epoch, and one more than that epoch.
UNCOUNTED = np.dtype(
    [({"hash": "served", "start": "last"}.get(name, name), kind) for name, kind, *_ in SPAN.descr]
)
MOST_EPOCHS = 2**16 - 1


def _counted(texts: Array) -> Array:
    """Of spans that are sorted by hash, set the epoch and the token at which each goes on.

    What a text's last epoch has served of it is shared out among the copies of that text.
    """
    starts, sizes = key_runs(texts["key"])
    texts["copy"] = np.arange(len(texts)) - np.repeat(starts, sizes)
    if (known := texts["last"] > 0).any():
        reads, rest = np.divmod(texts["served"].astype(np.int64), texts["length"])
        copies, last = np.repeat(sizes, sizes), texts["last"].astype(np.int64) - 1
        epoch = np.where(known, last + (reads - texts["copy"] + copies - 1) // copies, 0)
        goes_on = known & (reads % copies == texts["copy"]) & (epoch >= texts["epoch"])
        texts["last"] = np.where(goes_on, rest, 0)
        texts["epoch"] = epoch.clip(texts["epoch"], MOST_EPOCHS)
    texts["served"] = texts["key"]
    return viewed(texts, SPAN)


class Shuffle(Share):
    """Each group has a queue, and a source without `group_by` is one group.

    The Nth channel has each group's Nth epoch, counted from the one that it goes on in.
    """

    last, record = "sorted", Sorted

    def __init__(self, plan: Plan, instance: str, folder: Path, source: str | None) -> None:
        super().__init__(plan, instance, folder, source)
        selection = plan.read("select", Selection)
        own, train = selection.sources[self.source], selection.sources[self.source].fates["train"]
        self.groups = {self.source: Group(train.documents, train.tokens, own.first_epoch)}
        # This is all that decides the spans of every epoch.
        self.origin = [selection.result, self.source, plan.config.sample.seed]
        self.grouped: list[Path] = []  # The parts of the file of groups' numbers.
        if plan.config.sources[self.source].group_by and train.documents:
            grouped = plan.read("groups", Grouped)
            self.groups = grouped.sources[self.source].groups
            files = [f for f in grouped.files if f.path.endswith(f"/{self.source}.grouped.npy")]
            self.grouped = [Path(file.path) for file in files]
            self.origin += [*(file.checksum for file in files), digest(list(self.groups.items()))]
        self.documents, self.tokens = train.documents, train.tokens
        self.max_epochs = min(plan.config.max_epochs_of(self.source), MOST_EPOCHS)
        self.first_epochs = np.array([group.first_epoch for group in self.groups.values()])
        self.unforeseen: set[int] = set()  # The channels that a group has needed unexpectedly.
        self._sorted_here = cache(self._sort_here)

    @cached_property
    def mix(self) -> GroupMix:
        tokens = {name: max(1, group.tokens) for name, group in self.groups.items()}
        return GroupMix(self.plan.config, self.source, tokens)

    @cached_property
    def foreseen(self) -> Array:
        """How many epochs each group is likely to need. A continued one may be nearly over."""
        wanted = np.zeros(len(self.groups))
        for phase in new_phases(self.plan):
            if share := phase.mix.get(self.source):
                wanted += self.mix.shares(phase) * share * (phase.stop - phase.start) * phase.length
        epochs = np.ceil(1.01 * wanted / self.mix.tokens)
        epochs[wanted > 0] += 1 if self.plan.continued else 0
        allowed = math.ceil(self.max_epochs) - self.first_epochs
        found: Array = np.minimum(epochs, allowed).astype(int)
        return found

    def content(self) -> object:
        return self.origin, self.foreseen.tolist(), self.count

    def channels(self) -> range:
        return range(self.foreseen.max())

    @cached_property
    def history(self) -> History:
        return History(self.corpus)

    def _spans_in(
        self, shard: StoredShard, places: range, files: dict[str, Fates]
    ) -> Iterator[Array]:
        offset, start = 0, self.corpus.places(self.source).start
        for first, rows in shard.columns("hash", "tokens"):
            if first >= places.stop:
                return
            ends = offset + np.cumsum(lengths := rows["tokens"])
            offset, own = int(ends[-1]), overlap(places, first, len(lengths)) or slice(0, 0)
            fates = files["fates"].read(first, len(ends))
            chosen = own.start + np.flatnonzero(fates[own] == CODE["train"])
            spans = np.zeros(len(chosen), UNCOUNTED)
            spans["key"], spans["length"] = rows["hash"][chosen], lengths[chosen]
            spans["offset"], spans["shard"] = (ends - lengths)[chosen], shard.number
            spans["document"] = first - shard.places.start + chosen
            if "groups" in files:
                spans["group"] = files["groups"].read(first - start, len(ends))[chosen]
            if "inherited" in files:  # A near-copy of a read text waits for the epoch after its.
                spans["epoch"] = files["inherited"].read(first, len(ends))[chosen]
                uses = self.history.read(first, len(ends)).take(chosen)
                spans["served"] = uses["tokens"]
                spans["last"] = np.maximum(uses["living"], uses["gone"])
            yield spans

    def spans(self, channel: int) -> Iterator[Array]:
        """They are the same in every epoch, so only the first channel has them."""
        plan, places = self.plan, self.own(self.corpus.places(self.source))
        paths = {"fates": selected(plan, plan.paths.fates)}
        if self.grouped:
            paths["groups"] = self.grouped
        if plan.continued:
            paths["inherited"] = selected(plan, plan.paths.inherited)
        with ExitStack() as stack:
            files = {name: stack.enter_context(open_fates(*own)) for name, own in paths.items()}
            for shard in self.corpus.shards_with(places) if channel == 0 else ():
                yield from self._spans_in(shard, places, files)

    @cached_property
    def _table(self) -> Table:
        with table_writer(self.folder / "spans.npy", SPAN, sync=False) as table:
            for block in self.spill(self.spans, self.documents).in_order():
                table.append(_counted(viewed(block, UNCOUNTED)))
        return Table(table.path)

    def _by_group(self, ranks: Array, groups: Array) -> Array:
        """Give each group a range of keys that is as wide as it is large, to keep them even."""
        sizes = np.array([group.documents for group in self.groups.values()], np.uint64)
        widths = sizes * np.uint64(2**63 // self.documents * 2 - 2)
        within = (ranks / 2.0**64 * widths[groups]).astype(np.uint64)
        keys: Array = (np.cumsum(widths) - widths)[groups] + np.minimum(within, widths[groups] - 1)
        return keys

    def ranked(self, channel: int) -> Iterator[Array]:
        epochs = self.first_epochs + channel
        seed = f"{self.plan.config.sample.seed} {self.source}"
        keys = np.array([text_hash(f"{seed} {epoch}") for epoch in epochs], np.uint64)
        if channel not in self.unforeseen:
            epochs = np.where(channel < self.foreseen, epochs, -1)
        for spans in self._table.blocks():
            spans = spans.compress(spans["epoch"] <= epochs[spans["group"]])
            spans["start"][spans["epoch"] != epochs[spans["group"]]] = 0
            spans["epoch"] = epochs[spans["group"]]
            spans["key"] = ranks(mix(spans["hash"] ^ keys[spans["group"]]), spans["copy"])
            spans["key"][spans["start"] > 0] = 0  # A document that was begun is finished first.
            if self.grouped:
                spans["key"] = self._by_group(spans["key"], spans["group"])
            yield spans

    def _sort(self, channel: int, table: TableWriter) -> SortedEpoch:
        start, (rows, tokens) = table.rows, np.zeros((2, len(self.groups)), np.int64)
        for block in self.spill(self.ranked, self.documents, channel).in_order():
            table.append(spans := viewed(block, SPAN))
            firsts, sizes = key_runs(spans["group"])
            unread = (spans["length"] - spans["start"]).astype(np.int64)
            rows[spans["group"][firsts]] += sizes
            tokens[spans["group"][firsts]] += np.add.reduceat(unread, firsts)
        edges = start + np.cumulative_sum(rows, include_initial=True)
        return SortedEpoch(edges.tolist(), tokens.tolist())

    def result(self) -> Sorted:
        path = self.plan.paths.sample / f"queues/{self.instance}.sorted.npy"
        with table_writer(path, SPAN) as table:
            epochs = [self._sort(channel, table) for channel in self.channels()]
        return Sorted(files=[table.stored()], epochs=epochs)

    def _sort_here(self, channel: int, is_for_all: bool) -> list[tuple[Table, SortedEpoch]]:
        self.unforeseen = {channel} if is_for_all else set()
        with table_writer(self.folder / f"{channel}-{is_for_all}.npy", SPAN, sync=False) as table:
            epoch = self._sort(channel, table)
        return [(Table(table.path), epoch)]

    @cached_property
    def _sorted_by_jobs(self) -> list[tuple[Table, Sorted]]:
        steps = jobs_of(self.plan, "sorted", self.source)
        records = (self.plan.read(step, Sorted) for step in steps)
        return [(Table(record.file(".npy").path), record) for record in records]

    def epoch(self, group: int, number: int) -> tuple[int, list[tuple[Table, range]]]:
        """The tokens of a group's epoch, and where its spans are. It may be sorted just now."""
        channel = number - int(self.first_epochs[group])
        if (is_foreseen := bool(channel < self.foreseen[group])) and self._sorted_by_jobs:
            parts = [(table, record.epochs[channel]) for table, record in self._sorted_by_jobs]
        else:
            parts = self._sorted_here(channel, not is_foreseen)
        places = [(table, range(*epoch.edges[group : group + 2])) for table, epoch in parts]
        return sum(epoch.tokens[group] for _, epoch in parts), places
