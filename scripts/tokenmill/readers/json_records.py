"""Read JSON lines, JSON arrays, and objects that are spread over several lines."""

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import starmap
from operator import attrgetter
from typing import Any

import msgspec

from tokenmill.base.errors import InputError
from tokenmill.readers.model import (
    Batcher,
    Block,
    Drop,
    JsonLines,
    ReadOptions,
    Records,
    damaged,
    not_utf8,
    nothing_to_filter,
    too_large,
)
from tokenmill.readers.streams import Chunks, whole_lines
from tokenmill.readers.where import wanted

SPACE = re.compile(r"[ \t\r\n]*")


def read_lines(path: str, chunks: Chunks, options: ReadOptions) -> Iterator[Block]:
    for data in whole_lines(chunks, options.max_record_size):
        if data is None:
            yield Records(span=1, count=1, drops=[Drop(1, "bad_record", too_large(options))])
            continue
        if not data.endswith(b"\n"):
            data = data.rstrip(b"\x1a") + b"\n"  # DOS programs end a file with Ctrl-Z.
            # `max_bad_records` must not excuse a cut: any number of records may be missing.
            if data.endswith(b"\0\n"):
                raise damaged(path, "it is truncated: it ends in zero bytes")
            if data.lstrip(codecs.BOM_UTF8 + b" \t").startswith(b"{") and not _is_json(data):
                raise damaged(path, "it is truncated: its last line ends inside a record")
        yield JsonLines(data)


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return False
    return True


@cache
def _fast_decoder(fields: tuple[str, ...]) -> tuple[Any, list[Callable[[Any], Any]]]:
    """A decoder that skips all but the dotted `fields`, and a getter for each."""

    def struct(paths: dict[int, list[str]]) -> Any:
        groups: dict[str, dict[int, list[str]]] = {}
        for index, (key, *rest) in paths.items():
            groups.setdefault(key, {})[index] = rest
        members: list[tuple[str, Any]] = []
        for number, group in enumerate(groups.values()):
            for index in group:
                routes[index].append(f"f{number}")
            leaf: Any = str if 0 in group else Any
            members.append((f"f{number}", struct(group) if all(group.values()) else leaf))
        rename = {f"f{number}": key for number, key in enumerate(groups)}
        return msgspec.defstruct("Fields", members, rename=rename, gc=False)

    routes: list[list[str]] = [[] for _ in fields]
    kind = struct({index: field.split(".") for index, field in enumerate(fields)})
    return msgspec.json.Decoder(kind), [attrgetter(".".join(route)) for route in routes]


def parse_lines(data: bytes, options: ReadOptions) -> Records:
    records = _parse_texts(data, options)
    if options.stored_fields:
        lines = data.split(b"\n")
        for number in records.lines:
            line = lines[number - 1].removeprefix(codecs.BOM_UTF8)
            record = options.partition | _whole_record(line)
            records.store_fields(number, record, options.stored_fields)
    return records


def _whole_record(line: bytes) -> Any:
    try:
        return msgspec.json.decode(line)
    except (ValueError, RecursionError):  # Only the standard parser takes NaN and lone surrogates.
        with suppress(ValueError, RecursionError):
            return json.loads(line.decode(errors="replace"))
    return {}


def _parse_texts(data: bytes, options: ReadOptions) -> Records:
    if not options.has_one_text:
        return _parse_one_by_one(data, options)
    try:
        decoder, (text_of, *getters) = _fast_decoder((options.text_field, *options.where))
        # Not decode_lines: it ignores line ends, so it would take two records on one line.
        rows = list(map(decoder.decode, io.BytesIO(data)))
    except (ValueError, RecursionError):
        return _parse_one_by_one(data, options)
    records = Records(lines=list(range(1, len(rows) + 1)), span=len(rows), count=len(rows))
    for value_of, values in zip(getters, options.where.values(), strict=True):
        accepts = wanted(*values).accepts
        gone = {line for line in records.lines if not accepts(value_of(rows[line - 1]))}
        records.drops += [Drop(line, "filtered") for line in sorted(gone)]
        records.lines = [line for line in records.lines if line not in gone]
    chosen = [rows[line - 1] for line in records.lines] if getters else rows
    records.texts = list(map(text_of, chosen))
    return records


