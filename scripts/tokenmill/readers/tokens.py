"""Read documents that are tokens already: Megatron prefixes, shards, .ds and flat files."""

import mmap
import os
import re
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tokenmill.base.errors import InputError
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import (
    BLOCK_DOCUMENTS,
    BLOCK_TOKENS,
    Array,
    BadShard,
    Shard,
    document_blocks,
)
from tokenmill.readers.model import Piece, damaged

Blocks = Iterator[tuple[int, Array, Array]]
LLM_C_MAGIC = (20240520, 20240801)
UNPACKED = (
    "Rows start and end inside documents, and may be shuffled. Import the documents that they were "
    "packed from, or train on a prefix as it is with `tokenmill index --bundle`."
)


def _documents_of(data: Indexed, piece: Piece) -> tuple[Array | range, range]:
    """Each document's first sequence, and the documents that start within the piece's bytes."""
    firsts: Array | range = data.first_sequences
    # Some writers never end a document. GPT does not mind, since it takes each sequence for one.
    if data.documents <= 1 or firsts[0] != 0 or firsts[-1] != data.sequences:
        firsts = range(data.sequences + 1)
    count = len(firsts) - 1

    def first_from(byte: int) -> int:
        return bisect_left(
            firsts, byte, 0, count, key=lambda n: data.token_start(n) * data.dtype.itemsize
        )

    stop = count if piece.stop is None else first_from(piece.stop)
    return firsts, range(first_from(piece.start), stop)


def _prefix_blocks(piece: Piece) -> Blocks:
    data = Indexed(piece.path.removesuffix(".bin"))
    if data.dtype.kind == "f" or data.canary_tokens:
        what = "a segment of an order" if data.canary_tokens else "floating-point numbers"
        raise InputError(f"{data.idx} holds {what}, not documents of ids. Leave it out.")
    data.verify_bin()
    width = data.dtype.itemsize
    if extra := os.path.getsize(data.bin) - data.token_start(data.sequences) * width:
        raise data.damaged(f"it leaves out the last {extra:,} bytes of its .bin")
    firsts, documents = _documents_of(data, piece)
    for number in documents[::BLOCK_DOCUMENTS]:
        edges = np.asarray(firsts[number : min(number + BLOCK_DOCUMENTS, documents.stop) + 1])
        lengths, base = data.lengths[edges[0] : edges[-1]], data.token_start(int(edges[0]))
        ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        offsets = data.offsets[edges[0] : edges[-1] + 1] // width - base
        in_order = np.diff(edges).min() >= 0 and lengths.min(initial=0) >= 0
        if not (in_order and np.array_equal(offsets, ends[: len(offsets)])):
            raise data.damaged("its lengths, offsets and documents do not agree")
        for first, some, start, stop in document_blocks(np.diff(ends[edges - edges[0]])):
            tokens = np.fromfile(data.bin, data.dtype, stop - start, offset=(base + start) * width)
            yield number + first, some, tokens


def _numbered(blocks: Iterator[tuple[Array, Array]]) -> Blocks:
    number = 0
    for lengths, tokens in blocks:
        yield number, lengths, tokens
        number += len(lengths)


def _datatrove_blocks(piece: Piece) -> Blocks:
    index, size = f"{piece.path}.index", os.path.getsize(piece.path)
    edges = np.append(0, np.fromfile(index, "<i8"))
    width = size / max(1, edges[-1])
    if size and (width not in (2, 4) or np.diff(edges).min() < 0):
        raise damaged(piece.path, f"its size does not fit the documents that {index} lists")
    low, high = np.searchsorted(edges[:-1] * int(width), [piece.start, piece.stop or size + 1])
    for first, lengths, start, stop in document_blocks(np.diff(edges[low : high + 1])):
        offset = int((edges[low] + start) * width)
        tokens = np.fromfile(piece.path, f"<u{width:.0f}", stop - start, offset=offset)
        yield low + first, lengths, tokens


