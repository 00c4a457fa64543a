"""Write and read .npy arrays in blocks, so that they need not fit in memory."""

import io
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.base.files import Stored, Writer, atomic, checksum
from tokenmill.formats.shard import BLOCK_TOKENS, Array

BLOCK_ROWS = 1 << 20


def npy_header(dtype: Any, shape: tuple[int, ...]) -> bytes:
    """The header that np.save writes. numpy pads it, so that its size is the same for any rows."""
    header, descr = io.BytesIO(), np.lib.format.dtype_to_descr(np.dtype(dtype))
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


class TableWriter:
    def __init__(self, out: Writer, dtype: Any) -> None:
        self.out, self.path, self.dtype, self.rows = out, out.path, dtype, 0
        self.has_new_header = False

    def append(self, rows: Array) -> None:
        self.out.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)
        self.rows += len(rows)

    def stored(self) -> Stored:
        """The finished file. Call this once it has its final name."""
        if self.has_new_header:
            return Stored.of(self.path, checksum(self.path))
        return self.out.stored()


@contextmanager
def table_writer(
    path: Path, dtype: Any, *row_shape: int, rows: int = 0, sync: bool = True
) -> Iterator[TableWriter]:
    """If `rows` says how many will come, the file need not be read again for its checksum."""
    with atomic(path, sync) as out:
        out.write(npy_header(dtype, (rows, *row_shape)))
        yield (writer := TableWriter(out, dtype))
        if writer.rows != rows:
            writer.has_new_header = True
            out.file.seek(0)
            out.file.write(npy_header(dtype, (writer.rows, *row_shape)))


def save_blocks(
    path: Path, blocks: Iterable[Array], dtype: Any, *row_shape: int, rows: int = 0
) -> Stored:
    with table_writer(path, dtype, *row_shape, rows=rows) as table:
        for block in blocks:
            table.append(block)
    return table.stored()


@dataclass(frozen=True)
class Computed:
    """A 1-D array that is too large for memory, and is worked out a slice at a time."""

    length: int
    dtype: "np.dtype[Any]"
    values_at: Callable[[range], Array]

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, cut: slice) -> Array:
        return self.values_at(range(self.length)[cut]).astype(self.dtype, copy=False)


def save_array(path: Path, array: Array | Computed) -> Stored:
    """Write the bytes of np.save, atomically and with a checksum."""
    blocks = (array[start : start + BLOCK_TOKENS] for start in range(0, len(array), BLOCK_TOKENS))
    return save_blocks(path, blocks, array.dtype, *array.shape[1:], rows=len(array))


class Table:
    """An array that is read and not mapped, since SLURM counts mapped pages as memory in use."""

    def __init__(self, path: str | Path) -> None:
        self.path = path
        with open(path, "rb") as file:
            np.lib.format.read_magic(file)
            self.shape, _, self.dtype = np.lib.format.read_array_header_1_0(file)
            self.offset = file.tell()

    def __len__(self) -> int:
        return int(self.shape[0])

    def read(self, start: int, stop: int) -> Array:
        width, rows = math.prod(self.shape[1:]), min(stop, len(self)) - start
        offset = self.offset + start * width * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, rows * width, offset=offset)
        return values.reshape(rows, *self.shape[1:])

    def blocks(self, stop: int | None = None, start: int = 0) -> Iterator[Array]:
        stop = len(self) if stop is None else min(stop, len(self))
        for first in range(start, stop, BLOCK_ROWS):
            yield self.read(first, min(first + BLOCK_ROWS, stop))


class Tables:
    """Several tables with the same kind of row, read as one."""

    def __init__(self, paths: Iterable[str]) -> None:
        self.tables = list(map(Table, paths))
        self.starts = [0, *accumulate(map(len, self.tables))]

    def __len__(self) -> int:
        return self.starts[-1]

    def blocks(self, rows: range) -> Iterator[Array]:
        for number in range(bisect_right(self.starts, rows.start) - 1, len(self.tables)):
            if (first := self.starts[number]) >= rows.stop:
                return
            yield from self.tables[number].blocks(rows.stop - first, max(0, rows.start - first))


@dataclass(frozen=True)
class Column:
    """One column of a table, which can be gone through in blocks any number of times."""

    table: Table
    key: Any  # A field's name, or an index.

    def __iter__(self) -> Iterator[Array]:
        return (block[self.key] for block in self.table.blocks())
