"""The job behind the rule find_near_duplicates: compare each document with the earlier ones.

A document's match never depends on a later document. So the shards before the first that has
changed since the last selection are settled: they keep their matches, and only the rest is sought.
"""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, digest, remove, text_hash
from tokenmill.config.curation import filter_limits
from tokenmill.corpus.documents import Corpus
from tokenmill.curate.near import search, sieve
from tokenmill.curate.near.search import Band, Search, Signed, stored_signatures
from tokenmill.formats.attributes import SIGNATURE_COLUMNS
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Step
from tokenmill.steps.records import Bucketed
from tokenmill.steps.reuse import content_key


def takes_part(corpus: Corpus, first: int, count: int) -> Array:
    """For some documents of one shard, whether they are compared with the others."""
    # A document that a filter has dropped must not take its better copy with it.
    chosen: Array = np.asarray(corpus.screened(first, count)) == 0
    chosen &= corpus.plan.config.dedups(corpus.source_at(first))
    # A blocked one must take all its copies.
    low, high = np.searchsorted(corpus.listed, [first, first + count])
    chosen[corpus.listed[low:high] - first] = True
    return chosen


def shard_keys(corpus: Corpus) -> Array:
    """For each shard, a hash of all that decides its signatures and which of them take part."""
    plan, attributes, keys = corpus.plan, dict[Path, list[str]](), []
    for file in (file for record in plan.read_all("annotate", Step) for file in record.files):
        shard_path = Path(file.path.rpartition(".npy.")[0] + ".npy")
        attributes.setdefault(shard_path, []).append(file.checksum)
    sample = plan.config.sample
    for name, shards in corpus.sources.items():
        source = plan.config.sources[name]
        limits = [filter_limits(source.filters), list(source.keep.items())]
        limits += [sample.min_tokens, sample.max_tokens, not plan.config.dedups(name)]
        settings = content_key("screen", limits), content_key("near", sample.near)
        for shard in shards:
            low, high = np.searchsorted(corpus.listed, [shard.places.start, shard.places.stop])
            listed = (corpus.listed[low:high] - shard.places.start).tolist() if any(limits) else []
            own = shard.checked.sidecar_checksum, attributes[shard.path], listed
            keys.append(text_hash(digest(settings, own)))
    return np.array(keys, np.uint64)


class Settled(NamedTuple):
    documents: int = 0
    matches: tuple[Path, ...] = ()  # The last selection's near_duplicates.npy, or its parts.


def _settled(corpus: Corpus) -> Settled:
    paths = corpus.plan.paths
    last = corpus.plan.find_at(paths.spare_record("select"), Step) or Step()
    files = {Path(file.path): file for file in last.files}
    matches = tuple(path for path in files if path.name == paths.near_duplicates.name)
    if not all(path in files and files[path].untouched() for path in (paths.searched, *matches)):
        return Settled()
    documents, before = 0, np.load(paths.searched, allow_pickle=False)
    for shard, key, old in zip(corpus.shards.values(), shard_keys(corpus), before, strict=False):
        if key != old:
            break
        documents = shard.places.stop
    return Settled(documents, matches)


class DocumentSearch(Search):
    last = "near"

    @cached_property
    def settled(self) -> Settled:
        return _settled(self.corpus)

    @cached_property
    def first_sought(self) -> int:
        """The place from which this job's buckets give every match."""
        steps = *self.plan.named("buckets"), *self.plan.named("near")
        return self.settled.documents if self.plan.forced.isdisjoint(steps) else 0

    def sent(self, kind: str, files: list[Stored]) -> Step:
        return Bucketed(files=files, first_sought=self.first_sought if kind == "buckets" else 0)

    def numbers(self, name: str) -> range:
        return range(self.corpus.documents)

    def _signed(self, places: range, columns: list[str]) -> Signed:
        for first, rows in stored_signatures(self.corpus, places, columns):
            if len(left := np.flatnonzero(takes_part(self.corpus, first, len(rows)))):
                yield first + left, rows if len(left) == len(rows) else rows[left]

    def signatures(self, name: str, numbers: range) -> Signed:
        return self._signed(numbers, SIGNATURE_COLUMNS)

    def _seeds(self, band: Band) -> Iterator[Array] | None:
        sought = range(self.first_sought, self.corpus.documents)
        if not sought.start or len(sought) > sieve.MOST_SEEDS:
            return None
        return (band.buckets_in(columns) for _, columns in self._signed(sought, band.columns))

    def buckets(self, channel: int) -> Iterator[Array]:
        band, documents = self.bands[channel], self.corpus.documents
        if self.first_sought == documents:
            return
        wanted = sieve.Sieve(self._seeds(band))
        for places, columns in self._signed(self.own(range(documents)), band.columns):
            buckets = band.buckets_in(columns)
            rows = np.column_stack([buckets, places.view(np.uint64)])
            yield rows.compress(wanted.passes(buckets), axis=0)

    def _first_found(self) -> int:
        """The place from which the passes, which an earlier start may have made, are complete."""
        records = self.plan.read_all("buckets", Bucketed)
        first = max((record.first_sought for record in records), default=self.first_sought)
        if first > self.settled.documents:
            remove(self.plan.paths.passed("matches"))
            raise TokenmillError("the last selection's matches went during this search. Run again.")
        return first

    def merged(self, name: str) -> Iterator[Array]:
        own, first = self.own(self.numbers(name)), self._first_found()
        # Jobs that share the bands all have every place, so only one of them copies.
        copied = range(own.start, min(own.stop, first)) if self.bands[0].number == 0 else range(0)
        earlier = SortedFiles(self.settled.matches if copied else ())
        for start in copied[:: search.WINDOW]:
            for rows in earlier.between(start, min(start + search.WINDOW, copied.stop)):
                yield np.column_stack([rows[:, 0], rows[:, 1] << 8 | rows[:, 2]])
        for rows in super().merged(name):
            yield rows.compress(rows[:, 0] >= first, axis=0)
