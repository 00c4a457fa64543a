"""What the rest of tokenmill may ask of a trainer. No other package looks at a trainer's kind.

Snakemake loads the backends in every job, so they import numpy only inside the methods that build.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.base.errors import UsageError, require, suggest
from tokenmill.base.files import Record, Stored
from tokenmill.bundle.manifest import File, Manifest, Prepared, TrainerFlags, to_words
from tokenmill.bundle.order import Order
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.trainers import BACKENDS
from tokenmill.trainers.settings import TrainerSettings


@dataclass(frozen=True)
class DataSettings:
    """The settings outside `trainers` that a trainer must agree with."""

    unit: str
    holdouts: frozenset[str]  # The splits that are held out.
    auto_budget: bool
    has_weights: bool
    has_order: bool

    def require_unit(self, kind: str, unit: str) -> None:
        require(
            self.unit == unit,
            f"{kind} needs `tokenizer.unit: {unit}`. Set it, or prepare it in another run.",
        )


@dataclass(frozen=True)
class Demand:
    """What a trainer will read."""

    # The training tokens that each source must have, for these shares of the sources.
    tokens_for: Callable[[dict[str, float]], list[int]]
    tokens_read: int | None = None  # None for a trainer that never repeats data to fill a run.
    length: int | None = None  # The tokens in each of its samples.
    reads_weights: bool = True  # If not, the sources' sizes on disk are the mix.
    conversion: str | None = None  # The folder of the copy that `convert` writes for it.
    conversion_settings: object = None  # The settings that this copy depends on.
    builds_index: bool = False  # Whether `build` is enough work for a job of its own.
    # The memory that `build` needs, if it goes through this many sequences and tokens at once.
    index_bytes: Callable[[float, float], float] = lambda sequences, tokens: 0


@dataclass(frozen=True)
class Configured:
    """One entry under `trainers`, with the flags that its backend read from the settings."""

    name: str
    settings: TrainerSettings
    flags: TrainerFlags
    holdouts: frozenset[str]  # The splits that are held out.

    @property
    def backend(self) -> "TrainerBackend":
        return backend_of(self.flags.kind)

    @property
    def demand(self) -> Demand:
        return self.backend.demand(self)


class Built(Record, kw_only=True):
    """A trainer's finished caches, and the files that hold their arrays."""

    training: Prepared
    files: list[Stored] = []


@dataclass(frozen=True)
class ResumeOptions:
    """What the user has told `exec` about the training's checkpoints."""

    checkpoints: str | None = None
    consumed_samples: int | None = None
    accept_new_data: bool = False


@dataclass(frozen=True)
class Request:
    """A command that `exec` is asked to start."""

    argv: list[str]
    bundle: Path
    manifest: Manifest
    options: ResumeOptions
    gets_flags: bool  # It is false if the command finds the data by itself.
    in_container: bool


@dataclass(frozen=True)
class Admission:
    """A request that may go ahead."""

    commanded: Prepared | None  # The bundle's trainer, with the command's own flags.
    checkpoints: Path | None = None  # The folder that it saves to, if that can be seen.
    record: Callable[[], None] = lambda: None  # To be called just before the command starts.
    samples: int = 0  # Those that the checkpoint which it resumes has consumed.


class Span(NamedTuple):
    """The tokens that a sample takes from one document of a prefix."""

    prefix: str
    document: int
    start: int
    stop: int | None


class TrainerBackend(ABC):
    @abstractmethod
    def validate(self, settings: TrainerSettings, data: DataSettings) -> TrainerFlags:
        """Refuse settings that cannot work, and return the flags that the plan will store."""

    @abstractmethod
    def demand(self, trainer: Configured) -> Demand: ...

    @abstractmethod
    def prepare(
        self, trainer: Configured, data: MixedSet, conversion: Conversion | None
    ) -> Prepared:
        """The flags that lead the trainer to its data, with placeholders for a node's folders."""

    @abstractmethod
    def command(self, argv: list[str], flags: list[str]) -> list[str]:
        """The user's command, with the staged data's `flags` in place of its own."""

    def words(self, prepared: Prepared, flags: dict[str, list[str]]) -> list[str]:
        """The staged data's `flags`, spelled as the trainer's parser wants them."""
        return to_words(flags)

    def admit(self, prepared: Prepared | None, request: Request) -> Admission:
        """Refuse a command that would train on the wrong data. Nothing is staged yet."""
        return Admission(prepared)

    def combine(self, several: list[Prepared]) -> Prepared:
        """One set of flags for a run that reads the data of several trainers of this kind."""
        raise UsageError(
            f"{several[0].trainer.kind} reads one trainer's data. Give --for one name."
        )

    def review(self, trainer: Configured, tokenizer: DataTokenizer | None) -> list[str]:
        """Refuse a trainer that disagrees with the data's tokenizer, and return any notices.

        `tokenizer` is None while it is still to be trained.
        """
        return []

    def follow(self, trainer: Configured, order: Order) -> list[str]:
        """Refuse a trainer that would not read the order as it stands, and return any notices."""
        raise UsageError(
            f"{trainer.flags.kind} cannot follow an `order`. Prepare it in another run."
        )

    def describe(self, trainer: Configured, tokenizer: DataTokenizer | None) -> str | None:
        """A paragraph for `tokenmill plan`."""
        return None

    def extra_bytes(self, trainer: Configured, tokens: float, width: int) -> tuple[float, float]:
        """Estimated sizes of its conversion and its caches, for ids of `width` bytes."""
        return 0, 0

    def convert(self, trainer: Configured, data: MixedSet, folder: Path) -> Conversion:
        """Write the sample in the trainer's own format, if its demand names a conversion."""
        raise NotImplementedError

    def build(self, prepared: Prepared, data: Path, folder: Path) -> Built:
        """Build the caches for the data in `data`. Their arrays go into `folder`/caches."""
        return Built(training=prepared)

    def cache_files(
        self, prepared: Prepared, data: str, cache: str
    ) -> Iterator[tuple[str, File | bytes]]:
        """The name and content of each cache file, for a node that has these two folders."""
        return iter(())

    def adapt(self, prepared: Prepared, commanded: Prepared, data: Path) -> Prepared | None:
        """What to build if the bundle's caches do not serve the command, or else None."""
        return None

    def iterations_in(self, flags: TrainerFlags, samples: range) -> range:
        """The iterations, counted from 1, that read any of these samples."""
        raise _cannot_trace()

    def samples_of(self, prepared: Prepared, iteration: int) -> range:
        raise _cannot_trace()

    def spans(self, prepared: Prepared, bundle: Path, split: str, sample: int) -> list[Span]:
        raise _cannot_trace()

    def readers(
        self, prepared: Prepared, bundle: Path, prefix: str, documents: Any
    ) -> list[list[int]]:
        """For each of a prefix's documents, the training samples that have any of it."""
        raise _cannot_trace()


def _cannot_trace() -> UsageError:
    return UsageError("trace follows a Megatron trainer's caches. Pick such a trainer with --for.")


def backend_of(kind: str) -> TrainerBackend:
    if kind not in BACKENDS:
        raise UsageError(f"the kind {kind!r} is not a choice. {suggest(kind, BACKENDS)}")
    backend: TrainerBackend = import_module(f"tokenmill.trainers.{BACKENDS[kind]}").BACKEND
    return backend
