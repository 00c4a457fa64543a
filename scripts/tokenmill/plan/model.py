"""The frozen plan that jobs read, and every path of a run."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from tokenmill.config.model import Config
from tokenmill.files import Record, find_record, read_record
from tokenmill.plan.records import Step
from tokenmill.readers.model import Piece, ReadOptions
from tokenmill.trainers.megatron.flags import Trainer

S = TypeVar("S", bound=Step)
# The families of steps after tokenizing, in order.
STAGES = {
    "check": ("scan", "check"),
    "sample": ("overlap", "select", "export", "convert"),
    "index": ("index", "bundle"),
}


class InputFile(Struct, omit_defaults=True):
    name: str  # relative to its source, wherever that is; sampling ranks documents by it
    path: str
    size: int | None
    stamp: str  # size and mtime, or a remote file's pinned version
    url: str | None = None
    checksum: str | None = None


class Shard(Struct, omit_defaults=True):
    source: str
    files: list[InputFile]
    stamp: str
    start: int = 0
    stop: int | None = None
    download: str | None = None

    @property
    def size(self) -> int:
        return (self.stop or sum(file.size or 0 for file in self.files)) - self.start

    @property
    def pieces(self) -> list[Piece]:
        return [Piece(file.path, self.start, self.stop) for file in self.files]


class SourcePlan(Struct):
    options: ReadOptions
    shards: list[str]
    parts: int
    files: int
    files_available: int
    skipped: list[str] = []
    revision: str | None = None


class TokenizerPlan(Struct):
    folder: str  # a frozen copy, or where the trained model goes
    main: str
    digest: str | None  # None for a trained one
    flags: dict[str, list[str]]  # how a trainer would name the staged copy

    @property
    def path(self) -> Path:
        return Path(self.folder, self.main)


class Paths(Struct):
    name: str
    results: str
    logs: str

    @property
    def run(self) -> Path:
        return Path(self.results, self.name)

    @property
    def shards(self) -> Path:
        """Runs in one folder share shards. No run's name can start with an underscore."""
        return Path(self.results, "_shards")

    @property
    def tokenizers(self) -> Path:
        return Path(self.results, "_tokenizers")

    @property
    def head_lock(self) -> Path:
        return Path(self.results, ".lock")

    @property
    def last_plan(self) -> Path:
        return self.run / "plan.json"

    @property
    def sample(self) -> Path:
        return self.run / "sample"

    @property
    def fates(self) -> Path:
        return self.sample / "fates.npy"

    @property
    def bundle(self) -> Path:
        return self.run / "bundle"

    @property
    def bundles(self) -> Path:
        return self.run / "bundles"

    @property
    def summary(self) -> Path:
        return self.run / "summary.json"

    @property
    def report(self) -> Path:
        return self.run / "report.html"

    @property
    def outcome(self) -> Path:
        """The text that the head prints last."""
        return self.run / "outcome.txt"

    def shard(self, shard: str) -> Path:
        return self.shards / f"{shard}.npy"

    def shard_log(self, shard: str) -> Path:
        return Path(self.logs, "tokenize", f"{shard}.log")

    def marker(self, step: str) -> Path:
        return self.run / "steps" / f"{step}.json"

    def log(self, step: str) -> Path:
        return Path(self.logs, self.name, f"{step}.log")

    def node_result(self, node: str) -> Path:
        return self.run / "nodes" / f"{node}.json"


class Plan(Record, kw_only=True):
    config: Config
    paths: Paths
    tokenizer: TokenizerPlan
    sources: dict[str, SourcePlan]
    shards: dict[str, Shard]
    batches: dict[str, list[str]]  # shards that one job checks
    trainers: dict[str, Trainer]  # the Megatron ones
    evaluation_files: list[InputFile]
    steps: dict[str, str] = {}  # each step's key: a digest of the settings that it depends on
    notices: list[str] = []
    profile_flags: list[str] = []  # as the run was started, for the commands that `status` suggests

    def named(self, family: str) -> list[str]:
        return [step for step in self.steps if step.partition("/")[0] == family]

    def read(self, step: str, kind: type[S]) -> S:
        return read_record(self.paths.marker(step), kind)

    def read_all(self, family: str, kind: type[S]) -> Iterator[S]:
        return (self.read(step, kind) for step in self.named(family))

    def find(self, step: str, kind: type[S]) -> S | None:
        """The step's record, if it is there and was made with this plan's settings."""
        found = find_record(self.paths.marker(step), kind)
        return found if found and found.settings == self.steps.get(step) else None

    def downloads(self, download: str) -> list[InputFile]:
        shard = next(shard for shard in self.shards.values() if shard.download == download)
        return [file for file in shard.files if file.url]
