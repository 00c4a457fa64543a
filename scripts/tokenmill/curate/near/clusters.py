"""The size of each document's cluster: itself, and all near-duplicates that were removed for it."""

from pathlib import Path

import numpy as np

from tokenmill.formats.fates import Fates
from tokenmill.formats.matches import SortedFiles

WINDOW = 1 << 24


def count_clusters(matches: SortedFiles, documents: int, sizes: Fates, folder: Path) -> None:
    """A removed document may have matched one that was removed too, so sizes flow to the earliest.

    Windows are taken from the last to the first. What each owes to an earlier one waits in a file.
    """
    for start in reversed(range(0, documents, WINDOW)):
        own = np.ones(min(WINDOW, documents - start), np.int64)
        if (owed := folder / str(start)).exists():
            places, counts = np.fromfile(owed, np.int64).reshape(-1, 2).T
            np.add.at(own, places - start, counts)
        rows = np.concatenate(
            [np.empty((0, 3), np.uint64), *matches.between(start, start + WINDOW)]
        )
        removed, matched = rows[:, :2].astype(np.int64).T
        targets = np.arange(start, start + len(own))
        targets[removed - start] = matched
        while True:
            further = np.where(matched >= start, targets[(matched - start).clip(0)], matched)
            if (further == matched).all():
                break
            targets[removed - start] = matched = further
        counts, is_inside = own[removed - start], matched >= start
        np.add.at(own, matched[is_inside] - start, counts[is_inside])
        sizes.write(start, own.clip(max=2**32 - 1))
        windows = matched // WINDOW * WINDOW
        for window in np.unique(windows[~is_inside]).tolist():
            with (folder / str(window)).open("ab") as file:
                file.write(np.column_stack([matched, counts])[windows == window].data)
