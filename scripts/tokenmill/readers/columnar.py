"""Read Parquet and Arrow files, a few rows at a time."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.base.errors import InputError
from tokenmill.base.progress import Advance
from tokenmill.readers.fields import MissingField, match_key, missing_field, outer_of
from tokenmill.readers.model import BLOCK, Batcher, Piece, ReadOptions, Records, damaged, too_large

END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
# A dictionary stores a value once for any number of rows, so a small file can hold a huge text.
BATCH_BYTES = 128 << 20  # No batch can come to more than this, unless one row does.
ANY_EXPANSION_UP_TO = 64 << 20
MOST_EXPANSION = 50
FEW_ROWS = 16  # Smaller batches than this are slow to read.
READING = {"buffer_size": BLOCK, "pre_buffer": False, "page_checksum_verification": True}
# A batch of rows, and the bytes that are stored for it, before any dictionary is applied.
Batches = Iterator[tuple[Any, int]]


@contextmanager
def _explained(path: str, kind: str) -> Iterator[None]:
    try:
        yield
    except MissingField as error:
        raise InputError(f"{path}: {error}.") from None
    except MemoryError:
        raise InputError(
            f"{path}: a row of it does not fit in memory. Give the job more, or `skip` it."
        ) from None
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = str(error).strip().splitlines()[0].rstrip(".")
        raise damaged(path, f"the {kind} data is truncated or corrupt ({cause})") from None


def columns_to_read(names: list[str], options: ReadOptions) -> list[str]:
    if options.chat_fields:
        return names
    found = []
    for field in *options.text_fields, *options.where:
        name = match_key(names, field) or match_key(names, outer_of(field))
        if name is not None:
            found.append(name)
        elif field not in options.partition and not (
            options.only_fields and field not in options.where
        ):
            raise missing_field(field, names)
    for field in options.stored_fields:
        name = match_key(names, field) or match_key(names, outer_of(field))
        # Where one is missing, every column is read, so that an error can list the keys.
        found += [name] if name else [] if field in options.partition else names
    return list(dict.fromkeys(found))


def _records(place: str, batches: Batches, options: ReadOptions) -> Iterator[Records]:
    batcher, limit = Batcher("row"), options.max_record_size
    number = stored = expanded = 0
    for batch, size in batches:
        stored += size
        room = BATCH_BYTES if _shares_values(batch.schema) else 4 * BLOCK * len(batch)
        step = max(1, min(1024, room // max(1, batch.nbytes)))
        maps = "lossy" if any("map<" in str(field.type) for field in batch.schema) else None
        for start in range(0, len(batch), step):
            blocks: list[Records] = []
            for row in batch.slice(start, step).to_pylist(maps_as_pydicts=maps):
                number += 1
                records = batcher.records
                before = len(records.texts)
                records.add_record(batcher.at(number), row, options)
                if len(records.texts) > before:
                    text = records.texts[-1]
                    batcher.size += len(text)
                    expanded += len(text)
                    if 4 * len(text) > limit and (len(text) > limit or len(text.encode()) > limit):
                        records.texts.pop()
                        records.reject(records.lines.pop(), too_large(options))
                blocks += batcher.full()
            if expanded > max(ANY_EXPANSION_UP_TO, MOST_EXPANSION * stored):
                raise InputError(
                    f"{place}, row {number}: the rows repeat the same values, so their text is "
                    f"over {MOST_EXPANSION} times what is stored, which is the limit. Remove the "
                    "repeats, or save the file without a dictionary."
                )
            yield from blocks
    yield from batcher.rest()


def _shares_values(schema: Any) -> bool:
    """Whether rows may point at one value, which Arrow's own count of bytes takes only once."""
    return any(
        word in str(field.type) for field in schema for word in ("dictionary", "_view", "run_end")
    )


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


def _batch_rows(source: Any, file: Any, index: int, columns: list[str], parts: list[Any]) -> int:
    """How many rows of a row group to read at once. `parts` are its chunks of the `columns`."""
    largest = max(1, sum(part.total_uncompressed_size for part in parts))  # No row is larger.
    rows = max(1, min(1024, BLOCK * int(file.metadata.row_group(index).num_rows) // largest))
    if not (shared := [part.path_in_schema for part in parts if part.has_dictionary_page]):
        return rows
    if largest > BATCH_BYTES // FEW_ROWS:
        # A single row comes with the whole dictionary, whose size is a closer bound.
        encoded = pq.ParquetFile(source, metadata=file.metadata, read_dictionary=shared, **READING)
        first = next(encoded.iter_batches(1, [index], columns, use_threads=False), None)
        largest = max(1, first.nbytes if first else 0)
    return max(1, min(rows, BATCH_BYTES // largest))


def read_parquet(
    place: str, piece: Piece, options: ReadOptions, advance: Advance
) -> Iterator[Records]:
    def batches(source: Any) -> Batches:
        file = pq.ParquetFile(source, **READING)
        columns = columns_to_read(file.schema_arrow.names, options)
        starts = tuple(f"{name}." for name in columns)
        for index, (start, stop) in _row_groups(file, piece).items():
            group = file.metadata.row_group(index)
            every = map(group.column, range(group.num_columns))
            parts = [part for part in every if f"{part.path_in_schema}.".startswith(starts)]
            rows = _batch_rows(source, file, index, columns, parts)
            stored = sum(part.total_uncompressed_size for part in parts)
            for batch in file.iter_batches(rows, [index], columns, use_threads=False):
                yield batch, stored
                stored = 0
            advance(stop - start)

    with _explained(place, "Parquet"), pa.OSFile(piece.path) as source:
        yield from _records(place, batches(source), options)


def read_arrow(place: str, path: str, options: ReadOptions, advance: Advance) -> Iterator[Records]:
    def batches(source: Any) -> Batches:
        settings = pa.ipc.IpcReadOptions(use_threads=False)
        if source.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(source.seek(0) or source, options=settings)
            stored = map(reader.get_batch, range(reader.num_record_batches))
        elif source.read_at(8, max(0, source.size() - 8)) == END_OF_STREAM:
            stored = reader = pa.ipc.open_stream(source.seek(0) or source, options=settings)
        else:
            raise damaged(place, "the Arrow stream is truncated: it has no end marker")
        columns = columns_to_read(reader.schema.names, options)
        for batch in stored:
            yield batch.select(columns), batch.nbytes
            advance(batch.nbytes)

    with _explained(place, "Arrow"), pa.OSFile(path) as source:
        yield from _records(place, batches(source), options)
