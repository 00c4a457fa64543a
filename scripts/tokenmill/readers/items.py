"""Read an evaluation file as items: texts that each know their place in the file.

The corpus readers join a record's fields and lists into one text. That cannot be undone, since a
string may hold blank lines too, so `read_strings` parses such records again.
"""

import codecs
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from msgspec import structs

from tokenmill.errors import InputError
from tokenmill.files import read_blocks
from tokenmill.readers import streams
from tokenmill.readers.fields import joined, lookup
from tokenmill.readers.json_records import SPACE
from tokenmill.readers.layout import COLUMNAR, sniff
from tokenmill.readers.model import SURROGATE, Piece, ReadOptions, Records
from tokenmill.readers.reader import NEEDS_SEEKING, is_wanted_member, parse, read


class Item(NamedTuple):
    place: str  # Such as "line 7".
    text: str


def read_records(path: str, options: ReadOptions) -> Iterator[Item]:
    """One item for each record, with its fields and lists joined as in a corpus."""
    base = 0
    for block in read(Piece(path), options):
        records = parse(block, options)
        for drop in records.drops:
            if drop.cause:
                place = f"{path}, {records.unit} {base + drop.line}"
                raise InputError(f"{place}: {drop.cause}. Mend the record.")
        for line, text in zip(records.lines, records.texts, strict=True):
            yield Item(f"{records.unit} {base + line}", text)
        base += records.span


def read_strings(path: str, options: ReadOptions) -> list[Item]:
    """One item for each field, and for each string of a list. Blank ones are left out."""
    # The corpus reader explains what is wrong with a file, so the second pass can trust it.
    for _ in read_records(path, options):
        pass
    return [item for item in _items(path, options) if item.text.strip()]


@contextmanager
def _copied(name: str, chunks: streams.Chunks) -> Iterator[str]:
    """A temporary file whose name ends as `name` does, since that may tell its format."""
    with NamedTemporaryFile(prefix="tokenmill-", suffix=os.path.basename(name)[-40:]) as copy:
        copy.writelines(chunks)
        copy.flush()
        yield copy.name


def _items(path: str, options: ReadOptions) -> Iterator[Item]:
    with open(path, "rb") as file:
        layout, chunks = sniff(path, path, read_blocks(file, size=streams.HEAD), options)
        if layout.kind in NEEDS_SEEKING and layout.compression:
            with _copied("", chunks) as copy:
                yield from _items(copy, options)
        elif layout.kind in ("tar", "zip"):
            yield from _members(path, layout.kind, chunks, options)
        elif layout.kind in COLUMNAR:
            for number, row in enumerate(_rows(path, layout.kind, options), 1):
                yield from _split(f"row {number}", row, options)
        elif layout.kind in ("lines", "array", "objects"):
            data = b"".join(streams.to_utf8(path, chunks, layout.encoding))
            for place, value in _json_values(data.removeprefix(codecs.BOM_UTF8), layout.kind):
                yield from _split(place, value, options)
        elif layout.kind == "text":
            yield from read_records(path, options)
        else:  # The other formats hold no lists, so it is enough to read each field alone.
            for field in options.text_fields:
                alone = structs.replace(options, text_field=field, more_fields=())
                yield from read_records(path, alone)


def _members(path: str, kind: str, chunks: streams.Chunks, options: ReadOptions) -> Iterator[Item]:
    from tokenmill.readers.archives import tar_members, zip_members

    members = (
        zip_members(path, path, lambda _: None) if kind == "zip" else tar_members(path, chunks)
    )
    for name, content in members:
        if content is not None and is_wanted_member(name, options):
            with _copied(name, content) as copy:
                for place, text in _items(copy, options):
                    yield Item(f"{name}, {place}", text)


def _rows(path: str, kind: str, options: ReadOptions) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    from tokenmill.readers.columnar import columns_to_read

    with pa.OSFile(path) as source:
        if kind == "parquet":
            file = pq.ParquetFile(source)
            batches = file.iter_batches(
                1024, columns=columns_to_read(file.schema_arrow.names, options)
            )
        elif source.read_at(6, 0) == b"ARROW1":
            file = pa.ipc.open_file(source.seek(0) or source)
            batches = map(file.get_batch, range(file.num_record_batches))
        else:
            batches = pa.ipc.open_stream(source.seek(0) or source)
        for batch in batches:
            yield from batch.select(columns_to_read(batch.schema.names, options)).to_pylist()


def _json_values(data: bytes, kind: str) -> Iterator[tuple[str, object]]:
    if kind == "lines":
        for number, line in enumerate(data.rstrip(b"\x1a").split(b"\n"), 1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                # The corpus reader lets invalid UTF-8 pass in the fields that it skips.
                yield f"line {number}", json.loads(line.decode(errors="replace"))
        return
    text, at = data.decode(errors="replace"), 0
    values: list[object] = []
    while (space := SPACE.match(text, at)) and space.end() < len(text):
        value, at = json.JSONDecoder().raw_decode(text, space.end())
        values += value if kind == "array" else [value]
    for number, value in enumerate(values, 1):
        yield f"item {number}", value


def _split(place: str, record: object, options: ReadOptions) -> Iterator[Item]:
    if isinstance(record, dict):
        (kept := Records()).add_record(1, record, options)  # This applies `where`.
        record = [lookup(record, field) for field in options.text_fields] if kept.texts else []
    for text in _strings(record):
        yield Item(place, SURROGATE.sub("\ufffd", text))


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, list):
        for member in value:
            yield from _strings(member)
    elif value is not None:
        yield joined(value)
