"""A shard is the tokenized form of some input: a 1-D .npy file of [n][n lengths][tokens]."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.base.errors import TokenmillError

Array = NDArray[Any]
BLOCK_TOKENS = 1 << 18  # A block this small stays in the CPU's cache between passes.
BLOCK_DOCUMENTS = 1 << 16


class BadShard(TokenmillError):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"{path}: {cause}.")


def narrowest(vocab_size: int) -> "np.dtype[Any]":
    return np.dtype("<u2" if vocab_size <= 1 << 16 else "<u4")


class Shard:
    """A shard, opened as its users open it: np.load, memory-mapped, never unpickling."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            data = np.load(path, mmap_mode="r", allow_pickle=False)
        except FileNotFoundError:
            raise BadShard(path, "the shard is missing") from None
        except OSError as error:
            # A failing disk does not show that the shard is bad, so it must not be set aside.
            raise OSError(error.errno, error.strerror, str(path)) from None
        except Exception as error:  # A damaged header can fail anywhere in numpy's parser.
            cause = "is truncated" if "mmap length" in str(error) else "is not a plain .npy array"
            raise BadShard(path, f"the file {cause}") from None
        # CEPE writes an empty input as the float64 array [0].
        if isinstance(data, np.memmap) and data.shape == (1,) and data.dtype.kind == "f":
            data = data.view(f"i{data.itemsize}")
        if not isinstance(data, np.memmap) or data.ndim != 1 or data.dtype.kind not in "iu":
            raise BadShard(path, "it is not a 1-D array of integers")
        if not len(data) or not 0 <= int(data[0]) < len(data):
            raise BadShard(path, "its first value is not a count of documents that it could hold")
        if path.stat().st_size != data.offset + data.nbytes:
            raise BadShard(path, "there are extra bytes after the array")
        self.map: mmap.mmap = data._mmap  # type: ignore[attr-defined]
        self.documents = int(data[0])
        self.lengths: Array = np.asarray(data[1 : 1 + self.documents])
        self.tokens: Array = np.asarray(data[1 + self.documents :])
        if self.documents and not 0 <= self.lengths.min() <= self.lengths.max() <= len(self.tokens):
            raise BadShard(path, "a document's length is negative or larger than the shard")
        if (total := int(self.lengths.sum(dtype=np.int64))) != len(self.tokens):
            raise BadShard(
                path, f"its lengths add up to {total:,}, but it holds {len(self.tokens):,} tokens"
            )

    def blocks(self, checksum: str | None = None) -> Iterator[tuple[int, Array, Array]]:
        """Yield (first document, lengths, tokens) in order, then verify the checksum."""
        total = xxhash.xxh3_128()
        if checksum:
            total.update(memoryview(self.map)[: len(self.map) - self.tokens.nbytes])
        released = 0
        for first, lengths, start, stop in document_blocks(self.lengths):
            if checksum:
                total.update(self.tokens[start:stop].data)
            yield first, lengths, self.tokens[start:stop]
            if stop - released > 32 * BLOCK_TOKENS:
                self.map.madvise(mmap.MADV_DONTNEED)  # SLURM counts mapped pages as memory in use.
                released = stop
        if checksum and total.hexdigest() != checksum:
            raise BadShard(self.path, "its checksum differs from the one in its receipt")


def document_blocks(lengths: Array) -> Iterator[tuple[int, Array, int, int]]:
    """Runs of whole documents: (first document, lengths, first token, end of tokens)."""
    base = 0
    for first in range(0, len(lengths), BLOCK_DOCUMENTS):
        some = lengths[first : first + BLOCK_DOCUMENTS].astype(np.int64)
        edges = np.concatenate([[base], base + np.cumsum(some)])
        low = 0
        while low < len(some):
            high = min(len(some), int(np.searchsorted(edges, edges[low] + BLOCK_TOKENS)))
            yield first + low, some[low:high], int(edges[low]), int(edges[high])
            low = high
        base = int(edges[-1])


def document_hashes(lengths: Any, tokens: Array) -> Array:
    """A hash of each document's ids, whatever their width."""
    documents = np.split(tokens.astype("<u4"), np.cumsum(lengths)[:-1])
    return np.fromiter((xxhash.xxh3_64_intdigest(ids.data) for ids in documents), "<u8")
