"""Find local files from paths, globs and folders. One walk serves text, tokens and evaluations."""

import glob
import json
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tokenmill.base.errors import UsageError, suggest
from tokenmill.base.files import SCRATCH_ROOT
from tokenmill.readers.names import is_data_name, is_packed_name
from tokenmill.sources.cards import Choice, files_by_card


@dataclass
class Found:
    root: str
    files: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    not_chosen: list[str] = field(default_factory=list)  # By a data set's card.
    has_splits: bool = False
    has_configs: bool = False


def is_matched(name: str, pattern: str) -> bool:
    """Whether a glob's match is read: `*.md` asks for a README, but `data/*` does not."""
    return not pattern.endswith("*") or is_data_name(name, any_format=True)


def _saved_dataset(folder: Path, split: str) -> list[str] | None:
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if split not in splits:
                raise UsageError(
                    f"{folder} has no split {split!r}; set `split`. {suggest(split, splits)}"
                )
            folder /= split
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return [str(folder / entry["filename"]) for entry in listed]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{folder} is a damaged save_to_disk folder. Save it again.") from None
    return None


def _walk(
    folder: str, found: Found, is_read: Callable[[str], bool], choice: Choice, own_folders: set[str]
) -> None:
    if (real := os.path.realpath(folder)) in own_folders or os.path.basename(real) == SCRATCH_ROOT:
        found.passed_over.append(f"{folder}/")
    elif (saved := _saved_dataset(Path(folder), choice.split or "train")) is not None:
        found.files += saved
        found.has_splits = True
    elif (named := files_by_card(Path(folder), choice)) is not None:
        rest = Found(folder)
        _walk(folder, rest, is_read, Choice(whole=True), own_folders)
        found.files += named
        found.not_chosen += sorted(set(map(os.path.normpath, rest.files)) - set(named))
        found.has_splits = found.has_configs = True
    else:
        for entry in os.scandir(folder):
            if entry.is_dir() and not entry.name.startswith("."):
                # Links may form a loop, so this folder is passed over if it is met again.
                _walk(entry.path, found, is_read, choice, own_folders | {real})
            elif entry.is_dir():
                found.passed_over.append(f"{entry.path}/")
            else:
                (found.files if is_read(entry.path) else found.passed_over).append(entry.path)


def _any_case_ending(pattern: str) -> str:
    def both_cases(match: re.Match[str]) -> str:
        return "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in match[0])

    return re.sub(r"(\.\w+)+$", both_cases, pattern, flags=re.ASCII)


def _split_glob(path: str) -> tuple[str, str]:
    """The folder above a pattern, and the pattern with that folder's own brackets escaped."""
    parts, fixed = path.split("/"), 0
    while fixed < len(parts) - 1 and (
        not glob.has_magic(parts[fixed]) or os.path.isdir("/".join(parts[: fixed + 1]))
    ):
        fixed += 1
    folder = "/".join([*parts[:fixed], ""])
    return str(Path(folder)), glob.escape(folder) + "/".join(parts[fixed:])


def walk(pattern: str, is_read: Callable[[str], bool], choice: Choice, own: set[str]) -> Found:
    """`is_read` chooses among a folder's files. tokenmill's `own` folders are no input."""
    path = os.path.expanduser(pattern)
    if os.path.lexists(path):
        matches = [path]
        found = Found(path if os.path.isdir(path) else os.path.dirname(path))
    else:
        folder, pattern_there = _split_glob(path)
        found = Found(folder)
        inside = tuple(f"{folder}/" for folder in own)
        if f"{os.path.realpath(found.root)}/".startswith(inside):
            inside = ()
        matches = [
            match
            for match in glob.glob(_any_case_ending(pattern_there), recursive=True)
            if not os.path.abspath(match).startswith(inside)
            and SCRATCH_ROOT not in match.removeprefix(found.root).split("/")
        ]
    for match in matches:
        if os.path.isdir(match):
            _walk(match, found, is_read, choice, own - {os.path.realpath(match)})
        else:
            (found.files if is_matched(match, path) else found.passed_over).append(match)
    return found


def find_files(pattern: str, any_format: bool, choice: Choice, own_folders: set[str]) -> Found:
    found = walk(pattern, partial(is_data_name, any_format=any_format), choice, own_folders)
    # An archive beside other files may be where those came from. Of evaluations, a repeat is fine.
    if choice.whole or not found.files:
        found.files += filter(is_packed_name, found.passed_over)
    if not found.files:
        if found.passed_over:
            remedy = "Set `format` to read its other files."
        elif os.path.isdir(os.path.expanduser(pattern)):
            remedy = "It is empty: put your files there."
        else:
            remedy = "Check the path."
        raise UsageError(f"{pattern} matches no data file in {os.getcwd()}. {remedy}")
    return found
