"""The job behind the rule find_near_duplicates: MinHash, a band at a time, in bounded memory.

Documents that agree in a whole band share a bucket. That alone would also join distinct pages made
from one template, so each is then compared, by its whole signature, with earlier ones there.
A band's result depends on nothing but the signatures, and so not on the number of jobs.
"""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tokenmill.files import Stored, temporary_folder
from tokenmill.formats.attributes import SIGNATURE_COLUMNS, read_integers
from tokenmill.formats.fates import new_fates
from tokenmill.formats.matches import save_rows
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import Array
from tokenmill.plan.attributes import ShardColumns
from tokenmill.plan.bands import band_width, bands_by_job
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Checked, Step
from tokenmill.plan.work import reuse_or_build
from tokenmill.ranks import mix
from tokenmill.sample.dedup import Deduplicator, Partitions
from tokenmill.sample.places import Places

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


def find_near(plan: Plan, job: str) -> Step:
    places, settings = Places(plan, plan.read("check", Checked)), plan.config.sample.near
    files = {shard: ShardColumns(plan, shard).stored("signature") for shard in plan.shards}
    assert settings is not None

    def signatures(names: list[str]) -> Iterator[tuple[Array, Array]]:
        # A document that a filter has dropped must not take its better copy with it.
        for shard, fates in places.screened():
            first = 0
            for columns in (
                read_integers(Path(files[shard].path), names, "<u8") if len(fates) else ()
            ):
                rows = np.column_stack(list(columns.values()))
                kept = np.flatnonzero(fates[first : first + len(rows)] == 0)
                if len(kept):
                    yield places.of_shard[shard].start + first + kept, rows[kept]
                first += len(rows)

    def build() -> Step:
        paths = {b: plan.paths.sample / f"near/band-{b:02d}.npy" for b in bands_by_job(plan)[job]}
        search = signatures, places.documents
        return Step(files=[search_band(*search, b, settings.similarity, paths[b]) for b in paths])

    screened = [record.files[0].checksum for record in plan.read_all("screen", Step)]
    content = plan.steps[f"near/{job}"], screened, [file.checksum for file in files.values()]
    return reuse_or_build(plan, f"near/{job}", Step, content, build)
