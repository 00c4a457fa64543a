"""A source's unread documents, shuffled anew for each epoch, by sorting partitions on disk.

A document is known by the hash of its text. So its rank does not depend on its file, and what an
earlier bundle has served of it can be found whatever has become of files and sources since.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.base.files import text_hash
from tokenmill.base.ranking import mix, ranks
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import Spill, partitions_for
from tokenmill.formats.tables import Table, table_writer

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
# Some tokens that an earlier bundle has served of the text whose hash is `key`.
SERVED = np.dtype([("key", "<u8"), ("tokens", "<u4"), ("epoch", "<u2"), ("source", "<u2")])
# The values of `source`. One that is gone from the config may be this one, by its former name.
THIS_SOURCE, GONE_SOURCE, OTHER_SOURCE = range(3)


def _runs(keys: Array) -> tuple[Array, Array]:
    """Where each run of equal keys starts, and its length."""
    starts = np.flatnonzero(np.concatenate([[True], np.diff(keys) != 0]))
    return starts, np.diff(starts, append=len(keys))


def _skip_served(spans: Array, served: Array) -> Array:
    """Set the epoch and the token at which each span goes on. Returns which ones have a history.

    What a text's last epoch has served of it is shared out among the copies of that text.
    """
    starts, sizes = _runs(spans["key"])
    spans["copy"] = np.arange(len(spans)) - np.repeat(starts, sizes)
    if not len(served):
        return np.zeros(len(spans), bool)
    firsts, counts = _runs(served["key"])
    last = np.maximum.reduceat(served["epoch"], firsts).astype(np.int64)
    in_last = served["tokens"].astype(np.int64) * (served["epoch"] == np.repeat(last, counts))
    text = np.searchsorted(served["key"][firsts], spans["key"]).clip(max=len(firsts) - 1)
    known: Array = served["key"][firsts][text] == spans["key"]
    reads, rest = np.divmod(np.add.reduceat(in_last, firsts)[text], spans["length"])
    copies = np.repeat(sizes, sizes)
    epoch = (last[text] + (reads - spans["copy"] + copies - 1) // copies) * known
    goes_on = known & (reads % copies == spans["copy"]) & (epoch >= spans["epoch"])
    spans["start"], spans["epoch"] = rest * goes_on, np.maximum(epoch, spans["epoch"])
    return known


class Queue:
    def __init__(
        self, folder: Path, seed: str, rows: int, spans: Iterable[Array], history: Iterable[Array]
    ) -> None:
        """`rows` must be at least the number of spans, and that of the history's records."""
        self.folder, self.seed, self.tokens = folder, seed, 0
        self.unread: dict[int, int] = {}  # For each epoch that has begun, the tokens that it had.
        reached, known_tokens = np.full(3, -1), 0  # The last epoch for each value of `source`.
        texts = Spill(folder / "texts", spans, partitions_for(rows))
        histories = Spill(folder / "served", history, texts.count)
        with table_writer(folder / "spans.npy", SPAN) as table:
            for number in range(texts.count):
                some, served = texts.sorted(number), histories.sorted(number)
                some = np.empty(0, SPAN) if some is None else some
                served = np.empty(0, SERVED) if served is None else served
                own = (served["source"] == THIS_SOURCE) | np.isin(served["key"], some["key"])
                np.maximum.at(reached, served["source"][own], served["epoch"][own])
                if len(some):
                    known_tokens += int(some["length"][_skip_served(some, served)].sum())
                    self.tokens += int(some["length"].sum())
                    table.append(some)
        self.spans = Table(table.path)
        # A new document joins the epoch that its source is in, and does not make up earlier ones.
        # A source with no history is in the epoch of the one that it was made from.
        self.first_epoch = int(reached[THIS_SOURCE])
        if self.first_epoch < 0:
            is_part_of_other = 2 * known_tokens > self.tokens
            other = reached[OTHER_SOURCE] if is_part_of_other else 0
            self.first_epoch = int(max(0, reached[GONE_SOURCE], other))

    def _ranked(self, epoch: int) -> Iterator[Array]:
        key, self.unread[epoch] = np.uint64(text_hash(f"{self.seed} {epoch}")), 0
        for spans in self.spans.blocks():
            spans = spans.compress(spans["epoch"] <= epoch)
            spans["start"] *= spans["epoch"] == epoch
            spans["epoch"] = epoch
            # A document that was begun is finished first.
            spans["key"] = ranks(mix(spans["hash"] ^ key), spans["copy"]) * (spans["start"] == 0)
            self.unread[epoch] += int((spans["length"] - spans["start"]).sum())
            yield spans

    def epoch(self, number: int) -> Iterator[Array]:
        count = partitions_for(len(self.spans))
        return Spill(self.folder / f"epoch-{number}", self._ranked(number), count).in_order()
