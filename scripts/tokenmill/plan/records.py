"""The records through which stages meet. Each job after tokenizing leaves one."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenmill.bundle.manifest import Part, Training
from tokenmill.files import Record, Stored, find_record, write_json
from tokenmill.locks import exclusive, lock_beside

# What becomes of a document, one byte each in a run's fates.npy.
SPLIT_FATES = ("train", "valid", "test", "retrieval")
FATES = (*SPLIT_FATES, "too_short", "too_long", "duplicate", "contaminated", "over_budget")


class Step(Record, kw_only=True):
    settings: str = ""  # the plan's key for this step; the head discards a record with another
    content: str = ""  # a digest of what the step was made from, so that it can be reused
    files: list[Stored] = []
    notices: list[str] = []

    def intact(self) -> bool:
        return all(file.untouched() for file in self.files)


class Tally(msgspec.Struct):
    documents: int = 0
    tokens: int = 0


class CheckedShard(msgspec.Struct):
    path: str
    problem: str | None = None
    checksum: str = ""
    sidecar_checksum: str = ""
    documents: int = 0
    tokens: int = 0
    chunks: int = 0
    lengths: list[int] = []  # documents by the bit length of their length
    chunks_by_length: list[int] = []
    bases: list[int] = []  # for each input, the lines or rows of its file that precede it


class Scan(Step, kw_only=True):
    shards: list[CheckedShard]


class Example(msgspec.Struct):
    file: str
    unit: str
    line: int
    reason: str
    cause: str = ""


class CheckedSource(msgspec.Struct):
    shards: list[CheckedShard]
    records: int = 0
    documents: int = 0
    tokens: int = 0
    chunks: int = 0
    text_bytes: int = 0
    repaired: int = 0
    dropped: dict[str, int] = {}
    engines: list[str] = []
    examples: list[Example] = []


class Checked(Step, kw_only=True):
    vocab_size: int
    sources: dict[str, CheckedSource]


class SelectedSource(msgspec.Struct):
    first: int  # its first document's place in fates.npy
    fates: dict[str, Tally]
    share: float = 0.0
    wanted_tokens: int | None = None
    epochs: float = 1.0


class Selection(Step, kw_only=True):
    budget: int | None
    sources: dict[str, SelectedSource]


class Exported(Step, kw_only=True):
    """One run of a source's documents, as a prefix for each split that has any."""

    source: str
    start: int
    stop: int
    prefixes: dict[str, str]
    tallies: dict[str, Tally]


class Converted(Step, kw_only=True):
    """The sample in another trainer's format."""

    folder: str
    ledger: dict[str, dict[str, int]] = {}
    parts: dict[str, Part] = {}  # for the joined prefix: where each split lies in it


class Indexes(Step, kw_only=True):
    training: Training


class Bundled(Step, kw_only=True):
    folder: str


class Fetched(Record, kw_only=True):
    """What a downloaded file, or the part of it that is there, is a copy of."""

    version: str
    size: int | None = None  # None until it is whole
    validator: str | None = None


def fetched_path(file: Path) -> Path:
    return file.with_name(f".{file.name}.fetched")


def suspect_path(file: Path) -> Path:
    """Exists when a file without a checksum could not be read, so its server is asked again."""
    return file.with_name(f".{file.name}.suspect")


def is_fetched(file: Path, version: str) -> bool:
    record = find_record(fetched_path(file), Fetched)
    size = file.stat().st_size if file.exists() else -1
    return record is not None and (record.version, record.size) == (version, size)


class NodeResult(Record, kw_only=True):
    node: str
    time: str
    error: str | None = None
    bundle: str = ""
    data: str = ""
    copied: int = 0
    flags: dict[str, list[str]] = {}


S = TypeVar("S", bound=Step)


def kept_record(marker: Path) -> Path:
    return marker.with_name(f".{marker.name}")


def run_step(marker: Path, settings: str, content: str, kind: type[S], build: Callable[[], S]) -> S:
    """Build a step, unless what it last built came from the same content and is untouched."""
    with exclusive(lock_beside(marker), "a job that is doing the same step"):
        step = find_record(kept_record(marker), kind)
        if step is None or step.content != content or not step.intact():
            kept_record(marker).unlink(missing_ok=True)
            step = build()
        step.settings, step.content = settings, content
        write_json(kept_record(marker), step)
        write_json(marker, step)
    return step
