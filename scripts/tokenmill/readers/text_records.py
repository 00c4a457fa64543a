"""Read plain text, CSV and TSV. Every kind of line end becomes a line feed."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from tempfile import SpooledTemporaryFile

from tokenmill.base.errors import InputError
from tokenmill.readers.fields import MissingField, match_key, missing_field
from tokenmill.readers.model import (
    SEPARATOR,
    Batcher,
    Drop,
    ReadOptions,
    Records,
    not_utf8,
    nothing_to_filter,
    too_large,
)
from tokenmill.readers.streams import Chunks, whole_lines

HEADER_WITHIN = 20
NO_HEADER = "no header"  # In `Records.seen`, for an evaluation's table that lacks one.
LINE_END = re.compile(rb"\r(?:\r?\n)?")  # On Windows, csv.writer often leaves CR CR LF.


def _runs(chunks: Chunks, options: ReadOptions) -> Iterator[bytes | None]:
    for data in whole_lines(chunks, options.max_record_size):
        if data is not None:
            data = data if data.endswith(b"\n") else data.rstrip(b"\x1a") + b"\n"
            data = LINE_END.sub(b"\n", data) if b"\r" in data else data
        yield data


def lines_of(chunks: Chunks, options: ReadOptions) -> Iterator[bytes | None]:
    for data in _runs(chunks, options):
        yield from [None] if data is None else data.split(b"\n")[:-1]


def _refuse_binary(path: str, number: int, data: bytes) -> None:
    if (found := data.find(b"\0\0\0")) >= 0:
        number += data.count(b"\n", 0, found)
        raise InputError(
            f"{path}, line {number}: it holds binary data, not text. Set `encoding` if the file "
            "has another, or else replace it or `skip` it."
        )


def _read_whole(path: str, chunks: Chunks, options: ReadOptions) -> Records:
    """The text waits on disk, so a file that is refused was never held in memory."""
    records, number = Records(span=1, count=1), 1
    with SpooledTemporaryFile(max_size=16 << 20) as held:
        for data in _runs(chunks, options):
            if data is None or held.tell() + len(data) - 1 > options.max_record_size:
                remedy = "`document` or `separator` can cut it into several"
                records.reject(1, f"{too_large(options)}; {remedy}")
                return records
            _refuse_binary(path, number, data)
            number += data.count(b"\n")
            held.write(data)
        held.seek(0)
        records.add(1, held.read().rstrip(b"\n"))
    return records


def read_text(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[Records]:
    if options.where:
        raise nothing_to_filter(path)
    if options.separator:
        blocks = _read_separated(path, chunks, options, options.separator)
    elif options.document == "file":
        blocks = iter([_read_whole(path, chunks, options)])
    else:
        blocks = _read_by_lines(path, chunks, options)
    for block in blocks:
        block.plain = True
        yield block


def _read_separated(
    path: str, chunks: Chunks, options: ReadOptions, separator: str
) -> Iterator[Records]:
    mark, batcher = LINE_END.sub(b"\n", separator.encode()), Batcher("document")
    held, lines, number, found = bytearray(), 1, 0, False

    def take(text: bytes | bytearray) -> None:
        nonlocal number
        if len(text) > options.max_record_size:
            raise InputError(
                f"{path}, document {number + 1}: {too_large(options)}. Check `separator`, or "
                "raise the limit."
            )
        if text.strip():
            number += 1
            batcher.records.add(batcher.at(number, len(text)), _without_blank_edges(bytes(text)))

    # A file may be one line, with only the separator between its documents, so lines are no unit.
    for data in _with_line_feeds(chunks):
        _refuse_binary(path, lines, data)
        lines += data.count(b"\n")
        searched = max(0, len(held) - len(mark) + 1)
        held += data
        if held.find(mark, searched) >= 0:
            *texts, held = held.split(mark)
            found = True
            for text in texts:
                take(text)
                yield from batcher.full()
        elif len(held) > options.max_record_size + len(mark):
            take(held)
    take(held.rstrip(b"\x1a"))
    if found:
        batcher.records.seen.add(SEPARATOR)
    elif number:
        batcher.records.notices.append(
            f"the `separator` {separator!r} is not in it, so it is one document"
        )
    yield from batcher.rest()


def _without_blank_edges(text: bytes) -> bytes:
    """Drop the blank lines at either end, but keep the spaces on a line that has text."""
    start, end = len(text) - len(text.lstrip()), text.find(b"\n", len(text.rstrip()))
    return text[text.rfind(b"\n", 0, start) + 1 : end if end >= 0 else None]


def _with_line_feeds(chunks: Chunks) -> Chunks:
    waiting = b""  # Carriage returns at a chunk's end, since a line feed may follow them.
    for chunk in chunks:
        data = waiting + chunk
        whole = data[:-2] + data[-2:].rstrip(b"\r")
        waiting = data[len(whole) :]
        yield LINE_END.sub(b"\n", whole)
    yield LINE_END.sub(b"\n", waiting)


def _read_by_lines(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[Records]:
    batcher = Batcher("line")
    held = bytearray()
    first = size = 0

    def close() -> Iterator[Records]:
        nonlocal first, size
        if first and size <= options.max_record_size:
            batcher.records.add(batcher.at(first, size), bytes(held))
        held.clear()
        first = size = 0
        yield from batcher.full()

    for number, line in enumerate(lines_of(chunks, options), 1):
        if line is not None:
            _refuse_binary(path, number, line)
            if not line.strip():
                yield from close()
                continue
        first = first or number
        if size <= options.max_record_size:
            line_feed = 1 if held else 0
            size += options.max_record_size + 1 if line is None else len(line) + line_feed
            if line is None or size > options.max_record_size:
                held.clear()
                batcher.records.reject(batcher.at(first), too_large(options))
                yield from batcher.full()
            else:
                held += b"\n" + line if held else line
        if options.document == "line":
            yield from close()
    yield from close()
    yield from batcher.rest()


def _decoded(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[str]:
    for number, line in enumerate(lines_of(chunks, options), 1):
        if line is None:
            raise InputError(f"{path}, line {number}: {too_large(options)}. Raise it.")
        try:
            yield line.decode(errors="surrogatepass") + "\n"
        except UnicodeDecodeError as error:
            raise InputError(f"{path}, line {number}: {not_utf8(error)}.") from None


def _find_header(
    head: list[str], usual: str, fields: tuple[str, ...]
) -> tuple[int, str, list[str]]:
    """The first line that names one of `fields`: its index, its delimiter and its column names."""
    stated = re.fullmatch(r"sep=(.)\n", head[0])  # Excel may name the delimiter in the first line.
    for index, line in enumerate(head):
        for delimiter in stated[1] if stated else usual + ",;\t|":
            names = [name.strip(' "') for name in next(csv.reader([line], delimiter=delimiter), [])]
            if any(match_key(names, field) is not None for field in fields):
                return index, delimiter, names
    raise missing_field(fields[0], next(csv.reader(head[:1], delimiter=usual), []))


def _swallowed(cells: list[str], width: int) -> bool:
    """Whether a row of a TSV goes on over several lines that each have the tabs of a whole row."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and all(line.count("\t") >= width - 1 for line in lines)


