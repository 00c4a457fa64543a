"""The jobs behind the rules queue_source and pack_rows: plan one source's rows, from sidecars.

Each row goes on where the last one ended, so rows cannot be packed side by side. The rows of a
large source are packed by a chain of jobs, each of which leaves its cursor to the next.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.bundle.order import Phase
from tokenmill.bundle.origins import PIECE
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, save_array, table_writer
from tokenmill.order.cursor import Cursor, Exhausted
from tokenmill.order.queue import SPAN, Shuffle
from tokenmill.order.schedule import Schedule
from tokenmill.plan.model import Plan
from tokenmill.plan.timeline import require_same_tokenizer
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Queued, QueuedPhase
from tokenmill.steps.reuse import content_key, reusable
from tokenmill.steps.spread import jobs_of, link_tokens

PIECES, FIRSTS, FRONT = ".pieces.npy", ".rows.npy", ".front.npy"


def _wanted_rows(plan: Plan, source: str) -> Iterator[tuple[Phase, int]]:
    """Each phase that is not kept and that has the source, with the rows that it takes of it."""
    kept = plan.continued.rows if plan.continued else 0
    for phase in plan.order.phases if plan.order else ():
        if phase.start >= kept and source in phase.mix:
            yield (
                phase,
                Schedule(phase).counts(phase.stop - phase.start)[[*phase.mix].index(source)],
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


def _take(cursor: Cursor, record: Queued, limit: float) -> Iterator[tuple[Array, Array]]:
    """Go on from the rows that `record` counts, until they all hold `limit` tokens."""
    plan, source, rows_before, tokens = cursor.queue.plan, cursor.queue.source, 0, 0
    for phase, rows in _wanted_rows(plan, source):
        taken = record.phases.setdefault(str(phase.start), QueuedPhase(rows_before, cursor.epochs))
        try:
            for pieces, per_row in cursor.take(rows - taken.rows, phase.length, phase.packing):
                taken.rows, taken.epochs = taken.rows + len(per_row), cursor.epochs
                taken.padding += int(pieces["size"][pieces["length"] == 0].sum())
                yield pieces, per_row
                # Best-fit would choose other rows if it were stopped anywhere else.
                if tokens + taken.rows * phase.length >= limit:
                    return
        except Exhausted:
            raise _shortfall(plan, source, phase, cursor.queue.tokens) from None
        rows_before, tokens = rows_before + rows, tokens + rows * phase.length


def _pack(queue: Shuffle, links: list[str], limit: float = math.inf) -> Queued:
    """Pack the rows that follow those of `links`."""
    plan = queue.plan
    record = plan.read(links[-1], Queued) if links else Queued()
    front = np.load(record.file(FRONT).path, allow_pickle=False) if links else np.empty(0, SPAN)
    cursor = Cursor(queue, record.cursor, front)
    files = [file for file in record.files if not file.path.endswith(FRONT)]
    before = sum(len(Table(file.path)) for file in files if file.path.endswith(PIECES))
    name = plan.paths.sample / "queues" / f"{queue.source}-{len(links):03d}"
    with (
        table_writer(Path(f"{name}{PIECES}"), PIECE) as all_pieces,
        table_writer(Path(f"{name}{FIRSTS}"), "<i8") as firsts,
    ):
        firsts.append(np.zeros(0 if links else 1))
        for pieces, per_row in _take(cursor, record, limit):
            firsts.append(before + all_pieces.rows + np.cumsum(per_row))
            all_pieces.append(pieces)
    files += [all_pieces.stored(), firsts.stored()]
    if limit == math.inf:
        return Queued(files=files, phases=record.phases)
    files.append(save_array(Path(f"{name}{FRONT}"), cursor.spans))
    return Queued(files=files, phases=record.phases, cursor=cursor.state)


def pack(plan: Plan, link: str) -> Queued:
    step, (source, _, number) = f"pack/{link}", link.rpartition("-")
    links, limit = (
        jobs_of(plan, "pack", source)[: int(number)],
        link_tokens(plan) * (int(number) + 1),
    )
    with Shuffle.opened(plan, source=source) as queue:

        def content(record: Queued) -> object:
            """Only the rows that it has packed count, so a change after them redoes nothing."""
            pairs = zip(_wanted_rows(plan, source), record.phases.values(), strict=False)
            phases = [
                (p.start, p.length, p.packing, min(n, done.rows + 1)) for (p, n), done in pairs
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
