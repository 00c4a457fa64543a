"""Find every repeat of a text's hash, in bounded memory, by sorting partitions on disk."""

from collections.abc import Iterator

import numpy as np

from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.passes import Share
from tokenmill.curate.screen import first_drops
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import Spill, in_windows, key_runs
from tokenmill.formats.tables import save_blocks
from tokenmill.plan.model import Step

PLACES_PER_WINDOW = 1 << 24


def repeats(spill: Spill, with_earliest: bool = False) -> Iterator[Array]:
    """Of rows of (hash, place), the places whose hash an earlier place has.

    With `with_earliest`, the first place of a hash that repeats is among them too.
    """
    for number in range(spill.count):
        # A billion copies of one text all land in one partition, so it is read in pieces.
        hashes = earliest = np.empty(0, np.uint64)
        for rows in spill.pieces(number):
            hashes, places = np.concatenate([hashes, rows[:, 0]]), np.append(earliest, rows[:, 1])
            order = np.argsort(hashes)
            hashes, places = hashes[order], places[order]
            starts, sizes = key_runs(hashes)
            hashes, earliest = hashes[starts], np.minimum.reduceat(places, starts)
            if with_earliest:
                yield places[np.repeat(sizes > 1, sizes)]
            else:
                yield places[places != np.repeat(earliest, sizes)]


class Dedup(Share):
    last = "repeats"

    def content(self) -> object:
        screened = [record.file(".npy").checksum for record in self.plan.read_all("screen", Step)]
        sidecars = [shard.checked.sidecar_checksum for shard in self.corpus.shards.values()]
        return self.plan.steps["await/repeats"], screened, sidecars

    def hashes(self, channel: int) -> Iterator[Array]:
        """Only documents that passed screening take part."""
        places = self.own(range(self.corpus.documents))
        for name in filter(self.plan.config.dedups, self.plan.sources):
            text, own = self.corpus.text_column(name), self.corpus.places(name)
            own = range(max(own.start, places.start), min(own.stop, places.stop))
            for first, rows in self.corpus.columns_in(own, text, "tokens"):
                left = np.flatnonzero(first_drops(self.corpus, first, rows["tokens"]) == 0)
                yield np.column_stack([rows[text][left], (first + left).view(np.uint64)])

    def found(self) -> Iterator[Array]:
        return repeats(self.spill(self.hashes, self.corpus.documents))

    def result(self) -> Step:
        places = range(self.corpus.documents)
        windows = len(places) // self.count // PLACES_PER_WINDOW + 1
        found = Spill(self.folder / "repeats", self.found(), windows, places)
        path = self.plan.paths.sample / f"repeats/{self.instance}.npy"
        return Step(files=[save_blocks(path, found.in_order(), "<u8", 1)])


def _repeated_places(corpus: Corpus) -> Iterator[Array]:
    """The places in blocks, each of which lies within one window."""
    plan, places = corpus.plan, corpus.own
    if not plan.named("repeats"):  # Then selection is not shared either.
        with Dedup.opened(plan) as whole:
            yield from in_windows(
                whole.folder / "repeats", whole.found(), places, PLACES_PER_WINDOW
            )
        return
    files = SortedFiles(record.file(".npy").path for record in plan.read_all("repeats", Step))
    for start in places[::PLACES_PER_WINDOW]:
        if found := list(files.between(start, min(start + PLACES_PER_WINDOW, places.stop))):
            yield np.concatenate(found)[:, 0]


def drop_exact(fates: Fates, corpus: Corpus) -> None:
    for places in _repeated_places(corpus):
        fates.set(places.view(np.int64), CODE["duplicate"])
