"""A source's unread documents, shuffled anew for each epoch, by sorting partitions on disk.

A document is known by the hash of its text. So its rank does not depend on its file, and what an
earlier bundle has served of it can be found whatever has become of files and sources since.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from itertools import chain

import numpy as np

from tokenmill.base.files import text_hash
from tokenmill.base.ranking import mix, ranks
from tokenmill.corpus.documents import StoredShard, overlap
from tokenmill.corpus.passes import Share
from tokenmill.corpus.past import History
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates, open_fates
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import key_runs, viewed
from tokenmill.formats.tables import Table, table_writer
from tokenmill.steps.records import Selection, Sorted, SortedEpoch
from tokenmill.steps.spread import jobs_of, new_tokens_of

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
        ("epoch", "<u4"),
    ]
)
# Until a span's copies have been counted, two of its fields say what was served of its text: the
# tokens in its last epoch, and one more than that epoch.
UNCOUNTED = np.dtype(
    [({"hash": "served", "start": "last"}.get(name, name), kind) for name, kind, *_ in SPAN.descr]
)
MOST_EPOCHS = 1 << 16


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
        texts["last"], texts["epoch"] = (
            np.where(goes_on, rest, 0),
            np.maximum(epoch, texts["epoch"]),
        )
    texts["served"] = texts["key"]
    return viewed(texts, SPAN)


def _unread(spans: Array) -> int:
    return int((spans["length"] - spans["start"]).sum())


class Shuffle(Share):
    """A channel is an epoch."""

    last, record = "sorted", Sorted

    @cached_property
    def selection(self) -> Selection:
        return self.plan.read("select", Selection)

    @property
    def first_epoch(self) -> int:
        return self.selection.sources[self.source].first_epoch

    @property
    def tokens(self) -> int:
        return self.selection.sources[self.source].fates["train"].tokens

    @property
    def max_epochs(self) -> float:
        return min(self.plan.config.max_epochs_of(self.source), MOST_EPOCHS)

    @property
    def origin(self) -> object:
        """All that decides the spans of every epoch."""
        return self.selection.result, self.source, self.plan.config.sample.seed

    def content(self) -> object:
        return self.origin, list(self.channels()), self.count

    def channels(self) -> range:
        """The epochs that the phases are likely to need. A continued one may be nearly over."""
        epochs = math.ceil(1.01 * new_tokens_of(self.plan, self.source) / max(1, self.tokens))
        stop = self.first_epoch + (epochs + 1 if self.plan.continued else epochs)
        return range(self.first_epoch, min(stop, math.ceil(self.max_epochs)))

    @cached_property
    def history(self) -> History:
        return History(self.corpus)

    def _spans_in(
        self, shard: StoredShard, places: range, fates: Fates, inherited: Fates | None
    ) -> Iterator[Array]:
        offset = 0
        for first, rows in shard.columns("hash", "tokens"):
            if first >= places.stop:
                return
            ends = offset + np.cumsum(lengths := rows["tokens"])
            offset, own = int(ends[-1]), overlap(places, first, len(lengths)) or slice(0, 0)
            chosen = own.start + np.flatnonzero(fates.read(first, len(ends))[own] == CODE["train"])
            spans = np.zeros(len(chosen), UNCOUNTED)
            spans["key"], spans["length"] = rows["hash"][chosen], lengths[chosen]
            spans["offset"], spans["shard"] = (ends - lengths)[chosen], shard.number
            spans["document"] = first - shard.places.start + chosen
            if inherited:  # A near-copy of a read text waits for the epoch after that text's.
                spans["epoch"] = inherited.read(first, len(ends))[chosen]
                uses = self.history.read(first, len(ends)).take(chosen)
                spans["served"], spans["last"] = (
                    uses["tokens"],
                    np.maximum(uses["living"], uses["gone"]),
                )
            yield spans

    def spans(self, channel: int) -> Iterator[Array]:
        """They are the same in every epoch, so only the first channel has them."""
        plan, places = self.plan, self.own(self.corpus.places(self.source))
        with ExitStack() as stack:
            fates = stack.enter_context(open_fates(plan.paths.fates))
            inherited = None
            if plan.continued:
                inherited = stack.enter_context(open_fates(plan.paths.inherited))
            for shard in self.corpus.shards_with(places) if channel == self.first_epoch else ():
                yield from self._spans_in(shard, places, fates, inherited)

    @property
    def documents(self) -> int:
        return self.selection.sources[self.source].fates["train"].documents

    @cached_property
    def _table(self) -> Table:
        with table_writer(self.folder / "spans.npy", SPAN, sync=False) as table:
            for block in self.spill(self.spans, self.documents, self.first_epoch).in_order():
                table.append(_counted(viewed(block, UNCOUNTED)))
        return Table(table.path)

    def ranked(self, epoch: int) -> Iterator[Array]:
        key = np.uint64(text_hash(f"{self.plan.config.sample.seed} {self.source} {epoch}"))
        for spans in self._table.blocks():
            spans = spans.compress(spans["epoch"] <= epoch)
            spans["start"][spans["epoch"] != epoch] = 0
            spans["epoch"] = epoch
            spans["key"] = ranks(mix(spans["hash"] ^ key), spans["copy"])
            spans["key"][spans["start"] > 0] = 0  # A document that was begun is finished first.
            yield spans

    def in_order(self, epoch: int) -> Iterator[Array]:
        return (
            viewed(block, SPAN)
            for block in self.spill(self.ranked, self.documents, epoch).in_order()
        )

    def result(self) -> Sorted:
        record = Sorted()
        with table_writer(
            self.plan.paths.sample / f"queues/{self.instance}.sorted.npy", SPAN
        ) as table:
            for epoch in self.channels():
                start, tokens = table.rows, 0
                for spans in self.in_order(epoch):
                    table.append(spans)
                    tokens += _unread(spans)
                record.epochs[str(epoch)] = SortedEpoch((start, table.rows), tokens)
        record.files = [table.stored()]
        return record

    def _unread_in(self, epoch: int) -> int:
        if not self.plan.continued:
            return self.tokens
        return sum(map(_unread, self.ranked(epoch)))

    def epoch(self, number: int, skipped: int = 0) -> tuple[int, Iterator[Array]]:
        """An epoch's tokens, and its spans after the first few. It is sorted here if no job has."""
        parts = [self.plan.read(step, Sorted) for step in jobs_of(self.plan, "sorted", self.source)]
        if not parts or str(number) not in parts[0].epochs:
            return self._unread_in(number), _after(self.in_order(number), skipped)
        blocks = []
        for part in parts:
            start, stop = part.epochs[str(number)].rows
            blocks.append(Table(part.file(".npy").path).blocks(stop, start + skipped))
            skipped = max(0, skipped - (stop - start))
        return sum(part.epochs[str(number)].tokens for part in parts), chain.from_iterable(blocks)


def _after(blocks: Iterator[Array], skipped: int) -> Iterator[Array]:
    for block in blocks:
        yield block[skipped:]
        skipped = max(0, skipped - len(block))
