"""The jobs that write segments: mix the sources' rows, and copy their tokens.

In a large run, request_pieces says what each segment needs, scatter_pieces reads it from the
shards, and write_segment arranges it. In a small one, write_segment does all three for itself.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, atomic, temporary_folder
from tokenmill.bundle.order import ROWS, Phase, Segment
from tokenmill.bundle.origins import PIECE, ROW_HASHES
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.gather import Gatherer
from tokenmill.corpus.passes import passed_files, run_of
from tokenmill.corpus.scored import Scored
from tokenmill.formats.exchange import Inbox, send
from tokenmill.formats.indexed import DTYPES, dtype_code, write_idx
from tokenmill.formats.masks import mask_writer
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import in_sorted_blocks, regrouped
from tokenmill.formats.tables import Column, Table, Tables, TableWriter, table_writer
from tokenmill.order.job import FIRSTS, GROUPS, PIECES
from tokenmill.order.scatter import START, Blocks, Pool
from tokenmill.order.schedule import Schedule, interleaved
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Queued
from tokenmill.steps.reuse import reusable, reuse_or_build
from tokenmill.steps.spread import BYTES_PER_PIECE, new_segments, new_tokens_of

TOKENS_AT_ONCE = 1 << 24
MOST_PIECES = 2**31 - 1024  # Megatron numbers sequences in 32 bits.


class Chunk(NamedTuple):
    """Some neighbouring rows of a segment."""

    sources: Array
    per_row: Array
    pieces: Array
    groups: Array  # It is empty unless a source of the segment has some.


def _phase_of(plan: Plan, segment: Segment) -> Phase:
    assert plan.order is not None
    return next(each for each in plan.order.phases if each.stop > segment.start)


def _has_groups(plan: Plan, segment: Segment) -> bool:
    return any(plan.config.sources[name].group_by for name in segment.sources)


def _chunks(plan: Plan, segment: Segment) -> Iterator[Chunk]:
    phase = _phase_of(plan, segment)
    schedule, records = Schedule(phase), [plan.read(f"queue/{s}", Queued) for s in segment.sources]
    tables = [
        [
            Tables(f.path for f in record.files if f.path.endswith(end))
            for end in (PIECES, FIRSTS, GROUPS)
        ]
        for record in records
    ]
    start, stop = segment.start - phase.start, segment.stop - phase.start
    cursors = np.array(schedule.counts(start)) + [r.phases[str(phase.start)].first for r in records]
    for row in range(start, stop, step := max(1, TOKENS_AT_ONCE // segment.length)):
        sources = schedule.sources(row, min(row + step, stop))
        counts, blocks, sizes = np.bincount(sources, minlength=len(tables)), list[Array](), []
        groups = np.zeros(len(sources) if _has_groups(plan, segment) else 0, np.uint16)
        for source in np.flatnonzero(counts):
            pieces, firsts, of_rows = tables[source]
            rows = range(cursors[source], cursors[source] + counts[source] + 1)
            edges = np.concatenate(list(firsts.blocks(rows)))
            blocks += pieces.blocks(range(edges[0], edges[-1]))
            sizes.append(np.diff(edges))
            if len(of_rows):
                groups[sources == source] = np.concatenate(list(of_rows.blocks(rows[:-1])))
        cursors += counts
        mixed, per_row = interleaved(sources, blocks, sizes)
        yield Chunk(sources, per_row, mixed, groups)


def _canary_tokens(segment: Segment) -> int:
    """The length of the unreadable last document, which a Megatron that shuffles meets at once."""
    rows = segment.stop - segment.start
    return max(rows, min(99 * rows, 1 << 20)) * (segment.length + 1)


def _hash_rows(data: bytes, row_bytes: int, hashes: TableWriter) -> bytes:
    """Returns the bytes after the last whole row."""
    rows = np.frombuffer(data, f"V{row_bytes}", len(data) // row_bytes).tolist()
    hashes.append(np.fromiter(map(xxhash.xxh3_64_intdigest, rows), "<u8", len(rows)))
    return data[len(rows) * row_bytes :]


def _blocks(corpus: Corpus, segments: list[Segment]) -> Blocks:
    sources, pieces = corpus.checked.sources, []
    for segment in segments:
        mix = _phase_of(corpus.plan, segment).mix.items()
        documents = sum(
            w * sources[name].documents / max(1, sources[name].tokens) for name, w in mix
        )
        pieces.append(documents + 1 / segment.length)
    return Blocks(segments, np.dtype(DTYPES[dtype_code(corpus.checked.vocab_size)]), pieces)


def _scatter_edges(corpus: Corpus) -> Array:
    """The first token of each job's shards. A source that is repeated is shared among more jobs."""
    plan, starts, weights = corpus.plan, [0], [0.0]
    for name, source in corpus.checked.sources.items():
        wanted = new_tokens_of(plan, name)
        starts.append(starts[-1] + source.tokens)
        weights.append(weights[-1] + (max(source.tokens, wanted) if wanted else 1))
    shares = np.linspace(0, weights[-1], len(plan.named("scatter")) + 1)
    return np.interp(shares, weights, starts).astype(np.uint64)


