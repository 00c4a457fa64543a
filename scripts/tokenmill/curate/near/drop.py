"""Drop the near-duplicates that the search has found, and tell the largest clusters."""

from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.base.files import Stored
from tokenmill.corpus.documents import Corpus
from tokenmill.curate.near.search import earliest_matches, match_files
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import save_blocks
from tokenmill.steps.records import Cluster

CLUSTERS_SHOWN, CLUSTERS_PASSED_ON = 10, 1000
CLUSTERS_FOLLOWED = 10_000  # Of each window, only this many of the largest are counted.


def drop_near(fates: Fates, corpus: Corpus) -> tuple[Stored, list[Cluster]]:
    """Returns the file of matches, and the most often matched documents."""
    plan, copies, examples = corpus.plan, Counter[int](), dict[int, int]()

    def matches() -> Iterator[Array]:
        for pairs in earliest_matches(match_files(plan, "band"), corpus.own):
            rows = np.column_stack([pairs[:, 0], pairs[:, 1] >> 8, pairs[:, 1] & 255])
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

    stored = save_blocks(corpus.own_path(plan.paths.near_duplicates), matches(), "<u8", 3)
    return stored, [Cluster(p, n, examples[p]) for p, n in copies.most_common(CLUSTERS_PASSED_ON)]


def largest_clusters(parts: Iterable[Cluster]) -> list[Cluster]:
    """Several jobs may each have found some copies of one document."""
    whole: dict[int, Cluster] = {}
    for part in parts:
        whole.setdefault(part.place, Cluster(part.place, 0, part.copy)).copies += part.copies
    return sorted(whole.values(), key=lambda each: (-each.copies, each.place))[:CLUSTERS_SHOWN]