def _read_cells(lines: Iterator[str], delimiter: str) -> Iterator[Records]:
    """An evaluation's table that has no header. Each row's one value is the list of its cells."""
    batcher, number = Batcher("line"), 1
    # Quotes are only punctuation to a match, and in a TSV they seldom mean more.
    rows = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL,
    )
    for cells in rows:
        batcher.records.add(at := batcher.at(number), "")
        batcher.records.values[at], number = [cells], rows.line_num + 1
    batcher.records.seen.add(NO_HEADER)
    yield from batcher.rest()


def read_table(path: str, chunks: Chunks, options: ReadOptions, usual: str) -> Iterator[Records]:
    csv.field_size_limit(options.max_record_size)
    lines = _decoded(path, chunks, options)
    if not (head := list(islice(lines, HEADER_WITHIN))):
        return
    batcher, number = Batcher("line"), 1
    fields = options.text_fields if options.only_fields else (options.text_field,)
    fields = options.chat_fields or fields
    if options.only_fields and not options.where:
        try:
            _find_header(head[: 2 if head[0].startswith("sep=") else 1], usual, fields)
        except MissingField:
            yield from _read_cells(chain(head, lines), usual)
            return
    try:
        above, delimiter, names = _find_header(head, usual, fields)
        for index, line in enumerate(head[:above]):
            if line.strip(f'{delimiter}" \n') and not line.startswith("sep="):
                batcher.records.drops.append(Drop(batcher.at(index + 1), "above_header"))
        rows = csv.reader(
            chain(head[above + 1 :], lines),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if options.quoted else csv.QUOTE_NONE,
            skipinitialspace=f"{delimiter} " in head[above],
            strict=True,
        )
        width = max(index for index, name in enumerate(names) if name) + 1
        number = above + 2
        for cells in rows:
            at = batcher.at(number, sum(map(len, cells)))
            if not "".join(cells).strip() and (len(cells) != 1 or width > 1):
                batcher.records.count -= 1  # A blank line is not a record.
            elif [cell.strip() for cell in cells] == names and width > 1:
                batcher.records.drops.append(Drop(at, "repeated_header"))
            elif len(cells) < width or any(cells[len(names) :]):
                cause = f"the row has {len(cells)} cells, but the header has {len(names)}"
                batcher.records.reject(at, f"{cause}; quote cells that hold {delimiter!r}")
            else:
                record = dict(zip(names, cells, strict=False))
                batcher.records.add_record(at, record, options, cells=True)
            following = above + 2 + rows.line_num
            may_swallow = delimiter == "\t" and following > number + 1 and not options.trusts_quotes
            if may_swallow and _swallowed(cells, width):
                raise InputError(
                    f"{path}, line {number}: a quote makes one row of lines {number} to "
                    f"{following - 1}, which look like several. Set `quoted: false` if quotes are "
                    "plain text here, or `quoted: true` if that is one row."
                )
            yield from batcher.full()
            number = following
    except MissingField as error:
        raise InputError(f"{path}, header: {error}.") from None
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{path}, line {number}: {too_large(options)}, or a quote is left open. "
                "Raise the limit, or mend the row."
            ) from None
        raise InputError(
            f"{path}, line {number}: a quote is left open or misplaced, or the file is truncated "
            f"({error}). Mend the row, or set `quoted: false` if quotes are plain text here."
        ) from None
    yield from batcher.rest()
