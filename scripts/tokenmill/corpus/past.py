"""Read what the kept rows of `continue_from` have served, from the files that keep_past links."""

from collections.abc import Iterator

import numpy as np

from tokenmill.bundle.order import Segment
from tokenmill.bundle.stored_rows import OpenSegment
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table
from tokenmill.plan.model import Plan

# A text's mark says what the past did with it. It is 0 for a text that it never used, HELD for one
# that it holds out, and otherwise one more than the last epoch in which the text was read.
HELD = 255


def kept_segments(plan: Plan) -> list[Segment]:
    return [segment for segment in plan.order.segments if segment.checksum] if plan.order else []


def _opened(plan: Plan) -> Iterator[tuple[OpenSegment, int]]:
    """Each kept segment, with the number of pieces in the rows that are kept of it."""
    for segment in kept_segments(plan):
        opened = OpenSegment(plan.paths.sample, segment)
        yield opened, int(opened.indexed.first_sequences[segment.stop - segment.start])


def count_kept_pieces(plan: Plan) -> int:
    return sum(count for _, count in _opened(plan))


def kept_pieces(plan: Plan) -> Iterator[tuple[OpenSegment, Array, Array]]:
    """Yield blocks of the kept pieces, with their segment and their numbers in it."""
    for opened, count in _opened(plan):
        assert opened.segment.pieces is not None
        first = 0
        for pieces in Table(plan.paths.sample / opened.segment.pieces.path).blocks(count):
            yield opened, first + np.arange(len(pieces)), pieces
            first += len(pieces)
