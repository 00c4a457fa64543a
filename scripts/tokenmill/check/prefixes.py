"""Verify and count one Megatron prefix, in one pass and in memory that does not grow with it."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import xxhash

from tokenmill.base.errors import TokenmillError
from tokenmill.bundle.order import ROWS
from tokenmill.formats.indexed import HEADER, Indexed
from tokenmill.formats.shard import BLOCK_DOCUMENTS, BLOCK_TOKENS, Array

SAMPLE_TOKENS = 40


@dataclass
class CheckedPrefix:
    path: Path
    documents: int = 0
    tokens: int = 0
    lowest: int | None = None
    highest: int | None = None
    last_ids: Counter[int] = field(default_factory=Counter)  # How many documents end in each id.
    checksum: str = ""  # Of the .bin, if all of it was read.
    problem: str = ""


def _column(data: Indexed, dtype: str, offset: int, count: int) -> Iterator[Array]:
    """One of the .idx's arrays, in blocks. A map would count as memory in use."""
    with open(data.idx, "rb") as file:
        file.seek(HEADER.size + offset)
        for start in range(0, count, BLOCK_DOCUMENTS):
            yield np.fromfile(file, dtype, min(BLOCK_DOCUMENTS, count - start))


def _document_edges(data: Indexed) -> Iterator[Array]:
    last = 0
    for number, edges in enumerate(_column(data, "<i8", 12 * data.stored, data.documents + 1)):
        if (np.diff(edges, prepend=last) < 0).any() or (edges[0] and not number):
            raise data.damaged("its documents are out of order")
        last = int(edges[-1])
        yield edges
    if last != data.sequences:
        raise data.damaged(f"its documents hold {last:,} of its {data.sequences:,} sequences")


def _sequence_blocks(data: Indexed) -> Iterator[tuple[Array, Array]]:
    """Yield where some sequences end in the .bin, and whether each is its document's last."""
    first, base = 0, 0
    # Some converters record no documents. GPT then takes each sequence as one.
    documents = _document_edges(data) if data.documents else iter(())
    edges: Array | None = np.empty(0, np.int64)
    all_lengths = _column(data, "<i4", 0, data.sequences)
    all_offsets = _column(data, "<i8", 4 * data.stored, data.sequences)
    for lengths, offsets in zip(all_lengths, all_offsets, strict=True):
        ends = base + np.cumsum(lengths, dtype=np.int64)
        if lengths.min() < 0:
            raise data.damaged("a length is negative")
        if (wrong := offsets != (ends - lengths) * data.dtype.itemsize).any():
            at = first + int(wrong.argmax())
            raise data.damaged(f"sequence {at:,} does not start where the one before it ends")
        closes, stop = np.full(len(ends), not data.documents), first + len(ends)
        while edges is not None:
            closes[edges[(edges > first) & (edges <= stop)] - first - 1] = True
            if len(edges) and edges[-1] > stop:
                break
            edges = next(documents, None)
        yield ends, closes
        first, base = stop, int(ends[-1])
    for _ in documents:  # The last edge is checked once all have been read.
        pass


def _count(counter: Counter[int], ids: Array) -> None:
    values, counts = np.unique(ids, return_counts=True)
    counter.update(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def _padded_rows(prefix: Path) -> int:
    try:
        return int(np.count_nonzero(np.load(f"{prefix}{ROWS}", mmap_mode="r")[:, 1]))
    except (ValueError, IndexError, EOFError):
        raise TokenmillError(f"{prefix}{ROWS} is damaged. Copy or prepare it again.") from None


def _scan(result: CheckedPrefix, vocab_size: int, eos: int | None) -> None:
    data, total = Indexed(result.path), xxhash.xxh3_128()
    if data.dtype.kind == "f":
        raise data.damaged("its ids are not integers")
    # A segment of an order has a row for a document, and a piece of a document for a sequence.
    is_segment, row_ends = bool(data.canary_tokens), Counter[int]()
    outside, first_outside, size = 0, "", os.path.getsize(data.bin)
    unclosed: int | None = None  # The last id read, unless a document is known to end with it.
    with open(data.bin, "rb") as file:
        for ends, closes in _sequence_blocks(data):
            if ends[-1] * data.dtype.itemsize > size:
                data.verify_bin()
                raise data.damaged("its lengths add up to more than the .bin holds")
            if unclosed is not None and closes[ends == result.tokens].any():
                result.last_ids[unclosed] += 1  # Its document ends in an empty sequence.
                unclosed = None
            for start in range(result.tokens, stop := int(ends[-1]), BLOCK_TOKENS):
                ids = np.fromfile(file, data.dtype, min(BLOCK_TOKENS, stop - start))
                total.update(ids.data)
                low, high = int(ids.min()), int(ids.max())
                if low < 0 or high >= vocab_size:
                    wrong = np.flatnonzero((ids < 0) | (ids >= vocab_size))
                    first_outside = first_outside or f"{ids[wrong[0]]} at {start + wrong[0]:,}"
                    outside += len(wrong)
                result.lowest = low if result.lowest is None else min(low, result.lowest)
                result.highest = max(high, result.highest or 0)
                here = slice(*np.searchsorted(ends, [start, start + len(ids)], side="right"))
                inner, closing = ends[here][~closes[here]], ends[here][closes[here]]
                closed = len(closing) and closing[-1] == start + len(ids)
                unclosed = None if closed else int(ids[-1])
                if is_segment:
                    _count(row_ends, ids[closing - start - 1])
                    closing = inner
                # An empty document ends where the one before it does, and has no last id.
                closing = closing[np.diff(closing, prepend=-1) > 0]
                _count(result.last_ids, ids[closing - start - 1])
            result.tokens = stop
    if (wanted := result.tokens * data.dtype.itemsize) != size:
        raise TokenmillError(
            f"{data.bin} has {size:,} bytes, but its .idx describes {wanted:,}. They may come "
            "from different runs; copy or preprocess them again."
        )
    result.checksum, result.documents = total.hexdigest(), data.documents or data.sequences
    if is_segment:
        # A row's last piece may be cut or be padding, so it is a document's end only with an EOS.
        if eos is not None and Path(f"{result.path}{ROWS}").exists():
            result.last_ids[eos] += max(0, row_ends[eos] - _padded_rows(result.path))
        result.documents = result.last_ids.total()
    if outside:
        bound = f" of {vocab_size:,}" if vocab_size < 1 << 31 else ""
        raise TokenmillError(
            f"{data.bin}: {outside:,} ids are outside the vocabulary{bound}; the first is "
            f"{first_outside}. Name the tokenizer that made it, or preprocess it again."
        )


def verify_prefix(prefix: Path, vocab_size: int, eos: int | None) -> CheckedPrefix:
    result = CheckedPrefix(prefix)
    try:
        _scan(result, vocab_size, eos)
    except FileNotFoundError as error:
        result.problem = f"{error.filename} is missing. Copy or preprocess it again."
    except TokenmillError as error:
        result.problem = str(error)
    return result


def sample_ids(prefix: Path, share: float) -> Array:
    """The first ids of the document that is this share of the way through a sound prefix."""
    data = Indexed(prefix)
    first, stop = (sequence := int(share * data.sequences)), sequence + 1
    if data.documents:
        number = int(share * data.documents)
        first, stop = data.first_sequences[number : number + 2].tolist()
    start = data.token_start(first)
    count = min(SAMPLE_TOKENS, data.token_start(stop) - start)
    return np.fromfile(data.bin, data.dtype, count, offset=start * data.dtype.itemsize)
