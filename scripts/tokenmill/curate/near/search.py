"""What the searches for near-duplicates share: MinHash, a band at a time, in bounded memory.

Documents that agree in a whole band share a bucket. That alone would also join distinct pages made
from one template, so each is then compared, by its whole signature, with earlier ones there.
A band's result depends on nothing but the signatures, and so not on the number of jobs.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenmill.base.ranking import mix
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.passes import Share
from tokenmill.curate import exact
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, read_integers
from tokenmill.formats.fates import new_fates
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import EVERY_HASH, in_windows
from tokenmill.formats.tables import Table, save_blocks, table_writer
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.bands import band_width, bands_by_job, searches

LEADERS = 8  # A document is compared with at most this many distinct ones of its bucket.
ROW = 2 + len(SIGNATURE_COLUMNS)  # A candidate's row is a bucket, a place and a signature.
WINDOW = 1 << 22
NO_MATCH = np.uint64(2**64 - 1)
Signed = Iterator[tuple[Array, Array]]  # Blocks of numbers, each with columns of its signatures.


class Band(NamedTuple):
    search: str
    similarity: float
    number: int

    @property
    def width(self) -> int:
        return band_width(self.similarity)

    @property
    def start(self) -> int:
        return self.number * self.width

    @property
    def columns(self) -> list[str]:
        """The stored columns that hold its bytes."""
        return SIGNATURE_COLUMNS[self.start // 8 : (self.start + self.width - 1) // 8 + 1]

    def buckets_in(self, columns: Array) -> Array:
        return _buckets(columns, self.start % 8, self.width)


def stored_signatures(
    corpus: Corpus, places: range, names: list[str]
) -> Iterator[tuple[int, Array]]:
    """Blocks of signatures, each after its first place."""
    for shard in corpus.shards_with(places):
        path, own = Path(shard.attributes.stored("signature").path), shard.rows_among(places)
        first = shard.places.start + own.start
        for columns in read_integers(path, names, "<u8", own):
            yield first, (rows := np.column_stack(list(columns.values())))
            first += len(rows)


def least_equal(similarity: float) -> int:
    return math.ceil(similarity * SIGNATURE_BYTES - 1e-9)


def _buckets(columns: Array, start: int, width: int) -> Array:
    """A well-spread hash of `width` bytes of each row. It is zero only if they all are."""
    band = np.zeros((len(columns), 8), np.uint8)
    band[:, :width] = columns.view(np.uint8)[:, start : start + width]
    return mix(band.view("<u8")[:, 0])


def match_leaders(rows: Array, least: int) -> tuple[Array, Array]:
    """Compare rows, which are in input order, with the leaders of their buckets.

    A bucket's first row leads. So does the first that matches no leader, up to LEADERS of them.
    Returns the leaders' rows, and (place, leader's place << 8 | equal bytes) for each match.
    """
    left = np.argsort(rows[:, 0], kind="stable")
    signatures = rows.view(np.uint8)[:, 16:]
    leaders, matches = [left[:0]], [np.empty((0, 2), np.uint64)]
    for _ in range(LEADERS):
        if not len(left):
            break
        buckets = rows[left, 0]
        leads = np.concatenate([[True], buckets[1:] != buckets[:-1]])
        leaders.append(left[leads])
        own, left = leaders[-1][np.cumsum(leads)[~leads] - 1], left[~leads]
        equal = (signatures[left] == signatures[own]).sum(1, dtype=np.uint8)
        near = equal >= least
        matches.append(np.stack([rows[left[near], 1], rows[own[near], 1] << 8 | equal[near]], 1))
        left = left[~near]
    return rows[np.sort(np.concatenate(leaders))], np.concatenate(matches)


def match_files(plan: Plan, search: str) -> list[str]:
    records = plan.read_all("near" if search == "band" else "past", Step)
    paths = (file.path for record in records for file in record.files)
    return [path for path in paths if Path(path).name.startswith(search)]


def earliest_matches(paths: list[str], places: range) -> Iterator[Array]:
    """Of each place's matches in these files, the one with the earliest place."""
    files = SortedFiles(paths)
    for start in places[::WINDOW]:
        best = np.full(min(WINDOW, places.stop - start), NO_MATCH)
        for rows in files.between(start, start + len(best)):
            at = rows[:, 0].astype(np.int64) - start
            best[at] = np.minimum(best[at], rows[:, 1])
        if len(at := np.flatnonzero(best != NO_MATCH)):
            yield np.column_stack([(start + at).astype(np.uint64), best[at]])


