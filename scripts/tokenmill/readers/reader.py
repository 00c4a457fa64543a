"""Read any corpus file, or a piece of one, with the reader for its layout."""

import codecs
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from tempfile import NamedTemporaryFile
from typing import BinaryIO
from urllib.parse import unquote

import xxhash
from msgspec.structs import replace

from tokenmill.base.errors import InputError, blamed_on, name_some
from tokenmill.base.files import read_blocks
from tokenmill.base.progress import Advance
from tokenmill.readers import dumps, json_records, streams, text_records
from tokenmill.readers.layout import COLUMNAR, Layout, sniff
from tokenmill.readers.model import (
    BLOCK,
    Batcher,
    Block,
    Drop,
    JsonLines,
    Piece,
    ReadOptions,
    Records,
)
from tokenmill.readers.names import (
    HELD_OUT,
    NEVER_TEXT,
    TRAIN,
    held_out_among,
    is_data_name,
    is_hidden,
    is_packed_name,
    may_hold_data,
    passed_over_notice,
)

TEXT_READERS: dict[str, Callable[[str, streams.Chunks, ReadOptions], Iterator[Block]]] = {
    "lines": json_records.read_lines,
    "array": partial(json_records.read_values, what="array"),
    "objects": partial(json_records.read_values, what="object"),
    "text": text_records.read_text,
    "csv": partial(text_records.read_table, usual=","),
    "tsv": partial(text_records.read_table, usual="\t"),
    "wikiextractor": dumps.read_wikiextractor,
}
NEEDS_SEEKING = (*COLUMNAR, "zip")
DEEPEST_ARCHIVE = 3  # OpenWebText is a tar of tars.
NAMES_KEPT = 1000  # Of each kind of member in an archive, this many names are looked at.
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
NamesByKind = dict[tuple[bool, ...], list[str]]


def _layout(path: str, file: BinaryIO, options: ReadOptions) -> Layout:
    return sniff(path, path, read_blocks(file, size=streams.HEAD), options)[0]


def _is_cut_by_rows(layout: Layout) -> bool:
    return layout == Layout("parquet")


def _extent(file: BinaryIO, piece: Piece, layout: Layout) -> tuple[int, int]:
    """Plain JSON lines split at line starts. Any other file goes whole to its first piece."""
    size = os.fstat(file.fileno()).st_size
    if layout != Layout("lines"):
        return 0, size if piece.start == 0 else 0
    stop = size if piece.stop is None else min(size, streams.line_start(file, piece.stop))
    return min(stop, streams.line_start(file, piece.start)), stop


def _partition(path: str, options: ReadOptions) -> dict[str, str | None]:
    """Spark and pyarrow leave a column out of the files if they name folders by its values."""
    pairs = (unquote(folder).partition("=") for folder in os.path.abspath(path).split("/")[:-1])
    asked = {*options.where, *options.stored_fields}
    return {
        key: None if value == NO_VALUE else value
        for key, equals, value in pairs
        if equals and key in asked
    }


def read(piece: Piece, options: ReadOptions, advance: Advance = lambda _: None) -> Iterator[Block]:
    partition = _partition(piece.path, options)
    for block in _read_piece(piece, replace(options, partition=partition), advance):
        if isinstance(block, JsonLines):
            block.partition = partition
        yield block


def _read_piece(piece: Piece, options: ReadOptions, advance: Advance) -> Iterator[Block]:
    path = piece.path
    with blamed_on(path), open(path, "rb") as file:
        layout = _layout(path, file, options)
        if layout.kind in NEEDS_SEEKING and not layout.compression:
            if piece.start == 0 or _is_cut_by_rows(layout):
                yield from _read_seekable(path, piece, layout.kind, options, advance, 0)
            return
        start, stop = _extent(file, piece, layout)
        if start == stop:
            return
        file.seek(start)
        chunks = _reported(read_blocks(file, stop - start, BLOCK), advance)
        if layout.compression:
            chunks = streams.decompress(path, chunks, layout.compression)
        yield from _read_stream(path, layout, chunks, options, 0)


def looks_foreign(path: str, options: ReadOptions) -> bool:
    """Whether `encoding: utf-8` would read this file differently than no `encoding` does."""
    with open(path, "rb") as file:
        return _layout(path, file, options).looks_foreign


def _read_seekable(
    place: str, piece: Piece, kind: str, options: ReadOptions, advance: Advance, depth: int
) -> Iterator[Block]:
    if kind == "zip":
        from tokenmill.readers.archives import zip_members

        return _read_archive(place, zip_members(place, piece.path, advance), options, depth)
    from tokenmill.readers import columnar

    if kind == "parquet":
        return columnar.read_parquet(place, piece, options, advance)
    return columnar.read_arrow(place, piece.path, options, advance)


