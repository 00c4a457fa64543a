"""The records through which steps meet. A job returns one, and the next jobs read it."""

import msgspec

from tokenmill.base.files import Record
from tokenmill.bundle.manifest import Part, Prepared
from tokenmill.bundle.order import Order
from tokenmill.bundle.training_set import Conversion
from tokenmill.plan.model import Step


class Doubt(Record, kw_only=True):
    """Why a later step found that a record, which looks current, no longer holds."""

    cause: str


class Tally(msgspec.Struct):
    documents: int = 0
    tokens: int = 0


class CheckedShard(msgspec.Struct):
    path: str  # In a record, only its last three parts count: see Paths.checked_shard.
    problem: str | None = None
    checksum: str = ""
    sidecar_checksum: str = ""
    documents: int = 0
    tokens: int = 0
    chunks: int = 0
    lengths: list[int] = []  # A histogram: entry N counts the documents whose length has N bits.
    chunks_by_length: list[int] = []
    # For each input, the number of its file's lines or rows that earlier shards hold.
    bases: list[int] = []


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
    edited: dict[str, int] = {}
    dropped: dict[str, int] = {}
    engines: list[str] = []
    examples: list[Example] = []


class Checked(Step, kw_only=True):
    vocab_size: int
    sources: dict[str, CheckedSource]


class FoundFields(msgspec.Struct):
    documents: dict[str, int] = {}  # For each column, the documents that have a value in it.
    keys_seen: list[str] = []


class Annotated(Step, kw_only=True):
    sources: dict[str, FoundFields]


class Witness(msgspec.Struct):
    """A document that lies close to a threshold."""

    shard: str
    document: int
    value: str
    distance: float


class Effect(msgspec.Struct):
    """What one threshold of a filter, or one entry of `keep`, did to a source."""

    fate: str
    setting: str
    limits: list[float]
    failed: int = 0
    removed: int = 0  # Of those that failed, the ones that no earlier threshold had removed.
    lacking: int = 0  # Of those that failed, the ones that have no value to compare.
    # For each rounded value, its tokens that are left, that another threshold drops, and that fail.
    values: dict[str, list[int]] = {}
    witnesses: dict[str, Witness] = {}  # One that "passed", "failed" or is "not comparable".
    unmatched: list[str] = []  # The values of `in` and `not_in` that no document has.
    files_without: list[str] = []  # Some of the files in which no document has the field.


class Screened(Step, kw_only=True):
    """What the thresholds did to a batch. Its file has each document's fate, or 0 if it stays."""

    sources: dict[str, list[Effect]]


class Recalled(Step, kw_only=True):
    """What a continued bundle has used. corpus/past.py explains the marks and the files."""

    marks: list[int]  # Those that occur, highest first.


class Bucketed(Step, kw_only=True):
    """A pass of the search for near-duplicates."""

    first_sought: int = 0  # The documents before this place keep their earlier matches.


class Cluster(msgspec.Struct):
    place: int  # Of the earliest document, in fates.npy.
    copies: int
    copy: int  # The place of one of those.


class SelectedSource(msgspec.Struct):
    first: int  # Its first document's place in fates.npy.
    fates: dict[str, Tally]
    share: float = 0.0
    wanted_tokens: int | None = None
    epochs: float = 1.0
    # Entry N has the tokens of the documents whose length has N bits: those trained on, and others.
    lengths: list[tuple[int, int]] = []
    examples: dict[str, list[int]] = {}  # For the report, some places of each fate.
    first_epoch: int = 0  # The one that a continued order goes on in.


class ListEffect(msgspec.Struct):
    """What one file of `sample.block` did."""

    field: str
    name: str
    entries: int
    matched: int = 0
    searched: int = 0  # The documents of the sources that store its field.


class Blocked(Step, kw_only=True):
    """Its file has the place, within a batch, of each listed document, and its entry's hash."""

    lists: list[ListEffect] = []


class Takedown(msgspec.Struct):
    """The documents that are blocked, with their copies."""

    lists: list[ListEffect]
    shards: dict[str, int] = {}  # How many each holds.
    read: int = 0  # Those that the kept samples of `continue_from` have read.
    held: list[int] = []  # The places of those that its holdouts have.


class Cleared(Step, kw_only=True):
    """The holdouts of `continue_from`, without what is blocked."""

    splits: dict[str, list[Part]]


