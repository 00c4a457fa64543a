"""How many training tokens each source must give, from the weights, the budget and the trainers."""

import math

from tokenmill.base.units import apportion
from tokenmill.config.model import Config
from tokenmill.trainers.interface import Configured

# An order's mix is dealt out this many rows at a time. Thirds, sevenths, ninths and four decimal
# places all divide it.
PERIOD = 630_000


def trained_sources(config: Config) -> list[str]:
    """A source with weight 0 gives only holdouts."""
    return [name for name, source in config.sources.items() if source.weight != 0]


def weight_shares(config: Config) -> dict[str, float] | None:
    weights = {name: config.sources[name].weight or 0.0 for name in trained_sources(config)}
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total else None


def repeatable_sources(config: Config) -> dict[str, float]:
    """The `max_epochs` above 1 that `exec` must know. An order has its epochs in its rows."""
    limits = {} if config.order else {name: config.max_epochs_of(name) for name in config.sources}
    return {name: limit for name, limit in limits.items() if limit > 1}


def tokens_read(trainers: list[Configured]) -> dict[str, int]:
    """The tokens that each trainer reads, for those that repeat data when it runs short."""
    reads = {trainer.name: trainer.demand.tokens_read for trainer in trainers}
    return {name: tokens for name, tokens in reads.items() if tokens is not None}


def tokens_wanted(
    config: Config, trainers: list[Configured], shares: dict[str, float]
) -> dict[str, int] | None:
    """Each source's part of `sample.tokens`, or None if everything is kept."""
    if config.sample.tokens is None or config.order:
        return None
    if config.sample.tokens != "auto":
        return {name: max(1, n) for name, n in apportion(config.sample.tokens, shares).items()}
    needs = [trainer.demand.tokens_for(shares) for trainer in trainers]
    return dict(zip(shares, map(max, zip(*needs, strict=True)), strict=True))


def overlap_refusal(sources: list[str], path: str, reads: int) -> str:
    return (
        f"the sources {' and '.join(sources)} overlap: they draw the same documents of {path}, "
        f"which would be read up to {reads} times. Part them with `keep` or `skip`, or to allow "
        f"that, give sources.{sources[-1]} `max_epochs: {reads}`."
    )


def rows_after(mix: dict[str, float], periods: int) -> list[int]:
    """Each source's rows in the first `periods` periods of a phase. No count ever falls."""
    total = periods * PERIOD
    rare = {name: round(share * total) for name, share in mix.items() if share * PERIOD < 2}
    others = {name: share for name, share in mix.items() if name not in rare}
    counts = rare | apportion(total - sum(rare.values()), others)
    return [counts[name] for name in mix]
