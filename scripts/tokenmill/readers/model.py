"""The types that all readers share: how to read, which part of a file, and the records found."""

import re
from collections.abc import Iterable, Iterator
from pathlib import PurePosixPath
from typing import Any, Literal

import msgspec

from tokenmill.errors import InputError, UsageError, name_some

Format = Literal["json", "parquet", "arrow", "text", "csv", "tsv"]
Document = Literal["file", "line", "paragraph"]
BLOCK = 1 << 19
MAX_RECORD_SIZE = 256 << 20
COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
SUFFIXES: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".csv": "csv",
    ".tsv": "tsv",
}
SURROGATE = re.compile("[\ud800-\udfff]")


class ReadOptions(msgspec.Struct, frozen=True):
    text_field: str = "text"
    format: Format | None = None
    document: Document = "file"
    encoding: str | None = None
    quoted: bool = True
    where: dict[str, list[str]] = {}
    max_record_size: int = MAX_RECORD_SIZE


class Piece(msgspec.Struct, frozen=True):
    """The records of a file that start within a range of its bytes."""

    path: str
    start: int = 0
    stop: int | None = None


class Drop(msgspec.Struct, frozen=True, array_like=True):
    line: int
    reason: str
    cause: str = ""


class Records(msgspec.Struct, tag=True):
    """Documents from the next `span` lines or rows of a file, numbered from 1 within them."""

    texts: list[str] = []
    lines: list[int] = []
    span: int = 0
    # The records that were met. They are counted apart from texts and drops, so that a lost one
    # shows.
    count: int = 0
    drops: list[Drop] = []
    repaired: int = 0
    unit: str = "line"

    def reject(self, line: int, cause: str) -> None:
        self.drops.append(Drop(line, "bad_record", cause))

    def add(self, line: int, text: object) -> None:
        if isinstance(text, bytes):
            try:
                text = text.decode(errors="surrogatepass")
            except UnicodeDecodeError as error:
                return self.reject(line, not_utf8(error))
        if not isinstance(text, str):
            found = "null" if text is None else f"a {type(text).__name__}"
            return self.reject(line, f"the text is {found}, not a string")
        if not text.isascii() and SURROGATE.search(text):
            text = SURROGATE.sub("\ufffd", text)
            self.repaired += 1
        self.texts.append(text)
        return self.lines.append(line)

    def add_record(self, line: int, record: object, options: ReadOptions) -> None:
        if not isinstance(record, dict):
            return self.reject(line, f"the record is a {type(record).__name__}, not an object")
        try:
            for field, wanted in options.where.items():
                if as_text(lookup(record, field)) not in wanted:
                    return self.drops.append(Drop(line, "filtered"))
            return self.add(line, lookup(record, options.text_field))
        except MissingField as error:
            return self.reject(line, str(error))


class JsonLines(msgspec.Struct, tag=True):
    """Whole lines, not parsed yet, so that worker processes can share that work."""

    data: bytes


Block = Records | JsonLines


class MissingField(Exception):
    pass


def match_key(keys: Iterable[str], wanted: str) -> str | None:
    """The one key that is `wanted` but for letter case and surrounding spaces."""
    known = list(keys)
    matches = [key for key in known if key == wanted] or [
        key for key in known if key.strip().casefold() == wanted.casefold()
    ]
    if len(matches) > 1:
        raise MissingField(f"both {matches[0]!r} and {matches[1]!r} could be the field {wanted!r}")
    return matches[0] if matches else None


def missing_field(field: str, keys: Iterable[str]) -> MissingField:
    seen = name_some((repr(key[:40]) for key in keys), 20) or "none"
    return MissingField(
        f"there is no field {field!r} (keys seen: {seen}); check `text_field` and any `where`"
    )


def lookup(record: dict[str, Any], field: str) -> Any:
    if field in record:
        return record[field]
    if (key := match_key(record, field)) is not None:
        return record[key]
    outer, _, inner = field.partition(".")
    if inner and (key := match_key(record, outer)) is not None and isinstance(record[key], dict):
        return lookup(record[key], inner)
    raise missing_field(field, record)


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(f"the encoding {name!r} is unknown. Try cp1252.") from None


def as_text(value: object) -> str:
    """A value as `where` compares it, so that CSV's "1" equals JSON's 1."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte 0x{error.object[error.start]:02x} is not UTF-8; "
        "set `encoding` if the file has another, such as cp1252"
    )


def too_large(options: ReadOptions) -> str:
    return f"the record is larger than `max_record_size` ({options.max_record_size:,} bytes)"


def damaged(path: str, cause: str) -> InputError:
    return InputError(f"{path}: {cause}. Replace the file with a whole copy, or `skip` it.")


def is_compressed_name(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in COMPRESSED


def format_by_name(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    return SUFFIXES.get((path.with_suffix("") if path.suffix in COMPRESSED else path).suffix)


class Batcher:
    """Gathers records that are numbered through a whole file into blocks."""

    def __init__(self, unit: str) -> None:
        self.records = Records(unit=unit)
        self.base = self.size = 0

    def at(self, number: int, size: int = 0) -> int:
        """Note a record of `size` bytes, and give its number within the block."""
        self.size += size + 64
        self.records.count += 1
        self.records.span = number - self.base
        return self.records.span

    def full(self) -> Iterator[Records]:
        drops = self.records.drops
        # A bad record is passed on at once, since it may end the job.
        if self.size >= BLOCK or (drops and drops[-1].cause):
            yield from self.rest()

    def rest(self) -> Iterator[Records]:
        records, self.records = self.records, Records(unit=self.records.unit)
        self.base, self.size = self.base + records.span, 0
        yield records
