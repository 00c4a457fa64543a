"""Move tokens from the shards' order into the segments', in two passes of large reads and writes.

A request is a row of three numbers: where a piece starts among the corpus's tokens, where it goes
among those of the segments, and its size. The first pass reads the shards straight through, and
files each piece under a block of neighbouring rows. The second arranges one block at a time.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tokenmill.bundle.order import Segment
from tokenmill.corpus.gather import Gatherer, gathered
from tokenmill.formats.exchange import Inbox, Run, read_into
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import by_partition
from tokenmill.steps.spread import BYTES_PER_PIECE, pool_bytes, tokens_in

START, PLACE, SIZE = range(3)  # The columns of a request.


class Pool(NamedTuple):
    """Pieces in memory."""

    tokens: Array
    starts: Array  # Where each lies in `tokens`.
    places: Array
    sizes: Array


class Blocks:
    """Some segments' tokens, numbered from first to last, and cut into blocks of whole rows."""

    def __init__(
        self, segments: list[Segment], dtype: "np.dtype[Any]", pieces: list[float]
    ) -> None:
        """`pieces` says about how many pieces a token of each segment has."""
        self.dtype, self.of_segment, edges = dtype, {}, [0]
        pairs = [
            (s, dtype.itemsize + BYTES_PER_PIECE * n) for s, n in zip(segments, pieces, strict=True)
        ]
        self.memory = pool_bytes(sum(tokens_in([segment]) * size for segment, size in pairs))
        for segment, token_bytes in pairs:
            first, width = len(edges) - 1, segment.length + 1
            size = max(1, int(self.memory / token_bytes) // width) * width
            stop = edges[-1] + (segment.stop - segment.start) * width
            edges += [*range(edges[-1] + size, stop, size), stop]
            self.of_segment[segment.prefix] = range(first, len(edges) - 1)
        self.edges = np.array(edges, np.uint64)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def pools(self, gatherer: Gatherer, requests: Iterable[Array], memory: float) -> Iterator[Pool]:
        """Read sorted blocks of requests. A pool lasts until the next one is asked for."""
        pending: list[Array] = []
        tokens, filled, held = np.empty(0, self.dtype), 0, 0

        def pool() -> Pool:
            rows = np.concatenate(pending)
            return Pool(
                tokens, np.cumsum(rows[:, SIZE]) - rows[:, SIZE], rows[:, PLACE], rows[:, SIZE]
            )

        for rows in requests:
            while len(rows):
                costs = held + np.cumsum(rows[:, SIZE] * self.dtype.itemsize + BYTES_PER_PIECE)
                count = max(0 if pending else 1, int(np.searchsorted(costs, memory, "right")))
                some, rows = rows[:count], rows[count:]
                if not pending and (size := int(max(memory, costs[0]))) > tokens.nbytes:
                    tokens = np.empty(size // self.dtype.itemsize + 1, self.dtype)
                for ids in gatherer.read(some[:, START], some[:, SIZE]):
                    tokens[filled : (filled := filled + len(ids))] = ids
                pending.append(some)
                if len(rows):
                    yield pool()
                    pending, filled, held = [], 0, 0
                else:
                    held = int(costs[-1])
        if pending:
            yield pool()

    def run_of(self, pool: Pool) -> Run:
        """A slice is its number of pieces, their places, their sizes and their tokens."""
        order, edges = by_partition(
            np.searchsorted(self.edges, pool.places, "right") - 1, len(self)
        )

        def buffers(chosen: Array) -> Iterator[Any]:
            if len(chosen):
                sizes = pool.sizes[chosen]
                yield np.concatenate(
                    [np.array([len(chosen)], "<u8"), pool.places[chosen], sizes]
                ).data
                yield from (ids.data for ids in gathered(pool.tokens, pool.starts[chosen], sizes))
                yield bytes(-int(sizes.sum()) * self.dtype.itemsize % 8)

        return Run(0, 8, (buffers(order[low:high]) for low, high in pairwise(edges.tolist())))

    def received(self, inbox: Inbox, block: int) -> Pool:
        slices = list(inbox.slices(block))
        data = np.empty(sum(part.size for part in slices), np.uint8)
        at = 0
        width = self.dtype.itemsize
        columns = [np.empty((3, 0), np.uint64)]
        for part in slices:
            read_into(data[at : at + part.size], part)
            words = data[at : at + part.size].view("<u8")
            places, sizes = words[1 : 1 + 2 * int(words[0])].reshape(2, -1)
            first = (at + 8 + 16 * len(sizes)) // width
            columns.append(np.stack([first + np.cumsum(sizes) - sizes, places, sizes]))
            at += part.size
        return Pool(data.view(self.dtype), *np.concatenate(columns, axis=1))

    def arranged(self, pool: Pool, block: int, padding: int) -> Iterator[Array]:
        """A block's tokens in order. Whatever no piece fills is padding."""
        order = np.argsort(pool.places)
        starts, places, sizes = (column[order].astype(np.int64) for column in pool[1:])
        gaps = np.append(places[1:], int(self.edges[block + 1])) - places - sizes
        done, ends = 0, np.cumsum(sizes)
        for ids in gathered(pool.tokens, starts, sizes):
            own = slice(*np.searchsorted(ends, [done, done + len(ids)], "right"))
            if gaps[own].any():
                ids = np.insert(ids, np.repeat(ends[own] - done, gaps[own]), padding)
            done = int(ends[own.stop - 1])
            yield ids
