"""Read pieces of documents from the shards that hold them, one read for each."""

import os
import resource
from collections.abc import Iterator

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored
from tokenmill.formats.shard import Array, document_blocks
from tokenmill.formats.tables import Table

SPARE_FILES = 64
READS_AT_ONCE = 4096
CLOSED = -1


def _waits() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw


class Gatherer:
    def __init__(self, shards: list[tuple[Stored, int]], dtype: str, padding: int) -> None:
        """Each shard is given as it was when it was checked, with its number of documents."""
        self.shards, self.dtype = shards, np.dtype(dtype).newbyteorder("<")
        self.padding = np.array([padding], self.dtype).tobytes()
        self.descriptors = np.full(len(shards), CLOSED)
        self.starts = np.zeros(len(shards), np.int64)  # The byte at which each one's tokens start.
        self.waits_for_disk = False
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self.most_open = max(1, most - SPARE_FILES)

    def _open(self, numbers: Array) -> None:
        closed = np.unique(numbers[self.descriptors[numbers] == CLOSED])
        if len(closed) and len(closed) + np.count_nonzero(self.descriptors >= 0) > self.most_open:
            self.close()
            closed = np.unique(numbers)
        for number in closed.tolist():
            shard, documents = self.shards[number]
            self.starts[number] = Table(shard.path).offset + (1 + documents) * self.dtype.itemsize
            self.descriptors[number] = os.open(shard.path, os.O_RDONLY)

    def close(self) -> None:
        """Close the shards, and fail if one changed meanwhile. Call this before using the reads."""
        for number in np.flatnonzero(self.descriptors != CLOSED).tolist():
            os.close(self.descriptors[number])
            self.descriptors[number] = CLOSED
            if not (shard := self.shards[number][0]).untouched():
                raise TokenmillError(f"{shard.path} changed after it was checked. Run again.")

    def _read_some(self, pieces: Array, shards: Array) -> Iterator[Array]:
        self._open(shards)
        width, is_padding = self.dtype.itemsize, pieces["length"] == 0
        offsets = (
            self.starts[shards] + (pieces["offset"] + pieces["start"]).astype(np.int64) * width
        )
        sizes = pieces["size"].astype(np.int64) * width * ~is_padding
        reads, before = (
            [each.tolist() for each in (self.descriptors[shards], sizes, offsets)],
            _waits(),
        )
        # Asking ahead lets a file system fetch many pieces at once, but it doubles the calls.
        for descriptor, size, offset in zip(*reads, strict=True) if self.waits_for_disk else ():
            os.posix_fadvise(descriptor, offset, size or 1, os.POSIX_FADV_WILLNEED)
        for first, lengths, start, stop in document_blocks(pieces["size"]):
            block = slice(first, first + len(lengths))
            parts = list(map(os.pread, *(column[block] for column in reads)))
            for number in np.flatnonzero(is_padding[block]).tolist():
                parts[number] = self.padding * int(lengths[number])
            if len(data := b"".join(parts)) != (stop - start) * width:
                self.close()
                raise TokenmillError("a shard is shorter than its sidecar says. Run again.")
            yield np.frombuffer(data, self.dtype)
        self.waits_for_disk |= _waits() - before > len(pieces) // 8 + 16

    def read(self, pieces: Array, shards: Array) -> Iterator[Array]:
        """The pieces' tokens in order, in blocks that are small enough for the CPU's cache."""
        for first in range(0, len(pieces), step := min(READS_AT_ONCE, self.most_open)):
            yield from self._read_some(pieces[first : first + step], shards[first : first + step])
