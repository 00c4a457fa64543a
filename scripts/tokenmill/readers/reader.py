"""Tell what a file is, by its content first, and read it with the right reader."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

import xxhash

from tokenmill.errors import InputError, blamed_on
from tokenmill.files import read_blocks
from tokenmill.progress import Advance
from tokenmill.readers import json_records, streams, text_records
from tokenmill.readers.model import (
    BLOCK,
    Block,
    JsonLines,
    Piece,
    ReadOptions,
    Records,
    damaged,
    format_by_name,
    is_compressed_name,
)

COLUMNAR = {"parquet": rb"PAR1[\x00-\x1f]", "arrow": rb"ARROW1\0\0|\xff\xff\xff\xff"}


@dataclass(frozen=True)
class Layout:
    kind: str
    compression: str | None = None
    encoding: str | None = None


def _sniff(path: str, file: BinaryIO, options: ReadOptions) -> Layout:
    head = file.read(streams.HEAD)
    for kind, magic in COLUMNAR.items():
        if re.match(magic, head):
            return Layout(kind)
    named = options.format or format_by_name(path)
    if len(head) < 6 and is_compressed_name(path):
        raise damaged(path, f"it is truncated to {len(head)} bytes")
    if compression := streams.compression_of(head):
        head, _ = streams.peek(
            streams.decompress(path, chain([head], read_blocks(file)), compression)
        )
    if streams.compression_of(head) or re.match(rb"PK\x03\x04|(?s:.{257})ustar[\0 ][0 ]", head):
        raise InputError(f"{path}: it is an archive, or compressed twice. Unpack it first.")
    encoding = streams.foreign_encoding(head, options.encoding)
    start = head.decode(encoding or "utf-8", "replace").lstrip("\ufeff \t\r\n")[:200].lower()
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{path}: it is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if options.format != "text" and re.match(r"<!doctype html|<html[ >\r\n]", start):
        remedy = "; if it is a document, set `format: text`" * (named == "text")
        cause = "it is an HTML page, not data; a failed download often leaves one"
        raise damaged(path, cause + remedy)
    if named in ("text", "csv", "tsv"):
        return Layout(named, compression, encoding)
    if named and start.startswith("<"):
        raise damaged(path, "it is an HTML or XML page; a failed download often leaves one")
    if start.startswith("["):
        return Layout("array", compression, encoding)
    # A first line that is no record can be dropped as bad, but "Not Found" in a .gz cannot.
    as_named = named == "json" and (compression or not is_compressed_name(path))
    if start.startswith("{") or (as_named and not re.search("[\0\ufffd]", start)):
        return Layout("lines", compression, encoding)
    if named:
        raise damaged(path, f"it does not start as {named} data does")
    raise InputError(f"{path}: its format is unknown. Set `format`, such as `format: text`.")


def _extent(file: BinaryIO, piece: Piece, layout: Layout) -> tuple[int, int]:
    """Plain JSON lines split at line starts. Any other file goes whole to its first piece."""
    size = os.fstat(file.fileno()).st_size
    if layout != Layout("lines"):
        return 0, size if piece.start == 0 else 0
    stop = size if piece.stop is None else min(size, streams.line_start(file, piece.stop))
    return min(stop, streams.line_start(file, piece.start)), stop


def read(piece: Piece, options: ReadOptions, advance: Advance = lambda _: None) -> Iterator[Block]:
    path = piece.path
    with blamed_on(path), open(path, "rb") as file:
        layout = _sniff(path, file, options)
        if layout.kind in COLUMNAR:
            from tokenmill.readers import columnar

            if layout.kind == "parquet":
                yield from columnar.read_parquet(piece, options, advance)
            elif piece.start == 0:
                yield from columnar.read_arrow(path, options, advance)
            return
        start, stop = _extent(file, piece, layout)
        if start == stop:
            return
        file.seek(start)
        chunks = _reported(read_blocks(file, stop - start, BLOCK), advance)
        if layout.compression:
            chunks = streams.decompress(path, chunks, layout.compression)
        _, chunks = streams.peek(streams.to_utf8(path, chunks, layout.encoding))
        chunks = chain([next(chunks, b"").removeprefix(codecs.BOM_UTF8)], chunks)
        if layout.kind == "lines":
            yield from json_records.read_lines(path, chunks, options)
        elif layout.kind == "array":
            yield from json_records.read_array(path, chunks, options)
        elif layout.kind == "text":
            yield from text_records.read_text(path, chunks, options)
        else:
            delimiter = "\t" if layout.kind == "tsv" else ","
            yield from text_records.read_table(path, chunks, options, delimiter)


def _reported(chunks: streams.Chunks, advance: Advance) -> streams.Chunks:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))


def parse(block: Block, options: ReadOptions) -> Records:
    return json_records.parse_lines(block.data, options) if isinstance(block, JsonLines) else block


def read_texts(path: str, options: ReadOptions, skip_faults: bool = False) -> Iterator[str]:
    """A whole file's documents, for the steps that keep no ledger."""
    base = 0
    with suppress(*([InputError] if skip_faults else [])):
        for block in read(Piece(path), options):
            records = parse(block, options)
            for drop in records.drops:
                if drop.cause and not skip_faults:
                    place = f"{path}, {records.unit} {base + drop.line}"
                    raise InputError(f"{place}: {drop.cause}. Mend the record.")
            base += records.span
            yield from records.texts


def fingerprint(piece: Piece, options: ReadOptions) -> str:
    """A checksum of the bytes that decide this piece's records."""
    total = xxhash.xxh3_128()
    with blamed_on(piece.path), open(piece.path, "rb") as file:
        layout = _sniff(piece.path, file, options)
        if layout.kind == "parquet":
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
