"""Find the documents of a file that several sources train on, more often than `max_epochs`."""

import math
import os
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tokenmill.base.ranking import ranks
from tokenmill.corpus.documents import Corpus
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.plan.mix import overlap_refusal
from tokenmill.plan.model import Plan
from tokenmill.steps.records import SelectedSource


class Reader(NamedTuple):
    source: str
    shard: str
    file: int  # Its number among the shard's files.


def _reads(plan: Plan, name: str, source: SelectedSource) -> int:
    """How often the run reads any one of the source's training documents, at most."""
    if plan.order is None:
        return math.ceil(source.epochs - 1e-6)
    taken = sum((p.stop - p.start) * p.length * p.mix.get(name, 0) for p in plan.order.phases)
    epochs = min(taken / max(1, source.fates["train"].tokens), plan.config.max_epochs_of(name))
    return math.ceil(epochs)


def drawn_twice(fates: Fates, corpus: Corpus, sources: dict[str, SelectedSource]) -> Iterator[str]:
    plan, readers = corpus.plan, dict[tuple[str, int], list[Reader]]()
    reads = {name: count for name, each in sources.items() if (count := _reads(plan, name, each))}
    if len(reads) < 2 or all(map(plan.config.dedups, reads)):
        return
    for name in (name for source in reads for name in plan.sources[source].shards):
        for number, file in enumerate((shard := plan.shards[name]).files):
            piece = os.path.realpath(file.path), shard.start
            readers.setdefault(piece, []).append(Reader(shard.source, name, number))

    @lru_cache(len(sources))
    def trained(shard: str) -> tuple[Array, Array]:
        """Each training document's file, and a key for its line and text."""
        blocks = [rows for _, rows in corpus.shards[shard].columns("file", "line", "hash")]
        file, line, text = (
            np.concatenate([rows[c] for rows in blocks]) for c in ("file", "line", "hash")
        )
        is_train = fates.read(corpus.shards[shard].places.start, len(file)) == CODE["train"]
        return file[is_train], ranks(text[is_train], line[is_train])

    refused: set[frozenset[str]] = set()
    for (path, _), group in readers.items():
        group = [reader for reader in group if corpus.shards[reader.shard].places]
        if len(names := frozenset(reader.source for reader in group)) < 2 or names in refused:
            continue
        keys = [
            key[file == reader.file] for reader in group for file, key in [trained(reader.shard)]
        ]
        weights = np.repeat([reads[reader.source] for reader in group], list(map(len, keys)))
        distinct, document, counts = np.unique(np.concatenate(keys), False, True, True)
        if (totals := np.bincount(document, weights) * (counts > 1)).any():
            worst = distinct[totals.argmax()]
            sharing = [
                reader.source for reader, own in zip(group, keys, strict=True) if worst in own
            ]
            if totals.max() > max(map(plan.config.max_epochs_of, sharing)):
                refused.add(names)
                yield overlap_refusal(sharing, path, int(totals.max()))
