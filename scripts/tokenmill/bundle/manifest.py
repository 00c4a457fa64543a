"""A bundle's manifest lists its files, and holds each trainer's flags and cache descriptions.

Megatron hashes the data's path into its cache names, and that path differs between nodes. So the
manifest has placeholders for it, which `stage` fills in.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import msgspec

from tokenmill.base.errors import TokenmillError, UsageError, suggest
from tokenmill.base.files import Record, digest, read_record
from tokenmill.formats.receipt import MASK

# Placeholders for a node's own folders, in flags and descriptions.
DATA = "<tokenmill:data>"
CACHE = "<tokenmill:cache>"
SPLITS = ("train", "valid", "test")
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
    start: int = 0  # The number of its first document, when several splits share the prefix.
    by_sequence: bool = False  # If set, `start` and `documents` count sequences, as GPT does.
    has_mask: bool | msgspec.UnsetType = msgspec.UNSET

    @property
    def endings(self) -> tuple[str, ...]:
        return ".bin", ".idx", *([MASK] if self.has_mask else [])


class Contents(Record):
    splits: dict[str, list[Part]]


class CacheFiles(msgspec.Struct, frozen=True):
    split: str
    phase: int
    # This is empty for a blend, whose parts are the other caches of its split and phase.
    prefix: str
    # Keyed by the trainer's file name, in which {hash} stands for the description's hash.
    arrays: dict[str, File]
    description: str | None
    description_name: str | None


class TrainerFlags(msgspec.Struct, frozen=True):
    """A trainer, and the flags of its command line that decide what it reads."""

    kind: str
    version: str | None = None
    flags: dict[str, list[str]] = {}
    pasted: str | None = None  # A cache description that the user copied from a fork, as JSON.

    @property
    def reads_in_order(self) -> bool:
        """Megatron's other loaders shuffle again on each rank, so no iteration can be traced."""
        return self.flags.get("--dataloader-type", ["single"]) == ["single"]


class Prepared(msgspec.Struct, frozen=True):
    """All that one trainer needs besides the data."""

    trainer: TrainerFlags
    data_flags: dict[str, list[str]]
    # These lead to the staged tokenizer, for a trainer that names none itself.
    tokenizer_flags: dict[str, list[str]] = {}
    caches: list[CacheFiles] = []
    # The old BERTs keep their maps beside the data, so these prefixes are also put in the cache
    # folder, under these names.
    beside: dict[str, str] = {}

    def data_prefix(self, typed: str) -> str:
        """Where under the data folder a prefix in the flags is."""
        return self.beside.get(typed.removeprefix(f"{CACHE}/"), typed.removeprefix(f"{DATA}/"))


def fill(text: str, data: str, cache: str, for_json: bool = False) -> str:
    places = {DATA: data, CACHE: cache}
    if for_json:
        places = {mark: json.dumps(path)[1:-1] for mark, path in places.items()}
    return re.sub("|".join(places), lambda match: places[match[0]], text)


def to_words(flags: dict[str, list[str]]) -> list[str]:
    return [word for name, values in flags.items() for word in (name, *values)]


class Manifest(Record, kw_only=True):
    format: int = 3  # It is written as 2 if it has no masks, and as 1 if it has no order either.
    name: str
    data: list[File]  # Their paths are relative to data/.
    data_digest: str
    cache_digest: str
    trainers: dict[str, Prepared]
    # These say where the data is, for a bundle that has no trainer.
    default_flags: dict[str, list[str]] = {}
    data_mode: str = "copy"
    # Without an order, the sources that may be read more than once, and how often.
    max_epochs: dict[str, float] | msgspec.UnsetType = msgspec.UNSET
    max_size: int | msgspec.UnsetType = msgspec.UNSET  # The most that a node holds of it.

    @property
    def digest(self) -> str:
        limits = filter(None, [self.max_epochs, self.max_size])
        return digest(self.data_digest, self.cache_digest, self.data_mode, self.name, *limits)

    def pick(self, name: str | None) -> Prepared | None:
        if name is not None and name not in self.trainers:
            known = suggest(name, self.trainers) if self.trainers else "It has none."
            raise UsageError(f"the bundle has no trainer {name!r}. {known}")
        if name is None and len(self.trainers) > 1:
            raise UsageError(
                f"the bundle has trainers {', '.join(self.trainers)}. Pick one with --for."
            )
        return self.trainers[name] if name else next(iter(self.trainers.values()), None)


def data_folder(bundle: Path) -> Path:
    """`bundle` may also be a staged copy, which is the data folder itself."""
    for folder in bundle / "data", bundle:
        if (folder / CONTENTS).is_file():
            return folder.resolve()
    raise UsageError(f"{bundle} is not a bundle or a staged copy. Give results/NAME/bundle.")


def is_as_bundled(bundle: Path, path: Path, file: File) -> bool:
    """Whether nothing has written to a file since the bundle's manifest, which is written last."""
    if not path.is_file():
        return False
    status = path.stat()
    if status.st_size != file.size:
        return False
    return status.st_mtime_ns <= (bundle / MANIFEST).stat().st_mtime_ns


def data_digest(files: list[File]) -> str:
    return digest(sorted((file.path, file.checksum) for file in files))


def _stays_inside(path: str) -> bool:
    parts = PurePosixPath(path).parts
    return bool(parts) and not path.startswith("/") and ".." not in parts and "\0" not in path


def _missing_from(manifest: Manifest) -> Iterator[str]:
    """The files, folders and prefixes that the manifest's flags name, but that it does not list."""
    files = {file.path for file in manifest.data}
    known = files | {str(folder) for path in files for folder in PurePosixPath(path).parents}
    known |= {path[:-4] for path in files if path.endswith(".idx") and f"{path[:-4]}.bin" in files}
    plain = Prepared(TrainerFlags(""), manifest.default_flags)
    for prepared in plain, *manifest.trainers.values():
        words = to_words(prepared.data_flags) + to_words(prepared.tokenizer_flags)
        for word in [*words, *(cache.prefix for cache in prepared.caches)]:
            is_path = word.startswith((f"{DATA}/", f"{CACHE}/"))
            if is_path and prepared.data_prefix(word) not in known:
                yield word.partition("/")[2]


def read_manifest(bundle: Path) -> Manifest:
    if not (bundle / MANIFEST).is_file():
        raise UsageError(
            f"{bundle} is not a bundle: it has no {MANIFEST}. Give results/NAME/bundle, which the "
            "`prepare` target makes."
        )
    manifest = read_record(bundle / MANIFEST, Manifest)
    files, paths, beside = list(manifest.data), [], set[str]()
    for prepared in manifest.trainers.values():
        beside |= {prefix + end for prefix in prepared.beside.values() for end in (".bin", ".idx")}
        paths += [*prepared.beside, *prepared.beside.values()]
        for entry in prepared.caches:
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
    # Other data under a known digest would change a staged copy in place.
    if manifest.data_digest != data_digest(manifest.data) or not beside <= listed:
        raise TokenmillError(
            f"{bundle / MANIFEST} does not agree with its own list of files. It was altered; "
            "build the bundle again."
        )
    if missing := next(_missing_from(manifest), None):
        raise TokenmillError(
            f"{bundle / MANIFEST}: its flags name {missing}, which is not among its files. It was "
            "altered; build the bundle again."
        )
    return manifest