def _read_stream(
    place: str, layout: Layout, chunks: streams.Chunks, options: ReadOptions, depth: int
) -> Iterator[Block]:
    if layout.kind in NEEDS_SEEKING:
        with NamedTemporaryFile(prefix="tokenmill-") as copy:
            copy.writelines(chunks)
            copy.flush()
            piece = Piece(copy.name)
            yield from _read_seekable(place, piece, layout.kind, options, lambda _: None, depth)
    elif layout.kind == "tar":
        from tokenmill.readers.archives import tar_members

        yield from _read_archive(place, tar_members(place, chunks), options, depth)
    elif layout.kind == "wet":  # Its records state their lengths in bytes, so none may change.
        yield from dumps.read_wet(place, chunks, options)
    else:
        if kind := layout.looks_like:
            doubt = "it would be read as plain text, headers and all. For its pages, set "
            yield Records(doubts=[f"{doubt}`format: {kind}`"])
        _, chunks = streams.peek(streams.to_utf8(place, chunks, layout.encoding))
        chunks = chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks)
        yield from TEXT_READERS[layout.kind](place, chunks, options)


def _is_wanted(member: str, options: ReadOptions) -> bool:
    is_data = is_data_name(member, options.format is not None) or is_packed_name(member)
    return is_data and not is_hidden(member)


def _note_name(by_kind: NamesByKind, name: str) -> None:
    """Keep the name of an archive's file. Of millions, only some of each kind are kept."""
    hints = HELD_OUT.search(name.lower()), TRAIN.search(name.lower()), NEVER_TEXT.fullmatch(name)
    if len(names := by_kind.setdefault(tuple(map(bool, hints)), [])) < NAMES_KEPT:
        names.append(name)


def _doubts_about(taken: list[str], passed: list[str], options: ReadOptions) -> Iterator[str]:
    if unread := may_hold_data(passed):
        yield (
            f"it holds files that may be data, but would not be read: {name_some(unread)}. Set "
            "`format` to read them, or unpack it and `skip` them"
        )
    if not options.only_fields and (held := held_out_among(taken, options.format == "text")):
        yield (
            f"it holds files that are named like test or validation data: {name_some(held)}. "
            "Unpack it, and `skip` them"
        )


def _read_archive(
    place: str, members: Iterator[streams.Member], options: ReadOptions, depth: int
) -> Iterator[Block]:
    """The members' records, numbered through the whole archive."""
    if depth == DEEPEST_ARCHIVE:
        raise InputError(f"{place}: archives are nested more than {depth} deep. Unpack it once.")
    batcher = Batcher("record")
    read_names: NamesByKind = {}
    unread_names: NamesByKind = {}
    for name, chunks in members:
        if chunks is None or not _is_wanted(name, options):
            if chunks is not None:  # A link's file has an entry of its own.
                _note_name(unread_names, name)
            batcher.extend(Records(span=1, count=1, drops=[Drop(1, "not_data")]))
            yield from batcher.full()
            continue
        _note_name(read_names, name)
        inner, before = f"{place}, in {name}", 0
        for block in _read_stream(inner, *sniff(inner, name, chunks, options), options, depth + 1):
            if isinstance(block, JsonLines) and len(block.data) >= streams.HEAD:
                yield from batcher.rest()
                yield JsonLines(block.data, block.member or name, block.before or before)
                before += block.data.count(b"\n")
            else:
                batcher.extend(records := parse(block, options).inside(name, before))
                before += records.span
                yield from batcher.full()
    taken, passed = list(chain(*read_names.values())), list(chain(*unread_names.values()))
    if not taken:
        raise InputError(
            f"{place}: the archive holds no data file (it has {name_some(passed) or 'nothing'}). "
            "Set `format` to read its files, or `skip` it."
        )
    batcher.records.doubts += _doubts_about(taken, passed, options)
    batcher.records.notices += passed_over_notice(passed)
    yield from batcher.rest()


def _reported(chunks: streams.Chunks, advance: Advance) -> streams.Chunks:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))


def parse(block: Block, options: ReadOptions) -> Records:
    if isinstance(block, Records):
        return block
    records = json_records.parse_lines(block.data, replace(options, partition=block.partition))
    return records.inside(block.member, block.before) if block.member else records


def read_texts(path: str, options: ReadOptions, skip_faults: bool = False) -> Iterator[str]:
    """A whole file's documents, for the steps that keep no ledger."""
    base = 0
    with suppress(*([InputError] if skip_faults else [])):
        for block in read(Piece(path), options):
            records = parse(block, options)
            if not skip_faults:
                records.refuse_bad(path, base)
            base += records.span
            yield from records.texts


def fingerprint(piece: Piece, options: ReadOptions) -> str:
    """A checksum of the bytes that decide this piece's records."""
    total = xxhash.xxh3_128()
    with blamed_on(piece.path), open(piece.path, "rb") as file:
        layout = _layout(piece.path, file, options)
        if _is_cut_by_rows(layout):
            from tokenmill.readers.columnar import parquet_extents

            extents = parquet_extents(piece)
        else:
            extents = [_extent(file, piece, layout)]
        for start, stop in extents:
            total.update(b"%d," % (stop - start))
            file.seek(start)
            for block in read_blocks(file, stop - start):
                total.update(block)
    return total.hexdigest()


def records_before(piece: Piece, options: ReadOptions) -> int:
    """How many lines or rows precede `piece`. It reads them all: for error messages only."""
    if piece.start == 0:
        return 0
    return sum(
        block.data.count(b"\n") if isinstance(block, JsonLines) else block.span
        for block in read(Piece(piece.path, 0, piece.start), options)
    )
