"""How a phase shares a source's rows among its groups."""

import numpy as np

from tokenmill.base.errors import TokenmillError, name_some
from tokenmill.bundle.order import Phase
from tokenmill.config.groups import names_group, source_in
from tokenmill.config.model import Config
from tokenmill.formats.shard import Array


class GroupMix:
    def __init__(self, config: Config, source: str, tokens: dict[str, int]) -> None:
        """`tokens` has each group's training tokens."""
        self.source, self.names = source, list(tokens)
        self.tokens = np.array(list(tokens.values()), float)
        self.weights = self.tokens.copy()
        for pattern, rate in config.sources[source].upsample.items():
            self.weights[self._named(f"{source}/{pattern}", f"sources.{source}.upsample")] *= rate

    def _named(self, pattern: str, place: str) -> Array:
        if not (found := np.array([names_group(pattern, name) for name in self.names])).any():
            sizes = map("{} ({:,.0f})".format, self.names, self.tokens)
            raise TokenmillError(
                f"{place}: no group is named {pattern!r}. Those that have training tokens are "
                f"{name_some(sizes, 30)}."
            )
        return found

    def shares(self, phase: Phase) -> Array:
        """Each group's share of the rows that the phase takes of the source."""
        shares = np.zeros(len(self.names))
        for pattern, share in (phase.patterns or phase.mix).items():
            if source_in(pattern) == self.source:
                weights = self.weights * self._named(pattern, f"the mix of the phase {phase.name}")
                if not weights.any():
                    raise TokenmillError(
                        f"the phase {phase.name} takes {pattern}, but `upsample` gives all of that "
                        "0. Raise it there, or take other groups."
                    )
                shares += share * weights / weights.sum()
        shares /= shares.sum()
        return shares


def _due(shares: Array, start: int, stop: int) -> tuple[Array, Array]:
    """How many rows of each group are due by the row `start`, and the groups of those that follow.

    A group's Nth row is due once its share of the rows so far has reached N. So its rows are spread
    evenly, and no row depends on how many follow it.
    """
    done = (shares * start).astype(np.int64)
    counts = (shares * (stop + len(shares) + 1)).astype(np.int64) - done
    groups = np.repeat(np.arange(len(shares)), counts)
    numbers = np.arange(1, len(groups) + 1) + np.repeat(done + counts - np.cumsum(counts), counts)
    return done, groups[np.argsort(numbers / shares[groups], kind="stable")][: stop - done.sum()]


def groups_of_rows(shares: Array, start: int, stop: int) -> Array:
    """The groups of some of the rows that a phase takes of a source."""
    done, following = _due(shares, start, stop)
    return following[start - done.sum() :]


def rows_by_group(shares: Array, rows: int) -> Array:
    """How many of the first `rows` each group gives."""
    done, following = _due(shares, rows, rows)
    counts: Array = done + np.bincount(following, minlength=len(shares))
    return counts
