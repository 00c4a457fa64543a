"""The jobs behind the rules select_documents and judge_documents.

In a small run, the first judges every document. In a large one, it adds up what the jobs of the
second have found. corpus/rounds.py says how those share the work.
"""

from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from tokenmill.base.errors import Problems, TokenmillError
from tokenmill.base.files import Stored, checksum
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.rounds import do_round, remove_others, selected, selected_fates
from tokenmill.curate.block import whole_takedown
from tokenmill.curate.continuing import first_epochs_of
from tokenmill.curate.near.documents import shard_keys
from tokenmill.curate.near.drop import largest_clusters
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates, new_fates
from tokenmill.formats.tables import Table, save_array, save_blocks
from tokenmill.plan.model import Plan, S, Step
from tokenmill.sample.holdouts import Pins, drifted_holdouts, held_path, read_pins, store_pins
from tokenmill.sample.judge import judge
from tokenmill.sample.shares import count_epochs, review, unrepeated
from tokenmill.sample.twice import drawn_twice
from tokenmill.steps.records import Judged, Selection, Tally
from tokenmill.steps.reuse import doubt, reuse_or_build
from tokenmill.steps.spread import last_round, round_before
from tokenmill.steps.staleness import Survey

EXAMPLES = 2
FATES_SHOWN = ("train", "too_short", "too_long", "duplicate", "near_duplicate", "contaminated")


def _added(tallies: list[dict[str, Tally]]) -> dict[str, Tally]:
    return {
        fate: Tally(sum(t[fate].documents for t in tallies), sum(t[fate].tokens for t in tallies))
        for fate in tallies[0]
    }


def _examples(fates: Fates, corpus: Corpus, name: str, fate: str, parts: list[Judged]) -> list[int]:
    """Some evenly spread places of a fate. Only the parts that hold them are read."""
    counts = [part.sources[name].final_fates[fate].documents for part in parts]
    total, ends, places = sum(counts), np.cumsum(counts), []
    for number in sorted({total * (2 * n + 1) // (2 * EXAMPLES) for n in range(EXAMPLES)}):
        part = int(np.searchsorted(ends, number, "right"))
        own = corpus.part(part, len(parts))
        start = max(own.start, corpus.places(name).start)
        places.append(fates.find(CODE[fate], number - sum(counts[:part]), start, own.stop))
    return places


def _conclude(fates: Fates, corpus: Corpus, parts: list[Judged]) -> Selection:
    """Add up the parts' counts, and refuse a result that cannot have been meant."""
    plan = corpus.plan
    tallies = {name: _added([part.sources[name].fates for part in parts]) for name in plan.sources}
    result = review(fates, corpus, tallies)
    sources, result.cuts = result.sources, parts[0].cuts
    result.notices += drifted_holdouts(plan, sources, parts[0].pins)
    result.clusters = largest_clusters(chain.from_iterable(part.clusters for part in parts))
    if takedowns := [part.takedown for part in parts if part.takedown]:
        result.takedown = whole_takedown(takedowns)
    for name, source in sources.items():
        source.fates = _added([part.sources[name].final_fates for part in parts])
        lengths = np.sum([part.sources[name].lengths for part in parts], axis=0)
        source.lengths = list(map(tuple, lengths.tolist()))
        shown = (fate for fate in FATES_SHOWN if source.fates[fate].documents)
        source.examples = {fate: _examples(fates, corpus, name, fate, parts) for fate in shown}
        if plan.continued:
            (source.first_epoch,) = first_epochs_of(fates, corpus, name, None, None)
    if plan.order is None:
        count_epochs(plan, sources)
    Problems(drawn_twice(fates, corpus, sources)).raise_any(TokenmillError)
    result.notices += unrepeated(plan, sources)
    result.notices += dict.fromkeys(t for s in plan.read_all("overlap", Step) for t in s.notices)
    result.files = [file for part in parts for file in part.files]
    if plan.config.sample.near:
        result.files.append(save_array(plan.paths.searched, shard_keys(corpus)))
    return result


def _with_new_fates(corpus: Corpus, work: Callable[[Fates], S]) -> S:
    path = corpus.own_path(corpus.plan.paths.fates)
    with new_fates(path, len(corpus.own), first=corpus.own.start) as fates:
        record = work(fates)
    record.files.insert(0, Stored.of(path, checksum(path)))
    return record


def _select_whole(corpus: Corpus, pins: Pins) -> Selection:
    return _with_new_fates(corpus, lambda f: _conclude(f, corpus, [judge(f, corpus, pins)]))


def _joined_holdouts(plan: Plan) -> Iterator[Stored]:
    """These files go into the bundle, so they must not depend on the number of jobs."""
    for path in (held_path(plan, name) for name in plan.sources if plan.order):
        blocks = (block for part in selected(plan, path) for block in Table(part).blocks())
        yield save_blocks(path, blocks, "<u8")


def _select_from(plan: Plan, parts: list[Judged]) -> Selection:
    with selected_fates(plan) as fates:
        result = _conclude(fates, Corpus(plan), parts)
    result.files[:0] = _joined_holdouts(plan)
    return result


def _agreed_pins(plan: Plan, earlier: list[Judged]) -> Pins:
    """The pins that earlier rounds went by. Since then, only their own cuts may have been added."""
    pins = read_pins(plan)
    if not earlier:
        return pins
    last = plan.find_at(plan.paths.spare_record("select"), Selection)
    used, cuts = earlier[0].pins, earlier[0].cuts or (last.cuts if last else {})
    if pins not in (used, used | cuts) or any(record.pins != used for record in earlier):
        cause = "the pinned holdouts changed while the documents were judged"
        for step in plan.named("judge"):
            doubt(plan, step, cause)
        raise TokenmillError(f"{cause}. Run again.")
    return used


def judge_share(plan: Plan, instance: str) -> Judged:
    earlier = [plan.read(step, Judged) for step in round_before(plan, "judge", instance)]
    pins = _agreed_pins(plan, earlier)

    def work(corpus: Corpus) -> Judged:
        return _with_new_fates(corpus, lambda fates: judge(fates, corpus, pins))

    return do_round(plan, f"judge/{instance}", work, Judged(pins=pins))


def select(plan: Plan) -> Selection:
    parts = [plan.read(step, Judged) for step in last_round(plan, "judge")]
    pins = _agreed_pins(plan, parts)

    def build() -> Selection:
        remove_others(plan)
        return _select_from(plan, parts) if parts else _select_whole(Corpus(plan), pins)

    content = plan.steps["select"], Survey(plan).made_from("select"), pins
    result = reuse_or_build(plan, "select", Selection, content, build)
    store_pins(plan, result.cuts)
    return result
