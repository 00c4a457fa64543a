"""Which source gives each row of a phase: the one that is furthest behind its share.

Rows are dealt a period at a time, and each period makes up for the rounding of those before it. Any
job can then find its place, and no row depends on the phase's length.
"""

import math
from functools import lru_cache

import numpy as np

from tokenmill.base.compiled import compiled_if_worth_it
from tokenmill.bundle.order import Phase
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import joined
from tokenmill.plan.mix import PERIOD, rows_after


def _pick_loop(parts: Array, period: int, picks: Array) -> None:
    behind = np.zeros(len(parts), np.int64)
    for row in range(len(picks)):
        behind += parts
        picks[row] = best = behind.argmax()
        behind[best] -= period


@lru_cache(8)
def _pattern(parts: tuple[int, ...], rows: int) -> Array:
    """The first `rows` picks of a period that gives each source its part."""
    lowest = np.array(parts) // math.gcd(*parts)
    picks = np.empty(min(int(lowest.sum()), rows), np.uint32)
    loop = compiled_if_worth_it(8 * len(picks), _pick_loop) or _pick_loop
    loop(lowest, int(lowest.sum()), picks)
    return np.tile(picks, -(-rows // len(picks)))[:rows]


class Schedule:
    def __init__(self, phase: Phase) -> None:
        self.rows, self.mix = phase.stop - phase.start, phase.mix

    def _period(self, number: int) -> Array:
        parts = np.subtract(rows_after(self.mix, number + 1), rows_after(self.mix, number))
        return _pattern(tuple(parts.tolist()), min(PERIOD, self.rows))

    def sources(self, start: int, stop: int) -> Array:
        """For these rows of the phase, indices into its mix."""
        numbers = range(start // PERIOD, (stop - 1) // PERIOD + 1)
        cuts = ((n, slice(max(0, start - n * PERIOD), stop - n * PERIOD)) for n in numbers)
        return np.concatenate([self._period(number)[cut] for number, cut in cuts])

    def counts(self, rows: int) -> list[int]:
        """How many of the phase's first `rows` each source gives."""
        periods, rest = divmod(rows, PERIOD)
        extra = np.bincount(self._period(periods)[:rest], minlength=len(self.mix))
        return [int(count) for count in extra + rows_after(self.mix, periods)]


def interleaved(turns: Array, blocks: list[Array], sizes: list[Array]) -> tuple[Array, Array]:
    """Deal out rows that were read queue by queue. `turns` has each row's queue.

    `blocks` hold the pieces, and `sizes` how many each row has. Returns both in the new order.
    """
    places, by_queue = np.argsort(np.argsort(turns, kind="stable")), np.concatenate(sizes)
    per_row = by_queue[places]
    shifts = np.repeat(np.cumsum(by_queue)[places] - np.cumsum(per_row), per_row)
    return joined(blocks).take(shifts + np.arange(len(shifts))), per_row
