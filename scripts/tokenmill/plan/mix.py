"""What the trainers will read from the training split."""

import math

from tokenmill.config.model import Config
from tokenmill.trainers.megatron.counts import part_targets, samples_read
from tokenmill.trainers.megatron.flags import Trainer
from tokenmill.units import apportion


def weight_shares(config: Config) -> dict[str, float] | None:
    weights = {name: source.weight or 0.0 for name, source in config.sources.items()}
    total = math.fsum(weights.values())
    return {name: weight / total for name, weight in weights.items()} if total else None


def tokens_read(trainers: dict[str, Trainer]) -> dict[str, int]:
    """By each Megatron trainer. CEPE's windows never repeat, so it is not here."""
    return {name: samples_read(t) * t.sequence_length for name, t in trainers.items()}


def tokens_wanted(
    config: Config, trainers: dict[str, Trainer], shares: dict[str, float]
) -> dict[str, int] | None:
    """Each source's part of `sample.tokens`, or None if everything is kept."""
    if config.sample.tokens is None:
        return None
    if config.sample.tokens != "auto":
        return {name: max(1, n) for name, n in apportion(config.sample.tokens, shares).items()}
    needs = []
    for trainer in trainers.values():
        samples = samples_read(trainer)
        targets = part_targets(trainer, samples, list(shares.values()))[0]
        # A sample reads one token more than its length.
        needs.append([target * trainer.sequence_length + 1 for target in targets])
    for cepe in config.trainers.values():
        if cepe.kind == "cepe":
            windows = apportion(cepe.counts.train, shares).values()
            needs.append([count * cepe.decoder + cepe.previous for count in windows])
    return dict(zip(shares, map(max, zip(*needs, strict=True)), strict=True))
