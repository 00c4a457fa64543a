"""`tokenmill doctor`: tell whether a command will find a sound cache here, and why not."""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Computed
from tokenmill.trainers.megatron.caches.build import (
    for_each_array,
    holds_fair_blend,
    load_array,
    same_values,
)
from tokenmill.trainers.megatron.caches.model import HASH, BlendRecipe, Cache
from tokenmill.trainers.megatron.command.data_paths import DataPaths

Fields = dict[str, object]
DEEPSPEED_FIELD = re.compile(
    r"(?m)^(Data prefix|Dataset name|Number of \w+|Sequence length|Random seed|Split|Weights|Size)"
    r":? (.*(?:\n .*)*)"
)
MAP_NAME = re.compile(
    r"(?P<prefix>.*)_(?P<split>[a-z]+)_indexmap_(?P<samples>\w+?)(mns)?_(?P<sequence_length>\d+)msl"
    r"_(?P<short_seq_prob>[\d.]+)ssp_(?P<seed>\d+)s\.npy"
)
SPLIT_FIELDS = ("index_split", "Dataset name")


@dataclass(frozen=True)
class Finding:
    cache: Cache
    verdict: str  # It is hit, miss or unsound, or "not cached" if the trainer keeps no file.
    details: list[str]


def _flatten(value: object, name: str) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _flatten(item, f"{name}.{key}" if name else key)
    elif name == "datasets" and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flatten(item, f"{name}[{index}]")
    else:
        yield name, value


def _fields(text: str) -> Fields:
    """The settings in a description of either family, or in an old BERT map's name."""
    if match := MAP_NAME.fullmatch(text):
        return dict(match.groupdict())
    try:
        return dict(_flatten(json.loads(text), ""))
    except (ValueError, RecursionError):
        *parts, last = text.split("\n\n\n")
        sections = [*((f"datasets[{n}].", part) for n, part in enumerate(parts)), ("", last)]
        return {
            lead + name: value
            for lead, section in sections
            for name, value in DEEPSPEED_FIELD.findall(section)
        }


def _differences(there: Fields, here: Fields) -> list[str]:
    def show(fields: Fields, name: str) -> str:
        return repr(fields[name])[:200] if name in fields else "absent"

    return [
        f"{name}: {show(there, name)} there, {show(here, name)} here"
        for name in here | there
        if name not in here or name not in there or here[name] != there[name]
    ]


def _places(cache: Cache) -> list[Path]:
    """Where this cache would be, had it been built with other flags."""
    beside = Path(cache.prefix).parent
    defaults = [beside / "index-cache", *sorted(Path(cache.prefix, "cache").glob("*_indices"))]
    folders = [Path(cache.folder or "."), *(defaults if cache.prefix else [])]
    return list(dict.fromkeys(folder for folder in folders if folder.is_dir()))


def _explain_miss(cache: Cache, missing: list[str]) -> list[str]:
    absent = [f"{name} is missing from {cache.folder}" for name in missing]
    if len(missing) < len(cache.arrays) + (1 if cache.description else 0):
        return absent  # The flags are right, since the other files have this hash.
    here = _fields(cache.description or cache.arrays[0])
    candidates = []
    for folder in _places(cache):
        for path in sorted(folder.iterdir()):
            if cache.description and path.name.endswith(("description.txt", ".dsc")):
                there = _fields(path.read_text(errors="replace"))
            elif not cache.description and MAP_NAME.fullmatch(path.name):
                there = _fields(path.name)
            else:
                continue
            other_role = any(here.get(name) != there.get(name) for name in SPLIT_FIELDS)
            candidates.append((other_role, len(found := _differences(there, here)), path, found))
    if not candidates:
        return [f"{cache.folder} holds no cache of this trainer"]
    _, _, path, differences = min(candidates)
    if differences:
        return [f"the nearest cache is {path}", *differences[:12]]
    if path.parent != Path(cache.folder or "."):
        return [
            f"it is in {path.parent}, but --data-cache-path sends the trainer to {cache.folder}"
        ]
    return absent


def _unsound(cache: Cache, folder: str) -> list[str]:
    """Compare with a fresh build: Megatron's own test is only that the files exist."""
    problems = []

    def compare(name: str, wanted: Array | Computed) -> None:
        path = os.path.join(folder, cache.named(name))
        if (found := load_array(path)) is None:
            problems.append(f"{path} is truncated, or not an array")
        elif not len(found) and len(wanted):
            problems.append(f"{path} is an empty map: the trainer will find no sample to consume")
        elif not same_values(found, wanted):
            data = "the blend" if isinstance(cache.recipe, BlendRecipe) else cache.recipe.data.idx
            problems.append(f"{path} does not fit {data}: it was built from other data")

    for_each_array(cache, compare)
    return [] if problems and holds_fair_blend(cache, folder) else problems


def examine(cache: Cache) -> Finding:
    if cache.folder is None:
        return Finding(cache, "not cached", ["every rank builds this blend at each start"])
    names = [cache.named(name) for name in (*cache.arrays, cache.description_name) if name]

    def missing_in(folder: str) -> list[str]:
        return [name for name in names if not os.path.isfile(os.path.join(folder, name))]

    for folder in *cache.looked_at_first, cache.folder:
        if not missing_in(folder):
            problems = _unsound(cache, folder)
            notes = (
                [f"{folder} wins the lookup over {cache.folder}"] if folder != cache.folder else []
            )
            return Finding(cache, "unsound" if problems else "hit", notes + problems)
    return Finding(cache, "miss", _explain_miss(cache, missing_in(cache.folder)))


def label(cache: Cache) -> str:
    name = cache.named(HASH) if cache.description else next(iter(cache.arrays), "")
    return f"{cache.prefix or 'blend'} {name}".strip()


def cached_empty_maps(paths: DataPaths) -> Iterator[str]:
    """For data that cannot be indexed at all: the empty maps that a trainer has left by trying."""
    prefixes = dict.fromkeys(Path(p) for blend in paths.blends.values() for p in blend.prefixes)
    found = [*Path(paths.cache).glob("*MaskedWordPiece*.npy")] if paths.cache else []
    for prefix in prefixes:
        found += prefix.parent.glob(f"{glob.escape(prefix.name)}_*_indexmap_*.npy")
        found += prefix.glob("cache/*MaskedWordPiece*/*.npy")
    for path in sorted(found):
        if (array := load_array(path)) is not None and not len(array):
            yield f"{path} is an empty map, which the trainer will reuse. Delete it."
