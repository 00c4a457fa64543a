"""Read a shard's inputs once, and write the shard, its sidecar and its receipt."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from os.path import getsize
from pathlib import Path

import numpy as np

from tokenmill.base.errors import InputError, TokenmillError, notice
from tokenmill.base.files import stamp, write_json
from tokenmill.base.progress import Advance, progress
from tokenmill.formats.receipt import DETECTED, FIXES, Dropped, Input, Receipt, receipt_path
from tokenmill.formats.shard import narrowest
from tokenmill.formats.sidecar import EDITED, SCORED, SENTENCES
from tokenmill.plan.model import Composition
from tokenmill.readers.fields import outer_of
from tokenmill.readers.model import SEPARATOR, Piece, ReadOptions, found_nowhere
from tokenmill.readers.reader import fingerprint, looks_foreign, read, records_before
from tokenmill.tokenize.commit import ShardWriter, new_shard
from tokenmill.tokenize.encode import Encoded, Encoder, Task
from tokenmill.tokenize.workers import encode_in_order
from tokenmill.tokenizer.engines import fastest_engine
from tokenmill.tokenizer.reference import Engine, load_reference
from tokenmill.tokenizer.vocabulary import DataTokenizer, SpecialIds, Vocabulary

EXAMPLES_PER_REASON = 3
MOST_NOTICES = 8
# This many characters at a shard's start are always compared, so that small shards are checked too.
ALWAYS_COMPARED = 1 << 15
# Where engines are known to differ. Real text holds these too rarely for a sample to show it.
PROBES = [
    "<s> </s> <unk> <|endoftext|> [SEP] <0x0A>",
    "  two  spaces   \t\r\n\n  \u00a0\u2003\u3000\u2028\x85\x1c end ",
    "nul\0 \ufeff\u200b\u200d\ufffd ▁▁ Ġ",
    "e\u0301 a\u0308\u0323 \ufb01 İı ẞ ① ½ 한국어 日本語のテキスト。中文 ไทย हिन्दी العربية",
    "👩‍👩‍👧 🇩🇪 1234567 3.14 ٣٤ it's I'LL they'Re x\u2019s",
]


class Mismatch(Exception):
    pass


@dataclass(frozen=True)
class Engines:
    """Each is loaded when first used, and then serves every shard that is given this object."""

    vocabulary: Vocabulary

    @cached_property
    def reference(self) -> Engine:
        return load_reference(self.vocabulary)

    @cached_property
    def fast(self) -> Engine | None:
        return fastest_engine(self.vocabulary, lambda: self.reference)


@dataclass(frozen=True)
class ShardJob:
    pieces: list[Piece]
    options: ReadOptions
    vocabulary: Vocabulary
    special: SpecialIds
    language: str | None = None
    dtype: str = "int32"
    reference_only: bool = False
    max_bad_records: int = 0
    threads: int = 1
    stamp: str = ""
    refetched: str = ""
    loaded: Engines | None = None
    is_whole_source: bool = True  # If not, another shard may have what this one lacks.
    composition: Composition = field(default_factory=Composition)

    @cached_property
    def tokenizer(self) -> DataTokenizer:
        return DataTokenizer(self.vocabulary, self.special)

    @property
    def more_columns(self) -> list[str]:
        chat = self.composition.chat
        wanted = {
            SENTENCES: self.language,
            SCORED: chat and chat.masks,
            EDITED: self.composition.edits,
        }
        return [name for name, is_wanted in wanted.items() if is_wanted]

    @cached_property
    def engines(self) -> Engines:
        return self.loaded or Engines(self.vocabulary)

    @property
    def reference(self) -> Engine:
        return self.engines.reference

    @property
    def input_bytes(self) -> int:
        return sum((piece.stop or getsize(piece.path)) - piece.start for piece in self.pieces)

    def new_receipt(self, engine: str, unit: str = "line") -> Receipt:
        return Receipt(
            stamp=self.stamp,
            refetched=self.refetched,
            tokenizer=self.vocabulary.digest,
            vocab_size=self.special.vocab_size,
            bos=self.special.bos,
            eos=self.special.eos,
            engine=engine,
            fixes=FIXES,
            inputs=[Input(piece.path, unit=unit) for piece in self.pieces],
        )

    def place(self, receipt: Receipt, file: int, line: int) -> str:
        piece, unit = self.pieces[file], receipt.inputs[file].unit
        return f"{piece.path}, {unit} {records_before(piece, self.options) + line}"


def write_shard(job: ShardJob, path: Path, tokens_at: Path | None = None) -> Receipt:
    """Write the shard `path`. `tokens_at` is where the array goes, if not under that name yet."""
    started = time.monotonic()
    fast = None if job.reference_only else job.engines.fast
    try:
        receipt = _write_with(fast or job.reference, job, path, tokens_at or path)
    except Mismatch as mismatch:
        message = f"{mismatch}; the shard is redone with {job.reference.name}"
        receipt = _write_with(job.reference, job, path, tokens_at or path)
        receipt.notices.append(message)
    return finish_receipt(receipt, path, started)


def finish_receipt(receipt: Receipt, path: Path, started: float) -> Receipt:
    for text in receipt.notices:
        notice(text)
    receipt.seconds = round(time.monotonic() - started, 3)
    write_json(receipt_path(path), receipt)
    return receipt


def _tasks(pieces: list[Piece], options: ReadOptions, advance: Advance) -> Iterator[Task]:
    compare = ALWAYS_COMPARED
    for file, piece in enumerate(pieces):
        for block in read(piece, options, advance):
            yield Task(file, block, compare)
            compare = 0


def _write_with(engine: Engine, job: ShardJob, path: Path, tokens_at: Path) -> Receipt:
    receipt, total = job.new_receipt(engine.name), job.input_bytes
    stamps = [stamp(piece.path) for piece in job.pieces]
    seen: list[set[str]] = [set() for _ in job.pieces]
    encoder = Encoder(engine, job.tokenizer, job.options, job.language, job.composition)
    with new_shard(path, tokens_at, receipt, job.dtype, total, job.more_columns) as shard:
        with progress(path.name, total) as advance:
            tasks = _tasks(job.pieces, encoder.options, advance)
            with closing(encode_in_order(encoder, tasks, job.threads)) as blocks:
                for block in blocks:
                    _append(shard, block)
                    _compare(engine, job, receipt, block)
                    _count(job, receipt, block)
                    seen[block.file] |= block.ledger.seen
        if lost := receipt.records - receipt.documents - sum(receipt.dropped.values()):
            raise TokenmillError(
                f"{path}: {lost:,} of {receipt.records:,} records are neither documents nor drops. "
                "This is a fault in tokenmill; please report it."
            )
        whole = all(piece == Piece(piece.path) for piece in job.pieces)
        if whole and 1 < receipt.records == receipt.dropped.get("bad_record"):
            raise _bad_record(job, receipt, receipt.drops[0], "No record of this file is good.")
        receipt.unseen = _unseen(job, receipt, seen)
        for piece, found, before in zip(job.pieces, receipt.inputs, stamps, strict=True):
            found.fingerprint = fingerprint(piece, job.options)
            if looks_foreign(piece.path, job.options):
                receipt.encoding = job.options.encoding or DETECTED
            if stamp(piece.path) != before:
                raise InputError(f"{piece.path} changed while it was read. Run again.")
    return receipt


def _append(shard: ShardWriter, block: Encoded) -> None:
    columns = {name: np.frombuffer(raw, "<i8") for name, raw in block.columns.items()}
    columns["line"] = columns["line"] + shard.receipt.inputs[block.file].span
    ids = np.frombuffer(block.tokens, narrowest(shard.receipt.vocab_size))
    shard.append(ids, file=np.full(len(columns["line"]), block.file), **columns)


def _unseen(job: ShardJob, receipt: Receipt, seen: list[set[str]]) -> list[str]:
    """The text fields, or the separator, that no input had.

    A field within a chat's turns may be rare. Any other that a whole file lacks has another name.
    """
    fields = job.options.text_fields if job.options.more_fields else ()
    outers = Counter(map(outer_of, fields))
    for piece, found in zip(receipt.inputs, seen, strict=True):
        for name in fields if piece.span > 1 and found - {SEPARATOR} else ():
            if name not in found and outers[outer_of(name)] == 1:
                raise InputError(
                    f"{piece.path}: none of its records has the field {name!r}. Check "
                    "`text_field`, or give the file a source of its own."
                )
    asked = [*fields, *([SEPARATOR] if job.options.separator else [])]
    unseen = [name for name in asked if not any(name in found for found in seen)]
    if unseen and job.is_whole_source and receipt.documents:
        raise InputError(f"{job.pieces[0].path}: {found_nowhere(unseen, job.options)}")
    return unseen


def _compare(engine: Engine, job: ShardJob, receipt: Receipt, block: Encoded) -> None:
    if not block.comparisons or engine is job.reference:
        return
    differs = f"{engine.name} differs from the reference tokenizer"
    if not receipt.compared:
        added = [token["content"] for token in job.vocabulary.added]
        probes = PROBES + [f"x{token}y  {token}  z" for token in added]
        pairs = zip(engine.encode(probes), job.reference.encode(probes), strict=True)
        if not all(np.array_equal(*pair) for pair in pairs):
            raise Mismatch(f"{differs} on awkward text")
    for line, text, ids in block.comparisons:
        if job.reference.encode([text])[0].tolist() != ids:
            place = job.place(receipt, block.file, receipt.inputs[block.file].span + line)
            raise Mismatch(f"{differs} at {place}")
    receipt.compared += len(block.comparisons)


def _count(job: ShardJob, receipt: Receipt, block: Encoded) -> None:
    source, ledger = receipt.inputs[block.file], block.ledger
    source.unit = ledger.unit
    for doubt in ledger.doubts:
        raise InputError(f"{source.path}: {doubt}.")
    for text in ledger.notices:
        is_new = not any(said.endswith(text) for said in receipt.notices)
        if is_new and len(receipt.notices) < MOST_NOTICES:
            receipt.notices.append(f"{source.path}: {text}")
    for drop in ledger.drops:
        count = receipt.dropped[drop.reason] = receipt.dropped.get(drop.reason, 0) + 1
        if drop.cause or count <= EXAMPLES_PER_REASON:
            line = source.span + drop.line
            receipt.drops.append(Dropped(block.file, line, drop.reason, drop.cause))
        if drop.cause and count > job.max_bad_records:
            remedy = f"Mend it, or raise `max_bad_records` (now {job.max_bad_records}) to drop it."
            raise _bad_record(job, receipt, receipt.drops[-1], remedy)
    source.span += ledger.span
    receipt.records += ledger.count
    receipt.repaired += ledger.repaired
    receipt.spelling += block.spelling
    for name, count in block.edited.items():
        receipt.edited[name] = receipt.edited.get(name, 0) + count
    receipt.text_bytes += block.text_bytes


def _bad_record(job: ShardJob, receipt: Receipt, drop: Dropped, remedy: str) -> InputError:
    error = InputError(f"{job.place(receipt, drop.file, drop.line)}: {drop.cause}. {remedy}")
    error.path = job.pieces[drop.file].path
    return error
