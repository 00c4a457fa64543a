"""Read from a data set's card which of the files in a clone of it belong to which split."""

import glob
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.base.errors import UsageError, name_some, suggest
from tokenmill.base.sections import listed
from tokenmill.readers.names import HELD_OUT, is_data_name

FRONT_MATTER = re.compile(rb"(\xef\xbb\xbf)?\s*---\s*\n.*?\n(?=---)", re.DOTALL)
LONGEST_CARD = 8 << 20
CARD_WITHIN = 3  # Folders above the one that a source names.


class Choice(NamedTuple):
    """Which part of a data set a source asks for."""

    split: str | None = None
    config: str | None = None
    whole: bool = False  # Evaluation sets are read with all their splits.


class Subset(NamedTuple):
    """One of a card's configs."""

    is_default: bool
    patterns: dict[str, list[str]]  # By split.


def _by_their_names(folder: Path) -> dict[str, list[str]]:
    """The splits of a config that names only a folder."""
    splits: dict[str, list[str]] = {}
    for name in glob.glob("**/*.*", root_dir=folder, recursive=True):
        split = "train"
        if word := HELD_OUT.search(name.lower()):
            split = "test" if word[2].startswith(("test", "eval")) else "validation"
        splits.setdefault(split, []).append(glob.escape(name))
    return splits


def _subset(folder: Path, entry: dict[str, Any]) -> Subset:
    given = entry.get("data_files") or _by_their_names(folder / entry["data_dir"])
    patterns: dict[str, list[str]] = {}
    if isinstance(given, dict):
        given = [{"split": split, "path": path} for split, path in given.items()]
    for item in listed(given):
        split, paths = ("train", item) if isinstance(item, str) else (item["split"], item["path"])
        inside = [str(Path(entry.get("data_dir", ""), path)) for path in listed(paths)]
        patterns.setdefault(split, []).extend(inside)
    says_default = entry.get("default", "").lower() == "true"
    return Subset(says_default or entry.get("config_name", "default") == "default", patterns)


def _subsets(card: Path) -> dict[str, Subset]:
    from tokenmill.config.yaml_text import TextLoader, read_yaml

    with card.open("rb") as file:
        front = FRONT_MATTER.match(file.read(LONGEST_CARD))
    if not front or not re.search(rb"(?m)^configs:", front[0]):
        return {}
    try:
        # The first cards listed only the configs' names here.
        entries = listed(read_yaml(card, front[0], TextLoader)["configs"])
        return {
            entry.get("config_name", "default"): _subset(card.parent, entry)
            for entry in entries
            if isinstance(entry, dict) and entry.keys() & {"data_files", "data_dir"}
        }
    except (KeyError, TypeError, AttributeError):
        raise UsageError(
            f"{card}: its `configs` are not as the hub writes them. Name the files under `files`."
        ) from None


def _files(folder: Path, subsets: list[Subset], split: str | None) -> list[str]:
    found: set[str] = set()
    for subset in subsets:
        usual = [name for name in subset.patterns if not HELD_OUT.search(f"{name}.".lower())]
        for name in [split] if split else ["train"] if "train" in usual else usual:
            for pattern in subset.patterns.get(name, []):
                # To the hub, `**` also matches within a name, as in data/**.parquet.
                pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern.lstrip("/"))
                if ".." not in pattern.split("/"):
                    found.update(glob.glob(pattern, root_dir=folder, recursive=True))
    wanted = (folder / name for name in sorted(found) if is_data_name(name, any_format=True))
    return [str(path) for path in wanted if not path.is_dir()]


def held_out_by_card(root: str, files: list[str]) -> list[str]:
    """The `files` that a card in or just above `root` puts in a test or validation split."""
    start = Path(os.path.abspath(root))
    for folder in start, *start.parents[:CARD_WITHIN]:
        with suppress(OSError, UsageError):  # That README may be about something else.
            if subsets := list(_subsets(folder / "README.md").values()):
                splits = {name for subset in subsets for name in subset.patterns}
                held_splits = [name for name in splits if HELD_OUT.search(f"{name}.".lower())]
                held = {file for name in held_splits for file in _files(folder, subsets, name)}
                return [file for file in files if os.path.abspath(file) in held]
    return []


def files_by_card(folder: Path, choice: Choice) -> list[str] | None:
    """The chosen files, or None if the folder has no card that names any."""
    card = folder / "README.md"
    if choice.whole or not card.is_file() or not (subsets := _subsets(card)):
        return None
    if choice.config and choice.config not in subsets:
        raise UsageError(
            f"{card} has no config {choice.config!r}. {suggest(choice.config, subsets)}"
        )
    every = [subsets[choice.config]] if choice.config else list(subsets.values())
    # A partial clone may lack the default config's files.
    defaults = [subset for subset in every if subset.is_default]
    if files := _files(folder, defaults, choice.split) or _files(folder, every, choice.split):
        return files
    splits = name_some(sorted({name for subset in every for name in subset.patterns}))
    raise UsageError(
        f"{folder} has no file of the split {choice.split or 'train'!r}; its card names {splits}. "
        "Set `split`, or name the files under `files`."
    )