class JudgedSource(msgspec.Struct):
    fates: dict[str, Tally]  # These are from before the budget is applied.
    over_budget: Tally = msgspec.field(default_factory=Tally)
    lengths: list[tuple[int, int]] = []

    @property
    def final_fates(self) -> dict[str, Tally]:
        train, over = self.fates["train"], self.over_budget
        left = Tally(train.documents - over.documents, train.tokens - over.tokens)
        return self.fates | {"train": left, "over_budget": over}


class Judged(Step, kw_only=True):
    """What became of one job's documents. Before the last round, it has only `pins` and a file."""

    pins: dict[str, tuple[int, int]] = {}  # The pinned holdouts that it went by.
    cuts: dict[str, tuple[int, int]] = {}
    sources: dict[str, JudgedSource] = {}
    takedown: Takedown | None = None
    clusters: list[Cluster] = []


class Selection(Step, kw_only=True):
    vocab_size: int = 0
    budget: int | None
    sources: dict[str, SelectedSource]
    takedown: Takedown | None = None
    clusters: list[Cluster] = []  # The documents that the most duplicates matched.
    cuts: dict[str, tuple[int, int]] = {}  # The pinned holdouts, as in tokenmill.lock.


class Exported(Step, kw_only=True):
    """One run of a source's documents, as a prefix for each split that has any."""

    source: str
    start: int = 0  # Its first document's place in fates.npy.
    stop: int = 0
    prefixes: dict[str, str]
    tallies: dict[str, Tally]


class Group(msgspec.Struct):
    documents: int
    tokens: int
    first_epoch: int = 0  # The one that a continued order goes on in.


class GroupedSource(msgspec.Struct):
    key: str  # A digest of what defines its groups.
    groups: dict[str, Group]


class Grouped(Step, kw_only=True):
    """Each source has a file of its training documents' groups, as numbers into its `groups`."""

    sources: dict[str, GroupedSource] = {}
    cuts: dict[str, dict[str, list[float]]] = {}  # The pinned quantiles, as in tokenmill.lock.


class SortedEpoch(msgspec.Struct):
    edges: list[int]  # Where each group's spans lie in the step's file.
    tokens: list[int]


class Sorted(Step, kw_only=True):
    """One range of ranks of a source's queue."""

    epochs: list[SortedEpoch] = []  # They count from each group's first.


class QueuedPhase(msgspec.Struct):
    first: int  # The number of the phase's first row among the source's own.
    epochs: float = 0.0  # How often the source has been read when the phase ends.
    padding: int = 0
    rows: int = 0
    groups: list[tuple[int, float]] = []  # For each of the source's, its rows and its epochs.


class CursorState(msgspec.Struct):
    epoch: int
    taken: int = 0  # The spans of that epoch that have been fetched from the queue.
    served: dict[str, int] = {}  # Tokens, by epoch.
    unread: dict[str, int] = {}  # For each epoch that has begun, the tokens that it had.


class Queued(Step, kw_only=True):
    """A source's rows. Each job that packed some has a file of pieces, and one of rows' starts."""

    phases: dict[str, QueuedPhase] = {}  # By the number of the phase's first row in the order.
    cursors: list[CursorState] = []  # Where the next such job goes on, in each group.


class Ordered(Step, kw_only=True):
    """The finished order. All its files but order.json belong under the bundle's origins/."""

    order: Order


class Converted(Step, kw_only=True):
    """The sample in another trainer's format."""

    folder: str
    ledger: dict[str, dict[str, int]] = {}
    parts: dict[str, Part] = {}  # Where each split or source lies, if it made Megatron prefixes.

    @property
    def conversion(self) -> Conversion:
        return msgspec.convert(self, Conversion, from_attributes=True)


class TextColumns(Step, kw_only=True):
    types: dict[str, str] = {}  # Arrow's name for the type of each stored column.


class TextPart(Step, kw_only=True):
    languages: dict[str, int] = {}  # Documents, by their column `language`.


class Indexes(Step, kw_only=True):
    training: Prepared


class Bundled(Step, kw_only=True):
    folder: str


class NodeResult(Record, kw_only=True):
    node: str
    time: str
    error: str | None = None
    bundle: str = ""
    data: str = ""
    copied: int = 0
    flags: dict[str, list[str]] = {}