def _parse_one_by_one(data: bytes, options: ReadOptions) -> Records:
    """The slow path: it takes NaN, lone surrogates, lists and other letter cases."""
    lines = data.split(b"\n")[:-1]
    records = Records(span=len(lines))
    decoder, (text_of, *getters) = _fast_decoder((options.text_field, *options.where))
    filters = list(zip(getters, starmap(wanted, options.where.values()), strict=True))
    for number, line in enumerate(lines, 1):
        # Joining files with `cat` leaves their byte-order marks inside the result.
        line = line.removeprefix(codecs.BOM_UTF8)
        if not line or line.isspace():
            continue
        records.count += 1
        # What the fast path takes must pass here too, or a line's fate would depend on its block.
        if options.has_one_text:
            with suppress(ValueError, RecursionError):
                row = decoder.decode(line)
                if all(values.accepts(value_of(row)) for value_of, values in filters):
                    records.texts.append(text_of(row))
                    records.lines.append(number)
                else:
                    records.drops.append(Drop(number, "filtered"))
                continue
        try:
            records.add_record(number, json.loads(line.decode(errors="surrogatepass")), options)
        except UnicodeDecodeError as error:
            records.reject(number, not_utf8(error))
        except json.JSONDecodeError as error:
            hint = "; each record must be on one line" if line.strip() == b"{" else ""
            records.reject(number, f"invalid JSON at column {error.colno} ({error.msg}){hint}")
        except (ValueError, RecursionError):
            records.reject(number, "the JSON is nested too deeply or holds too long a number")
    return records


class _Window:
    """The unread part of a JSON text, refilled as values need it."""

    def __init__(self, chunks: Chunks, last: str) -> None:
        self.last = last  # The character that a whole text ends in.
        self.chunks = codecs.iterdecode(chunks, "utf-8", "surrogatepass")
        self.text, self.at = "", 0

    def grow(self, limit: int = 0) -> bool:
        """Read as much again, so that a long value is parsed a few times only."""
        parts = [self.text[self.at :]]
        for chunk in self.chunks:
            parts.append(chunk)
            if sum(map(len, parts)) >= min(2 * len(parts[0]), limit):
                break
        self.text, self.at = "".join(parts), 0
        return len(parts) > 1

    def peek(self) -> str:
        while True:
            space = SPACE.match(self.text, self.at)
            self.at = space.end() if space else self.at
            if self.at < len(self.text) or not self.grow():
                return self.text[self.at : self.at + 1]

    def take(self) -> str:
        char = self.peek()
        self.at += len(char)
        return char

    def value(self, limit: int) -> tuple[object, int]:
        if self.peek() == "]":
            raise ValueError("a comma follows its last item")
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut and len(self.text) - self.at > limit:
                    raise OverflowError from None
                if not cut or not self.grow(limit):
                    ends_well = self.text.rstrip().endswith(self.last)
                    closed = ends_well and "Unterminated" not in error.msg
                    cause = "it is truncated" if cut and not closed else error.msg
                    raise ValueError(cause) from None
                continue
            if end - self.at > limit:
                raise OverflowError
            size, may_go_on = end - self.at, end > len(self.text) - 3
            if may_go_on and isinstance(value, int | float) and self.grow():
                continue
            self.at += size
            return value, size


def _items(window: _Window, limit: int) -> Iterator[tuple[object, int]]:
    window.take()
    after = window.take() if window.peek() == "]" else ","
    while after == ",":
        yield window.value(limit)
        after = window.take()
    if after != "]" or window.peek():
        raise ValueError("more follows where the array must end" if after else "it is truncated")


def _objects(window: _Window, limit: int) -> Iterator[tuple[object, int]]:
    while window.peek() == "{":
        yield window.value(limit)
    if window.peek():
        raise ValueError("what follows this object is not another object")


def read_values(path: str, chunks: Chunks, options: ReadOptions, what: str) -> Iterator[Block]:
    """Read the items of one "array", or one "object" after another."""
    split, last = (_items, "]") if what == "array" else (_objects, "}")
    values = split(_Window(chunks, last), options.max_record_size)
    batcher, number = Batcher("item"), 0
    try:
        for number, (value, size) in enumerate(values, 1):
            if not isinstance(value, str):
                batcher.records.add_record(batcher.at(number, size), value, options)
            elif options.where:
                raise nothing_to_filter(f"{path}, item {number}")
            else:
                batcher.records.add(batcher.at(number, size), value)
            yield from batcher.full()
    except OverflowError:
        raise InputError(f"{path}, item {number + 1}: {too_large(options)}. Raise it.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, after item {number}: {not_utf8(error)}.") from None
    except (ValueError, RecursionError) as error:
        place = f"{path}, after item {number}" if number else f"{path}, item 1"
        raise damaged(place, f"the JSON {what} is broken: {error}") from None
    yield from batcher.rest()
