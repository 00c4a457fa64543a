"""Read many pieces of documents from the shards, with one read for all that lie close together."""

import os
import resource
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.formats.shard import Array, document_blocks
from tokenmill.formats.tables import Table
from tokenmill.steps.records import Scan

GAP_BYTES = 16 << 10  # Reading past this much costs about what a second read does.
READ_TOKENS = 1 << 20


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


def gathered(source: Array, starts: Array, sizes: Array) -> Iterator[Array]:
    """Those ranges of `source`, one after the other, in blocks that fit in the CPU's cache."""
    view = source.data
    for first, lengths, _, _ in document_blocks(sizes):
        low = starts[first : first + len(lengths)].astype(np.int64)
        high = low + lengths
        is_apart = low[1:] != high[:-1]
        low = low[np.append(True, is_apart)].tolist()
        high = high[np.append(is_apart, True)].tolist()
        if len(low) == 1:
            yield source[low[0] : high[0]]
        else:
            yield np.frombuffer(
                b"".join(map(view.__getitem__, map(slice, low, high))), source.dtype
            )


class Gatherer:
    def __init__(self, corpus: Corpus) -> None:
        plan, self.shards = corpus.plan, list(corpus.shards.values())
        self.dtype = np.dtype(plan.config.shards.dtype).newbyteorder("<")
        self.scanned = {
            file.path: file for scan in plan.read_all("scan", Scan) for file in scan.files
        }
        self.edges = np.array([*(shard.first_token for shard in self.shards), corpus.tokens])
        self.waits_for_disk = False

    def _read(self, descriptor: int, offsets: Array, sizes: Array) -> bytes:
        reads, before = (sizes.tolist(), offsets.tolist()), _waits()
        # Asking ahead lets a file system fetch many pieces at once, but it doubles the calls.
        if self.waits_for_disk and len(sizes) > 1:
            for size, offset in zip(*reads, strict=True):
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        data = b"".join(map(os.pread, [descriptor] * len(sizes), *reads))
        self.waits_for_disk |= _waits() - before > len(sizes) // 8 + 16
        return data

    def _of_shard(self, shard: StoredShard, starts: Array, sizes: Array) -> Iterator[Array]:
        width, path = self.dtype.itemsize, shard.path
        changed = TokenmillError(f"{path} changed after it was checked. Run again.")
        reach = np.maximum.accumulate(starts + sizes)
        is_far = (starts[1:] - reach[:-1] > GAP_BYTES // width) | (
            np.diff(starts // READ_TOKENS) > 0
        )
        firsts = np.flatnonzero(np.concatenate([[True], is_far, [True]]))  # Of each read's pieces.
        lows, lengths = starts[firsts[:-1]], reach[firsts[1:] - 1] - starts[firsts[:-1]]
        # Where each piece would be, if all that is read were joined.
        places = starts + np.repeat(np.cumsum(lengths) - lengths - lows, np.diff(firsts))
        offsets = Table(path).offset + (1 + len(shard.places) + lows) * width
        with path.open("rb", buffering=0) as file:
            for first, some, start, stop in document_blocks(lengths):
                data = self._read(file.fileno(), offsets[first : first + len(some)], some * width)
                if len(data) != (stop - start) * width:
                    raise changed
                pieces = slice(firsts[first], firsts[first + len(some)])
                yield from gathered(
                    np.frombuffer(data, self.dtype), places[pieces] - start, sizes[pieces]
                )
        if not self.scanned[str(path)].untouched():
            raise changed

    def read(self, starts: Array, sizes: Array) -> Iterator[Array]:
        """The pieces' tokens. `starts` counts the tokens of the whole corpus, and must be sorted.

        A shard that has changed is an error only after its last piece, so read to the end.
        """
        starts, sizes = starts.astype(np.int64), sizes.astype(np.int64)
        for shard, (low, high) in zip(
            self.shards, pairwise(np.searchsorted(starts, self.edges)), strict=True
        ):
            if low < high:
                yield from self._of_shard(
                    shard, starts[low:high] - shard.first_token, sizes[low:high]
                )
