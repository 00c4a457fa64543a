"""The flags that say where data is: blends, the split and the cache folder."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

from tokenmill.base.errors import UsageError
from tokenmill.bundle.manifest import DATA, SPLITS, Part
from tokenmill.trainers.megatron.command.flags import CORE, PER_SPLIT, Trainer, check_flags

DEFAULT_SPLIT = "969, 30, 1"
BLEND_FILES = ("--data-args-path", "--per-split-data-args-path")


@dataclass(frozen=True)
class Blend:
    prefixes: list[str]
    weights: list[float] | None

    def words(self) -> list[str]:
        if self.weights is None:
            return self.prefixes
        pairs = zip(self.weights, self.prefixes, strict=True)
        return [word for weight, prefix in pairs for word in (repr(weight), prefix)]


@dataclass(frozen=True)
class DataPaths:
    blends: dict[str, Blend]  # The blend of each split.
    shared: bool  # If set, all splits have one blend, which `split` cuts.
    split: str | None
    cache: str | None


def _is_number(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def is_weighted(words: list[str]) -> bool:
    return bool(words) and len(words) % 2 == 0 and all(map(_is_number, words[::2]))


def parse_blend(trainer: Trainer, name: str, words: list[str]) -> Blend:
    words = [word.strip() for word in words]
    if is_weighted(words):
        weights = [float(word) for word in words[::2]]
        if not all(0 < weight < math.inf for weight in weights):
            raise UsageError(f"{name}: every weight must be above 0. Remove the part instead.")
        return Blend(words[1::2], weights)
    if len(words) != 1 and (
        not words or not trainer.release.unweighted_blends or any(map(_is_number, words))
    ):
        raise UsageError(f"{name}: give one prefix, or a weight before each prefix.")
    return Blend(words, None)


def read_blend_file(flags: dict[str, list[str]]) -> dict[str, list[str]]:
    if "--data-args-path" in flags:
        text = Path(flags["--data-args-path"][0]).read_text(errors="surrogateescape")
        return {"--data-path": text.split()}
    path = flags["--per-split-data-args-path"][0]
    try:
        lists = json.loads(Path(path).read_text())
        found = {name: lists.get(split) for split, name in PER_SPLIT.items()}
        return {
            name: words.split() if isinstance(words, str) else [str(word) for word in words]
            for name, words in found.items()
            if words
        }
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise UsageError(f"{path} must be a JSON object with train, valid and test.") from None


def parse_data_paths(trainer: Trainer, flags: dict[str, list[str]]) -> DataPaths:
    check_flags(trainer, flags)
    ways = {"--data-path", "--data-args-path", "--per-split-data-args-path"} & flags.keys()
    is_per_split = any(name in flags for name in PER_SPLIT.values())
    if len(ways) != (0 if is_per_split else 1):
        raise UsageError(
            "say where the data is in exactly one way: --data-path, --train-data-path with its "
            "kin, --data-args-path or --per-split-data-args-path."
        )
    if ways - {"--data-path"}:
        flags = flags | read_blend_file(flags)
    split, cache = (flags.get(name, [None])[0] for name in ("--split", "--data-cache-path"))
    if not any(name in flags for name in ("--data-path", *PER_SPLIT.values())):
        raise UsageError(
            f"{flags['--per-split-data-args-path'][0]} names no data. List prefixes under "
            "train, valid and test."
        )
    if "--data-path" in flags:
        if trainer.has("--dataloader-fast-cache-load"):
            raise UsageError("--dataloader-fast-cache-load needs per-split paths, not --data-path.")
        blend = parse_blend(trainer, "--data-path", flags["--data-path"])
        return DataPaths(dict.fromkeys(SPLITS, blend), True, split or DEFAULT_SPLIT, cache)
    if split and trainer.kind in CORE:
        raise UsageError("megatron-core refuses --split beside per-split paths. Remove it.")
    blends = {
        split: parse_blend(trainer, name, flags[name])
        for split, name in PER_SPLIT.items()
        if name in flags
    }
    return DataPaths(blends, False, None if trainer.kind in CORE else split or DEFAULT_SPLIT, cache)


def per_split_flags(splits: dict[str, list[Part]], unweighted: str = "") -> dict[str, list[str]]:
    flags = {}
    for split, name in PER_SPLIT.items():
        if parts := splits.get(split):
            has_weights = len(parts) > 1 and split != unweighted
            weights = [part.weight for part in parts] if has_weights else None
            flags[name] = Blend([f"{DATA}/{part.prefix}" for part in parts], weights).words()
    return flags
