"""Find a source's files on this machine, from paths, globs and folders."""

import glob
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from tokenmill.errors import UsageError, name_some, suggest
from tokenmill.files import SCRATCH_ROOT
from tokenmill.readers.model import format_by_name

NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\.(md|txt|rst))?|_success|(md5|sha\d+)sums(\.txt)?"
    r"|.*\.npy\.(sidecar\.parquet|receipt\.json)",
    re.IGNORECASE,
)


@dataclass
class Found:
    root: str
    files: list[str] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    has_splits: bool = False


def is_data_name(name: str, any_format: bool) -> bool:
    """Whether a file that was found in a folder, not named, is read."""
    base = os.path.basename(name)
    if base.startswith(".") or NOT_DATA.fullmatch(base):
        return False
    return any_format or format_by_name(base) is not None


def is_matched(name: str, pattern: str) -> bool:
    """Whether a glob's match is read: `*.md` asks for a README, but `data/*` does not."""
    return not pattern.endswith("*") or is_data_name(name, any_format=True)


def passed_over_notice(names: Iterable[str]) -> list[str]:
    listed = sorted(names)
    return [f"passed over, as not data: {name_some(listed, 40)}"] if listed else []


def _saved_dataset(folder: Path, split: str | None) -> list[str] | None:
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            if (split or "train") not in splits:
                name = split or "train"
                raise UsageError(
                    f"{folder} has no split {name!r}; set `split`. {suggest(name, splits)}"
                )
            folder /= split or "train"
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return [str(folder / entry["filename"]) for entry in listed]
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{folder} is a damaged save_to_disk folder. Save it again.") from None
    return None


def _walk(
    folder: str, found: Found, any_format: bool, split: str | None, own_folders: set[str]
) -> None:
    if (real := os.path.realpath(folder)) in own_folders or os.path.basename(real) == SCRATCH_ROOT:
        found.passed_over.append(f"{folder}/")
    elif (saved := _saved_dataset(Path(folder), split)) is not None:
        found.files += saved
        found.has_splits = True
    else:
        for entry in os.scandir(folder):
            if entry.is_dir() and not entry.name.startswith("."):
                # The folder itself is added to those that are passed over, since links may form a
                # loop.
                _walk(entry.path, found, any_format, split, own_folders | {real})
            elif entry.is_dir():
                found.passed_over.append(f"{entry.path}/")
            else:
                wanted = is_data_name(entry.name, any_format)
                (found.files if wanted else found.passed_over).append(entry.path)


def _any_case_ending(pattern: str) -> str:
    def both_cases(match: re.Match[str]) -> str:
        return "".join(f"[{c.lower()}{c.upper()}]" if c.isalpha() else c for c in match[0])

    return re.sub(r"(\.\w+)+$", both_cases, pattern, flags=re.ASCII)


def find_files(pattern: str, any_format: bool, split: str | None, own_folders: set[str]) -> Found:
    """`own_folders` has the real paths of tokenmill's folders, which are never input."""
    path = os.path.expanduser(pattern)
    if os.path.lexists(path):
        matches = [path]
        found = Found(path if os.path.isdir(path) else os.path.dirname(path))
    else:
        fixed = takewhile(lambda part: not glob.has_magic(part), Path(path).parts[:-1])
        found = Found(str(Path(*fixed)))
        inside = tuple(f"{folder}/" for folder in own_folders)
        if f"{os.path.realpath(found.root)}/".startswith(inside):
            inside = ()
        matches = [
            match
            for match in glob.glob(_any_case_ending(path), recursive=True)
            if not os.path.abspath(match).startswith(inside)
            and SCRATCH_ROOT not in match.removeprefix(found.root).split("/")
        ]
    for match in matches:
        if os.path.isdir(match):
            _walk(match, found, any_format, split, own_folders - {os.path.realpath(match)})
        else:
            (found.files if is_matched(match, path) else found.passed_over).append(match)
    if not found.files:
        remedy = "Set `format` to read its other files." if found.passed_over else "Check the path."
        raise UsageError(f"{pattern} matches no data file in {os.getcwd()}. {remedy}")
    found.passed_over = sorted(set(found.passed_over) - set(found.files))
    return found
