"""Work out how much of each source the sample takes, and refuse a mix that the data cannot fill."""

from collections.abc import Iterator

from tokenmill.base.errors import Problems, TokenmillError
from tokenmill.config.constraints import mixed_on_disk
from tokenmill.corpus.documents import Corpus
from tokenmill.curate import verdicts
from tokenmill.formats.fate_names import SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.plan.mix import tokens_read, tokens_wanted, trained_sources, weight_shares
from tokenmill.plan.model import Plan
from tokenmill.sample.budgets import Tallies
from tokenmill.sample.holdouts import oversized_holdouts
from tokenmill.steps.effects import effects_of
from tokenmill.steps.records import SelectedSource, Selection

ROUNDING = 1 + 1e-9


def _more_data(plan: Plan, name: str) -> str:
    source = plan.sources[name]
    if source.files == source.files_available:
        return "add data"
    more = min(source.files_available, 2 * source.files)
    return (
        f"raise its `max_files` (it reads {source.files} of {source.files_available}; try {more})"
    )


def _assign_shares(plan: Plan, sources: dict[str, SelectedSource]) -> int | None:
    """Set each source's share and wanted tokens. Returns the budget."""
    config = plan.config
    available = {name: sources[name].fates["train"].tokens for name in trained_sources(config)}
    total = sum(available.values())
    weights = weight_shares(config)
    for name, tokens in available.items():
        if not tokens and (weights or not total):
            raise TokenmillError(verdicts.no_document_left(name, sources[name]))
    shares = weights or {name: tokens / total for name, tokens in available.items() if tokens}
    wanted = tokens_wanted(config, plan.configured_trainers(), shares)
    for name, source in sources.items():
        # A source with nothing to train on still counts in the other splits.
        if name in available:
            source.share = shares.get(name) or sum(t.tokens for t in source.fates.values()) / total
            source.wanted_tokens = wanted.get(name) if wanted else None
        else:
            source.share, source.wanted_tokens = 1 / len(available), 0
    if wanted is None:
        return None
    unrepeatable = (
        mixed_on_disk(config, plan.configured_trainers()) if len(shares) > 1 and weights else []
    )
    epochs = {name: 1 if unrepeatable else config.max_epochs_of(name) for name in shares}
    most = {name: int(available[name] * epochs[name]) for name in shares}
    name = min(wanted, key=lambda name: most[name] / wanted[name])
    if wanted[name] > most[name]:
        largest = min(int(most[n] / share + 1e-3) for n, share in shares.items())
        limit = f"`max_epochs` is {epochs[name]:g}"
        limit = f"{unrepeatable[0]} cannot repeat it" if unrepeatable else limit
        raise TokenmillError(
            f"sources.{name} has {available[name]:,} training tokens, but its share of the budget "
            f"is {wanted[name]:,}, and {limit}. The largest budget that works is {largest:,} "
            "tokens. Lower `sample.tokens` or its weight, raise `max_epochs`, or "
            f"{_more_data(plan, name)}."
        )
    return sum(wanted.values())


def _empty_splits(plan: Plan, sources: dict[str, SelectedSource]) -> Iterator[str]:
    settings, kept = plan.config.sample, plan.continued.splits if plan.continued else {}
    total = sum(tally.documents for source in sources.values() for tally in source.fates.values())
    for split in SPLIT_FATES:
        if split == "train" or split in settings.holdout.splits - kept.keys():
            empty = [name for name, source in sources.items() if not source.fates[split].documents]
            if len(empty) == len(sources) and (share := settings.holdout.fractions.get(split)):
                raise TokenmillError(
                    f"the {split} split is empty: `sample.holdout.{split}` is {share:g} of only "
                    f"{total:,} documents. Raise it to about {min(0.3, 10 / total):.2g}, or "
                    "set it to 0."
                )
            for name in empty:
                yield f"sources.{name} has no {split} document, and is left out of it"


def review(fates: Fates, corpus: Corpus, tallies: Tallies) -> Selection:
    """Refuse sources and splits that are left too little, and share out the budget."""
    plan, effects = corpus.plan, effects_of(corpus.plan)
    sources = {name: SelectedSource(corpus.places(name).start, t) for name, t in tallies.items()}
    problems = Problems(verdicts.emptied(effects, sources))
    if len(corpus.own) == corpus.documents:  # Otherwise the job that adds up the parts sees to it.
        problems += oversized_holdouts(fates, corpus, sources)
    problems.raise_any(TokenmillError)
    notices = [*verdicts.notices(plan, effects, sources), *_empty_splits(plan, sources)]
    budget, vocab_size = _assign_shares(plan, sources), corpus.checked.vocab_size
    return Selection(vocab_size=vocab_size, budget=budget, sources=sources, notices=notices)


def count_epochs(plan: Plan, sources: dict[str, SelectedSource]) -> None:
    """Refuse a trainer that would read a source too often: Megatron repeats without a word."""
    reads, limit_of = tokens_read(plan.configured_trainers()), plan.config.max_epochs_of
    for name, source in sources.items():
        if not (selected := source.fates["train"].tokens):
            source.epochs = 0.0
            continue
        source.epochs = max(1.0, (source.wanted_tokens or 0) / selected)
        if reads:
            trainer = max(reads, key=reads.__getitem__)
            source.epochs = reads[trainer] * source.share / selected
            # Shares of a budget are rounded to whole tokens.
            if reads[trainer] * source.share - 1 > limit_of(name) * selected * ROUNDING:
                most = min(
                    limit_of(n) * s.fates["train"].tokens / s.share
                    for n, s in sources.items()
                    if s.fates["train"].tokens
                )
                own = plan.config.sources[name].max_epochs
                raise TokenmillError(
                    f"trainers.{trainer} would read sources.{name} {source.epochs:.2f} times "
                    f"({selected:,} tokens), but {'its `' if own else '`sample.'}max_epochs` is "
                    f"{limit_of(name):g}. Train on at most {int(most):,} tokens, not "
                    f"{reads[trainer]:,}, or raise `max_epochs`, or {_more_data(plan, name)}."
                )


def unrepeated(plan: Plan, sources: dict[str, SelectedSource]) -> list[str]:
    """A notice for each output that falls short of the budget, since it cannot repeat data."""
    selected = sum(source.fates["train"].tokens for source in sources.values())
    wanted = sum(source.wanted_tokens or 0 for source in sources.values())
    short = f"holds each document once: {selected:,} training tokens, not the budget's {wanted:,}"
    return [
        f"{output} {short}"
        for output in mixed_on_disk(plan.config, plan.configured_trainers())
        if selected < wanted
    ]
