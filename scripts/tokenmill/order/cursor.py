"""Take a source's rows from its queue, phase after phase, going on where the last one ended."""

from collections.abc import Iterator

import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.formats.spills import joined
from tokenmill.formats.tables import Table
from tokenmill.order.packing import Packed, best_fit, concat, concat_rows_in
from tokenmill.order.queue import Shuffle
from tokenmill.steps.records import CursorState

ROWS_AT_ONCE = 1 << 18
SPANS_AT_ONCE = 1 << 18
# Best-fit chooses from enough documents for this many rows, and at least this many documents.
WINDOW = 4096
LARGEST_WINDOW = 1 << 18


class Exhausted(Exception):
    pass


class Cursor:
    def __init__(self, queue: Shuffle, group: int, state: CursorState | None, front: Array) -> None:
        """`state` and `front` are those that an earlier job has left."""
        self.queue, self.group, self.spans = queue, group, front
        self.tokens, first = int(queue.mix.tokens[group]), int(queue.first_epochs[group])
        # Many queues are open at once, so each holds fewer spans.
        self.at_once = max(SPANS_AT_ONCE // 128, SPANS_AT_ONCE // len(queue.groups), 1)
        self.window = max(WINDOW // 16, WINDOW // len(queue.groups))
        self.state = state or CursorState(first - 1)
        self.blocks: Iterator[Array] = iter(())
        if self.state.epoch >= first:
            self._open_epoch()

    @property
    def epochs(self) -> float:
        """How often the group has been read, counting what an earlier bundle read."""
        if not (served := self.state.served):
            return 0.0
        last = max(served, key=int)
        return int(last) + 1 - (self.state.unread[last] - served[last]) / self.tokens

    def _read(self, places: list[tuple[Table, range]], skipped: int) -> Iterator[Array]:
        for table, rows in places:
            for start in rows[skipped :: self.at_once]:
                yield table.read(start, min(start + self.at_once, rows.stop))
            skipped = max(0, skipped - len(rows))

    def _open_epoch(self) -> None:
        state = self.state
        state.unread[str(state.epoch)], places = self.queue.epoch(self.group, state.epoch)
        self.blocks = self._read(places, state.taken)

    def _more_of_epoch(self) -> bool:
        if (block := next(self.blocks, None)) is not None:
            self.spans = joined([self.spans, block])
            self.state.taken += len(block)
        return block is not None

    def _more(self) -> None:
        while not self._more_of_epoch():
            self.state.epoch, self.state.taken = self.state.epoch + 1, 0
            if self.state.epoch >= self.queue.max_epochs or not self.queue.tokens:
                raise Exhausted
            self._open_epoch()

    def _concat(self, length: int, rows: int) -> Packed:
        while not (available := concat_rows_in(self.spans, length)):
            self._more()
        return concat(self.spans, length, min(rows, available, ROWS_AT_ONCE))

    def _window(self, length: int) -> int | None:
        """How many spans best-fit may choose from, or None for all that is left of the epoch."""
        while True:
            ends = np.cumsum(self.spans["length"][:LARGEST_WINDOW], dtype=np.int64)
            size = max(self.window, int(np.searchsorted(ends, self.window * length)))
            if size < len(self.spans):
                return size if self.spans["epoch"][size] == self.spans["epoch"][0] else None
            if self.spans["epoch"][0] != self.state.epoch or not self._more_of_epoch():
                return None

    def _best_fit(self, length: int, rows: int) -> Packed:
        if len(self.spans) and self.spans["start"][0] == self.spans["length"][0]:
            self.spans = self.spans[1:]
        if not len(self.spans):
            self._more()
        # No window crosses into the next epoch, which would repeat a text before the source ends.
        if size := self._window(length):
            stop = size // 2  # The other half is there to fill gaps from.
        else:
            size = stop = int(np.searchsorted(self.spans["epoch"], self.spans["epoch"][0], "right"))
        pieces, per_row, left = best_fit(self.spans[:size], length, rows, stop)
        self.spans[size - len(left) : size] = left
        return Packed(pieces, per_row, self.spans[size - len(left) :])

    def take(self, rows: int, length: int, packing: str) -> Iterator[tuple[Array, Array]]:
        """Yield the pieces of the next `rows` rows, and how many of them each row has."""
        pack = self._concat if packing == "concat" else self._best_fit
        while rows:
            pieces, per_row, self.spans = pack(length, rows)
            fresh = np.where(pieces["length"] > 0, pieces["size"] - pieces["context"], 0)
            for epoch in np.flatnonzero(tokens := np.bincount(pieces["epoch"], fresh)).tolist():
                served = self.state.served
                served[str(epoch)] = served.get(str(epoch), 0) + int(tokens[epoch])
            if self.epochs > self.queue.max_epochs + 1e-12:
                raise Exhausted
            yield pieces, per_row
            rows -= len(per_row)
