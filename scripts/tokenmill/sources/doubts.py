"""Refuse a list of files that would lose data, read some twice, or train on a test set."""

import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import filter as matching
from pathlib import PurePosixPath

from tokenmill.base.errors import name_some
from tokenmill.config.model import Source
from tokenmill.readers.names import (
    format_by_name,
    held_out_among,
    is_compressed_name,
    may_hold_data,
)
from tokenmill.sources.model import InputFile
from tokenmill.sources.tokenized import KINDS, what_it_is

NAMES_SHOWN = 8
COMPARED_BYTES = 4096
ABOUT_DATA = re.compile(
    r"(.*/)?(manifest|urls?|file_?list|files|paths|checksums?|requirements|citation|datasheet"
    r"|contributing|authors|copying)\.(txt|md)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Doubt:
    cause: str
    names: list[str]  # The files to leave out.
    otherwise: str  # The remedy for a user who does want them.


def _patterns(names: list[str], others: list[str]) -> list[str]:
    """Few patterns that stand for all `names`, and for none of the `others`."""
    numbered = {re.sub(r"\d+", "*", name) for name in names}
    endings = {f"*{PurePosixPath(name).suffix}" for name in names}
    folders = {f"{os.path.dirname(name)}/*" for name in names}
    for patterns in (numbered, endings, folders) if len(names) > NAMES_SHOWN else ():
        if len(patterns) <= NAMES_SHOWN and not any(matching(others, each) for each in patterns):
            return sorted(patterns)
    return names[: 5 * NAMES_SHOWN]


def refusal(doubt: Doubt, skip: list[str], paths: dict[str, str]) -> str:
    """`paths` has the path of each listed file, by its name."""
    doubted = set(doubt.names)
    others = [path for name, path in paths.items() if name not in doubted]
    patterns = _patterns([paths[name] for name in sorted(doubted)], others)
    setting = json.dumps([*skip, *patterns], ensure_ascii=False)
    return f"{doubt.cause}. Set `skip: {setting}`, or {doubt.otherwise}."


def unread(source: Source, names: list[str]) -> Iterator[Doubt]:
    if not (names := sorted(may_hold_data(names))):
        return
    if source.tokenized:
        shown = (f"{name} ({kind})" if (kind := what_it_is(name)) else name for name in names)
        otherwise = f"make them one of the kinds that are read: {KINDS}"
    else:
        shown = (name for name in names)
        otherwise = "to read them, name them under `files` or set `format`"
    yield Doubt(f"these may be data, but would not be read: {name_some(shown)}", names, otherwise)


def _twins(names: list[str], records: set[str]) -> list[list[str]]:
    """Groups of names that differ only in their compression, or in the format of their records."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        stem = name.rpartition(".")[0] if is_compressed_name(name) else name
        if name in records and format_by_name(name):
            stem = stem.rpartition(".")[0]
        groups.setdefault(stem, []).append(name)
    return [group for group in groups.values() if len(group) > 1]


def misread(source: Source, names: list[str], is_named: Callable[[str], bool]) -> Iterator[Doubt]:
    """Doubts that the files' names raise. A file that `is_named` in the config is meant."""
    to_name = "to read them all the same, name each in the config"
    kinds = {name: source.format or format_by_name(name) for name in names}
    records = {name for name, kind in kinds.items() if kind not in (None, "text")}
    if twins := [group for group in _twins(names, records) if not all(map(is_named, group))]:
        pairs = name_some(" and ".join(group) for group in twins)
        cause = f"these look like the same data in two forms, and would both be read: {pairs}"
        yield Doubt(cause, [name for group in twins for name in group[1:]], to_name)
    held = [] if source.weight == 0 else held_out_among(names, source.format == "text")
    unfinished = [name for name in names if "/_temporary/" in f"/{name}"]
    for cause, found in {
        "are named like test or validation data": held,
        "are what Spark leaves of unfinished tasks": unfinished,
        "seem to describe the data": [*filter(ABOUT_DATA.fullmatch, names)] if records else [],
    }.items():
        if found := sorted(name for name in found if not is_named(name)):
            message = f"these {cause}, but would be trained on: {name_some(found)}"
            yield Doubt(message, found, to_name)


def _start(path: str, size: int) -> bytes:
    with open(path, "rb") as file:
        return file.read(min(size, COMPARED_BYTES))


def merges(files: list[InputFile]) -> Iterator[Doubt]:
    """Local files that join others which are read too, as Megatron's --partitions and `cat` do."""
    by_size: dict[int, list[InputFile]] = {}
    alike: dict[str, list[InputFile]] = {}
    for file in (file for file in files if file.size and not file.url):
        by_size.setdefault(file.size or 0, []).append(file)
        alike.setdefault(re.sub(r"\d+", "0", file.name), []).append(file)
    groups = list(alike.values())
    by_ending: dict[str, list[InputFile]] = {}
    for file in (file for group in groups for file in group):
        by_ending.setdefault(file.name.rpartition(".")[2], []).append(file)
    groups += [sorted(some, key=lambda file: file.size or 0)[:-1] for some in by_ending.values()]
    seen = set()
    for parts in (group for group in groups if len(group) > 1):
        for whole in by_size.get(sum(part.size or 0 for part in parts), []):
            start = _start(whole.path, COMPARED_BYTES)
            is_merge = any(start.startswith(_start(part.path, len(start))) for part in parts)
            if is_merge and whole.name not in seen:
                seen.add(whole.name)
                cause = f"{whole.name} joins {name_some(sorted(part.name for part in parts))}"
                yield Doubt(f"{cause}, so all would be read twice", [whole.name], "skip its parts")
