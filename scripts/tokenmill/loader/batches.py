"""tokenmill.Batches: a batch sampler whose state is the rows that all ranks have consumed.

That count does not depend on the batch size or the ranks, so a run may resume with others.
"""

import multiprocessing
import os
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenmill.base.errors import UsageError, notice, require
from tokenmill.bundle.compare import continue_setting, first_difference
from tokenmill.bundle.order import ORDER
from tokenmill.bundle.users import record_training
from tokenmill.loader.rows import Rows


def require_whole_steps(rows: Rows, start: int, change: int, step: int) -> None:
    if over := (change - start) % step:
        raise UsageError(
            f"{rows.folder}: the length changes at row {change:,}, and steps of {step:,} rows from "
            f"row {start:,} would mix two lengths. Use a batch size that divides "
            f"{change - start:,}, or add {step - over:,} rows to that phase."
        )


class Batches:
    """Row numbers for a DataLoader's `batch_sampler`. Ranks take consecutive batches in turn.

    `batch_size` is one rank's, and `start` counts the rows that all ranks have consumed. Each
    iteration begins at `start`, and ends with the last step that gives every rank a whole batch.
    """

    def __init__(
        self, rows: Rows, batch_size: int, rank: int = 0, world_size: int = 1, start: int = 0
    ) -> None:
        require(isinstance(rows, Rows), "Batches takes what tokenmill.rows returns. Give it that.")
        require(batch_size > 0, f"batch_size is {batch_size}. Give 1 or more.")
        require(
            0 <= rank < world_size,
            f"there is no rank {rank} in a world_size of {world_size}. Ranks count from 0.",
        )
        self.rows, self.batch_size, self.rank, self.world_size = rows, batch_size, rank, world_size
        self._move_to(start)
        if rows.shifted and not rank and "transformers.modeling_utils" in sys.modules:
            notice(
                "these `labels` are the next tokens. A Hugging Face model that is given them "
                "shifts them again; for one, use `tokenmill.rows(...).for_transformers()`"
            )

    def _require_within(self, consumed: int) -> None:
        require(
            0 <= consumed <= len(self.rows),
            f"{self.rows.folder} has {len(self.rows):,} rows, so {consumed:,} cannot have been "
            "consumed. Check the bundle, or lengthen its last phase.",
        )

    def _move_to(self, start: int) -> None:
        self._require_within(start)
        self.start = self._dealt = start
        self._last_dealt: int | None = None
        self._has_workers = False

    def __len__(self) -> int:
        return (len(self.rows) - self.start) // (self.batch_size * self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        self._move_to(self.start)
        return self._deal()

    def _deal(self) -> Iterator[list[int]]:
        step, count = self.batch_size * self.world_size, len(self.rows)
        self._has_workers = bool(multiprocessing.active_children())
        start = self.start
        for stop in *(row for row in self.rows.length_changes if row > start), count:
            # This is checked ahead, so that a run fails as it starts and not days later.
            if stop < count:
                require_whole_steps(self.rows, start, stop, step)
            for row in range(start, stop - step + 1, step):
                first = row + self.rank * self.batch_size
                self._dealt, self._last_dealt = row + step, first + self.batch_size - 1
                yield list(range(first, first + self.batch_size))
            start = stop

    def state_dict(self, consumed: int | None = None) -> dict[str, Any]:
        """The state after `consumed` rows of all ranks, or else after the last batch given out.

        It is the same on every rank, and holds only what JSON can.
        """
        if consumed is None:
            ahead = self._has_workers and self._last_dealt not in (None, self.rows.last_read)
            # StatefulDataLoader keeps each state until its batch is served, so it may ask ahead.
            if ahead and not sys._getframe(1).f_globals.get("__name__", "").startswith("torchdata"):
                raise UsageError(
                    "the DataLoader's workers fetch ahead, so this state would skip rows that "
                    "were never trained on. Call `state_dict(consumed)` with the rows that all "
                    "ranks have trained on, or save the state of a StatefulDataLoader."
                )
            consumed = self._dealt
        self._require_within(consumed := int(consumed))
        probes = self.rows.probes(consumed)
        state = {"rows": consumed, "probes": probes, "digest": self.rows.digest(probes)}
        return state | {"bundle": self._checkpointed_bundle}

    @cached_property
    def _checkpointed_bundle(self) -> str | None:
        """A checkpoint now depends on the bundle, so `gc` must spare it. `exec` sees to its own."""
        bundle = self.rows.bundle if self.rows.split == "train" else None
        if bundle and os.environ.get("TOKENMILL_BUNDLE") != str(bundle):
            record_training(bundle, Path(sys.argv[0]).name)
        return str(bundle) if bundle else None

    def _has_rows_of(self, state: Mapping[str, Any]) -> bool:
        """The probes are a spot check. Where both bundles can be seen, every row is compared."""
        if state["rows"] > len(self.rows) or self.rows.digest(state["probes"]) != state["digest"]:
            return False
        old, new = state.get("bundle") and Path(state["bundle"]), self.rows.bundle
        if not (old and new) or not all((each / "data" / ORDER).is_file() for each in (old, new)):
            return True
        return old == new or first_difference(old, new, state["rows"]) is None

    def load_state_dict(self, state: Mapping[str, Any], override: str | None = None) -> None:
        """`override` tells the user how to go on regardless, if not by `start`."""
        require(
            {"rows", "probes", "digest"} <= state.keys(),
            "this is not a state of tokenmill.Batches. To begin at a plain row, give `start`.",
        )
        consumed, bundle = state["rows"], state.get("bundle") or "THAT_BUNDLE"
        if not self._has_rows_of(state):
            raise UsageError(
                f"the first {consumed:,} rows of {self.rows.folder} are not those that this state "
                f"was trained on. To go on with the old data, use its bundle:\n  {bundle}\n"
                "To go on with the new data, set this under `order`, and run tokenmill:\n"
                f"  {continue_setting(bundle, consumed)}\n"
                f"To go on regardless, give {override or f'`start={consumed}` and load no state'}."
            )
        self._move_to(consumed)
