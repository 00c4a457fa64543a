"""An attribute of a shard's documents: a Parquet file whose rows follow those of the sidecar.

Counts and signatures are plain integer columns. A field may hold anything, so it takes two: NAME is
its number or NaN, and NAME:json is its JSON where that number alone would not give it back.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import read_batches, read_row, to_arrow, to_numpy

JSON = ":json"
ROW_GROUP = 1 << 16
GROUP_BYTES = 32 << 20
SIGNATURE_COLUMNS = [f"band{number}" for number in range(SIGNATURE_BYTES // 8)]
LARGEST_EXACT = 2**53


def _as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _split(value: object) -> tuple[float, str]:
    if value is None:
        return math.nan, ""
    if isinstance(value, float | Decimal) or (type(value) is int and abs(value) < LARGEST_EXACT):
        return float(value), ""
    number = math.nan
    if isinstance(value, str):
        if not value.strip():  # This is how a table says that it has no value.
            return math.nan, ""
        try:  # A table holds its numbers as text.
            number = float(value)
        except ValueError:
            number = math.nan
    elif isinstance(value, int) and abs(value) < 1e300:
        number = float(value)
    return number, json.dumps(value, default=_as_text)


@dataclass(frozen=True)
class Values:
    """One field or computed column of some documents."""

    numbers: Array
    texts: Any = None  # A pyarrow array of JSON, with "" where `numbers` says it all.

    @classmethod
    def of(cls, values: Iterable[object]) -> "Values":
        import pyarrow as pa

        pairs = list(map(_split, values))
        offsets = np.cumsum([0, *(len(text) for _, text in pairs)], dtype=np.int64)
        data = "".join(text for _, text in pairs).encode("ascii")
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
        texts = pa.Array.from_buffers(pa.large_string(), len(pairs), buffers)
        return cls(np.array([number for number, _ in pairs], np.float64), texts)

    @cached_property
    def distinct(self) -> tuple[list[Any], Array]:
        """The values that are stored as JSON, and each document's place among them.

        A document whose value is a plain number, or missing, has the place of None.
        """
        if self.texts is None:
            return [None], np.zeros(len(self.numbers), np.int32)
        encoded = self.texts.dictionary_encode()
        values = [json.loads(text) if text else None for text in encoded.dictionary.to_pylist()]
        return values, to_numpy(encoded.indices, "int32")

    def tabulated(self, rows: Array | slice = slice(None)) -> tuple[list[Any], Array]:
        """As `distinct`, for some rows, but with the plain numbers among the values."""
        stored, places = self.distinct
        places, numbers = places[rows].astype(np.int64), self.numbers[rows]
        is_number = np.array([value is None for value in stored])[places] & ~np.isnan(numbers)
        distinct, among = np.unique(numbers[is_number], return_inverse=True)
        places[is_number] = len(stored) + among
        return [*stored, *distinct.tolist()], places

    def present(self) -> Array:
        found: Array = ~np.isnan(self.numbers)
        if self.texts is not None and len(found):
            offsets = np.frombuffer(self.texts.buffers()[1], np.int64)[self.texts.offset :]
            found |= np.diff(offsets[: len(found) + 1]) > 0
        return found

    def __getitem__(self, row: int) -> Any:
        if self.texts is not None and (text := self.texts[row].as_py()):
            return json.loads(text)
        number = float(self.numbers[row])
        return None if math.isnan(number) else int(number) if number.is_integer() else number


Columns = dict[str, Array] | dict[str, Values]


class AttributeWriter:
    def __init__(self, path: Path, compress: bool) -> None:
        self.path, self.compression = path, "zstd" if compress else "none"
        self.found: dict[str, int] = {}
        self.pending: dict[str, list[Any]] = {}
        self.rows = self.size = 0
        self.writer: Any = None

    def append(self, columns: Columns) -> None:
        for name, column in columns.items():
            if isinstance(column, Values):
                self.pending.setdefault(name + JSON, []).append(column.texts)
                self.size += column.texts.get_total_buffer_size()
                numbers, count = column.numbers, int(column.present().sum())
            else:
                numbers, count = column, len(column)
            self.pending.setdefault(name, []).append(numbers)
            self.found[name] = self.found.get(name, 0) + count
        self.rows += len(numbers)
        if self.rows >= ROW_GROUP or self.size >= GROUP_BYTES:
            self._flush()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        arrays = [
            to_arrow(np.concatenate(parts))
            if isinstance(parts[0], np.ndarray)
            else pa.concat_arrays(parts)
            for parts in self.pending.values()
        ]
        table = pa.Table.from_arrays(arrays, list(self.pending), metadata={"tokenmill.format": "1"})
        if self.writer is None:
            self.writer = pq.ParquetWriter(
                pa.OSFile(str(self.path), "wb"),
                table.schema,
                use_dictionary=self.compression != "none",
                compression=self.compression,
                write_page_checksum=True,
                write_statistics=False,
            )
        self.writer.write_table(table)
        self.pending, self.rows, self.size = {}, 0, 0

    def close(self) -> None:
        if self.pending or self.writer is None:
            self._flush()
        self.writer.close()


def read_values(path: Path, name: str) -> Iterator[Values]:
    for batch in read_batches(path, [name, name + JSON]):
        yield Values(to_numpy(batch[name], "float64"), batch[name + JSON])


def value_at(path: Path, name: str, row: int) -> Any:
    found = read_row(path, [name, name + JSON], row)
    return Values(to_numpy(found[name], "float64"), found[name + JSON])[0]


def read_integers(
    path: Path, names: Sequence[str], dtype: str, rows: range | None = None
) -> Iterator[dict[str, Array]]:
    for batch in read_batches(path, names, rows):
        yield {name: to_numpy(batch[name], dtype) for name in names}
