"""Read Common Crawl's WET files and the output of wikiextractor. Each page is one record."""

import html
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

from tokenmill.base.errors import InputError
from tokenmill.base.files import read_blocks
from tokenmill.readers.model import Batcher, ReadOptions, Records, damaged, too_large
from tokenmill.readers.streams import HEAD, Chunks, as_file
from tokenmill.readers.text_records import lines_of

MOST_HEADERS = 1000
WET_FIELDS = {"warc-target-uri": "url", "warc-identified-content-language": "language"}
ATTRIBUTE = re.compile(r' (id|revid|url|title)="(.*?)"(?= \w+="|>$)')


def _wet_headers(place: str, file: BinaryIO) -> dict[str, Any] | None:
    while (line := file.readline(HEAD)).isspace():
        pass
    if not line:
        return None
    if not line.startswith(b"WARC/"):
        raise damaged(place, "no WARC header is where the last record's length says")
    headers: dict[str, Any] = {"language": None}
    for _ in range(MOST_HEADERS):
        if not (line := file.readline(HEAD).strip()):
            break
        name, _, value = line.decode(errors="replace").partition(":")
        headers[WET_FIELDS.get(name.lower(), name.lower())] = value.strip()
    if line or not re.fullmatch(r"[0-9]{1,18}", headers.get("content-length", "")):
        raise damaged(place, "its WARC header is truncated or has no Content-Length")
    return headers


def read_wet(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[Records]:
    file, batcher, number = as_file(chunks), Batcher("record"), 0
    while headers := _wet_headers(place := f"{path}, record {number + 1}", file):
        kind, size = headers.get("warc-type"), int(headers["content-length"])
        if kind not in ("conversion", "warcinfo"):
            raise InputError(
                f"{place}: it is a WARC {kind!r} record, not extracted text. Use the crawl's "
                "WET files."
            )
        fits = size <= options.max_record_size
        body = b"".join(block for block in read_blocks(file, size) if fits)
        if not file.readline(HEAD).isspace():
            raise damaged(place, "it is truncated, or does not end where its Content-Length says")
        if kind == "conversion":
            at = batcher.at(number := number + 1, size)
            if not fits:
                batcher.records.reject(at, too_large(options))
            else:
                try:
                    text = body.decode(options.encoding or "utf-8")
                except UnicodeError as error:
                    batcher.records.reject(at, f"{error}; set `encoding` if the file has another")
                else:
                    batcher.records.add_record(at, headers | {"text": text}, options, cells=True)
            yield from batcher.full()
    yield from batcher.rest()


def read_wikiextractor(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[Records]:
    batcher, opened = Batcher("line"), 0
    fields: dict[str, Any] = {}
    held, size = bytearray(), 0
    for number, line in enumerate(lines_of(chunks, options), 1):
        if line is not None and line.startswith(b"<doc id="):
            if opened:
                break
            found = ATTRIBUTE.findall(line[:HEAD].decode(errors="replace").rstrip())
            opened, fields = number, {name: html.unescape(value) for name, value in found}
        elif not opened:
            if line is None or line.strip():
                raise damaged(f"{path}, line {number}", "there is text outside any <doc>")
        elif line is not None and line.rstrip() == b"</doc>":
            at = batcher.at(opened, size)
            if size > options.max_record_size:
                batcher.records.reject(at, too_large(options))
            else:
                fields["text"] = bytes(held).strip(b"\n")
                batcher.records.add_record(at, fields, options, cells=True)
            held, size, opened = bytearray(), 0, 0
            yield from batcher.full()
        else:
            size += options.max_record_size + 1 if line is None else len(line) + 1
            if line is not None and size <= options.max_record_size:
                held += line + b"\n"
    if opened:
        raise damaged(f"{path}, line {opened}", "it is truncated: this <doc> is never closed")
    yield from batcher.rest()