def _flat_ids(path: str, vocab_size: int) -> Array:
    """A flat file does not state the width of its ids, but wide ones have zeros in their tops."""
    head = np.fromfile(path, np.uint8, 1 << 16)
    is_llm_c = int.from_bytes(head[:4].tobytes(), "little") in LLM_C_MAGIC
    if is_llm_c or re.match(r"chunk-\d+-\d+", os.path.basename(path)):
        raise InputError(
            f"{path}: it is a file of llm.c or litdata, whose header `tokenized` does not "
            "read. Give the text under `files`, or `skip` it."
        )
    for width in 8, 4:
        if len(head) % width == 0 and not head.reshape(-1, width)[:, width // 2 :].any():
            break
    else:
        width = 4 if vocab_size > 1 << 16 else 2
    if os.path.getsize(path) % width:
        raise damaged(
            path, f"it has no index or header, and is no whole number of {width}-byte ids"
        )
    return np.memmap(path, f"<u{width}", "r") if len(head) else head


def _flat_documents(piece: Piece, ids: Array, eos: int | None) -> Iterator[tuple[Array, Array]]:
    """Cut a flat file after each EOS. A piece has the documents that start within its bytes."""
    if len(ids) and (eos is None or eos not in (ids[0], ids[-1])):
        raise InputError(
            f"{piece.path}: it is a flat file of ids, with no index, and it neither opens nor ends "
            f"with this run's EOS, but ends in {ids[-1]}. If that id ends its documents, set "
            "`tokenizer.eos_token`. If it was cut inside a document, join its files with `cat`; if "
            "it has lost its .idx, restore that."
        )

    def after_eos(byte: int | None) -> int:
        if not byte:
            return len(ids) if byte is None else 0
        for at in range(-(-byte // ids.itemsize) - 1, len(ids), BLOCK_TOKENS):
            if len(found := np.flatnonzero(ids[at : at + BLOCK_TOKENS] == eos)):
                return at + int(found[0]) + 1
        return len(ids)

    start, stop = after_eos(piece.start), after_eos(piece.stop)
    while start < stop:
        end = min(stop, after_eos((start + BLOCK_TOKENS) * ids.itemsize))
        tokens = np.array(ids[start:end])
        ends = np.union1d(np.flatnonzero(tokens == eos) + 1, [len(tokens)])
        lengths = np.diff(ends, prepend=0)
        # An EOS that opens the file, or follows another, ends no document.
        has_text = (lengths > 1) | (tokens[ends - 1] != eos)
        yield lengths[has_text], tokens[np.repeat(has_text, lengths)]
        start = end
        if isinstance(ids, np.memmap):  # The pages that were read would count as this job's memory.
            ids._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]


def _array_blocks(piece: Piece, eos: int | None) -> Blocks:
    """An array with a header is a shard, unless it is plainly nothing but ids."""
    try:
        return Shard(Path(piece.path)).blocks()
    except BadShard:
        with suppress(ValueError):
            ids = np.load(piece.path, mmap_mode="r", allow_pickle=False)
            if ids.ndim > 1:
                raise InputError(
                    f"{piece.path}: it is a table of packed rows. {UNPACKED}"
                ) from None
            if ids.dtype.kind == "u" and ids.dtype.itemsize <= 4:
                return _numbered(_flat_documents(piece, ids, eos))
        raise


def read_tokens(piece: Piece, vocab_size: int, eos: int | None) -> Blocks:
    """Yield (the first document's number, lengths, tokens)."""
    path = piece.path
    if path.endswith(".bin") and os.path.exists(f"{path[:-4]}.idx"):
        return _prefix_blocks(piece)
    if path.endswith(".ds") and os.path.exists(f"{path}.index"):
        return _datatrove_blocks(piece)
    if np.fromfile(path, np.uint8, 6).tobytes() == np.lib.format.MAGIC_PREFIX:
        return _array_blocks(piece, eos)
    return _numbered(_flat_documents(piece, _flat_ids(path, vocab_size), eos))