class _Segment:
    def __init__(self, plan: Plan, name: str) -> None:
        self.plan, self.corpus, self.name = plan, Corpus(plan), name
        self.segment = next(s for s in new_segments(plan) if Path(s.prefix).name == name)
        self.prefix, planned = plan.paths.sample / self.segment.prefix, xxhash.xxh3_128()
        self.rows, self.pieces, self.unpadded = self.segment.stop - self.segment.start, 0, 0
        # Only this segment's own rows count, so a change after it rewrites nothing here.
        for chunk in _chunks(plan, self.segment):
            for values in chunk:
                planned.update(values.view(np.uint8).data)
            self.pieces += len(chunk.pieces)
            self.unpadded += int(chunk.pieces["size"].sum(where=chunk.pieces["length"] > 0))
        shards = [s for source in self.segment.sources for s in self.corpus.sources[source]]
        self.first_tokens = np.array([shard.first_token for shard in shards], np.uint64)
        self.shards, checksums = shards, [shard.checked.checksum for shard in shards]
        checksums += [shard.checked.sidecar_checksum for shard in shards if self.segment.has_mask]
        self.content = planned.hexdigest(), checksums, self.corpus.checked.vocab_size

    def _starts(self, chunk: Chunk) -> Array:
        """Where each piece starts among the corpus's tokens. Padding lies past their end."""
        counts = (len(self.corpus.sources[name]) for name in self.segment.sources)
        pieces, first_shards = chunk.pieces, np.cumsum([0, *counts])
        shards = np.repeat(first_shards[chunk.sources], chunk.per_row) + pieces["shard"]
        starts = self.first_tokens[shards] + pieces["offset"] + pieces["start"]
        return np.where(pieces["length"], starts, self.corpus.tokens)

    def requests(self, blocks: Blocks) -> Iterator[Array]:
        place = int(blocks.edges[blocks.of_segment[self.segment.prefix].start])
        for chunk in _chunks(self.plan, self.segment):
            ends = place + np.cumsum(sizes := chunk.pieces["size"].astype(np.uint64))
            place, rows = int(ends[-1]), np.column_stack([self._starts(chunk), ends - sizes, sizes])
            yield rows.compress(chunk.pieces["length"] > 0, axis=0)

    def _write_mask(self) -> Stored:
        scored = Scored(self.shards)
        with mask_writer(self.prefix) as mask:
            for chunk in _chunks(self.plan, self.segment):
                mask.append(scored.of(self._starts(chunk), chunk.pieces["size"]))
        return mask.table.stored()

    def _pools(self, spill: Path) -> tuple[Blocks, Iterable[Pool]]:
        """The pieces of each of the segment's blocks."""
        plan, corpus, prefix = self.plan, self.corpus, self.segment.prefix
        if plan.named("requests") and plan.read(f"requests/{self.name}", Step).files:
            blocks, files = _blocks(corpus, new_segments(plan)), passed_files(plan, "scatter")
        else:
            blocks = _blocks(corpus, [self.segment])
            requests = self.requests(blocks)
            requests = in_sorted_blocks(
                spill / "requests", requests, self.pieces, range(corpus.tokens)
            )
            if len(blocks) == 1:
                size = self.unpadded * blocks.dtype.itemsize + self.pieces * BYTES_PER_PIECE
                return blocks, blocks.pools(Gatherer(corpus), requests, size)
            pools = blocks.pools(Gatherer(corpus), requests, blocks.memory)
            files = send(spill / "pieces", map(blocks.run_of, pools), len(blocks), sync=False)
        inbox = Inbox(files, blocks.of_segment[prefix])
        return blocks, (blocks.received(inbox, block) for block in blocks.of_segment[prefix])

    def _write_tokens(self, spill: Path) -> tuple[Stored, Stored]:
        """Returns the file of tokens, and that of the rows' hashes."""
        special = self.plan.tokenizer.special or frozen_tokenizer(self.plan).special
        (blocks, pools), received = self._pools(spill), 0
        numbers = iter(blocks.of_segment[self.segment.prefix])
        row_bytes, rest = (self.segment.length + 1) * blocks.dtype.itemsize, b""
        with (
            atomic(Path(f"{self.prefix}.bin")) as tokens,
            table_writer(Path(f"{self.prefix}{ROW_HASHES}"), "<u8", rows=self.rows) as hashes,
        ):
            for pool in pools:
                received += int(pool.sizes.sum())
                for ids in blocks.arranged(pool, next(numbers), special.eos or 0):
                    tokens.write(ids.data)
                    rest = _hash_rows(rest + ids.data, row_bytes, hashes)
                del pool, ids  # Or two blocks would be in memory at once.
            if received != self.unpadded:
                raise TokenmillError(
                    f"{self.prefix} got {received:,} of its {self.unpadded:,} tokens. Delete "
                    f"{self.plan.paths.passed('scatter')} and run again."
                )
        return tokens.stored(), hashes.stored()

    def write(self) -> Step:
        if self.pieces > MOST_PIECES:
            raise TokenmillError(
                f"{self.prefix} would hold more pieces of documents than Megatron can number. "
                "Lower `sample.part_size` and `shards.job_size`."
            )
        width = 3 if _has_groups(self.plan, self.segment) else 2
        with temporary_folder(self.prefix) as spill:
            tokens, hashes = self._write_tokens(spill)
            with (
                table_writer(Path(f"{self.prefix}{PIECES}"), PIECE, rows=self.pieces) as all_pieces,
                table_writer(Path(f"{self.prefix}{ROWS}"), "<u4", width, rows=self.rows) as rows,
                table_writer(spill / "counts.npy", "<i4", sync=False) as counts,
            ):
                for sources, per_row, pieces, groups in _chunks(self.plan, self.segment):
                    last = pieces.take(np.cumsum(per_row) - 1)
                    padding = np.where(last["length"], 0, last["size"])
                    rows.append(np.column_stack([sources, padding, groups][:width]))
                    all_pieces.append(pieces)
                    counts.append(per_row)
            columns = Column(Table(all_pieces.path), "size"), Column(Table(counts.path), ...)
            code = dtype_code(self.corpus.checked.vocab_size)
            index = write_idx(
                Path(f"{self.prefix}.idx"), code, *columns, _canary_tokens(self.segment)
            )
        masks = [self._write_mask()] if self.segment.has_mask else []
        return Step(files=[tokens, index, rows.stored(), all_pieces.stored(), hashes, *masks])


