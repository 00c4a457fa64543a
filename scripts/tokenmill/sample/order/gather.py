"""Read pieces of documents from the shards that hold them, one read for each."""

import os
import resource

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.files import Stored
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table

SPARE_FILES = 64
READS_AHEAD = 4096


class Gatherer:
    def __init__(self, shards: list[tuple[Stored, int]], dtype: str) -> None:
        """Each shard is given as it was when it was checked, with its number of documents."""
        self.shards, self.dtype = shards, np.dtype(dtype).newbyteorder("<")
        self.opened: dict[int, tuple[int, int]] = {}
        self.buffer = np.empty(0, self.dtype)
        self.waits = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.most_open = max(1, most - SPARE_FILES)

    def _changed(self, number: int) -> TokenmillError:
        return TokenmillError(
            f"{self.shards[number][0].path} changed after it was checked. Run again."
        )

    def _open(self, number: int) -> tuple[int, int]:
        """The shard's descriptor, and where its tokens start."""
        if number not in self.opened:
            if len(self.opened) >= self.most_open:
                self._close(next(reversed(self.opened)))
            shard, documents = self.shards[number]
            start = Table(shard.path).offset + (1 + documents) * self.dtype.itemsize
            self.opened[number] = os.open(shard.path, os.O_RDONLY), start
        return self.opened[number]

    def _close(self, number: int) -> None:
        os.close(self.opened.pop(number)[0])
        if not self.shards[number][0].untouched():
            raise self._changed(number)

    def close(self) -> None:
        for number in list(self.opened):
            self._close(number)

    def _ask_ahead(self, shards: Array, offsets: Array, sizes: Array) -> None:
        """Let the file system fetch many pieces at once, rather than wait for each in turn."""
        for number, offset, size in zip(
            *(a.tolist() for a in (shards, offsets, sizes)), strict=True
        ):
            descriptor, start = self._open(number)
            os.posix_fadvise(descriptor, start + offset, size, os.POSIX_FADV_WILLNEED)

    def read(self, pieces: Array, shards: Array, padding: int) -> Array:
        """The pieces' tokens, in a buffer that the next call reuses."""
        sizes = pieces["size"].astype(np.int64)
        ends, width = np.cumsum(sizes), self.dtype.itemsize
        if len(self.buffer) < ends[-1]:
            self.buffer = np.empty(ends[-1], self.dtype)
        is_padding = pieces["length"] == 0
        for end, size in zip(ends[is_padding].tolist(), sizes[is_padding].tolist(), strict=True):
            self.buffer[end - size : end] = padding
        offsets = (pieces["offset"] + pieces["start"]).astype(np.int64) * width
        order = np.flatnonzero(~is_padding)
        order = order[np.argsort(shards[order] << 40 | offsets[order] >> 12)]
        view, preadv = self.buffer.view(np.uint8).data, os.preadv
        for some in np.array_split(order, len(order) // READS_AHEAD + 1):
            # Asking ahead doubles the calls, so it starts only once reads have had to wait.
            if resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - self.waits > READS_AHEAD // 16:
                self._ask_ahead(shards[some], offsets[some], sizes[some] * width)
            for same in np.split(some, np.flatnonzero(np.diff(shards[some])) + 1):
                descriptor, start = self._open(number := int(shards[same[0]]))
                columns = (
                    start + offsets[same],
                    (ends[same] - sizes[same]) * width,
                    ends[same] * width,
                )
                done = sum(
                    preadv(descriptor, [view[low:high]], offset)
                    for offset, low, high in zip(*(c.tolist() for c in columns), strict=True)
                )
                if done != sizes[same].sum() * width:
                    raise self._changed(number)
        return self.buffer[: ends[-1]]
