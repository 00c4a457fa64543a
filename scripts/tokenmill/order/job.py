"""The jobs behind the rules queue_source and pack_rows: plan one source's rows, from sidecars.

Each row goes on where the last one ended, so rows cannot be packed side by side. The rows of a
large source are packed by a chain of jobs, each of which leaves its cursor to the next.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.bundle.order import Phase
from tokenmill.bundle.origins import PIECE
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import joined
from tokenmill.formats.tables import Table, save_array, table_writer
from tokenmill.order.cursor import Cursor, Exhausted
from tokenmill.order.queue import SPAN, Shuffle
from tokenmill.order.schedule import Schedule, interleaved
from tokenmill.plan.groups import groups_of_rows, rows_by_group
from tokenmill.plan.model import Plan
from tokenmill.plan.timeline import require_same_tokenizer
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Queued, QueuedPhase
from tokenmill.steps.reuse import content_key, reusable
from tokenmill.steps.spread import jobs_of, link_tokens, new_phases

PIECES, FIRSTS, GROUPS, FRONT = ".pieces.npy", ".rows.npy", ".groups.npy", ".front.npy"
# Groups are dealt this many tokens at a time. Changing it would change the rows of best-fit.
TOKENS_PER_DEAL = 1 << 28


def _wanted_rows(plan: Plan, source: str) -> Iterator[tuple[Phase, int]]:
    """Each phase that is not kept and that has the source, with the rows that it takes of it."""
    for phase in (phase for phase in new_phases(plan) if source in phase.mix):
        counts = Schedule(phase).counts(phase.stop - phase.start)
        yield phase, counts[[*phase.mix].index(source)]


def _group_shortfall(queue: Shuffle) -> TokenmillError:
    """Name the group that is furthest past `max_epochs`, so that the numbers work for all."""
    mix, pairs = queue.mix, _wanted_rows(queue.plan, queue.source)
    wanted = np.zeros(len(mix.names), int)
    for phase, rows in pairs:
        wanted += rows_by_group(mix.shares(phase), rows) * (phase.length + 1)
    # The epoch that a continued group goes on in may be nearly over.
    read = np.where(wanted, queue.first_epochs + 1, 0) if queue.plan.continued else 0 * wanted
    worst = int(np.argmax(epochs := read + wanted / mix.tokens))
    room = (queue.max_epochs - read[worst]) * mix.tokens[worst]
    past = " after those that `continue_from` keeps" if queue.plan.continued else ""
    return TokenmillError(
        f"the group {mix.names[worst]} runs out: it has {mix.tokens[worst]:,.0f} training tokens, "
        f"the phases take {wanted[worst]:,}{past}, and `max_epochs` is {queue.max_epochs:g}. Set "
        f"`max_epochs: {math.ceil(epochs[worst] * 100) / 100:g}` for sources.{queue.source}, or "
        f"take at most {max(0, math.floor(room)):,} tokens of it, by its weight or `upsample`."
    )


def _shortfall(plan: Plan, source: str, phase: Phase, tokens: int) -> TokenmillError:
    wanted = sum(rows * each.length for each, rows in _wanted_rows(plan, source))
    past = " after those that `continue_from` keeps" if plan.continued else ""
    settings = plan.config.sources[source]
    loosen = " loosen its `keep` or `filters`," if settings.keep or settings.filters else ""
    return TokenmillError(
        f"sources.{source} runs out in the phase {phase.name}: it has {tokens:,} training tokens, "
        f"the phases take {wanted:,}{past}, and `max_epochs` is "
        f"{plan.config.max_epochs_of(source):g}. Lower its weight or the phase's tokens, raise "
        f"`max_epochs`,{loosen} or add data."
    )


def _deal(cursors: list[Cursor], phase: Phase, rows: range) -> Iterator[tuple[Array, Array, Array]]:
    """Yield the pieces of some of a phase's rows, how many each row has, and the rows' groups."""
    if not cursors[0].queue.grouped:
        for pieces, per_row in cursors[0].take(len(rows), phase.length, phase.packing):
            yield pieces, per_row, np.zeros(len(per_row), int)
        return
    shares, step = cursors[0].queue.mix.shares(phase), max(1, TOKENS_PER_DEAL // phase.length)
    for start in rows[::step]:
        groups = groups_of_rows(shares, start, min(start + step, rows.stop))
        pairs = zip(cursors, np.bincount(groups).tolist(), strict=False)
        taken = [each for c, count in pairs for each in c.take(count, phase.length, phase.packing)]
        yield *interleaved(groups, *map(list, zip(*taken, strict=True))), groups


def _note(taken: QueuedPhase, cursors: list[Cursor], groups: Array) -> None:
    counts = np.bincount(groups, minlength=len(cursors)) + [rows for rows, _ in taken.groups]
    taken.rows = int(counts.sum())
    taken.groups = list(zip(counts.tolist(), (c.epochs for c in cursors), strict=True))
    taken.epochs = sum(c.epochs * (c.tokens / max(1, c.queue.tokens)) for c in cursors)


def _take(
    cursors: list[Cursor], record: Queued, limit: float
) -> Iterator[tuple[Array, Array, Array]]:
    """Go on from the rows that `record` counts, until they all hold `limit` tokens."""
    queue, rows_before, tokens = cursors[0].queue, 0, 0
    for phase, rows in _wanted_rows(queue.plan, queue.source):
        if (taken := record.phases.get(str(phase.start))) is None:
            taken = QueuedPhase(rows_before, groups=[(0, 0.0)] * len(cursors))
            _note(record.phases.setdefault(str(phase.start), taken), cursors, np.empty(0, int))
        try:
            for pieces, per_row, groups in _deal(cursors, phase, range(taken.rows, rows)):
                _note(taken, cursors, groups)
                taken.padding += int(pieces["size"][pieces["length"] == 0].sum())
                yield pieces, per_row, groups
                # Best-fit would choose other rows if it were stopped anywhere else.
                if tokens + taken.rows * phase.length >= limit:
                    return
        except Exhausted:
            if queue.grouped:
                raise _group_shortfall(queue) from None
            raise _shortfall(queue.plan, queue.source, phase, queue.tokens) from None
        rows_before, tokens = rows_before + rows, tokens + rows * phase.length


def _pack(queue: Shuffle, links: list[str], limit: float = math.inf) -> Queued:
    """Pack the rows that follow those of `links`."""
    plan, count = queue.plan, len(queue.groups)
    record = plan.read(links[-1], Queued) if links else Queued()
    front = np.load(record.file(FRONT).path, allow_pickle=False) if links else np.empty(0, SPAN)
    fronts = np.split(front, np.searchsorted(front["group"], range(1, count)))
    cursors = [
        Cursor(queue, n, record.cursors[n] if links else None, fronts[n]) for n in range(count)
    ]
    files = [file for file in record.files if not file.path.endswith(FRONT)]
    before = sum(len(Table(file.path)) for file in files if file.path.endswith(PIECES))
    name = plan.paths.sample / "queues" / f"{queue.source}-{len(links):03d}"
    with (
        table_writer(Path(f"{name}{PIECES}"), PIECE) as all_pieces,
        table_writer(Path(f"{name}{FIRSTS}"), "<i8") as firsts,
        table_writer(Path(f"{name}{GROUPS}"), "<u2") if queue.grouped else nullcontext() as of_rows,
    ):
        firsts.append(np.zeros(0 if links else 1))
        for pieces, per_row, groups in _take(cursors, record, limit):
            firsts.append(before + all_pieces.rows + np.cumsum(per_row))
            all_pieces.append(pieces)
            if of_rows:
                of_rows.append(groups)
    files += [table.stored() for table in (all_pieces, firsts, of_rows) if table]
    if limit == math.inf:
        return Queued(files=files, phases=record.phases)
    files.append(save_array(Path(f"{name}{FRONT}"), joined([cursor.spans for cursor in cursors])))
    return Queued(files=files, phases=record.phases, cursors=[cursor.state for cursor in cursors])


def pack(plan: Plan, link: str) -> Queued:
    step, (source, _, number) = f"pack/{link}", link.rpartition("-")
    links = jobs_of(plan, "pack", source)[: int(number)]
    limit = link_tokens(plan) * (int(number) + 1)
    with Shuffle.opened(plan, source=source) as queue:

        def content(record: Queued) -> object:
            """Only the rows that it has packed count, so a change after them redoes nothing."""
            pairs = zip(_wanted_rows(plan, source), record.phases.values(), strict=False)
            phases = [
                (p.start, p.length, p.packing, min(n, done.rows + 1), queue.mix.shares(p).tolist())
                for (p, n), done in pairs
            ]
            earlier = [plan.read(each, Queued).content for each in links[-1:]]
            return queue.origin, queue.max_epochs, earlier, phases

        last = plan.find_at(plan.paths.spare_record(step), Queued)
        if last and (record := reusable(plan, step, Queued, content(last))):
            return record
        plan.paths.spare_record(step).unlink(missing_ok=True)
        record = _pack(queue, links, limit)
        record.content = content_key(step, content(record))
        return record


def queue(plan: Plan, source: str) -> Queued:
    assert plan.order is not None
    if plan.config.tokenizer.train:  # The head has compared any other.
        require_same_tokenizer(plan.order, frozen_tokenizer(plan))
    with Shuffle.opened(plan, source=source) as whole:
        return _pack(whole, jobs_of(plan, "pack", source))
