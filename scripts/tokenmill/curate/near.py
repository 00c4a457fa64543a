"""The job behind the rule find_near_duplicates: MinHash, a band at a time, in bounded memory.

Documents that agree in a whole band share a bucket. That alone would also join distinct pages made
from one template, so each is then compared, by its whole signature, with earlier ones there.
A band's result depends on nothing but the signatures, and so not on the number of jobs.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored, temporary_folder
from tokenmill.base.ranking import mix
from tokenmill.corpus.past import HELD
from tokenmill.corpus.places import Places
from tokenmill.curate.repeats import Deduplicator
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, read_integers
from tokenmill.formats.fates import new_fates, open_fates
from tokenmill.formats.matches import save_rows
from tokenmill.formats.partitions import Partitions
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.bands import band_width, bands_by_job, searches
from tokenmill.steps.records import Checked, Recalled
from tokenmill.steps.reuse import reuse_or_build

ROWS_IN_MEMORY = 1 << 20
PLACES_PER_WINDOW = 1 << 24
LEADERS = 8  # A document is compared with at most this many distinct ones of its bucket.
ROW = 2 + len(SIGNATURE_COLUMNS)  # A spilled row is a bucket, a place and a signature.
# Yields the places of the documents that take part, and the named columns of their signatures.
Signatures = Callable[[list[str]], Iterator[tuple[Array, Array]]]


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


def _spill_candidates(
    signatures: Signatures, documents: int, start: int, width: int, folder: Path
) -> Partitions:
    """File the documents that share a bucket by that bucket. The others are never written."""
    names = SIGNATURE_COLUMNS[start // 8 : (start + width - 1) // 8 + 1]
    sharing = Deduplicator(folder, documents, with_earliest=True)
    for places, columns in signatures(names):
        buckets = _buckets(columns, start % 8, width)
        sharing.add(buckets[buckets != 0], places[buckets != 0])  # A short text has no signature.
    with new_fates(folder / "candidates.npy", documents, sync=False) as marks:
        total = 0
        for places in sharing.repeated_places():
            marks.set(places, 1)
            total += len(places)
        count = total // ROWS_IN_MEMORY + 1
        spilled = Partitions(folder / "buckets", 2**64 // count, count)
        pending: list[Array] = []
        held = 0
        for places, columns in signatures(SIGNATURE_COLUMNS) if total else ():
            chosen = marks.get(places) == 1
            columns, places = columns[chosen], places[chosen].astype(np.uint64)
            pending.append(np.column_stack([_buckets(columns, start, width), places, columns]))
            if (held := held + len(places)) >= ROWS_IN_MEMORY:
                spilled.add(np.concatenate(pending))
                pending, held = [], 0
        if held:
            spilled.add(np.concatenate(pending))
    return spilled


def search_band(
    signatures: Signatures, documents: int, band: int, similarity: float, path: Path
) -> Stored:
    """Write each match in the band to `path`, sorted by place."""
    width = band_width(similarity)
    with temporary_folder(path.with_suffix("")) as folder:
        spilled = _spill_candidates(signatures, documents, band * width, width, folder)
        found = Partitions(
            folder / "matches", PLACES_PER_WINDOW, documents // PLACES_PER_WINDOW + 1
        )
        for partition in filter(Path.exists, spilled.paths):
            # A million copies of one page all land in one partition, so it is read in pieces.
            leaders = np.empty((0, ROW), np.uint64)
            with partition.open("rb") as file:
                while len(rows := np.fromfile(file, np.uint64, ROW * ROWS_IN_MEMORY)):
                    rows = np.concatenate([leaders, rows.reshape(-1, ROW)])
                    leaders, matches = match_leaders(rows, least_equal(similarity))
                    found.add(matches)
            partition.unlink()
        windows = (rows.reshape(-1, 2) for rows in found.drain())
        return save_rows(path, 2, (rows[np.argsort(rows[:, 0])] for rows in windows))


def _stored_signatures(places: Places, shard: str, names: list[str]) -> Iterator[tuple[int, Array]]:
    """Blocks of a shard's signatures, each with the number of its first document in the shard."""
    path, first = Path(places.signatures(shard).path), 0
    for columns in read_integers(path, names, "<u8") if places.of_shard[shard] else ():
        yield first, (rows := np.column_stack(list(columns.values())))
        first += len(rows)


def _screened_signatures(places: Places, names: list[str]) -> Iterator[tuple[Array, Array]]:
    # A document that a filter has dropped must not take its better copy with it.
    for shard, fates in places.screened():
        for first, rows in _stored_signatures(places, shard, names):
            if len(kept := np.flatnonzero(fates[first : first + len(rows)] == 0)):
                yield places.of_shard[shard].start + first + kept, rows[kept]


def tiers(recalled: Recalled, search: str) -> list[int]:
    """A search against the past takes texts by falling mark. This is each tier's lowest mark.

    A text is numbered by its tier, times `recalled.texts`, plus its place. So the earliest text
    that a document matches is the held-out one, or else the one that was read last.
    """
    return [*(recalled.marks if search == "past" else [HELD]), 0]


def _past_signatures(
    places: Places, recalled: Recalled, search: str, names: list[str]
) -> Iterator[tuple[Array, Array]]:
    gone, columns = Table(recalled.files[1].path), [1 + SIGNATURE_COLUMNS.index(n) for n in names]

    def marked() -> Iterator[tuple[int, Array, Array]]:
        with open_fates(Path(recalled.files[0].path)) as marks:
            for shard, span in places.of_shard.items():
                for first, rows in _stored_signatures(places, shard, names):
                    yield span.start + first, marks.read(span.start + first, len(rows)), rows
        first = places.documents
        for rows in gone.blocks():
            yield first, rows[:, 0], rows.take(columns, axis=1)
            first += len(rows)

    for tier, (above, lowest) in enumerate(pairwise([HELD + 1, *tiers(recalled, search)])):
        for first, marks, rows in marked():
            if len(chosen := np.flatnonzero((lowest <= marks) & (marks <= above - 1))):
                yield tier * recalled.texts + first + chosen, rows[chosen]


def band_files(plan: Plan, search: str) -> list[str]:
    paths = (file.path for record in plan.read_all("near", Step) for file in record.files)
    return [path for path in paths if Path(path).name.startswith(search)]


def find_near(plan: Plan, job: str) -> Step:
    places = Places(plan, plan.read("check", Checked))

    def run(search: str, similarity: float) -> Iterator[Stored]:
        signatures, count = partial(_screened_signatures, places), places.documents
        if search != "band":
            recalled = plan.read("recall", Recalled)
            signatures = partial(_past_signatures, places, recalled, search)
            count = len(tiers(recalled, search)) * recalled.texts
        for band in bands_by_job(plan, similarity)[job]:
            path = plan.paths.sample / f"near/{search}-{band:02d}.npy"
            yield search_band(signatures, count, band, similarity, path)

    def build() -> Step:
        return Step(files=[file for search in searches(plan).items() for file in run(*search)])

    screened = [record.files[0].checksum for record in plan.read_all("screen", Step)]
    past = [record.result for record in plan.read_all("recall", Step)]
    signed = [places.signatures(shard).checksum for shard in plan.shards]
    content = plan.steps[f"near/{job}"], screened + past, signed
    return reuse_or_build(plan, f"near/{job}", Step, content, build)
