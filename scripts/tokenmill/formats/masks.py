"""PREFIX.scored.npy: a bit for each token of PREFIX.bin, set if a model is scored on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.formats.receipt import MASK
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, TableWriter, table_writer


class MaskWriter:
    def __init__(self, table: TableWriter) -> None:
        self.table, self.rest = table, np.empty(0, bool)

    def append(self, scored: Array) -> None:
        bits = np.concatenate([self.rest, scored])
        whole = len(bits) // 8 * 8
        self.table.append(np.packbits(bits[:whole]))
        self.rest = bits[whole:]


@contextmanager
def mask_writer(prefix: Path) -> Iterator[MaskWriter]:
    with table_writer(Path(f"{prefix}{MASK}"), "u1") as table:
        yield (writer := MaskWriter(table))
        table.append(np.packbits(writer.rest))


class Mask:
    def __init__(self, prefix: Path) -> None:
        self.table = Table(f"{prefix}{MASK}")

    def read(self, start: int, stop: int) -> Array:
        bits = np.unpackbits(self.table.read(start // 8, -(-stop // 8)))[start % 8 :]
        if len(bits) < stop - start:
            raise TokenmillError(f"{self.table.path} is shorter than its tokens. Stage it again.")
        return bits[: stop - start].view(bool)
