"""Cut and pack documents into rows of `length` + 1 tokens.

A row that goes on with a document starts with the last token of the row before it, so every token
is a label once. Both packings work row by row, so no row depends on how many are wanted after it.
"""

from typing import NamedTuple

import numpy as np

from tokenmill.base.compiled import compiled_if_worth_it
from tokenmill.bundle.origins import PIECE
from tokenmill.formats.shard import Array

PADDING = -1  # In place of a span's number.
LARGE_GAP = 16  # A gap of over this fraction of a row is worth starting a long document in.
PYTHON_STEPS_PER_DOCUMENT = 10


class Packed(NamedTuple):
    pieces: Array
    per_row: Array  # How many pieces each row has.
    left: Array  # The spans that are still unread, in order.


def _pieces(spans: Array, numbers: Array, starts: Array, sizes: Array, context: Array) -> Array:
    pieces, chosen = np.zeros(len(numbers), PIECE), spans.take(numbers)
    for name in "hash", "offset", "shard", "document", "length", "epoch":
        pieces[name] = chosen[name]
    pieces["start"], pieces["context"] = starts, context
    pieces[numbers == PADDING] = 0
    pieces["size"] = sizes
    return pieces


def concat_rows_in(spans: Array, length: int) -> int:
    tokens = int((spans["length"] - spans["start"]).sum())
    if spans["start"][:1].any():  # The first row starts with the last token that was read.
        tokens += 1
    return max(0, tokens - 1) // length


def concat(spans: Array, length: int, rows: int) -> Packed:
    """`spans` must hold that many rows."""
    starts, goes_on = spans["start"].astype(np.int64), bool(spans["start"][0])
    starts[0] -= goes_on
    ends = np.cumsum(spans["length"] - starts)
    begins, edges = ends - (spans["length"] - starts), np.arange(rows + 1) * length
    holders = np.searchsorted(ends, edges, "right")  # The spans that hold the rows' shared tokens.
    per_row = np.diff(holders) + 1
    firsts, row = np.cumsum(per_row) - per_row, np.repeat(np.arange(rows), per_row)
    numbers = np.arange(len(row)) - row + holders[0]
    low = np.maximum(begins[numbers], edges[row])
    high = np.minimum(ends[numbers], edges[row + 1] + 1)
    context = np.zeros(len(row), bool)
    context[firsts[0 if goes_on else 1 :]] = True
    pieces = _pieces(spans, numbers, starts[numbers] + low - begins[numbers], high - low, context)
    # The last span stays even if it is used up, since the next row starts with its last token.
    left = spans[holders[-1] :]
    left["start"][0] = pieces["start"][-1] + pieces["size"][-1]
    return Packed(pieces, per_row, left)


def _best_fit_loop(
    unread: Array, lengths: Array, by_size: Array, fitting: Array, rows: int, stop: int, out: Array
) -> int:
    """Fill `out` with (row, span, unread tokens before, tokens taken). Returns their number.

    `by_size` lists the spans by rising size, and `fitting[N]` counts those of at most N tokens.
    It ends after `rows` rows, or when the first `stop` spans are used up.
    """
    width, count = len(fitting) - 1, len(unread)
    # Following `smaller` from a place in `by_size` skips the spans that are known to be taken.
    smaller = np.arange(count + 1)
    following = long = done = 0
    begun = -1
    for row in range(rows):
        room = width
        while room:
            while following < count and unread[following] == 0:
                following += 1
            if room == width:
                if begun < 0 and following >= stop:
                    return done
                span = begun if begun >= 0 else following
                room -= unread[span] < lengths[span]  # This is the token that rows share.
            elif following < count and unread[following] <= room:
                span = following
            else:
                place = fitting[room]
                while place and (smaller[place] != place or unread[by_size[place - 1]] == 0):
                    smaller[place] = smaller[min(smaller[place], place - 1)]
                    place = smaller[place]
                while long < count and unread[long] <= width:
                    long += 1
                if place:
                    span = by_size[place - 1]
                elif long < count and room * LARGE_GAP > width:
                    span = long
                else:
                    out[done, 0], out[done, 1], out[done, 2], out[done, 3] = row, PADDING, 0, room
                    done += 1
                    break
            taken = min(room, unread[span])
            out[done, 0], out[done, 1], out[done, 2], out[done, 3] = row, span, unread[span], taken
            unread[span] -= taken
            begun = span if unread[span] else -1
            room, done = room - taken, done + 1
    return done


def best_fit(spans: Array, length: int, rows: int, stop: int) -> Packed:
    """Documents keep their order while they fit. A row's gap then takes the largest that does.

    Only a document that is longer than a row is cut. Any gap that is left is padding.
    """
    lengths = spans["length"].astype(np.int64)
    unread = lengths - spans["start"]
    by_size = np.lexsort((-np.arange(len(spans)), unread))  # Of equal ones, the earliest is taken.
    fitting = np.searchsorted(unread[by_size], np.arange(length + 2), "right")
    out = np.empty((3 * len(spans) + int(unread.sum()) // length + 2, 4), np.int64)
    loop = compiled_if_worth_it(PYTHON_STEPS_PER_DOCUMENT * stop, _best_fit_loop) or _best_fit_loop
    row, numbers, before, taken = out[: loop(unread, lengths, by_size, fitting, rows, stop, out)].T
    starts = lengths[numbers] - before
    context = (np.diff(row, prepend=-1) > 0) & (starts > 0)
    pieces = _pieces(spans, numbers, starts - context, taken + context, context)
    left = spans.copy()
    left["start"] = lengths - unread
    left = left.compress(unread > 0)
    begun_first = np.argsort(left["start"] == 0, kind="stable")
    return Packed(pieces, np.bincount(row), left.take(begun_first))
