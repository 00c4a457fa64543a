"""Read evaluation files as records, each with its place and the strings in its text fields."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from tokenmill.base.errors import InputError, Problems, name_some
from tokenmill.readers.fields import missing_field
from tokenmill.readers.model import SURROGATE, Piece, ReadOptions
from tokenmill.readers.reader import parse, read
from tokenmill.readers.text_records import NO_HEADER


class Evaluation(NamedTuple):
    """One record, such as a question with its choices."""

    place: str  # Such as "line 7".
    strings: list[str]


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict):  # Choices come as their texts beside their labels.
        value = value.get("text") or list(value.values())
    if isinstance(value, list):
        for member in value:
            yield from _strings(member)
    elif value is not None:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if text.strip():
            yield SURROGATE.sub("\ufffd", text)


def _read_file(path: str, options: ReadOptions, seen: set[str]) -> list[Evaluation]:
    found, base, keys = [], 0, list[str]()
    for block in read(Piece(path), options):
        records = parse(block, options)
        keys = keys or records.keys
        records.refuse_bad(path, base)
        for doubt in records.doubts:
            raise InputError(f"{path}: {doubt}.")
        for line, text in zip(records.lines, records.texts, strict=True):
            values: list[object] = [text]
            if line in records.values:
                values = records.values[line]
                pairs = zip(options.text_fields, values, strict=False)
                seen.update(field for field, value in pairs if value is not None)
            elif records.plain and options.document == "file" and not options.separator:
                values += text.split("\n") if "\n" in text else []  # It may have a question a line.
            if text or NO_HEADER in records.seen:
                seen.update(options.text_fields)  # Such a file has no names to be checked.
            if strings := list(_strings(values)):
                found.append(Evaluation(f"{records.unit} {base + line}", strings))
        base += records.span
    if not found:
        cause = "it holds no text; check `where`"
        if keys:
            cause = str(missing_field(options.text_field, keys))
        raise InputError(f"{path}: {cause}, or `skip` the file.")
    return found


def read_evaluations(paths: dict[str, str], options: ReadOptions) -> dict[str, list[Evaluation]]:
    """Benchmarks differ in their fields, so a record gives those of `text_field` that it has."""
    options = replace(options, stored_fields=options.text_fields, only_fields=True)
    files, seen, problems = {}, set[str](), Problems()
    for name, path in paths.items():
        try:
            files[name] = _read_file(path, options, seen)
        except InputError as error:
            problems.append(str(error))
    if not problems and (unseen := [field for field in options.text_fields if field not in seen]):
        problems.append(f"no record has {name_some(map(repr, unseen))}. Check `text_field`.")
    problems.raise_any()
    return files
