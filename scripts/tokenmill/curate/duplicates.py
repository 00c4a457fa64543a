"""Drop exact and near duplicates. Only documents that passed screening take part."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tokenmill.base.files import Stored, temporary_folder
from tokenmill.corpus.documents import Corpus
from tokenmill.curate.near import band_files
from tokenmill.curate.repeats import repeated_places
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.formats.matches import rows_between
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import save_blocks
from tokenmill.steps.records import Cluster

WINDOW = 1 << 22
NO_MATCH = np.uint64(2**64 - 1)
CLUSTERS_SHOWN = 10
CLUSTERS_FOLLOWED = 10_000  # Of each window, only this many of the largest are counted.


def _hashes(fates: Fates, corpus: Corpus) -> Iterator[Array]:
    for name in corpus.sources:
        for first, rows in corpus.columns(name, "hash"):
            left = np.flatnonzero(fates.read(first, len(rows["hash"])) < len(SPLIT_FATES))
            yield np.column_stack([rows["hash"][left], (first + left).view(np.uint64)])


def drop_exact(fates: Fates, corpus: Corpus) -> None:
    with temporary_folder(corpus.plan.paths.sample / "dedup") as folder:
        for repeats in repeated_places(folder, corpus.documents, _hashes(fates, corpus)):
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


def drop_near(fates: Fates, corpus: Corpus) -> tuple[Stored, list[Cluster]]:
    """Returns the file of matches, and the documents that were matched most often."""
    plan, copies, examples = corpus.plan, Counter[int](), dict[int, int]()
    bands = band_files(plan, "band")

    def matches() -> Iterator[Array]:
        for rows in earliest_matches(bands, corpus.documents):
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

    stored = save_blocks(plan.paths.near_duplicates, matches(), "<u8", 3)
    return stored, [Cluster(p, n, examples[p]) for p, n in copies.most_common(CLUSTERS_SHOWN)]