class Search(Share):
    """A channel is a band of one search. A run that is not spread shares those among its jobs."""

    @abstractmethod
    def numbers(self, name: str) -> range:
        """The range in which a search numbers its texts. A text matches only lower numbers."""

    @abstractmethod
    def signatures(self, name: str, numbers: range) -> Signed: ...

    @abstractmethod
    def buckets(self, channel: int) -> Iterator[Array]:
        """Rows of a bucket and a text's number."""

    @property
    def texts(self) -> int:
        return self.corpus.documents

    @cached_property
    def bands(self) -> list[Band]:
        def own(similarity: float) -> list[int]:
            if self.count == 1:
                return bands_by_job(self.plan, self.last, similarity)[self.instance]
            return list(range(SIGNATURE_BYTES // band_width(similarity)))

        wanted = searches(self.plan, self.last).items()
        return [Band(name, similarity, n) for name, similarity in wanted for n in own(similarity)]

    @cached_property
    def _candidates(self) -> Callable[[str], Table]:
        return cache(self._file_candidates)

    def _channels_of(self, search: str) -> list[int]:
        return [channel for channel, band in enumerate(self.bands) if band.search == search]

    def content(self) -> object:
        plan = self.plan
        judged = (record for kind in ("screen", "block") for record in plan.read_all(kind, Step))
        screened = [record.file(".npy").checksum for record in judged]
        files = (file for record in plan.read_all("annotate", Step) for file in record.files)
        signed = [file.checksum for file in files if ".signature-" in Path(file.path).name]
        return plan.steps[f"{self.last}/{self.instance}"], screened, signed

    def channels(self) -> range:
        return range(len(self.bands))

    def keys(self, kind: str, channel: int) -> range:
        is_hashed = kind in ("seeds", "buckets", "candidates")
        return EVERY_HASH if is_hashed else self.numbers(self.bands[channel].search)

    def shared(self, channel: int) -> Iterator[Array]:
        """The places that share their bucket. The others' whole signatures are never written."""
        buckets = self.spill(self.buckets, self.texts, channel)
        return exact.repeats(buckets, with_earliest=True)

    def _file_candidates(self, search: str) -> Table:
        """Read the signatures once, and keep those that share a bucket in any band.

        In place of a bucket, each row has a bit for each band in which it does.
        """
        own, channels = self.own(self.numbers(search)), self._channels_of(search)
        with (
            new_fates(self.folder / "shared.npy", len(channels) * len(own), sync=False) as marks,
            table_writer(self.folder / f"{search}.npy", "<u8", ROW, sync=False) as table,
        ):
            shifts = {n: k * len(own) - own.start for k, n in enumerate(channels)}
            start, stop = own.stop, own.start  # All that share a bucket lie between these.
            for channel, shift in shifts.items():
                shared = self.received(self.shared, channel)
                for some in in_windows(
                    self.folder / "shared", shared, own, exact.PLACES_PER_WINDOW
                ):
                    marks.set(some.reshape(-1).view(np.int64) + shift, 1)
                    start, stop = min(start, int(some.min())), max(stop, int(some.max()) + 1)
            for places, columns in self.signatures(search, range(start, max(start, stop))):
                bits = np.zeros(len(places), np.uint64)
                for channel, shift in shifts.items():
                    bits |= (
                        marks.get(places + shift).astype(np.uint64) << self.bands[channel].number
                    )
                chosen = np.flatnonzero(bits)
                table.append(
                    np.column_stack([bits[chosen], places[chosen].view("<u8"), columns[chosen]])
                )
        return Table(table.path)

    def candidates(self, channel: int) -> Iterator[Array]:
        band = self.bands[channel]
        for rows in self._candidates(band.search).blocks():
            rows = rows.compress(rows[:, 0] >> band.number & 1, axis=0)
            rows[:, 0] = _buckets(rows, 16 + band.start, band.width)
            yield rows

    def matches(self, channel: int) -> Iterator[Array]:
        least = least_equal(self.bands[channel].similarity)
        candidates = self.spill(self.candidates, self.texts, channel, 8 * ROW)
        for number in range(candidates.count):
            # A million copies of one page all land in one partition, so it is read in pieces.
            leaders = np.empty((0, ROW), np.uint64)
            for rows in candidates.pieces(number):
                leaders, matches = match_leaders(np.concatenate([leaders, rows]), least)
                yield matches

    def merged(self, name: str) -> Iterator[Array]:
        """The earliest match of each place, in any of this job's bands."""
        numbers, paths = self.numbers(name), []
        for channel in self._channels_of(name):
            found = self.spill(self.matches, len(numbers), channel).in_order()
            with table_writer(self.folder / f"{channel}.npy", "<u8", 2, sync=False) as table:
                for rows in found:
                    table.append(rows)
            paths.append(str(table.path))
        return earliest_matches(paths, self.own(numbers))

    def result(self) -> Step:
        record = Step()
        for name in searches(self.plan, self.last):
            path = self.plan.paths.sample / f"near/{name}-{self.instance}.npy"
            record.files.append(save_blocks(path, self.merged(name), "<u8", 2))
        return record
