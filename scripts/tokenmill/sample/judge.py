"""Give documents their fates, from sidecars alone. A large run shares this among many jobs."""

import numpy as np

from tokenmill.base.errors import Problems, TokenmillError
from tokenmill.corpus.documents import Corpus
from tokenmill.curate import verdicts
from tokenmill.curate.block import drop_blocked
from tokenmill.curate.continuing import honour_past
from tokenmill.curate.exact import drop_exact
from tokenmill.curate.near.drop import drop_near
from tokenmill.curate.screen import first_drops
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.plan.mix import trained_sources
from tokenmill.sample.budgets import apply_budget, last_ranks, tally, whole_tallies
from tokenmill.sample.holdouts import (
    Pins,
    hold_out_tokens,
    spare_edited_copies,
    split_by_text,
    store_held_hashes,
)
from tokenmill.sample.shares import review
from tokenmill.steps.effects import effects_of
from tokenmill.steps.records import Judged, JudgedSource

LENGTH_BITS = 33


def _first_fates(fates: Fates, corpus: Corpus) -> None:
    settings = corpus.plan.config.sample
    for name in corpus.plan.sources:
        for first, rows in corpus.columns(name, "hash", "tokens"):
            drops = first_drops(corpus, first, rows["tokens"])
            splits = split_by_text(rows["hash"], settings.holdout)
            fates.write(first, np.where(drops, drops, splits))


def _drop_contaminated(fates: Fates, corpus: Corpus) -> None:
    for shards, found in corpus.batch_results("overlap"):
        if len(found := corpus.own_among(found + shards[0].places.start)):
            fates.set(found[fates.get(found) == CODE["train"]], CODE["contaminated"])


def _last_in_budget(fates: Fates, corpus: Corpus, own: dict[str, JudgedSource]) -> dict[str, int]:
    """For each source that has too many tokens, the highest rank that it trains on."""
    config = corpus.plan.config
    last = dict.fromkeys(config.sources.keys() - trained_sources(config), -1)
    if config.sample.tokens is None or config.order:
        return last
    tallies = whole_tallies(corpus, {name: source.fates for name, source in own.items()})
    wanted = {
        name: source.wanted_tokens
        for name, source in review(fates, corpus, tallies).sources.items()
        if source.wanted_tokens and source.wanted_tokens < source.fates["train"].tokens
    }
    return last | last_ranks(fates, corpus, lambda s: corpus.columns(s, "tokens", "rank"), wanted)


def _lengths(fates: Fates, corpus: Corpus, name: str) -> list[tuple[int, int]]:
    sums = np.zeros(2 * LENGTH_BITS)
    for first, rows in corpus.columns(name, "tokens"):
        is_other = fates.read(first, len(tokens := rows["tokens"])).clip(max=1)
        sums += np.bincount(2 * np.frexp(tokens)[1] + is_other, tokens, len(sums))
    return [(int(train), int(other)) for train, other in sums.reshape(-1, 2)]


def judge(fates: Fates, corpus: Corpus, pins: Pins) -> Judged:
    """Of the corpus's own documents. steps/spread.py counts the calls of `gather` in all this."""
    plan, effects, result = corpus.plan, effects_of(corpus.plan), Judged(pins=pins)
    refusals = [*verdicts.misapplied(plan, effects)]
    refusals += verdicts.overfiltered(plan, effects, corpus.checked)
    Problems(refusals).raise_any(TokenmillError)
    _first_fates(fates, corpus)
    if plan.config.sample.dedup:
        drop_exact(fates, corpus)
    if plan.config.sample.near:
        matches, result.clusters = drop_near(fates, corpus)
        result.files.append(matches)
    result.cuts = hold_out_tokens(fates, corpus, pins)
    if plan.continued:
        result.files.append(honour_past(fates, corpus))
    spare_edited_copies(fates, corpus, result.cuts)
    if plan.block_lists:
        result.takedown = drop_blocked(fates, corpus)
    _drop_contaminated(fates, corpus)
    result.sources = {name: JudgedSource(tally(fates, corpus, name)) for name in plan.sources}
    for name, last in _last_in_budget(fates, corpus, result.sources).items():
        rows = corpus.columns(name, "tokens", "rank")
        result.sources[name].over_budget = apply_budget(fates, rows, last)
    for name, source in result.sources.items():
        source.lengths = _lengths(fates, corpus, name)
        if plan.order:
            result.files.append(store_held_hashes(fates, corpus, name, source.fates))
    return result
