"""The files through which the jobs of one pass hand records to those of the next.

Each sender writes one data file and its index, however many partitions there are. The data is a
series of runs, and a run holds what was in memory at one time, partition after partition. The index
has a column for each run: its channel, its records' size, and the byte at which each partition
starts. So a receiver finds all its slices with one read.
"""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, atomic
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, save_array

HEAD = 2  # The rows of the index that come before the partitions' starts.


class Run(NamedTuple):
    channel: int  # It tells apart unrelated streams that share the file.
    record_bytes: int
    partitions: Iterable[Iterable[Any]]  # For each partition, the buffers that hold its bytes.


class Slice(NamedTuple):
    path: str
    start: int
    size: int
    record_bytes: int


def send(path: Path, runs: Iterable[Run], partitions: int, sync: bool = True) -> list[Stored]:
    """Returns the data file and its index."""
    columns = []
    with atomic(path.with_name(f"{path.name}.runs"), sync) as out:
        for run in runs:
            columns.append(column := [run.channel, run.record_bytes, out.size])
            for buffers in run.partitions:
                for buffer in buffers:
                    out.write(buffer)
                column.append(out.size)
    index = np.array(columns, "<i8").reshape(len(columns), HEAD + partitions + 1).T
    return [out.stored(), save_array(path.with_name(f"{path.name}.index.npy"), index)]


def read_into(buffer: Array, part: Slice) -> None:
    descriptor, left = os.open(part.path, os.O_RDONLY), buffer.data
    try:
        while left:
            if not (size := os.preadv(descriptor, [left], part.start + part.size - len(left))):
                raise TokenmillError(f"{part.path} is shorter than its index says. Run again.")
            left = left[size:]
    finally:
        os.close(descriptor)


class Inbox:
    """What the senders have filed under some partitions."""

    def __init__(self, files: list[Stored], partitions: range) -> None:
        """`files` holds what `send` returned, for one sender after another."""
        self.first, self.senders = partitions.start, []
        for data, index in zip(files[::2], files[1::2], strict=True):
            table = Table(index.path)
            starts = table.read(HEAD + partitions.start, HEAD + partitions.stop + 1)
            self.senders.append((data.path, table.read(0, HEAD), starts))

    def slices(self, partition: int, channel: int = 0) -> Iterator[Slice]:
        for path, (channels, widths), starts in self.senders:
            start, stop = starts[partition - self.first :][:2]
            for run in np.flatnonzero((channels == channel) & (start < stop)):
                yield Slice(path, int(start[run]), int(stop[run] - start[run]), int(widths[run]))

    def records(self, partition: int, channel: int = 0) -> Iterator[Array]:
        """A partition's records as rows of uint64, in the order that they were sent."""
        for part in self.slices(partition, channel):
            read_into(data := np.empty(part.size, np.uint8), part)
            yield data.view("<u8").reshape(-1, part.record_bytes // 8)
