"""The plan: all that the head decided about a run, frozen into one file that its jobs read."""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Literal, TypeVar

from msgspec import Struct, field, structs

from tokenmill.base.files import Record, Stored, find_record, read_record
from tokenmill.bundle.manifest import File, Part, TrainerFlags
from tokenmill.bundle.order import Order
from tokenmill.config.model import Config
from tokenmill.plan.paths import Paths
from tokenmill.readers.model import Piece, ReadOptions
from tokenmill.sources.estimates import text_bytes
from tokenmill.sources.model import InputFile
from tokenmill.tokenizer.vocabulary import SpecialIds
from tokenmill.trainers.interface import Configured


class Step(Record, kw_only=True):
    """What every step's record holds, from which a survey tells whether the step is current."""

    format: int = 2
    settings: str = ""  # The plan's key for this step.
    made_from: str = ""  # A digest of the results of the steps that it read.
    result: str = ""  # A digest of this record, without its files' times.
    content: str = ""  # A digest of just what decides its files' bytes, so that they can be reused.
    files: list[Stored] = []  # On disk, their paths are relative to the results folder.
    notices: list[str] = []

    def file(self, ending: str) -> Stored:
        """The file whose name ends so."""
        return next(file for file in self.files if file.path.endswith(ending))


S = TypeVar("S", bound=Step)


class PlannedShard(Struct, omit_defaults=True):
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

    @property
    def text_bytes(self) -> float:
        """An estimate, from the files' sizes."""
        if len(self.files) == 1:
            return text_bytes(self.files[0], self.size)
        return sum(map(text_bytes, self.files))


class Attribute(Struct, frozen=True):
    """Something that is measured once for each of a source's documents."""

    kind: Literal["field", "quality", "signature", "language", "function"]
    name: str  # A field's name, or MODULE:FUNCTION.
    key: str  # It names the files, and changes whenever their values would.


class Edit(Struct, frozen=True):
    name: str  # A built-in edit's, or MODULE:FUNCTION.
    key: str  # It changes whenever the edit's results would.


class ChatPlan(Struct):
    template: str
    variables: dict[str, str]  # The names of the special tokens, such as `eos_token`.
    masks: bool  # Whether only the answers are scored.


class Composition(Struct, omit_defaults=True):
    """What is done to a source's records between the reader and the tokenizer."""

    edits: list[Edit] = []
    fields: tuple[str, ...] = ()  # Those that the user's edits see.
    chat: ChatPlan | None = None
    has_markers: bool = False  # Whether special tokens in its texts, or its template's, become ids.


class SourcePlan(Struct):
    options: ReadOptions
    shards: list[str]
    parts: int
    files: int
    files_available: int
    skipped: list[str] = []
    revision: str | None = None
    root: str | None = None  # The folder that its files' names are relative to.
    attributes: list[Attribute] = []
    composition: Composition = field(default_factory=Composition)
    twins: list[str] = []  # The sources that read some file just as it does, itself among them.


class TokenizerPlan(Struct):
    folder: str  # It holds a copy of the user's tokenizer, or will hold the trained one.
    main: str
    digest: str | None  # This is None for a tokenizer that tokenmill trains.
    special: SpecialIds | None = None  # So is this.
    extra: dict[str, int] = {}  # Special tokens that the folder's settings add.

    @property
    def path(self) -> Path:
        return Path(self.folder, self.main)

    @property
    def name(self) -> str:
        """Tells tokenizers apart, wherever the results folder is."""
        return os.path.basename(self.folder)


class Continued(Struct):
    """What a run keeps of the bundle that it continues from."""

    bundle: str
    rows: int
    splits: dict[str, list[Part]]  # Its valid and test parts, by the prefixes that they have there.
    files: dict[str, File]  # Of those parts and of the kept segments, by their paths in its data/.
    # Texts that are at least this similar to one that it holds out are not trained on.
    similarity: float | None = None


class BlockList(Struct):
    """A file of `sample.block`. Its entries never enter the plan."""

    field: str
    path: str
    stamp: str


class Plan(Record, kw_only=True, dict=True):
    format: int = 2
    config: Config
    paths: Paths
    tokenizer: TokenizerPlan
    sources: dict[str, SourcePlan]
    shards: dict[str, PlannedShard]
    batches: dict[str, list[str]]  # The shards that each scanning job reads.
    annotated: dict[str, list[str]] = {}  # Likewise for each annotating job.
    downloads: dict[str, str] = {}  # For each download, a shard that has its files.
    trainers: dict[str, TrainerFlags]
    evaluation_files: list[InputFile]
    block_lists: list[BlockList] = []
    order: Order | None = None  # Only the segments that are kept have their checksums yet.
    continued: Continued | None = None
    steps: dict[str, str] = {}  # Each step's key, which is a digest of its version and settings.
    forced: set[str] = set()  # The steps that must be redone, whatever work they could reuse.
    # The jobs of this start that do several steps, each with its steps. See steps/sharing.py.
    shared: dict[str, list[str]] = {}
    threads: dict[str, int] = {}  # Of the jobs that do steps of several kinds.
    is_slice: bool = False  # If set, it lists only the shards of one job. See steps/slices.py.
    notices: list[str] = []
    # The flags that chose and set up the executor, for the commands that `status` offers.
    profile_flags: list[str] = []

    def configured_trainers(self) -> list[Configured]:
        settings, held = self.config.trainers, self.config.sample.holdout.splits
        return [
            Configured(name, settings[name], flags, held) for name, flags in self.trainers.items()
        ]

    @property
    def least_similarity(self) -> float | None:
        """The lowest threshold for near-duplicates that the run, or its past, has had."""
        if self.continued:
            return self.continued.similarity
        return self.config.sample.near.similarity if self.config.sample.near else None

    @cached_property
    def _by_kind(self) -> dict[str, list[str]]:
        kinds: dict[str, list[str]] = {}
        for step in self.steps:
            kinds.setdefault(step.partition("/")[0], []).append(step)
        return kinds

    def named(self, kind: str) -> list[str]:
        """The steps of one kind."""
        return self._by_kind.get(kind, [])

    def _located(self, record: S) -> S:
        record.files = [self.paths.as_found(file, record.format) for file in record.files]
        return record

    def read(self, step: str, kind: type[S]) -> S:
        return self._located(read_record(self.paths.marker(step), kind))

    def read_all(self, kind_name: str, kind: type[S]) -> Iterator[S]:
        return (self.read(step, kind) for step in self.named(kind_name))

    def find_at(self, path: Path, kind: type[S]) -> S | None:
        found = find_record(path, kind)
        return found and self._located(found)

    def find(self, step: str, kind: type[S]) -> S | None:
        """The step's record, if it is there and was made with this plan's settings."""
        found = self.find_at(self.paths.marker(step), kind)
        return found if found and found.settings == self.steps.get(step) else None

    def files_of(self, download: str) -> list[InputFile]:
        return [file for file in self.shards[self.downloads[download]].files if file.url]


def last_plan(paths: Paths) -> Plan | None:
    """The plan of a run's last start, with its paths under the results folder as it is now."""
    if not paths.last_plan.exists():
        return None
    plan = read_record(paths.last_plan, Plan)
    folder = paths.tokenizers / plan.tokenizer.name
    tokenizer = structs.replace(plan.tokenizer, folder=str(folder))
    return structs.replace(plan, paths=paths, tokenizer=tokenizer)
