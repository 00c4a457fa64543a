"""A shard's sidecar: a Parquet row per document, so that later stages need not read tokens.

Arrays cross through raw buffers, because pyarrow's own converters import pandas.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.formats.shard import Array

COLUMNS = {"hash": "uint64", "tokens": "int32", "file": "int32", "line": "int64"}
SENTENCES = "sentences"  # With `unit: sentence`, this column has the sentences' lengths.
SCORED = "scored"  # With `loss: assistant`, this one has where each answer starts and ends.
EDITED = "edited"  # With `edit`, `hash` is of the text as it was read, and this of what it became.
# The writer takes a column of lists, of which a sidecar has at most one, as these two.
LISTED, COUNTS = "listed", "counts"
TYPES = COLUMNS | {EDITED: "uint64", LISTED: "int32", COUNTS: "int32"}
ROW_GROUP = 1 << 17


def to_arrow(values: Array) -> Any:
    import pyarrow as pa

    kind = pa.type_for_alias(values.dtype.name)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(values)])


class SidecarWriter:
    def __init__(self, path: Path, more: Sequence[str] = ()) -> None:
        self.path, self.plain = path, [*COLUMNS, *(name for name in more if name in TYPES)]
        self.lists = [name for name in more if name not in TYPES]
        names = [*self.plain, *([LISTED, COUNTS] if self.lists else [])]
        self.types = {name: TYPES[name] for name in names}
        self.pending: dict[str, list[Array]] = {name: [] for name in names}
        self.rows = 0
        self.writer: Any = None

    def append(self, **columns: Array) -> None:
        for name, parts in self.pending.items():
            parts.append(columns[name].astype(self.types[name]))
        self.rows += len(columns["hash"])
        if self.rows >= ROW_GROUP:
            self._flush()

    def close(self) -> None:
        if self.rows or self.writer is None:
            self._flush()
        self.writer.close()

    def _flush(self) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        joined = {
            name: np.concatenate([np.empty(0, self.types[name]), *parts])
            for name, parts in self.pending.items()
        }
        columns = {name: to_arrow(joined[name]) for name in self.plain}
        for name in self.lists:
            offsets = np.concatenate([[0], np.cumsum(joined[COUNTS])]).astype(np.int32)
            lengths = to_arrow(joined[LISTED])
            columns[name] = pa.ListArray.from_arrays(to_arrow(offsets), lengths)
        table = pa.Table.from_arrays(
            list(columns.values()), list(columns), metadata={"tokenmill.format": "1"}
        )
        if self.writer is None:
            self.writer = pq.ParquetWriter(
                pa.OSFile(str(self.path), "wb"),
                table.schema,
                use_dictionary=False,
                compression="none",
                write_page_checksum=True,
                column_encoding=dict.fromkeys(("tokens", "file", "line"), "DELTA_BINARY_PACKED"),
            )
        self.writer.write_table(table)
        self.pending, self.rows = {name: [] for name in self.pending}, 0


def to_numpy(column: Any, dtype: str) -> Array:
    if not len(column):
        return np.empty(0, dtype)
    return np.frombuffer(column.buffers()[1], dtype)[column.offset :][: len(column)]


def read_batches(
    path: Path, columns: Sequence[str] | None, rows: range | None = None
) -> Iterator[Any]:
    """With `rows`, only the row groups that hold those are read."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
        if rows is None or rows == range(file.metadata.num_rows):
            yield from file.iter_batches(ROW_GROUP, columns=columns, use_threads=False)
            return
        first = 0
        for group in range(file.num_row_groups):
            count = file.metadata.row_group(group).num_rows
            if (start := max(first, rows.start)) < (stop := min(first + count, rows.stop)):
                table = file.read_row_group(group, columns, use_threads=False)
                yield from table.slice(start - first, stop - start).to_batches()
            first += count


def read_row(path: Path, columns: Sequence[str], row: int) -> Any:
    """A batch of just that row. Only its row group is read."""
    for batch in read_batches(path, columns, range(row, row + 1)):
        return batch
    raise IndexError(row)


def file_and_line(sidecar: Path, document: int) -> tuple[int, int]:
    row = read_row(sidecar, ["file", "line"], document)
    return row["file"][0].as_py(), row["line"][0].as_py()


def read_sidecar(
    path: Path, columns: Sequence[str], rows: range | None = None
) -> Iterator[dict[str, Array]]:
    for batch in read_batches(path, columns, rows):
        yield {name: to_numpy(batch[name], TYPES[name]) for name in columns}


def read_column(path: Path, name: str) -> Array:
    blocks = (rows[name] for rows in read_sidecar(path, [name]))
    return np.concatenate([np.empty(0, TYPES[name]), *blocks])


def read_lists(path: Path, name: str) -> tuple[Array, Array]:
    """The length of every document's list in a column, and all their values."""
    counts, values = [np.empty(0, np.int32)], [np.empty(0, np.int32)]
    for batch in read_batches(path, [name]):
        offsets = to_numpy(batch[name].offsets, "int32")
        counts.append(np.diff(offsets))
        values.append(to_numpy(batch[name].values, "int32")[offsets[0] : offsets[-1]])
    return np.concatenate(counts), np.concatenate(values)
