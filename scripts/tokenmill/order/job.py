"""The job behind the rule queue_source: plan all of one source's rows, from sidecars alone."""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import temporary_folder
from tokenmill.bundle.order import Phase
from tokenmill.bundle.origins import PIECE
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import count_kept_pieces
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import open_fates
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import TableWriter, table_writer
from tokenmill.order.cursor import Cursor, Exhausted
from tokenmill.order.past import history
from tokenmill.order.queue import SPAN, Queue
from tokenmill.order.schedule import Schedule
from tokenmill.plan.model import Plan
from tokenmill.plan.timeline import require_same_tokenizer
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Queued, QueuedPhase

HELD_CODES = [CODE["valid"], CODE["test"], CODE["held_out_earlier"]]


def _training_spans(corpus: Corpus, source: str, held_out: TableWriter) -> Iterator[Array]:
    """As a side effect, `held_out` gets the hashes of the source's valid and test texts."""
    plan = corpus.plan
    with ExitStack() as stack:
        fates = stack.enter_context(open_fates(plan.paths.fates))
        inherited = plan.continued and stack.enter_context(open_fates(plan.paths.inherited))
        for shard in corpus.sources[source]:
            offset = 0
            for place, rows in shard.columns("hash", "tokens"):
                found, ends = fates.read(place, len(rows["hash"])), np.cumsum(rows["tokens"])
                held_out.append(rows["hash"][np.isin(found, HELD_CODES)])
                chosen = np.flatnonzero(found == CODE["train"])
                spans = np.zeros(len(chosen), SPAN)
                spans["key"] = spans["hash"] = rows["hash"][chosen]
                spans["length"], spans["shard"] = rows["tokens"][chosen], shard.number
                spans["offset"] = (offset + ends - rows["tokens"])[chosen]
                spans["document"] = place - shard.places.start + chosen
                if inherited:  # A near-copy of a read text waits for the epoch after that text's.
                    spans["epoch"] = inherited.read(place, len(found))[chosen]
                offset += int(ends[-1])
                yield spans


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


def plan_rows(plan: Plan, source: str, queue: Queue) -> Queued:
    cursor, record = Cursor(queue, plan.config.max_epochs_of(source)), Queued()
    folder = plan.paths.sample / "queues"
    with (
        table_writer(folder / f"{source}.pieces.npy", PIECE) as all_pieces,
        table_writer(folder / f"{source}.rows.npy", "<i8") as firsts,
    ):
        firsts.append(np.zeros(1))
        for phase, rows in _wanted_rows(plan, source):
            taken = record.phases[str(phase.start)] = QueuedPhase(firsts.rows - 1)
            try:
                for pieces, per_row in cursor.take(rows, phase.length, phase.packing):
                    firsts.append(all_pieces.rows + np.cumsum(per_row))
                    all_pieces.append(pieces)
                    taken.padding += int(pieces["size"][pieces["length"] == 0].sum())
            except Exhausted:
                raise _shortfall(plan, source, phase, queue.tokens) from None
            taken.epochs = cursor.epochs
    record.files = [all_pieces.stored(), firsts.stored()]
    return record


def queue(plan: Plan, source: str) -> Queued:
    assert plan.order is not None
    if plan.config.tokenizer.train:  # The head has compared any other.
        require_same_tokenizer(plan.order, frozen_tokenizer(plan))
    folder, records = plan.paths.sample / "queues", history(plan, source)
    corpus = Corpus(plan)
    rows = max(count_kept_pieces(plan), len(corpus.places(source)))
    with temporary_folder(folder / source) as spill:
        with table_writer(folder / f"{source}.held.npy", "<u8") as held_out:
            spans = _training_spans(corpus, source, held_out)
            shuffled = Queue(spill, f"{plan.config.sample.seed} {source}", rows, spans, records)
        record = plan_rows(plan, source, shuffled)
    record.files.append(held_out.stored())
    return record
