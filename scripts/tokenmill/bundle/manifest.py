"""A bundle's manifest, and the cache files that it gives for any place that a node stages it in."""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from tokenmill.errors import TokenmillError, UsageError, suggest
from tokenmill.files import Record, digest, read_record
from tokenmill.trainers.megatron.caches import fill_name
from tokenmill.trainers.megatron.data_paths import Blend
from tokenmill.trainers.megatron.flags import CORE, SPLITS, Trainer

# Stand-ins for a node's own folders, in flags and descriptions.
DATA = "<tokenmill:data>"
CACHE = "<tokenmill:cache>"
MANIFEST = "manifest.json"
CONTENTS = "splits.json"


class File(msgspec.Struct, frozen=True):
    path: str
    size: int
    checksum: str


class Part(msgspec.Struct, frozen=True):
    """One prefix of a split."""

    source: str
    prefix: str
    documents: int
    tokens: int
    weight: float
    start: int = 0  # its first document, where splits share a prefix
    by_sequence: bool = False  # `start` and `documents` count sequences, as GPT does


class Contents(Record):
    splits: dict[str, list[Part]]


class CacheFiles(msgspec.Struct, frozen=True):
    split: str
    phase: int
    prefix: str  # empty for a blend, whose parts are the other caches of its split and phase
    arrays: dict[str, File]  # by the trainer's name for each, with {hash}
    description: str | None
    description_name: str | None


class Training(msgspec.Struct, frozen=True):
    """All that one trainer needs besides the data."""

    trainer: Trainer
    data_flags: dict[str, list[str]]
    tokenizer_flags: dict[str, list[str]] = {}  # for a trainer that names no tokenizer itself
    caches: list[CacheFiles] = []
    beside: dict[str, str] = {}  # prefixes that old BERT needs in the cache folder, beside its maps

    def data_prefix(self, spelled: str) -> str:
        """Where under the data folder a prefix in the flags is."""
        return self.beside.get(spelled.removeprefix(f"{CACHE}/"), spelled.removeprefix(f"{DATA}/"))

    def cache_files(self, data: str, cache: str) -> Iterator[tuple[str, File | bytes]]:
        """Each file's name on a node with these folders, and its content. Descriptions last."""
        escape = self.trainer.kind in CORE
        for entry in self.caches:
            text = entry.description and fill(entry.description, data, cache, escape)
            yield from ((fill_name(name, text), file) for name, file in entry.arrays.items())
            if text and entry.description_name:
                yield fill_name(entry.description_name, text), text.encode(errors="surrogateescape")


def fill(text: str, data: str, cache: str, for_json: bool = False) -> str:
    places = {DATA: data, CACHE: cache}
    if for_json:
        places = {mark: json.dumps(path)[1:-1] for mark, path in places.items()}
    return re.sub("|".join(places), lambda match: places[match[0]], text)


def per_split_flags(splits: dict[str, list[Part]], unweighted: str = "") -> dict[str, list[str]]:
    flags = {}
    for split in SPLITS:
        if parts := splits.get(split):
            weights = (
                [part.weight for part in parts] if len(parts) > 1 and split != unweighted else None
            )
            blend = Blend([f"{DATA}/{part.prefix}" for part in parts], weights)
            flags[f"--{split}-data-path"] = blend.words()
    return flags


class Manifest(Record, kw_only=True):
    name: str
    data: list[File]  # under data/
    data_digest: str
    cache_digest: str
    trainers: dict[str, Training]
    default_flags: dict[str, list[str]] = {}  # where the data is, when there is no trainer
    data_mode: str = "copy"

    @property
    def digest(self) -> str:
        return digest(self.data_digest, self.cache_digest, self.data_mode, self.name)

    def pick(self, name: str | None) -> Training | None:
        if name is not None and name not in self.trainers:
            known = suggest(name, self.trainers) if self.trainers else "It has none."
            raise UsageError(f"the bundle has no trainer {name!r}. {known}")
        if name is None and len(self.trainers) > 1:
            raise UsageError(
                f"the bundle has trainers {', '.join(self.trainers)}. Pick one with --for."
            )
        return self.trainers[name] if name else next(iter(self.trainers.values()), None)


def data_digest(files: list[File]) -> str:
    return digest(sorted((file.path, file.checksum) for file in files))


def _stays_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and not path.startswith("/") and ".." not in parts and "\0" not in path


def read_manifest(bundle: Path) -> Manifest:
    if not (bundle / MANIFEST).is_file():
        raise UsageError(
            f"{bundle} is not a bundle: it has no {MANIFEST}. Give results/NAME/bundle, which the "
            "`prepare` target makes."
        )
    manifest = read_record(bundle / MANIFEST, Manifest)
    files, paths = list(manifest.data), []
    for training in manifest.trainers.values():
        paths += [*training.beside, *training.beside.values()]
        for entry in training.caches:
            files += entry.arrays.values()
            paths += [*entry.arrays, entry.description_name or "none"]
    digests = [manifest.data_digest, *(file.checksum for file in files)]
    unsafe = [path for path in [*paths, *(file.path for file in files)] if not _stays_inside(path)]
    unsafe += [value for value in digests if not re.fullmatch(r"[0-9a-f]{16,32}", value)]
    if unsafe:
        raise TokenmillError(
            f"{bundle / MANIFEST}: {unsafe[0]!r} would lead outside the staged copy. The manifest "
            "was altered; build the bundle again."
        )
    listed = {file.path for file in manifest.data}
    beside = [
        prefix for training in manifest.trainers.values() for prefix in training.beside.values()
    ]
    # Other data under a known digest would change a staged copy in place.
    if manifest.data_digest != data_digest(manifest.data) or not listed.issuperset(
        prefix + end for prefix in beside for end in (".bin", ".idx")
    ):
        raise TokenmillError(
            f"{bundle / MANIFEST} does not agree with its own list of files. It was altered; "
            "build the bundle again."
        )
    return manifest
