"""Make a shard from tokens that exist already, so that every later step treats them like any other.

Documents are decoded to be hashed. So one has the same hash here as its text has in another source,
and holdouts and deduplication work across both.
"""

import time
from collections import Counter
from pathlib import Path

import numpy as np
import xxhash

from tokenmill.base.errors import InputError
from tokenmill.formats.receipt import Receipt
from tokenmill.formats.shard import Array
from tokenmill.readers.tokens import UNPACKED, read_tokens
from tokenmill.tokenize.commit import new_shard
from tokenmill.tokenize.write import ShardJob, finish_receipt
from tokenmill.tokenizer.reference import decode_documents, load_reference, spelled_with_specials
from tokenmill.tokenizer.vocabulary import DataTokenizer

TELLING = 8  # That so many documents are alike is no chance.
SHORTEST_ROW = 64
ENDS_LINES = (".", "?", "。", "ãĢĤ", "Ċ", "<0x0A>", "\n")  # As tokenizers spell them.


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

    def _refuse_another_mark(
        self, path: str, role: str, mark: int, found: Array, tokens: Array
    ) -> None:
        """Documents that end in ordinary text only lack their mark. These have another one."""
        ids, counts = np.unique(found, return_counts=True)
        usual = int(ids[counts.argmax()])
        if usual == mark or 2 * counts.max() <= len(found):
            return
        name = self.tokenizer.name_of(usual) or ""
        if len(name) > 2 and name[0] + name[-1] in ("<>", "[]") and not name.startswith("<0x"):
            raise InputError(
                f"{path}: its documents' {role.upper()} is {self._named(usual)}, but this "
                f"run's is {self._named(mark)}. "
                f'Set `tokenizer.{role}_token: "{name}"`.'
            )
        # An id that ends every document, and is in none of them, is a mark too.
        only_ends = len(found) == counts.max() == np.count_nonzero(tokens == usual)
        is_punctuation = name.strip("▁Ġ") in ENDS_LINES
        if role == "eos" and only_ends and len(found) >= TELLING and not is_punctuation:
            raise InputError(
                f"{path}: every document ends in {self._named(usual)}, which is nowhere else in "
                f"them. That looks like the EOS of another tokenizer; this run's is "
                f"{self._named(mark)}. Name the one that made these ids in `tokenizer.source`."
            )

    def _refuse_packed(self, path: str, lengths: Array, tokens: Array) -> None:
        """An EOS after each of such rows would fall in the middle of a text."""
        ends, is_eos = np.cumsum(lengths), tokens == self.special.eos
        is_inner = is_eos.copy()
        is_inner[ends - 1] = is_inner[ends - lengths] = False
        has_inner = np.add.reduceat(is_inner, ends - lengths)
        is_open = ~is_eos[ends - 1] & ~is_eos[ends - lengths]
        are_even = len(lengths) > 2 and (lengths[:-1] == lengths[0]).all()
        are_long = are_even and len(lengths) >= TELLING and lengths[0] >= SHORTEST_ROW
        are_rows = (are_even and has_inner.any()) or (are_long and is_open.any())
        if are_rows or (has_inner & is_open).mean() > 0.5:
            raise InputError(f"{path}: it holds packed or padded rows, not documents. {UNPACKED}")

    def with_marks(self, path: str, lengths: Array, tokens: Array) -> tuple[Array, Array]:
        """Give each document the run's BOS and EOS where it lacks them, and no EOS at its start."""
        if len(lengths):
            self._refuse_packed(path, lengths, tokens)
        if self.special.bos != self.special.eos:
            starts = np.cumsum(lengths) - lengths
            opens = (tokens[starts] == self.special.eos) & (lengths > 1)
            tokens, lengths = np.delete(tokens, starts[opens]), lengths - opens
        for role, mark in ("eos", self.special.eos), ("bos", self.special.bos):
            if mark is not None and len(lengths):
                ends = np.cumsum(lengths)
                edges = ends if role == "eos" else ends - lengths
                found = tokens[ends - 1 if role == "eos" else edges]
                lacks = found != mark
                if role == "bos":  # One token cannot be both marks, even if they are the same id.
                    lacks |= (lengths == 1) & (self.special.eos is not None)
                if lacks.any():
                    self._refuse_another_mark(path, role, mark, found, tokens)
                    self.added[path, f"{role.upper()} {self._named(mark)}"] += int(lacks.sum())
                    tokens, lengths = np.insert(tokens, edges[lacks], mark), lengths + lacks
        return lengths, tokens

    def notices(self) -> list[str]:
        return [
            f"{path}: {count:,} documents lacked the {mark}, which was added"
            for (path, mark), count in self.added.items()
        ]


def import_shard(job: ShardJob, path: Path, tokens_at: Path) -> Receipt:
    special, started = job.special, time.monotonic()
    importer = Importer(job.tokenizer)
    reference, receipt = load_reference(job.vocabulary), job.new_receipt("imported", "document")
    with new_shard(path, tokens_at, receipt, job.dtype, job.input_bytes) as shard:
        for file, (piece, read) in enumerate(zip(job.pieces, receipt.inputs, strict=True)):
            fingerprint = xxhash.xxh3_128()
            for first, all_lengths, ids in read_tokens(piece, special.vocab_size, special.eos):
                importer.check_ids(piece.path, first, all_lengths, ids)
                lines = read.span + 1 + np.flatnonzero(all_lengths)
                lengths, tokens = importer.with_marks(
                    piece.path, all_lengths[all_lengths > 0], ids.astype(np.int64)
                )
                texts = [t.encode() for t in decode_documents(reference, special, lengths, tokens)]
                known_by = spelled_with_specials(texts, importer.tokenizer, lengths, tokens)
                hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, known_by), np.uint64, len(texts))
                fingerprint.update(hashes.data)
                files = np.full(len(lines), file)
                shard.append(tokens, hash=hashes, tokens=lengths, file=files, line=lines)
                read.span += len(all_lengths)
                receipt.text_bytes += sum(map(len, texts))
            read.fingerprint = fingerprint.hexdigest()
    receipt.records = sum(read.span for read in receipt.inputs)
    if empty := receipt.records - receipt.documents:
        receipt.dropped["no_tokens"] = empty
    receipt.notices = importer.notices()
    return finish_receipt(receipt, path, started)
