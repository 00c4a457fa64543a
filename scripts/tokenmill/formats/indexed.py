"""Megatron's PREFIX.bin and PREFIX.idx.

The .bin is all ids back to back. The .idx is a 34-byte header, then int32 lengths and int64 byte
offsets for each sequence, then the int64 number of each document's first sequence, and the total.

A segment of an order ends in a document of canaries: sequences at an offset that cannot be read.
tokenmill's caches never name them, so a Megatron that builds its own shuffle fails at once.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, Writer, atomic, read_blocks
from tokenmill.formats.shard import Array, document_blocks

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
CANARY_OFFSET = -(2**62)
LONGEST_CANARY = 1 << 30


def dtype_code(vocab_size: int) -> int:
    return 8 if vocab_size < 65500 else 4


def _running_totals(parts: Iterable[Array], scale: int) -> Iterator[Array]:
    """The sum before each value. In 64 bits: a 32-bit sum wraps at 2 GiB."""
    base = 0
    for part in parts:
        ends = base + np.cumsum(part, dtype="<i8")
        yield (ends - part) * scale
        base = int(ends[-1]) if len(ends) else base


def write_idx(
    path: Path,
    code: int,
    lengths: Iterable[Array],
    per_document: Iterable[Array],
    canary_tokens: int = 0,
) -> Stored:
    """Write an .idx. The blocks of `lengths` and `per_document` are gone through several times."""
    sequences, documents = sum(map(len, lengths)), sum(map(len, per_document))
    canaries = np.diff([*range(0, canary_tokens, LONGEST_CANARY), canary_tokens]).astype("<i4")
    ends = sorted({sequences, sequences + len(canaries)})
    with atomic(path) as out:
        out.write(HEADER.pack(MAGIC, 1, code, ends[-1], documents + len(ends)))
        for part in lengths:
            out.write(part.astype("<i4"))
        out.write(canaries)
        for part in _running_totals(lengths, np.dtype(DTYPES[code]).itemsize):
            out.write(part)
        out.write(np.full(len(canaries), CANARY_OFFSET, "<i8"))
        for part in _running_totals(per_document, 1):
            out.write(part)
        out.write(np.array(ends, "<i8"))
    return out.stored()


class IndexedWriter:
    def __init__(self, out: Writer, code: int) -> None:
        self.out = out
        self.dtype = np.dtype(DTYPES[code])
        self.lengths: list[Array] = []
        self.per_document: list[Array] = []
        self.documents = self.tokens = 0
        self.files: list[Stored] = []

    def append(self, tokens: Array, lengths: Array, per_document: Array | None = None) -> None:
        """`lengths` are of sequences; a document is one unless `per_document` says otherwise."""
        if per_document is None:
            per_document = np.broadcast_to(np.int32(1), len(lengths))
        self.out.write(tokens.astype(self.dtype, copy=False))
        self.lengths.append(lengths.astype(np.int32))
        self.per_document.append(per_document)
        self.documents += len(per_document)
        self.tokens += len(tokens)


@contextmanager
def indexed_writer(prefix: Path, vocab_size: int) -> Iterator[IndexedWriter]:
    code = dtype_code(vocab_size)
    with atomic(Path(f"{prefix}.bin")) as out:
        yield (writer := IndexedWriter(out, code))
    index = write_idx(Path(f"{prefix}.idx"), code, writer.lengths, writer.per_document)
    writer.files = [out.stored(), index]


class Indexed:
    """A prefix opened for reading. Arrays are mapped when first used."""

    def __init__(self, prefix: str | Path) -> None:
        self.idx, self.bin = f"{prefix}.idx", f"{prefix}.bin"
        try:
            with open(self.idx, "rb") as file:
                header = file.read(HEADER.size).ljust(HEADER.size, b"\xff")
        except (FileNotFoundError, NotADirectoryError):
            raise TokenmillError(
                f"{self.idx} does not exist. A data path is a prefix, without .bin or .idx."
            ) from None
        magic, version, code, sequences, entries = HEADER.unpack(header)
        if magic != MAGIC or version != 1 or code not in DTYPES:
            raise TokenmillError(f"{self.idx} is not a Megatron index. Check the data path.")
        if os.path.getsize(self.idx) < HEADER.size + 12 * sequences + 8 * entries:
            raise TokenmillError(f"{self.idx} is truncated. Copy or preprocess it again.")
        self.dtype = np.dtype(DTYPES[code])
        self.sequences: int = sequences
        self.documents: int = max(0, entries - 1)
        self.stored: int = sequences  # The sequences in the file, with any canaries.
        self.canary_tokens = 0
        if sequences and entries > 1 and self.offsets[-1] == CANARY_OFFSET:
            self.documents -= 1
            self.sequences = int(self.first_sequences[-1])
            self.canary_tokens = int(self._map("<i4", 0, sequences)[self.sequences :].sum())
        vars(self).pop("offsets", None)  # A map holds a file open, and a blend may have many parts.

    def _map(self, dtype: str, offset: int, count: int) -> Array:
        if not count:
            return np.empty(0, dtype)
        return np.asarray(np.memmap(self.idx, dtype, "r", HEADER.size + offset, (count,)))

    @cached_property
    def lengths(self) -> Array:
        return self._map("<i4", 0, self.sequences)

    @cached_property
    def offsets(self) -> Array:
        return self._map("<i8", 4 * self.stored, self.sequences)

    @cached_property
    def first_sequences(self) -> Array:
        return self._map("<i8", 12 * self.stored, self.documents + 1)

    @cached_property
    def tokens(self) -> Array:
        return np.asarray(np.memmap(self.bin, self.dtype, "r"))

    def read_lengths(self, start: int, stop: int) -> Iterator[Array]:
        """The lengths of some sequences, in blocks that are read and not mapped."""
        with open(self.idx, "rb") as file:
            file.seek(HEADER.size + 4 * start)
            for block in read_blocks(file, 4 * (stop - start)):
                yield np.frombuffer(block, "<i4")

    def count_tokens(self, start: int, stop: int) -> int:
        tokens = 0
        for block in self.read_lengths(start, stop):
            if block.min() < 0:
                raise self.damaged("a length is negative")
            tokens += int(block.sum(dtype=np.int64))
        self._require_in_bin(tokens)
        return tokens

    def damaged(self, sign: str) -> TokenmillError:
        return TokenmillError(f"{self.idx} is damaged: {sign}. Copy or preprocess it again.")

    def token_start(self, sequence: int) -> int:
        if sequence < self.sequences:
            return int(self.offsets[sequence]) // self.dtype.itemsize
        return self.token_start(sequence - 1) + int(self.lengths[-1]) if sequence else 0

    def verify_bin(self) -> None:
        self._require_in_bin(self.token_start(self.sequences))

    def _require_in_bin(self, tokens: int) -> None:
        wanted = tokens * self.dtype.itemsize
        if (size := os.path.getsize(self.bin)) < wanted:
            raise TokenmillError(
                f"{self.bin} has {size:,} bytes, but its .idx describes {wanted:,}. "
                "Copy or preprocess it again."
            )

    def document(self, number: int) -> Array:
        first, end = map(int, self.first_sequences[number : number + 2])
        return self.tokens[self.token_start(first) : self.token_start(end)]

    def document_lengths(self) -> Array:
        ends = np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])
        self._require_in_bin(int(ends[-1]))
        return np.diff(ends[self.first_sequences])

    def blocks(self) -> Iterator[tuple[int, Array, Array]]:
        """Yield (first document, document lengths, tokens) in order."""
        with open(self.bin, "rb") as file:
            for first, lengths, start, stop in document_blocks(self.document_lengths()):
                yield first, lengths, np.fromfile(file, self.dtype, stop - start)
