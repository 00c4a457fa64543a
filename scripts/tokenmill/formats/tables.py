"""Long .npy arrays, written and read in blocks, so that they need not fit in memory."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tokenmill.base.files import Stored, checksum, drafted
from tokenmill.formats.shard import Array

BLOCK_ROWS = 1 << 20


class TableWriter:
    def __init__(self, path: Path, file: BinaryIO, dtype: Any, shape: tuple[int, ...]) -> None:
        self.path, self.file, self.dtype, self.shape, self.rows = path, file, dtype, shape, 0

    def write_header(self) -> None:
        """numpy pads a header so that its first dimension can grow in place."""
        descr, shape = np.lib.format.dtype_to_descr(np.dtype(self.dtype)), (self.rows, *self.shape)
        self.file.seek(0)
        header = {"descr": descr, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(self.file, header)

    def append(self, rows: Array) -> None:
        self.file.write(np.ascontiguousarray(rows, self.dtype).reshape(-1).view(np.uint8).data)
        self.rows += len(rows)

    def stored(self) -> Stored:
        """Call this once the file has its final name."""
        return Stored.of(self.path, checksum(self.path))


@contextmanager
def table_writer(path: Path, dtype: Any, *row_shape: int) -> Iterator[TableWriter]:
    with drafted(path) as draft, draft.open("wb") as file:
        writer = TableWriter(path, file, dtype, row_shape)
        writer.write_header()
        yield writer
        writer.write_header()
        file.flush()
        os.fsync(file.fileno())


class Table:
    """It is read and not mapped, since SLURM counts mapped pages as memory in use."""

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

    def blocks(self, stop: int | None = None) -> Iterator[Array]:
        stop = len(self) if stop is None else stop
        for start in range(0, stop, BLOCK_ROWS):
            yield self.read(start, min(start + BLOCK_ROWS, stop))


@dataclass(frozen=True)
class Column:
    """One column of a table, which can be gone through in blocks any number of times."""

    table: Table
    key: Any  # A field's name, or an index.

    def __iter__(self) -> Iterator[Array]:
        return (block[self.key] for block in self.table.blocks())
