"""Drop exact and near duplicates. Only documents that passed screening take part."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tokenmill.base.files import Stored, temporary_folder
from tokenmill.corpus.places import Places
from tokenmill.curate.near import band_files
from tokenmill.curate.repeats import Deduplicator
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.formats.matches import rows_between, save_rows
from tokenmill.formats.shard import Array
from tokenmill.steps.records import Cluster

WINDOW = 1 << 22
NO_MATCH = np.uint64(2**64 - 1)
CLUSTERS_SHOWN = 10
CLUSTERS_FOLLOWED = 10_000  # Of each window, only this many of the largest are counted.


def drop_exact(fates: Fates, places: Places) -> None:
    with temporary_folder(places.plan.paths.sample / "dedup") as spill:
        deduplicator = Deduplicator(spill, places.documents)
        for name in places.plan.sources:
            for first, rows in places.rows(name, "hash"):
                kept = np.flatnonzero(fates.read(first, len(rows["hash"])) < len(SPLIT_FATES))
                deduplicator.add(rows["hash"][kept], first + kept)
        for repeats in deduplicator.repeated_places():
            fates.set(repeats, CODE["duplicate"])


def earliest_matches(bands: list[str], documents: int) -> Iterator[Array]:
    """Rows of (place, the earliest place that it matched in any band, equal bytes)."""
    for start in range(0, documents, WINDOW):
        best = np.full(min(WINDOW, documents - start), NO_MATCH)
        for band in bands:
            rows = rows_between(band, start, start + WINDOW)
            at = rows[:, 0].astype(np.int64) - start
            best[at] = np.minimum(best[at], rows[:, 1])
        if len(at := np.flatnonzero(best != NO_MATCH)):
            yield np.column_stack([(start + at).astype(np.uint64), best[at] >> 8, best[at] & 255])


def drop_near(fates: Fates, places: Places) -> tuple[Stored, list[Cluster]]:
    """Returns the file of matches, and the documents that were matched most often."""
    plan, copies, examples = places.plan, Counter[int](), dict[int, int]()
    bands = band_files(plan, "band")

    def matches() -> Iterator[Array]:
        for rows in earliest_matches(bands, places.documents):
            removed = rows[:, 0].astype(np.int64)
            fates.set(removed[fates.get(removed) < len(SPLIT_FATES)], CODE["near_duplicate"])
            matched, firsts, counts = np.unique(rows[:, 1], return_index=True, return_counts=True)
            for number in np.argsort(-counts, kind="stable")[:CLUSTERS_FOLLOWED].tolist():
                copies[int(matched[number])] += int(counts[number])
                examples.setdefault(int(matched[number]), int(removed[firsts[number]]))
            if len(copies) > 20 * CLUSTERS_FOLLOWED:
                for place, _ in copies.most_common()[10 * CLUSTERS_FOLLOWED :]:
                    del copies[place], examples[place]
            yield rows

    stored = save_rows(plan.paths.near_duplicates, 3, matches())
    return stored, [Cluster(p, n, examples[p]) for p, n in copies.most_common(CLUSTERS_SHOWN)]
