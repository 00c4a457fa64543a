"""Name and describe the caches that megatron-core asks for: GPT, BERT, T5 and blends of them."""

import json
import os
import re
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tokenmill.base.errors import UsageError
from tokenmill.bundle.manifest import SPLITS
from tokenmill.formats.indexed import Indexed
from tokenmill.trainers.megatron.caches.model import HASH, BlendRecipe, Cache, GptRecipe
from tokenmill.trainers.megatron.caches.recipes import make_recipe, units
from tokenmill.trainers.megatron.command.counts import part_targets
from tokenmill.trainers.megatron.command.data_paths import DataPaths
from tokenmill.trainers.megatron.command.flags import MASKED, Trainer
from tokenmill.trainers.megatron.command.tokenizer_object import tokenizer_object

CLASSES = {
    "megatron-core": "GPTDataset",
    "megatron-core-bert": "BERTMaskedWordPieceDataset",
    "megatron-core-t5": "T5MaskedWordPieceDataset",
}
MOST_PARTS = 32766


def normalize(weights: list[float]) -> list[float]:
    """Megatron sums with numpy and hashes the result to its last bit, so this must too."""
    values = np.array(weights, np.float64)
    return [float(value) for value in values / values.sum()]


def split_matrix(split: str) -> list[tuple[float, float] | None]:
    try:
        shares = [float(number) for number in re.findall(r"[.0-9]+", split)]
    except ValueError:
        shares = []
    if not 1 <= len(shares) <= 3 or not any(shares):
        raise UsageError(f"--split {split} is not one to three shares. Write it like 98,1,1.")
    # The first edge is the integer 0, and prints as one.
    edges = accumulate(normalize(shares + [0.0] * (3 - len(shares))), initial=0)
    return [(low, high) if high > low else None for low, high in pairwise(edges)]


def _masking(trainer: Trainer) -> dict[str, Any]:
    t5 = trainer.kind.endswith("t5")
    last: dict[str, Any] = (
        {"sequence_length_decoder": trainer.integer("--decoder-seq-length")}
        if t5
        else {"classification_head": not trainer.has("--bert-no-binary-head")}
    )
    return {
        "masking_probability": trainer.real("--mask-prob", 0.15),
        "short_sequence_probability": trainer.real("--short-seq-prob", 0.1),
        "masking_max_ngram": 10 if t5 else 3,
        "masking_do_full_word": True,
        "masking_do_permutation": False,
        "masking_use_longer_ngrams": False,
        "masking_use_geometric_distribution": t5,
        **last,
    }


def _names(trainer: Trainer, name: str, split: str | None, arrays: list[str]) -> dict[str, Any]:
    stem = f"{HASH}-{name}-" + (f"{split}-" if split and trainer.release.split_in_names else "")
    return {
        "arrays": [f"{stem}{array}.npy" for array in arrays],
        "description_name": f"{stem}description.txt",
    }


def _part(
    trainer: Trainer, paths: DataPaths, split: str, prefix: str, data: Indexed, target: int | None
) -> Cache:
    matrix = split_matrix(paths.split) if paths.split else None
    low, high = (matrix and matrix[SPLITS.index(split)]) or (0, 1)
    total = units(trainer, data)
    span = range(round(low * total), round(high * total))
    masked = trainer.kind in MASKED
    pasted = json.loads(trainer.pasted or "{}")
    usual = "GPTFIMDataset" if trainer.has("--fim-data") else CLASSES[trainer.kind]
    identity = {
        "class": pasted.get("class", usual),
        "dataset_path": prefix,
        "num_samples": target,
        "index_split": split,
        "random_seed": trainer.seed,
        "sequence_length": trainer.sequence_length,
        "split": paths.split,
        "split_matrix": matrix,
        "tokenizer": tokenizer_object(trainer),
        **(_masking(trainer) if masked else {}),
    }
    if "class" in pasted:  # A fork's description keeps its own keys, in its own order.
        identity = {key: identity.get(key, value) for key, value in pasted.items()}
    name = identity["class"]
    arrays = ["sample_index"] if masked else ["document_index", "sample_index", "shuffle_index"]
    return Cache(
        split,
        make_recipe(trainer, data, split, paths.split, span, target),
        paths.cache or os.path.join(prefix, "cache", f"{name}_indices"),
        description=json.dumps(identity, indent=4),
        prefix=prefix,
        **_names(trainer, name, None if masked else split, arrays),
    )


def caches_for(
    trainer: Trainer,
    paths: DataPaths,
    split: str,
    samples: int | None,
    open_prefix: Callable[[str], Indexed],
) -> list[Cache]:
    def part(prefix: str, target: int | None) -> Cache:
        return _part(trainer, paths, split, prefix, open_prefix(prefix), target)

    if paths.split and not split_matrix(paths.split)[SPLITS.index(split)]:
        return []
    blend, release = paths.blends[split], trainer.release
    weight_counts = blend.weights and (paths.shared or not release.unweighted_blends)
    apart = split == "valid" and not paths.shared and trainer.has("--multiple-validation-sets")
    if apart or (len(blend.prefixes) == 1 and not weight_counts):
        return [part(prefix, samples) for prefix in blend.prefixes]
    if len(blend.prefixes) > MOST_PARTS:
        raise UsageError(f"a blend can have {MOST_PARTS:,} parts at most. Merge some prefixes.")

    size: int | None
    if blend.weights is None:
        parts = [part(prefix, None) for prefix in blend.prefixes]
        weights: list[float] = [p.recipe.samples for p in parts if isinstance(p.recipe, GptRecipe)]
        size = None if samples is None else min(samples, int(sum(weights)))
    elif samples is None:
        raise UsageError("--full-validation cannot read a weighted blend. Remove one of the two.")
    else:
        weights = normalize(blend.weights)
        targets, size = part_targets(trainer, samples, weights)
        parts = list(map(part, blend.prefixes, targets))
        if trainer.has("--renormalize-blend-weights") and size:
            weights = [target / size for target in targets]
    if size is not None:
        weights = normalize(weights)

    identity = {
        "class": "BlendedDataset",
        "datasets": [json.loads(part.description or "") for part in parts],
        **({"split": split} if release.split_in_names else {}),
        "weights": weights,
        "size": size,
    }
    if release.renormalize_key:
        identity["renormalize_blend_weights"] = trainer.has("--renormalize-blend-weights")
    length = int(sum(weights)) if size is None else size
    recipe = BlendRecipe(parts, weights, length, "int16", exhaustive=size is None)
    names = _names(trainer, "BlendedDataset", split, ["dataset_index", "dataset_sample_index"])
    return [Cache(split, recipe, paths.cache, description=json.dumps(identity, indent=4), **names)]
