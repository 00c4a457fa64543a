"""A shard's receipt says what it was made from and what it holds. It is JSON, beside the shard."""

from pathlib import Path

import msgspec

from tokenmill.base.files import Record, Stored

RECEIPT_ENDING = ".receipt.json"
# This rises when a fault is mended that made only some shards wrong. steps/faults.py then finds
# those among the older ones, and the others are kept.
FIXES = 2
SIGNATURE_BYTES = 112  # The size of a document's MinHash signature, among its attributes.
MASK = ".scored.npy"  # The ending of a prefix's loss mask. See formats/masks.py.
DETECTED = "detected"  # In a receipt's `encoding`: the user set none.


class Dropped(msgspec.Struct, frozen=True):
    """A record that was left out. `line` counts from the start of its input piece."""

    file: int
    line: int
    reason: str
    cause: str = ""


class Input(msgspec.Struct):
    path: str
    fingerprint: str = ""
    span: int = 0  # The lines or rows that were read, up to the last record at least.
    unit: str = "line"


class Receipt(Record, kw_only=True):
    stamp: str = ""  # A digest of the inputs' sizes and times, as the plan saw them.
    refetched: str = ""  # A digest of the inputs that were downloaded again by force.
    tokenizer: str
    vocab_size: int
    bos: int | None
    eos: int | None
    engine: str
    fixes: int = msgspec.field(default=0, name="rules")  # FIXES, when the shard was made.
    encoding: str | None = None  # How it was chosen, if an input does not look like UTF-8.
    inputs: list[Input]
    records: int = 0
    documents: int = 0
    tokens: int = 0
    text_bytes: int = 0
    dropped: dict[str, int] = {}
    # Every bad record is listed, and a few examples of each other reason.
    drops: list[Dropped] = []
    repaired: int = 0
    edited: dict[str, int] = {}  # How many documents each edit has changed.
    spelling: int = 0  # About how many documents spell a special token, which stayed text.
    compared: int = 0
    notices: list[str] = []
    unseen: list[str] = []  # The text fields, or the separator, that none of its inputs had.
    size: int = 0
    checksum: str = ""
    sidecar_checksum: str = ""
    seconds: float = 0.0


class ReceiptHeader(Record, kw_only=True):
    """The fields that identify a shard. The head reads only these, for speed."""

    stamp: str
    refetched: str = ""
    tokenizer: str
    engine: str
    fixes: int = msgspec.field(default=0, name="rules")
    encoding: str | None = None
    dropped: dict[str, int] = {}
    tokens: int = 0
    notices: list[str] = []
    inputs: list[Input]
    size: int
    checksum: str
    sidecar_checksum: str


class StoredAttribute(msgspec.Struct):
    file: Stored  # Its path is a name within the shard's folder.
    found: dict[str, int]  # For each column, the documents that have a value in it.
    keys_seen: list[str] = []  # Those of some records that lack a field.


class AttributeReceipt(Record, kw_only=True):
    made_from: str  # A digest of the shard's inputs and sidecar, whose rows the files follow.
    attributes: dict[str, StoredAttribute] = {}  # By key.


def attribute_receipt_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.attributes.json")


def attribute_path(shard: Path, key: str) -> Path:
    return shard.with_name(f"{shard.name}.{key}.attribute.parquet")


def receipt_path(shard: Path) -> Path:
    return shard.with_name(shard.name + RECEIPT_ENDING)


def shards_with_receipts(folder: Path) -> list[Path]:
    """The shards that were written under `folder`, whether or not they are still there."""
    receipts = folder.rglob(f"*.npy{RECEIPT_ENDING}")
    return [path.with_name(path.name.removesuffix(RECEIPT_ENDING)) for path in receipts]


def sidecar_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.sidecar.parquet")


def spare_path(shard: Path) -> Path:
    """A second name for the shard, since Snakemake deletes an output before its job runs."""
    return shard.with_name(f".{shard.name}.kept")


def set_aside_path(shard: Path) -> Path:
    return shard.with_name(f"{shard.name}.bad")
