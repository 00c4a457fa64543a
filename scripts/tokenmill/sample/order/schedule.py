"""Which source gives each row of a phase: the one that is furthest behind its share.

Shares are rounded to whole parts of one period, so the pattern repeats exactly. Any job can then
find its place in it, and no row depends on the phase's length.
"""

import math
from functools import cached_property

import numpy as np

from tokenmill.bundle.order import Phase
from tokenmill.compiled import compiled_if_worth_it
from tokenmill.formats.shard import Array
from tokenmill.units import apportion

PERIOD = 630_000  # Thirds, sevenths, ninths and four decimal places all divide it.


def _pick_loop(parts: Array, period: int, picks: Array) -> None:
    behind = np.zeros(len(parts), np.int64)
    for row in range(len(picks)):
        behind += parts
        picks[row] = best = behind.argmax()
        behind[best] -= period


class Schedule:
    def __init__(self, phase: Phase) -> None:
        self.rows = phase.stop - phase.start
        parts = [max(1, part) for part in apportion(PERIOD, phase.mix).values()]
        self.parts = np.array(parts) // math.gcd(*parts)
        self.period = int(self.parts.sum())

    @cached_property
    def _pattern(self) -> Array:
        picks = np.empty(min(self.period, self.rows), np.uint32)
        loop = compiled_if_worth_it(8 * len(picks), _pick_loop) or _pick_loop
        loop(self.parts, self.period, picks)
        return picks

    def sources(self, start: int, stop: int) -> Array:
        """For these rows of the phase, indices into its mix."""
        picks: Array = self._pattern[np.arange(start, stop) % self.period]
        return picks

    def counts(self, rows: int) -> list[int]:
        """How many of the phase's first `rows` each source gives."""
        periods, rest = divmod(rows, self.period)
        extra = np.bincount(self._pattern[:rest], minlength=len(self.parts))
        return [int(count) for count in periods * self.parts + extra]
