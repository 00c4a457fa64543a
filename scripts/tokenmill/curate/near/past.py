"""The job behind the rule find_past_copies: match documents with what a continued bundle has used.

Two texts that both survive deduplication are no near-copies. So only the buckets of these seeds are
searched: held-out texts, read ones that are gone or dropped, and those that are not deduplicated.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise

import numpy as np

from tokenmill.corpus.documents import overlap
from tokenmill.corpus.past import HELD, History
from tokenmill.curate.near.documents import takes_part
from tokenmill.curate.near.search import Band, Search, Signed, match_files, stored_signatures
from tokenmill.curate.near.sieve import Sieve
from tokenmill.formats.attributes import SIGNATURE_COLUMNS
from tokenmill.formats.fates import BLOCK
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, table_writer
from tokenmill.plan.model import Step


def tiers(history: History, name: str) -> list[int]:
    """A search against the past takes texts by falling mark. This is each tier's lowest mark.

    A text is numbered by its tier, times `history.texts`, plus its place. So the earliest text
    that a document matches is the held-out one, or else the one that was read last.
    """
    return [*(history.recalled.marks if name == "past" else [HELD]), 0]


class PastSearch(Search):
    last, prefix = "past", "past_"

    @cached_property
    def history(self) -> History:
        return History(self.corpus)

    @property
    def texts(self) -> int:
        return self.history.texts

    def content(self) -> object:
        return super().content(), self.plan.read("recall", Step).result

    def numbers(self, name: str) -> range:
        return range(len(tiers(self.history, name)) * self.texts)

    def _signed(self, places: range, names: list[str]) -> Iterator[tuple[int, Array, Array | None]]:
        """Blocks of signatures, each after its first place. Only gone texts come with marks."""
        documents = self.corpus.documents
        for first, rows in stored_signatures(
            self.corpus, range(documents)[places.start : places.stop], names
        ):
            yield first, rows, None
        first = max(places.start, documents)
        columns = [1 + SIGNATURE_COLUMNS.index(name) for name in names]
        for rows in self.history.gone.blocks(range(first - documents, places.stop - documents)):
            yield first, rows.take(columns, axis=1), rows[:, 0]
            first += len(rows)

    def signatures(self, name: str, numbers: range) -> Signed:
        for tier, (above, lowest) in enumerate(pairwise([HELD + 1, *tiers(self.history, name)])):
            own = overlap(numbers, tier * self.texts, self.texts) or slice(0, 0)
            for first, rows, marks in self._signed(range(own.start, own.stop), SIGNATURE_COLUMNS):
                marks = self.history.marks(first, len(rows)) if marks is None else marks
                if len(chosen := np.flatnonzero((lowest <= marks) & (marks <= above - 1))):
                    yield tier * self.texts + first + chosen, rows[chosen]

    def _are_seeds(self, first: int, uses: Array, matches: SortedFiles) -> Array:
        """For some documents of one shard, whether the search `past` needs their buckets."""
        config = self.plan.config
        if not (config.sample.near and config.dedups(self.corpus.source_at(first))):
            return np.ones(len(uses), bool)
        are_seeds: Array = ~takes_part(self.corpus, first, len(uses))
        for rows in matches.between(first, first + len(uses)):
            are_seeds[rows[:, 0] - first] = True
        # A text's first copy stands for the others, unless other edits have made those differ.
        if len({tuple(source.edit) for source in config.sources.values()}) == 1:
            are_seeds &= uses["is_copy"] == 0
        are_seeds &= uses["mark"] > 0
        are_seeds |= uses["mark"] == HELD
        return are_seeds

    @cached_property
    def _marks(self) -> Table:
        """For each of this job's documents: its mark, and whether it is a seed of `past`."""
        own, matches = self.own(range(self.texts)), SortedFiles(match_files(self.plan, "band"))
        with table_writer(self.folder / "marks.npy", "u1", 2, sync=False) as table:
            for shard in self.corpus.shards_with(own):
                places = range(max(own.start, shard.places.start), min(own.stop, shard.places.stop))
                for first in places[::BLOCK]:
                    uses = self.history.read(first, min(BLOCK, places.stop - first))
                    are_seeds = self._are_seeds(first, uses, matches)
                    table.append(np.column_stack([uses["mark"], are_seeds]))
        return Table(table.path)

    def _bucketed(self, band: Band) -> Iterator[tuple[int, Array, Array, Array]]:
        """Blocks of this job's texts: a first place, buckets, marks, and which are seeds."""
        own = self.own(range(self.texts))
        for first, columns, marks in self._signed(own, band.columns):
            are_seeds = np.ones(len(columns), bool)
            if marks is None:
                row = first - own.start
                marks, are_seeds = self._marks.read(row, row + len(columns)).T
            are_seeds = marks == HELD if band.search == "held" else are_seeds > 0
            yield first, band.buckets_in(columns), marks, are_seeds

    def seeds(self, channel: int) -> Iterator[Array]:
        """Every job needs all seeds, so they all get the key zero."""
        for _, buckets, _, are_seeds in self._bucketed(self.bands[channel]):
            yield np.column_stack([0 * buckets[are_seeds], buckets[are_seeds]])

    def buckets(self, channel: int) -> Iterator[Array]:
        band = self.bands[channel]
        wanted = Sieve(rows[:, 1] for rows in self.received(self.seeds, channel, as_job=0))
        lowest_marks = np.array(tiers(self.history, band.search))
        for first, buckets, marks, _ in self._bucketed(band):
            chosen = np.flatnonzero(wanted.passes(buckets))
            tier = np.searchsorted(-lowest_marks, -marks[chosen].astype(int))
            numbers = tier * self.texts + first + chosen
            yield np.column_stack([buckets[chosen], numbers.view(np.uint64)])
