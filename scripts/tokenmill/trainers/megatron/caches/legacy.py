"""The caches of Megatron-DeepSpeed, and of Megatron's BERT as it was in February 2021."""

import math
import os
import re
from collections.abc import Callable
from functools import reduce
from itertools import accumulate
from operator import add

import numpy as np

from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.bundle.manifest import SPLITS
from tokenmill.formats.indexed import Indexed
from tokenmill.trainers.megatron.caches.core import normalize
from tokenmill.trainers.megatron.caches.model import (
    HASH,
    BlendRecipe,
    Cache,
    GptRecipe,
    MaskedRecipe,
)
from tokenmill.trainers.megatron.caches.recipes import make_recipe, units
from tokenmill.trainers.megatron.command.counts import part_targets
from tokenmill.trainers.megatron.command.data_paths import DataPaths
from tokenmill.trainers.megatron.command.flags import OLD_BERT, Trainer

MOST_PARTS = 254
NUMPY_DEFAULTS = {"precision": 8, "linewidth": 75, "threshold": 1000, "suppress": False}


def _fractions(values: list[float]) -> list[float]:
    # From Python 3.12, sum() rounds differently than the trainer's does.
    total = reduce(add, values)
    return [value / total for value in values]


def split_shares(split: str) -> list[float]:
    try:
        shares = [float(share) for share in re.split("," if "," in split else "/", split)]
        if not all(0 <= share < math.inf for share in shares):
            raise ValueError
        return _fractions([*shares, 0.0, 0.0][:3])
    except (ValueError, ZeroDivisionError):
        raise UsageError(
            f"--split {split} is not a list of shares. Write it like 98,1,1."
        ) from None


def split_span(how: str, split: str, total: int) -> range:
    ends = list(accumulate(round(share * total) for share in split_shares(how)))
    edges = [0, *(end - (ends[-1] - total) for end in ends)]
    return range(*edges[SPLITS.index(split) :][:2])


def _gpt(trainer: Trainer, paths: DataPaths, split: str, prefix: str, recipe: GptRecipe) -> Cache:
    description = (
        f"GPT Dataset\n\nData prefix {prefix}\nDataset name {split}\n"
        f"Number of samples {recipe.target}\nNumber of epochs {recipe.epochs}\n"
        f"Sequence length {recipe.length}\nRandom seed {trainer.seed}\nSplit {paths.split}\n"
    )
    beside = os.path.join(os.path.dirname(prefix), "index-cache")
    arrays = [f"{HASH}_{name}_idx.npy" for name in ("doc", "sample", "shuffle")]
    first = [beside] if paths.cache else []
    return Cache(
        split, recipe, paths.cache or beside, arrays, description, f"{HASH}.dsc", prefix, 0, first
    )


def _bert(trainer: Trainer, split: str, prefix: str, recipe: MaskedRecipe) -> Cache:
    amount = f"exact{recipe.exact_epochs}ep" if recipe.exact_epochs else f"{recipe.target}mns"
    length = trainer.sequence_length if trainer.kind == "megatron-bert-2021" else recipe.length
    folder, stem = os.path.split(prefix)
    settings = f"{amount}_{length}msl_{recipe.short_probability:.2f}ssp_{recipe.seed}s"
    name = f"{stem}_{split}_indexmap_{settings}.npy"
    return Cache(split, recipe, folder or ".", [name], prefix=prefix)


def caches_for(
    trainer: Trainer,
    paths: DataPaths,
    split: str,
    samples: int | None,
    open_prefix: Callable[[str], Indexed],
) -> list[Cache]:
    how = paths.split if paths.shared else None

    def part(prefix: str, target: int | None) -> Cache:
        data = open_prefix(prefix)
        total = units(trainer, data)
        span = split_span(how, split, total) if how else range(total)
        try:
            recipe = make_recipe(trainer, data, split, how, span, target)
        except TokenmillError:
            if trainer.kind in OLD_BERT and not span and total:
                # If no split could work, say so: a larger share would only bring the next error.
                make_recipe(trainer, data, "whole", None, range(total), 1)
            raise
        if isinstance(recipe, GptRecipe):
            return _gpt(trainer, paths, split, prefix, recipe)
        return _bert(trainer, split, prefix, recipe)

    blend = paths.blends[split]
    if how and not split_shares(how)[SPLITS.index(split)]:
        totals = [units(trainer, open_prefix(prefix)) for prefix in blend.prefixes]
        if not any(split_span(how, split, total) for total in totals):
            return []
    if blend.weights is None:
        return [part(blend.prefixes[0], samples)]
    if len(blend.prefixes) > MOST_PARTS:
        raise UsageError(f"{trainer.kind} blends {MOST_PARTS} parts at most. Merge some prefixes.")
    weights = _fractions(blend.weights)
    targets, size = part_targets(trainer, samples or 0, weights)
    parts = list(map(part, blend.prefixes, targets))
    recipe = BlendRecipe(parts, normalize(weights), size, "uint8")
    if trainer.kind in OLD_BERT:
        return [Cache(split, recipe, None, [])]
    with np.printoptions(**NUMPY_DEFAULTS):  # type: ignore[arg-type]
        ending = f"Weights: {np.array(recipe.weights)}\nSize: {size}\n"
    listed = "".join(f"{part.description}\n\n" for part in parts)
    arrays = [f"{HASH}_index.npy", f"{HASH}_sample_index.npy"]
    description = f"Blendable dataset\n\nDatasets:\n{listed}{ending}"
    return [Cache(split, recipe, paths.cache, arrays, description, f"{HASH}.dsc")]
