"""The job behind the rule write_segment: mix the sources' rows, and copy their tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import atomic, temporary_folder
from tokenmill.bundle.order import ROWS, Segment
from tokenmill.bundle.origins import PIECE
from tokenmill.formats.indexed import DTYPES, dtype_code, write_idx
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import joined
from tokenmill.formats.tables import Column, Table, table_writer
from tokenmill.order.gather import Gatherer
from tokenmill.order.schedule import Schedule
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Checked, Queued, Scan
from tokenmill.steps.reuse import reuse_or_build

TOKENS_AT_ONCE = 1 << 24
MOST_PIECES = 2**31 - 1024  # Megatron numbers sequences in 32 bits.


class Chunk(NamedTuple):
    """Some neighbouring rows of a segment."""

    sources: Array
    per_row: Array
    pieces: Array


def _chunks(plan: Plan, segment: Segment) -> Iterator[Chunk]:
    assert plan.order is not None
    phase = next(each for each in plan.order.phases if each.stop > segment.start)
    schedule, records = Schedule(phase), [plan.read(f"queue/{s}", Queued) for s in segment.sources]
    tables = [(Table(r.file(".pieces.npy").path), Table(r.file(".rows.npy").path)) for r in records]
    start, stop = segment.start - phase.start, segment.stop - phase.start
    cursors = np.array(schedule.counts(start)) + [r.phases[str(phase.start)].first for r in records]
    for row in range(start, stop, step := max(1, TOKENS_AT_ONCE // segment.length)):
        sources = schedule.sources(row, min(row + step, stop))
        counts, blocks, sizes = np.bincount(sources, minlength=len(tables)), [], []
        for source in np.flatnonzero(counts):
            pieces, firsts = tables[source]
            edges = firsts.read(cursors[source], cursors[source] + counts[source] + 1)
            blocks.append(pieces.read(edges[0], edges[-1]))
            sizes.append(np.diff(edges))
        cursors += counts
        # The rows were read source by source. This finds each one's place among those.
        places, by_source = np.argsort(np.argsort(sources, kind="stable")), np.concatenate(sizes)
        per_row = by_source[places]
        shifts = np.repeat(np.cumsum(by_source)[places] - np.cumsum(per_row), per_row)
        yield Chunk(sources, per_row, joined(blocks).take(shifts + np.arange(len(shifts))))


def _canary_tokens(segment: Segment) -> int:
    """The length of the unreadable last document, which a Megatron that shuffles meets at once."""
    rows = segment.stop - segment.start
    return max(rows, min(99 * rows, 1 << 20)) * (segment.length + 1)


def _gatherer(plan: Plan, checked: Checked, sources: list[str]) -> Gatherer:
    scanned = {file.path: file for scan in plan.read_all("scan", Scan) for file in scan.files}
    found = (shard for source in sources for shard in checked.sources[source].shards)
    shards = [(scanned[str(plan.paths.checked_shard(s.path))], s.documents) for s in found]
    special = plan.tokenizer.special or frozen_tokenizer(plan).special
    return Gatherer(shards, plan.config.shards.dtype, special.eos or 0)


def _write(plan: Plan, checked: Checked, segment: Segment) -> Step:
    prefix, code = plan.paths.sample / segment.prefix, dtype_code(checked.vocab_size)
    gatherer = _gatherer(plan, checked, segment.sources)
    first_shards = np.cumsum([0, *(len(checked.sources[name].shards) for name in segment.sources)])
    with temporary_folder(prefix) as spill:
        with (
            atomic(Path(f"{prefix}.bin")) as tokens,
            table_writer(Path(f"{prefix}.pieces.npy"), PIECE) as all_pieces,
            table_writer(Path(f"{prefix}{ROWS}"), "<u4", 2) as rows,
            table_writer(spill / "counts.npy", "<i4") as counts,
        ):
            for sources, per_row, pieces in _chunks(plan, segment):
                shards = np.repeat(first_shards[sources], per_row) + pieces["shard"]
                for ids in gatherer.read(pieces, shards):
                    tokens.write(ids.astype(DTYPES[code], copy=False))
                last = pieces.take(np.cumsum(per_row) - 1)
                rows.append(np.column_stack([sources, last["size"] * (last["length"] == 0)]))
                all_pieces.append(pieces)
                counts.append(per_row)
            gatherer.close()
            if all_pieces.rows > MOST_PIECES:
                raise TokenmillError(
                    f"{prefix} would hold more pieces of documents than Megatron can number. "
                    "Lower `sample.part_size`."
                )
        columns = Column(Table(all_pieces.path), "size"), Column(Table(counts.path), ...)
        index = write_idx(Path(f"{prefix}.idx"), code, *columns, _canary_tokens(segment))
    return Step(files=[tokens.stored(), index, rows.stored(), all_pieces.stored()])


def write_segment(plan: Plan, name: str) -> Step:
    assert plan.order is not None
    segment = next(each for each in plan.order.segments if Path(each.prefix).name == name)
    checked, planned = plan.read("check", Checked), xxhash.xxh3_128()
    # Only this segment's own rows count, so a change after it rewrites nothing here.
    for chunk in _chunks(plan, segment):
        for values in chunk:
            planned.update(values.view(np.uint8).data)
    shards = [shard.checksum for name in segment.sources for shard in checked.sources[name].shards]
    content = planned.hexdigest(), shards, checked.vocab_size
    return reuse_or_build(
        plan, f"segment/{name}", Step, content, lambda: _write(plan, checked, segment)
    )
