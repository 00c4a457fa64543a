"""Read Parquet and Arrow files, a few rows at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.errors import InputError
from tokenmill.progress import Advance
from tokenmill.readers.model import (
    BLOCK,
    Batcher,
    MissingField,
    Piece,
    ReadOptions,
    Records,
    damaged,
    match_key,
    missing_field,
    too_large,
)

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


@contextmanager
def _explained(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except MissingField as error:
        raise InputError(f"{path}: {error}.") from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise damaged(path, f"the {kind} data is truncated or corrupt ({cause})") from None


def _columns(names: list[str], options: ReadOptions) -> list[str]:
    found = []
    for field in options.text_field, *options.where:
        name = match_key(names, field) or match_key(names, field.partition(".")[0])
        if name is None:
            raise missing_field(field, names)
        found.append(name)
    return list(dict.fromkeys(found))


def _records(batches: Iterator[Any], options: ReadOptions) -> Iterator[Records]:
    batcher, number = Batcher("row"), 0
    for batch in batches:
        for row in batch.to_pylist():
            number += 1
            records = batcher.records
            before = len(records.texts)
            records.add_record(batcher.at(number), row, options)
            if len(records.texts) > before:
                text, limit = records.texts[-1], options.max_record_size
                batcher.size += len(text)
                if 4 * len(text) > limit and (len(text) > limit or len(text.encode()) > limit):
                    records.texts.pop()
                    records.reject(records.lines.pop(), too_large(options))
            yield from batcher.full()
    yield from batcher.rest()


def _row_groups(file: Any, piece: Piece) -> dict[int, tuple[int, int]]:
    """The byte ranges of the row groups that start within `piece`."""
    groups, start = {}, 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        columns = [group.column(column) for column in range(group.num_columns)]
        first = min(part.dictionary_page_offset or part.data_page_offset for part in columns)
        # Row groups may be stored in any order, but pieces must keep the rows in theirs.
        start = max(start, first)
        if piece.start <= start and (piece.stop is None or start < piece.stop):
            groups[index] = (first, first + sum(part.total_compressed_size for part in columns))
    return groups


def parquet_extents(piece: Piece) -> list[tuple[int, int]]:
    """The bytes that decide the records of `piece`: its row groups and the footer."""
    with _explained(piece.path, "Parquet"), pq.ParquetFile(pa.OSFile(piece.path)) as file:
        size = os.path.getsize(piece.path)
        footer = (size - file.metadata.serialized_size - 8, size)
        return [*_row_groups(file, piece).values(), footer]


def read_parquet(piece: Piece, options: ReadOptions, advance: Advance) -> Iterator[Records]:
    def batches(file: Any) -> Iterator[Any]:
        columns = _columns(file.schema_arrow.names, options)
        for index, (start, stop) in _row_groups(file, piece).items():
            group = file.metadata.row_group(index)
            rows = max(1, min(1024, BLOCK * group.num_rows // max(1, group.total_byte_size)))
            yield from file.iter_batches(rows, [index], columns, use_threads=False)
            advance(stop - start)

    settings = {"buffer_size": BLOCK, "pre_buffer": False, "page_checksum_verification": True}
    with _explained(piece.path, "Parquet"), pa.OSFile(piece.path) as source:
        yield from _records(batches(pq.ParquetFile(source, **settings)), options)


def read_arrow(path: str, options: ReadOptions, advance: Advance) -> Iterator[Records]:
    def batches(source: Any) -> Iterator[Any]:
        settings = pa.ipc.IpcReadOptions(use_threads=False)
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source.seek(0) or source, options=settings)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        elif source.read_at(8, max(0, source.size() - 8)) == END_OF_STREAM:
            stored = reader = pa.ipc.open_stream(source.seek(0) or source, options=settings)
        else:
            raise damaged(path, "the Arrow stream is truncated: it has no end marker")
        columns = _columns(reader.schema.names, options)
        for batch in stored:
            for start in range(0, batch.num_rows, 256):
                yield batch.select(columns).slice(start, 256)
            advance(batch.nbytes)

    with _explained(path, "Arrow"), pa.OSFile(path) as source:
        yield from _records(batches(source), options)
