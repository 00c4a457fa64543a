"""fates.npy: one byte for each document of a run, in input order, naming what became of it.

The file is read and written in slices, never mapped, so memory does not grow with the corpus.
Other numbers that each document has, such as its group, are kept in the same way.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenmill.base.files import drafted
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Tables, npy_header

BLOCK = 1 << 22


class Fates:
    def __init__(self, file: BinaryIO, dtype: Any, first: int = 0) -> None:
        """The file's values begin with that of the place `first`."""
        self.descriptor, self.dtype = file.fileno(), np.dtype(dtype)
        self.offset = file.tell() - first * self.dtype.itemsize

    def read(self, start: int, count: int) -> Array:
        values = np.empty(count, self.dtype)
        os.preadv(self.descriptor, [values.data], self.offset + start * self.dtype.itemsize)
        return values

    def write(self, start: int, values: Array) -> None:
        data = values.astype(self.dtype, copy=False).view(np.uint8).data
        start *= self.dtype.itemsize
        while data:
            done = os.pwrite(self.descriptor, data, self.offset + start)
            data, start = data[done:], start + done

    def get(self, places: Array) -> Array:
        """`places` must lie close enough together for their span to fit in memory."""
        start = int(places.min())
        fates: Array = self.read(start, int(places.max()) + 1 - start)[places - start]
        return fates

    def set(self, places: Array, code: int) -> None:
        if len(places):
            start = int(places.min())
            window = self.read(start, int(places.max()) + 1 - start)
            window[places - start] = code
            self.write(start, window)

    def find(self, code: int, number: int, start: int, stop: int) -> int:
        """The place of the `number`th document with this code, among those from `start`."""
        for first in range(start, stop, BLOCK):
            has_code = self.read(first, min(BLOCK, stop - first)) == code
            if number < (count := int(np.count_nonzero(has_code))):
                return first + int(np.flatnonzero(has_code)[number])
            number -= count
        raise IndexError(number)


class _InParts(Fates):
    """Several files that are read as one."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.tables = Tables(map(str, paths))
        self.dtype = self.tables.tables[0].dtype

    def read(self, start: int, count: int) -> Array:
        blocks = self.tables.blocks(range(start, start + count))
        return np.concatenate([np.empty(0, self.dtype), *blocks])


@contextmanager
def new_fates(
    path: Path, documents: int, sync: bool = True, dtype: str = "u1", first: int = 0
) -> Iterator[Fates]:
    with drafted(path) as draft, draft.open("w+b") as file:
        file.write(npy_header(dtype, (documents,)))
        file.truncate(file.tell() + documents * np.dtype(dtype).itemsize)
        yield Fates(file, dtype, first)
        if sync:
            os.fsync(file.fileno())


@contextmanager
def open_fates(path: Path, *more: Path) -> Iterator[Fates]:
    if more:
        yield _InParts([path, *more])
        return
    with path.open("rb") as file:
        np.lib.format.read_magic(file)
        dtype = np.lib.format.read_array_header_1_0(file)[2]
        yield Fates(file, dtype)
