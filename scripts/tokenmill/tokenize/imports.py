"""Make a shard from tokens that exist already, so that every later step treats them like any other.

Documents are decoded to be hashed. So one has the same hash here as its text has in another source,
and holdouts and deduplication work across both.
"""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import xxhash

from tokenmill.errors import InputError
from tokenmill.files import check_guards, checksum, drafted
from tokenmill.formats.receipt import RULES, Input, Receipt, receipt_path, sidecar_path
from tokenmill.formats.shard import Array, shard_writer
from tokenmill.formats.sidecar import SidecarWriter
from tokenmill.readers.model import Piece
from tokenmill.readers.tokens import read_tokens
from tokenmill.tokenize.write import ShardJob, finish_receipt, spool_folder
from tokenmill.tokenizer.reference import decode_documents, load_reference
from tokenmill.tokenizer.vocabulary import DataTokenizer


class Importer:
    def __init__(self, tokenizer: DataTokenizer) -> None:
        self.special, self.tokenizer = tokenizer.special, tokenizer
        self.added = Counter[tuple[str, str]]()

    def _named(self, id: int) -> str:
        return f"{self.tokenizer.name_of(id)!r} ({id})"

    def check_ids(self, path: str, first: int, lengths: Array, tokens: Array) -> None:
        size = self.special.vocab_size
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < size:
            at = int(np.argmax((tokens < 0) | (tokens >= size)))
            document = first + 1 + int(np.searchsorted(np.cumsum(lengths), at, "right"))
            raise InputError(
                f"{path}, document {document}: the id {tokens[at]} is outside the tokenizer's "
                f"{size:,}. Name the tokenizer that made these ids in `tokenizer.source`."
            )

    def _refuse_another_mark(self, path: str, role: str, mark: int, found: Array) -> None:
        """Documents that end in ordinary text only lack their mark. These have another one."""
        ids, counts = np.unique(found, return_counts=True)
        usual = int(ids[counts.argmax()])
        if usual != mark and 2 * counts.max() > len(found):
            name = self.tokenizer.name_of(usual) or ""
            if len(name) > 2 and name[0] + name[-1] in ("<>", "[]") and not name.startswith("<0x"):
                raise InputError(
                    f"{path}: its documents' {role.upper()} is {self._named(usual)}, but this "
                    f"run's is {self._named(mark)}. "
                    f'Set `tokenizer.{role}_token: "{name}"`.'
                )

    def with_marks(self, path: str, lengths: Array, tokens: Array) -> tuple[Array, Array]:
        """Give each document the run's BOS and EOS, where it lacks them."""
        for role, mark in ("eos", self.special.eos), ("bos", self.special.bos):
            if mark is not None and len(lengths):
                edges = np.cumsum(lengths) - lengths * (role == "bos")
                found = tokens[edges - (role == "eos")]
                lacks = found != mark
                if role == "bos":  # One token cannot be both marks, even if they are the same id.
                    lacks |= (lengths == 1) & (self.special.eos is not None)
                if lacks.any():
                    self._refuse_another_mark(path, role, mark, found)
                    self.added[path, f"{role.upper()} {self._named(mark)}"] += int(lacks.sum())
                    tokens, lengths = np.insert(tokens, edges[lacks], mark), lengths + lacks
        return lengths, tokens

    def notices(self) -> list[str]:
        return [
            f"{path}: {count:,} documents lacked the {mark}, which was added"
            for (path, mark), count in self.added.items()
        ]


def _input_bytes(pieces: list[Piece]) -> int:
    return sum((piece.stop or Path(piece.path).stat().st_size) - piece.start for piece in pieces)


def import_shard(job: ShardJob, path: Path, tokens_at: Path) -> Receipt:
    special, importer, started = (
        job.special,
        Importer(DataTokenizer(job.vocabulary, job.special)),
        time.monotonic(),
    )
    reference = load_reference(job.vocabulary)
    receipt = Receipt(
        stamp=job.stamp,
        tokenizer=job.vocabulary.digest,
        vocab_size=special.vocab_size,
        bos=special.bos,
        eos=special.eos,
        engine="imported",
        rules=RULES,
        inputs=[Input(piece.path, unit="document") for piece in job.pieces],
    )
    with (
        drafted(sidecar_path(path)) as draft,
        shard_writer(spool_folder(path, _input_bytes(job.pieces)), special.vocab_size) as shard,
    ):
        sidecar = SidecarWriter(draft, with_sentences=False)
        for file, (piece, read) in enumerate(zip(job.pieces, receipt.inputs, strict=True)):
            for first, all_lengths, ids in read_tokens(piece):
                importer.check_ids(piece.path, first, all_lengths, ids)
                lines = read.span + 1 + np.flatnonzero(all_lengths)
                lengths, tokens = importer.with_marks(
                    piece.path, all_lengths[all_lengths > 0], ids.astype(np.int64)
                )
                texts = [t.encode() for t in decode_documents(reference, special, lengths, tokens)]
                hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))
                shard.append(lengths, tokens)
                sidecar.append(
                    hash=hashes, tokens=lengths, file=np.full(len(lines), file), line=lines
                )
                read.span += len(all_lengths)
                receipt.text_bytes += sum(map(len, texts))
        sidecar.close()
        receipt.records = sum(read.span for read in receipt.inputs)
        receipt.documents, receipt.tokens = shard.documents, shard.tokens
        if empty := receipt.records - shard.documents:
            receipt.dropped["no_tokens"] = empty
        check_guards()
        receipt_path(path).unlink(missing_ok=True)
        stored = shard.save(tokens_at, job.dtype)
        receipt.size, receipt.checksum = stored.size, stored.checksum
        receipt.sidecar_checksum, receipt.notices = checksum(draft), importer.notices()
    for read in receipt.inputs:
        read.fingerprint = receipt.checksum
    return finish_receipt(receipt, path, started)
