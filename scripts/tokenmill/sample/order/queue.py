"""A source's unread documents, shuffled anew for each epoch, by sorting partitions on disk.

A document is known by the hash of its text. So its rank does not depend on its file, and what an
earlier bundle has served of it can be found whatever has become of files and sources since.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.files import text_hash
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, table_writer
from tokenmill.ranks import mix, ranks
from tokenmill.sample.dedup import Partitions

ROWS_IN_MEMORY = 1 << 21
HELD_OUT = 1 << 40  # In a history, this many tokens mark a text that must never be served.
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
SERVED = np.dtype([("key", "<u8"), ("tokens", "<u8")])  # A text's hash, and tokens served of it.


def joined(blocks: list[Array]) -> Array:
    """numpy joins records field by field, which is several times slower than joining bytes."""
    return np.concatenate([block.view(np.uint8) for block in blocks]).view(blocks[0].dtype)


def _spill(stem: Path, rows: int, blocks: Iterable[Array]) -> list[Path]:
    """File records by their first eight bytes, which must be a hash."""
    count = rows // ROWS_IN_MEMORY + 1
    partitions, pending, held = Partitions(stem, 2**64 // count, count), [], 0
    for block in blocks:
        pending.append(block.view("<u8").reshape(-1, block.itemsize // 8))
        if (held := held + len(block)) >= ROWS_IN_MEMORY:
            partitions.add(np.concatenate(pending))
            pending, held = [], 0
    if held:
        partitions.add(np.concatenate(pending))
    return partitions.paths


def _take_sorted(path: Path, dtype: "np.dtype[np.void]") -> Array:
    """A partition in the order of its keys. Records with equal keys stay as they were."""
    records = np.fromfile(path, dtype) if path.exists() else np.empty(0, dtype)
    path.unlink(missing_ok=True)
    keys = np.ascontiguousarray(records["key"])
    order = np.argsort(keys)  # A stable sort would be several times slower.
    is_new = np.ones(len(keys) + 1, bool)
    is_new[1:-1] = np.diff(keys[order]) != 0
    if len(tied := np.flatnonzero(~(is_new[:-1] & is_new[1:]))):
        order[tied] = np.sort(np.cumsum(is_new[tied]) << 32 | order[tied]) & 0xFFFFFFFF
    return records.take(order)


def _without_served(spans: Array, served: Array) -> Array:
    """Number the copies of each text, and share out among them what was served of it."""
    starts = np.flatnonzero(np.concatenate([[True], np.diff(spans["key"]) != 0]))
    sizes = np.diff(starts, append=len(spans))
    spans["copy"] = np.arange(len(spans)) - np.repeat(starts, sizes)
    if not len(served):
        return spans
    totals = np.concatenate([np.zeros(1, np.uint64), np.cumsum(served["tokens"])])
    low, high = (np.searchsorted(served["key"], spans["key"], side) for side in ("left", "right"))
    tokens, copies = (totals[high] - totals[low]).astype(np.int64), np.repeat(sizes, sizes)
    reads, rest = np.divmod(tokens, spans["length"])
    spans["epoch"] = np.minimum((reads - spans["copy"] + copies - 1) // copies, 2**31)
    spans["start"] = rest * (reads % copies == spans["copy"])
    return spans.compress(tokens < HELD_OUT)


class Queue:
    def __init__(
        self, folder: Path, seed: str, rows: int, spans: Iterable[Array], history: Iterable[Array]
    ) -> None:
        """`rows` must be at least the number of spans, and that of the history's records."""
        self.folder, self.seed, self.tokens = folder, seed, 0
        self.unread: dict[int, int] = {}  # For each epoch that has begun, the tokens that it had.
        pairs = _spill(folder / "texts", rows, spans), _spill(folder / "served", rows, history)
        with table_writer(folder / "spans.npy", SPAN) as table:
            for texts, served in zip(*pairs, strict=True):
                if len(some := _take_sorted(texts, SPAN)):
                    table.append(some := _without_served(some, _take_sorted(served, SERVED)))
                    self.tokens += int(some["length"].sum())
        self.spans = Table(table.path)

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
        paths = _spill(self.folder / f"epoch-{number}", len(self.spans), self._ranked(number))
        return filter(len, (_take_sorted(path, SPAN) for path in paths))
