"""The types that all readers share: how to read, which part of a file, and the records found."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from tokenmill.base.errors import InputError, UsageError
from tokenmill.readers.chats import chat_in
from tokenmill.readers.fields import (
    MissingField,
    NotText,
    dotted_keys,
    find,
    joined,
    lookup,
    lookup_all,
)
from tokenmill.readers.where import wanted

Format = Literal["json", "parquet", "arrow", "text", "csv", "tsv", "wet", "wikiextractor"]
Document = Literal["file", "line", "paragraph"]
BLOCK = 1 << 19
MAX_RECORD_SIZE = 256 << 20
SEPARATOR = "`separator`"
SURROGATE = re.compile("[\ud800-\udfff]")


class ReadOptions(msgspec.Struct, frozen=True):
    text_field: str = "text"
    format: Format | None = None
    document: Document = "file"
    encoding: str | None = None
    quoted: bool = True
    where: dict[str, list[str]] = {}
    max_record_size: int = MAX_RECORD_SIZE
    more_fields: tuple[str, ...] = ()  # Their texts follow that of `text_field`.
    separator: str | None = None
    # Only `annotate` asks for these. They change no text.
    stored_fields: tuple[str, ...] = msgspec.field(default=(), name="kept_fields")
    # If the config states `quoted` or `document`, a file that seems to need another one is read.
    trusts_quotes: bool = False
    trusts_marks: bool = False
    # Evaluation files give only `stored_fields`, and need not have any one of them.
    only_fields: bool = False
    # If set, a record's text is the chat in the first of these that it has.
    chat_fields: tuple[str, ...] = ()
    # The fields that the file's folders state, as in lang=en/.
    partition: dict[str, str | None] = {}

    @property
    def text_fields(self) -> tuple[str, ...]:
        return self.text_field, *self.more_fields

    @property
    def has_one_text(self) -> bool:
        return not (self.more_fields or self.only_fields or self.chat_fields)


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
    # The records that were met, counted apart from texts and drops so that a lost one shows.
    count: int = 0
    drops: list[Drop] = []
    repaired: int = 0
    unit: str = "line"
    plain: bool = False  # The texts are from a text file, where nothing marks a document's end.
    notices: list[str] = []
    doubts: list[str] = []  # Why a corpus must not be read this way, each with its remedy.
    seen: set[str] = set()  # Which of several text fields were met, and SEPARATOR if that was.
    values: dict[int, list[Any]] = {}  # By line, the values of `stored_fields`, with None for none.
    keys: list[str] = []  # The keys of the first record that lacks one of those fields.

    def store_fields(self, line: int, record: dict[str, Any], fields: tuple[str, ...]) -> None:
        values = self.values[line] = [find(record, field) for field in fields]
        if not self.keys and None in values:
            self.keys = list(dotted_keys(record))

    def reject(self, line: int, cause: str) -> None:
        self.drops.append(Drop(line, "bad_record", cause))

    def add(self, line: int, text: object) -> None:
        if not isinstance(text, str):
            try:
                text = joined(text)
            except UnicodeDecodeError as error:
                return self.reject(line, not_utf8(error))
            except NotText as error:
                return self.reject(line, str(error))
        if not text.isascii() and SURROGATE.search(text):
            text = SURROGATE.sub("\ufffd", text)
            self.repaired += 1
        self.texts.append(text)
        return self.lines.append(line)

    def add_record(
        self, line: int, record: object, options: ReadOptions, cells: bool = False
    ) -> None:
        """`cells` says that every value is text, as in a table, whatever it stands for."""
        if not isinstance(record, dict):
            return self.reject(line, f"the record is a {type(record).__name__}, not an object")
        if options.partition:
            record = options.partition | record
        try:
            for field, values in options.where.items():
                if not wanted(*values).accepts(lookup(record, field), cells):
                    return self.drops.append(Drop(line, "filtered"))
            if options.stored_fields:
                self.store_fields(line, record, options.stored_fields)
            if options.only_fields:
                return self.add(line, "")
            if options.chat_fields:
                return self.add(line, chat_in(record, options.chat_fields))
            if options.more_fields:
                return self.add(line, lookup_all(record, options.text_fields, self.seen))
            return self.add(line, lookup(record, options.text_field))
        except (MissingField, NotText) as error:
            return self.reject(line, str(error))

    def refuse_bad(self, path: str, before: int) -> None:
        """Fail on the first bad record. `before` lines or rows of the file precede this block."""
        for drop in self.drops:
            if drop.cause:
                place = f"{path}, {self.unit} {before + drop.line}"
                raise InputError(f"{place}: {drop.cause}. Mend the record.")

    def inside(self, member: str, before: int) -> "Records":
        """As records of an archive. `before` lines or rows of the `member` precede them."""
        for index, drop in enumerate(self.drops):
            if drop.cause:
                cause = f"{member}, {self.unit} {before + drop.line}: {drop.cause}"
                self.drops[index] = Drop(drop.line, drop.reason, cause)
        self.unit = "record"
        return self


class JsonLines(msgspec.Struct, tag=True):
    """Whole lines, not parsed yet, so that worker processes can share that work."""

    data: bytes
    member: str = ""  # The file within an archive that they are from.
    before: int = 0  # The lines of that member that precede them.
    partition: dict[str, str | None] = {}


Block = Records | JsonLines


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, ValueError):
        raise UsageError(f"the encoding {name!r} is unknown. Try cp1252.") from None


def not_utf8(error: UnicodeDecodeError) -> str:
    return (
        f"byte 0x{error.object[error.start]:02x} is not UTF-8; "
        "set `encoding` if the file has another, such as cp1252"
    )


def too_large(options: ReadOptions) -> str:
    return f"the record is larger than `max_record_size` ({options.max_record_size:,} bytes)"


def nothing_to_filter(path: str) -> InputError:
    return InputError(
        f"{path}: it is plain text, so it has no field for `where` to test. Remove `where`, or "
        "give the file a source of its own."
    )


def found_nowhere(unseen: list[str], options: ReadOptions) -> str:
    if SEPARATOR in unseen:
        return f"the `separator` {options.separator!r} is found nowhere. Mend it, or remove it."
    return f"no record has the field {unseen[0]!r}. Check `text_field`."


def damaged(path: str, cause: str) -> InputError:
    return InputError(f"{path}: {cause}. Replace the file with a whole copy, or `skip` it.")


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

    def extend(self, block: Records) -> None:
        """Take in the next block, so that many tiny files travel as one."""
        mine, base = self.records, self.records.span
        mine.texts += block.texts
        mine.lines += [base + line for line in block.lines]
        mine.drops += [Drop(base + drop.line, drop.reason, drop.cause) for drop in block.drops]
        mine.notices += block.notices
        mine.doubts += block.doubts
        mine.seen |= block.seen
        mine.values |= {base + line: values for line, values in block.values.items()}
        mine.keys = mine.keys or block.keys
        mine.span += block.span
        mine.count += block.count
        mine.repaired += block.repaired
        mine.plain |= block.plain
        self.size += sum(map(len, block.texts)) + 64 * block.count

    def rest(self) -> Iterator[Records]:
        records, self.records = self.records, Records(unit=self.records.unit)
        self.base, self.size = self.base + records.span, 0
        yield records
