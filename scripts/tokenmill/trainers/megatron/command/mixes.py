"""Without an order, Megatron mixes and repeats by its flags. Refuse those that undo the config."""

import math
import os
from collections import Counter
from collections.abc import Sequence

from tokenmill.base.errors import UsageError, name_some, require
from tokenmill.bundle.manifest import Manifest, Part
from tokenmill.trainers import BACKENDS
from tokenmill.trainers.megatron.command.counts import samples_read
from tokenmill.trainers.megatron.command.data_paths import BLEND_FILES, is_weighted, read_blend_file
from tokenmill.trainers.megatron.command.flags import Trainer, pick_flags

ROUNDING = 1e-6  # A bundle's weights have nine digits.


def refuse_phases(trainer: Trainer) -> None:
    require(
        not trainer.has("--phase-transition-iterations"),
        "--phase-transition-iterations starts the same shuffle again at each transition, so each "
        "phase would replay the one before. Remove it. For phases, set `order`: see docs/order.md.",
    )


def typed_weights(words: Sequence[str]) -> tuple[str, list[float]] | None:
    """The flag that gives the training data a mix of the user's own, and its weights."""
    flags = pick_flags(words, "data")
    for name, values in flags.items():
        found = {name: values}
        if name in BLEND_FILES and values and os.path.isfile(values[0]):
            found = read_blend_file(found)
        blend = found.get("--data-path") or found.get("--train-data-path") or []
        if len(blend) > 2 and is_weighted(blend):
            return name, [float(word) for word in blend[::2]]
    return None


def unreplaced_weights(flag: str) -> UsageError:
    return UsageError(
        f"the weights in {flag} would be discarded, and the config has none to put in their place, "
        f"so the sources would be mixed by size. Give each source its `weight`, or remove {flag}."
    )


def _by_source(parts: list[Part], values: list[float]) -> dict[str, float]:
    """Each source's share of `values`, which has a number for each part."""
    sums = dict.fromkeys((part.source for part in parts), 0.0)
    for part, value in zip(parts, values, strict=True):
        sums[part.source] += value / math.fsum(values)
    return sums


def _are_close(some: Sequence[float], others: Sequence[float]) -> bool:
    pairs = zip(some, others, strict=False)
    return len(some) == len(others) and all(math.isclose(a, b, rel_tol=ROUNDING) for a, b in pairs)


def check_weights(words: Sequence[str], train: list[Part], has_order: bool) -> list[str]:
    """Refuse a command's own mix if the bundle has none. Returns a notice if it has another."""
    if (typed := typed_weights(words)) is None:
        return []
    flag, weights = typed
    shares = list(_by_source(train, [part.weight for part in train]).values())
    if not has_order:
        if _are_close([weight / (math.fsum(weights) or 1) for weight in weights], shares):
            return []
        if _are_close(list(_by_source(train, [part.tokens for part in train]).values()), shares):
            raise unreplaced_weights(flag)
    return [
        f"the weights in the command's {flag} are discarded, and the bundle's mix is used. To "
        "change the mix, change it where the bundle is made"
    ]


def check_epochs(tokens: int, length: int, manifest: Manifest, train: list[Part]) -> list[str]:
    """Refuse to read a source more often than `max_epochs` in `tokens`. Megatron would not say."""
    shares, sizes = _by_source(train, [part.weight for part in train]), Counter[str]()
    for part in train:
        sizes[part.source] += part.tokens
    limits = {name: (manifest.max_epochs or {}).get(name, 1.0) for name in sizes}
    most = min((limits[name] * size + 1) / shares[name] for name, size in sizes.items())
    # The run has checked its own trainers, also in a bundle from before limits were stored.
    for prepared in manifest.trainers.values():
        if BACKENDS[prepared.trainer.kind].startswith("megatron"):
            planned = Trainer.of(prepared.trainer)
            most = max(most, samples_read(planned) * planned.sequence_length)
    if tokens <= most * (1 + ROUNDING):
        return []
    times = {name: tokens * shares[name] / size for name, size in sizes.items()}
    read = name_some(f"{name} {n:.2f} times" for name, n in times.items() if n > limits[name])
    # `index --bundle` stores no tokenizer, and has no config that could set a limit.
    if not any(file.path.startswith("tokenizer/") for file in manifest.data):
        return [f"this command repeats data: it reads {read}"]
    raise UsageError(
        f"this command would read {read}, which is past `max_epochs`. Train on at most "
        f"{int(most // length):,} samples, or set `sample.max_epochs: "
        f"{math.ceil(100 * max(times.values())) / 100:g}`, or add data, and run tokenmill again."
    )