def request(plan: Plan, kind: str, name: str) -> Step:
    if reusable(plan, f"segment/{name}", Step, (own := _Segment(plan, name)).content):
        return Step()
    edges = _scatter_edges(own.corpus)
    requests = own.requests(_blocks(own.corpus, new_segments(plan)))
    runs = (
        run_of(rows, np.searchsorted(edges, rows[:, START], "right") - 1, len(edges) - 1)
        for rows in regrouped(requests)
    )
    return Step(files=send(plan.paths.passed(kind) / name, runs, len(edges) - 1))


def scatter(plan: Plan, kind: str, name: str) -> Step:
    if not (files := passed_files(plan, "requests")):
        return Step()
    corpus, number, path = Corpus(plan), int(name), plan.paths.passed(kind) / name
    inbox, blocks = Inbox(files, range(number, number + 1)), _blocks(corpus, new_segments(plan))
    rows = sum(part.size // part.record_bytes for part in inbox.slices(number))
    starts = range(*_scatter_edges(corpus)[number : number + 2].tolist())
    with temporary_folder(path) as spill:
        requests = in_sorted_blocks(spill / "requests", inbox.records(number), rows, starts)
        pools = blocks.pools(Gatherer(corpus), requests, blocks.memory)
        return Step(files=send(path, map(blocks.run_of, pools), len(blocks)))


def write_segment(plan: Plan, name: str) -> Step:
    own = _Segment(plan, name)
    return reuse_or_build(plan, f"segment/{name}", Step, own.content, own.write)
