"""order.json: the phases of a run, and the segments that hold its rows in training order.

A row is one sample's inputs and its last label. Rows are numbered as they are stored. Samples are
numbered as they are served, which is the same but for the ranges that `drop` leaves out.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from tokenmill.base.errors import UsageError
from tokenmill.base.files import Record, read_record
from tokenmill.base.process import allow_open_files
from tokenmill.bundle.manifest import File
from tokenmill.formats.receipt import MASK

ORDER = "order.json"
NEAR_SETTING = "origins/near.json"
# Beside a segment: each row's source, its tokens of padding, and its group if any source has some.
ROWS = ".rows.npy"
FILES_PER_SEGMENT, OTHER_FILES = 6, 124  # Megatron maps each segment's data and index arrays.


class GroupShare(Struct):
    tokens: int
    share: float  # Of the phase.
    epochs: float


class Groups(Struct):
    key: str  # A digest of what defines them.
    names: list[str]


class Phase(Struct):
    name: str
    start: int  # These two count rows.
    stop: int
    length: int
    packing: str
    mix: dict[str, float]
    epochs: dict[str, float] = {}  # How often each source has been read when the phase ends.
    padding: float = 0.0  # The share of its labels that are padding.
    # If the config's mix names groups, these are its keys and their shares. `mix` is by source.
    patterns: dict[str, float] | UnsetType = UNSET
    groups: dict[str, GroupShare] | UnsetType = UNSET


class Segment(Struct):
    prefix: str
    start: int
    stop: int  # A segment that was kept from an earlier bundle may hold rows past this one.
    length: int
    sources: list[str]
    checksum: str = ""  # Of its .bin.
    # These lie under the bundle's origins/, which nodes do not stage. See bundle/origins.py.
    pieces: File | None = None
    catalogs: dict[str, File] = {}
    has_mask: bool | UnsetType = UNSET
    # For each source that has groups, their key in the order's `groups`.
    groups: dict[str, str] | UnsetType = UNSET

    @property
    def endings(self) -> tuple[str, ...]:
        return ".bin", ".idx", ROWS, *([MASK] if self.has_mask else [])


class Run(NamedTuple):
    """Samples that are neighbouring rows of one segment."""

    sample: int
    segment: int
    row: int  # It counts from the segment's start.
    rows: int


class Order(Record, kw_only=True):
    phases: list[Phase]
    segments: list[Segment]
    drop: list[tuple[int, int]] = []  # Ranges of rows. They are sorted, and do not touch.
    tokenizer: str = ""  # A digest of it.
    bos: int | None = None
    eos: int | None = None
    held_out: list[File] = []  # The hashes of its valid and test texts, under origins/.
    groups: dict[str, Groups] | UnsetType = UNSET

    def groups_in(self, segment: Segment, source: str) -> Groups | None:
        key = (segment.groups or {}).get(source)
        return self.groups[key] if key and self.groups else None

    @property
    def samples(self) -> int:
        return self.sample_of(self.phases[-1].stop)

    def sample_of(self, row: int) -> int:
        """How many samples are served before this row."""
        return row - sum(min(row, stop) - start for start, stop in self.drop if start < row)

    def rows_for(self, samples: int) -> int:
        """How many rows it takes to serve the first `samples`."""
        for start, stop in self.drop:
            if start < samples:
                samples += stop - start
        return samples

    def samples_in(self, rows: Phase | Segment) -> range:
        return range(self.sample_of(rows.start), self.sample_of(rows.stop))

    def runs(self) -> Iterator[Run]:
        sample, drops = 0, iter(self.drop)
        end = (self.phases[-1].stop,) * 2
        start, stop = next(drops, end)
        for number, segment in enumerate(self.segments):
            row = segment.start
            while row < segment.stop:
                if row < start:
                    rows = min(start, segment.stop) - row
                    yield Run(sample, number, row - segment.start, rows)
                    sample, row = sample + rows, row + rows
                elif stop <= segment.stop:
                    row, (start, stop) = stop, next(drops, end)
                else:
                    break

    @property
    def open_files(self) -> int:
        """How many files a process that reads all segments may have open."""
        return FILES_PER_SEGMENT * len(self.segments) + OTHER_FILES


class Divergence(Record, kw_only=True):
    """The last time that a run's order changed samples which a checkpoint may have read."""

    before: str  # The name of the bundle that has them as they were.
    sample: int


class NearSetting(Record, kw_only=True):
    """The lowest `dedup.similarity` so far. A run that continues guards its holdouts by it."""

    similarity: float


def find_order(data: Path) -> Order | None:
    if not (data / ORDER).is_file():
        return None
    allow_open_files((order := read_record(data / ORDER, Order)).open_files)
    return order


def require_order(data: Path, remedy: str) -> Order:
    if (order := find_order(data)) is None:
        raise UsageError(f"{data} was made without `order`, so it has no rows. {remedy}")
    return order
