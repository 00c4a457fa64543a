"""Read documents that are tokens already: a Megatron prefix, or a shard in CEPE's layout."""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.errors import InputError
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import BLOCK_DOCUMENTS, Array, Shard, document_blocks
from tokenmill.readers.model import Piece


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

    return firsts, range(
        first_from(piece.start), count if piece.stop is None else first_from(piece.stop)
    )


def _prefix_blocks(piece: Piece) -> Iterator[tuple[int, Array, Array]]:
    data = Indexed(piece.path.removesuffix(".bin"))
    if data.dtype.kind == "f" or data.canary_tokens:
        what = "a segment of an order" if data.canary_tokens else "floating-point numbers"
        raise InputError(f"{data.idx} holds {what}, not documents of ids. Leave it out.")
    data.verify_bin()
    if (
        extra := Path(data.bin).stat().st_size
        - data.token_start(data.sequences) * data.dtype.itemsize
    ):
        raise data.damaged(f"it leaves out the last {extra:,} bytes of its .bin")
    firsts, documents = _documents_of(data, piece)
    for number in documents[::BLOCK_DOCUMENTS]:
        edges = np.asarray(firsts[number : min(number + BLOCK_DOCUMENTS, documents.stop) + 1])
        lengths, base = data.lengths[edges[0] : edges[-1]], data.token_start(int(edges[0]))
        ends = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        offsets = data.offsets[edges[0] : edges[-1] + 1] // data.dtype.itemsize - base
        in_order = np.diff(edges).min() >= 0 and lengths.min(initial=0) >= 0
        if not (in_order and np.array_equal(offsets, ends[: len(offsets)])):
            raise data.damaged("its lengths, offsets and documents do not agree")
        for first, some, start, stop in document_blocks(np.diff(ends[edges - edges[0]])):
            offset = (base + start) * data.dtype.itemsize
            yield (
                number + first,
                some,
                np.fromfile(data.bin, data.dtype, stop - start, offset=offset),
            )


def read_tokens(piece: Piece) -> Iterator[tuple[int, Array, Array]]:
    """Yield (the first document's number in the file, lengths, tokens)."""
    return (
        _prefix_blocks(piece) if piece.path.endswith(".bin") else Shard(Path(piece.path)).blocks()
    )
