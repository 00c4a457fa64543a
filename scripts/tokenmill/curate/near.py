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
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.corpus.past import HELD
from tokenmill.curate.repeats import PLACES_PER_WINDOW, repeated_places
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, read_integers
from tokenmill.formats.fates import new_fates, open_fates
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import Spill, partitions_for
from tokenmill.formats.tables import Table, save_blocks
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.bands import band_width, bands_by_job, searches
from tokenmill.steps.records import Recalled
from tokenmill.steps.reuse import reuse_or_build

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
) -> Spill:
    """File the documents that share a bucket by that bucket. The others are never written."""

    def bucketed() -> Iterator[Array]:
        names = SIGNATURE_COLUMNS[start // 8 : (start + width - 1) // 8 + 1]
        for places, columns in signatures(names):
            rows = np.column_stack([_buckets(columns, start % 8, width), places.view(np.uint64)])
            yield rows.compress(rows[:, 0] != 0, axis=0)  # A short text has no signature.

    def candidates() -> Iterator[Array]:
        for places, columns in signatures(SIGNATURE_COLUMNS) if total else ():
            chosen = marks.get(places) == 1
            columns, places = columns[chosen], places[chosen].view(np.uint64)
            yield np.column_stack([_buckets(columns, start, width), places, columns])

    with new_fates(folder / "candidates.npy", documents, sync=False) as marks:
        total = 0
        for places in repeated_places(folder, documents, bucketed(), with_earliest=True):
            marks.set(places, 1)
            total += len(places)
        return Spill(folder / "buckets", candidates(), partitions_for(total, 8 * ROW))


def _matches(candidates: Spill, least: int) -> Iterator[Array]:
    for number in range(candidates.count):
        # A million copies of one page all land in one partition, so it is read in pieces.
        leaders = np.empty((0, ROW), np.uint64)
        for rows in candidates.pieces(number):
            leaders, matches = match_leaders(np.concatenate([leaders, rows]), least)
            yield matches


def search_band(
    signatures: Signatures, documents: int, band: int, similarity: float, path: Path
) -> Stored:
    """Write each match in the band to `path`, sorted by place."""
    width, windows = band_width(similarity), documents // PLACES_PER_WINDOW + 1
    with temporary_folder(path.with_suffix("")) as folder:
        candidates = _spill_candidates(signatures, documents, band * width, width, folder)
        matches = _matches(candidates, least_equal(similarity))
        found = Spill(folder / "matches", matches, windows, range(documents))
        return save_blocks(path, found.in_order(), "<u8", 2)


def _stored_signatures(shard: StoredShard, names: list[str]) -> Iterator[tuple[int, Array]]:
    """Blocks of a shard's signatures, each with the number of its first document in the shard."""
    path, first = Path(shard.attributes.stored("signature").path), 0
    for columns in read_integers(path, names, "<u8") if shard.places else ():
        yield first, (rows := np.column_stack(list(columns.values())))
        first += len(rows)


def _screened_signatures(corpus: Corpus, names: list[str]) -> Iterator[tuple[Array, Array]]:
    # A document that a filter has dropped must not take its better copy with it.
    for shard, fates in corpus.screened():
        for first, rows in _stored_signatures(shard, names):
            if len(left := np.flatnonzero(fates[first : first + len(rows)] == 0)):
                yield shard.places.start + first + left, rows[left]


def tiers(recalled: Recalled, search: str) -> list[int]:
    """A search against the past takes texts by falling mark. This is each tier's lowest mark.

    A text is numbered by its tier, times `recalled.texts`, plus its place. So the earliest text
    that a document matches is the held-out one, or else the one that was read last.
    """
    return [*(recalled.marks if search == "past" else [HELD]), 0]


def _past_signatures(
    corpus: Corpus, recalled: Recalled, search: str, names: list[str]
) -> Iterator[tuple[Array, Array]]:
    gone, columns = (
        Table(recalled.file("gone.npy").path),
        [1 + SIGNATURE_COLUMNS.index(n) for n in names],
    )

    def marked() -> Iterator[tuple[int, Array, Array]]:
        with open_fates(Path(recalled.file("marks.npy").path)) as marks:
            for shard in corpus.shards.values():
                for first, rows in _stored_signatures(shard, names):
                    first += shard.places.start
                    yield first, marks.read(first, len(rows)), rows
        first = corpus.documents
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
    corpus = Corpus(plan)

    def run(search: str, similarity: float) -> Iterator[Stored]:
        signatures, count = partial(_screened_signatures, corpus), corpus.documents
        if search != "band":
            recalled = plan.read("recall", Recalled)
            signatures = partial(_past_signatures, corpus, recalled, search)
            count = len(tiers(recalled, search)) * recalled.texts
        for band in bands_by_job(plan, similarity)[job]:
            path = plan.paths.sample / f"near/{search}-{band:02d}.npy"
            yield search_band(signatures, count, band, similarity, path)

    def build() -> Step:
        return Step(files=[file for search in searches(plan).items() for file in run(*search)])

    screened = [record.file(".npy").checksum for record in plan.read_all("screen", Step)]
    past = [record.result for record in plan.read_all("recall", Step)]
    signed = [shard.attributes.stored("signature").checksum for shard in corpus.shards.values()]
    content = plan.steps[f"near/{job}"], screened + past, signed
    return reuse_or_build(plan, f"near/{job}", Step, content, build)
