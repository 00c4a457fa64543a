"""Build a blend's two indices. Each step picks the part that is furthest behind its weight."""

import numpy as np

from tokenmill.base.compiled import compiled_if_worth_it
from tokenmill.formats.shard import Array
from tokenmill.trainers.megatron.caches.model import BlendRecipe

PRUNE_FROM = 24  # With this many parts or more, the pruned loop is faster.
WINDOW = 24  # This many steps share one list of candidates.
PYTHON_STEPS_PER_PICK = 8
LAST_BITS = 2.0**-51  # Rounding moves two scores apart by at most this, times the step.


def _numpy_loop(weights: Array, limits: Array, parts: Array, samples: Array, counts: Array) -> None:
    """For blends too short to compile for. A pick costs about the same for any number of parts."""
    for step in range(len(parts)):
        best = (weights * max(step, 1) - counts).argmax()
        parts[step], samples[step] = best, counts[best]
        counts[best] += 1.0
        if counts[best] == limits[best]:
            weights[best] = -np.inf


def _plain_loop(weights: Array, limits: Array, parts: Array, samples: Array, counts: Array) -> None:
    for step in range(len(parts)):
        scale, best, best_score = float(max(step, 1)), 0, -np.inf
        for part in range(len(weights)):
            score = weights[part] * scale - counts[part]
            if score > best_score:
                best, best_score = part, score
        parts[step], samples[step] = best, counts[best]
        counts[best] += 1.0
        if counts[best] == limits[best]:
            weights[best] = -np.inf


def _pruned_loop(weights: Array, parts: Array, samples: Array, counts: Array) -> None:
    """The same picks, looking only at parts whose score can reach `bar` within a window.

    Scores only rise until a part is picked, so a winner at or above the bar beats every part that
    was left out. If a winner falls short, the bar drops and the window starts again.
    """
    members = np.empty(len(weights) + 1, np.int64)
    near_weights, near_counts = np.empty(len(weights)), np.empty(len(weights))
    bar, step = 0.5, 0
    while step < len(parts):
        stop, near = min(step + WINDOW, len(parts)), 0
        for part in range(len(weights)):
            members[near] = part
            near += weights[part] * float(stop) - counts[part] >= bar
        for index in range(near):
            near_weights[index] = weights[members[index]]
            near_counts[index] = counts[members[index]]
        lowest = np.inf
        while step < stop:
            scale, best, best_score = float(max(step, 1)), 0, -np.inf
            for index in range(near):
                score = near_weights[index] * scale - near_counts[index]
                if score > best_score:
                    best, best_score = index, score
            if best_score < bar:
                lowest = bar - 0.05
                break
            lowest = min(lowest, best_score)
            parts[step], samples[step] = members[best], near_counts[best]
            near_counts[best] += 1.0
            counts[members[best]] += 1.0
            step += 1
        bar = lowest - 0.015


def _weights_and_limits(recipe: BlendRecipe) -> tuple[Array, Array]:
    """A part drops out when it reaches its limit. A limit of 0 is none."""
    weights = np.array(recipe.weights, np.float64)
    return (weights / recipe.size, weights) if recipe.exhaustive else (weights, 0 * weights)


def build_blend(recipe: BlendRecipe) -> tuple[Array, Array, Array]:
    """Each step's part and sample, and how many samples are drawn from each part."""
    weights, limits = _weights_and_limits(recipe)
    parts, samples = np.empty(recipe.size, recipe.dtype), np.empty(recipe.size, np.int64)
    counts = np.zeros(len(weights))
    steps = recipe.size * PYTHON_STEPS_PER_PICK
    if recipe.exhaustive or len(weights) < PRUNE_FROM:
        loop = compiled_if_worth_it(steps, _plain_loop) or _numpy_loop
        loop(weights, limits, parts, samples, counts)
    elif pruned := compiled_if_worth_it(steps, _pruned_loop):
        pruned(weights, parts, samples, counts)
    else:
        _numpy_loop(weights, limits, parts, samples, counts)
    return parts, samples, counts.astype(np.int64)


def _fair_loop(weights: Array, limits: Array, parts: Array, samples: Array, counts: Array) -> bool:
    for step in range(len(parts)):
        scale, part = float(max(step, 1)), parts[step]
        if not 0 <= part < len(weights) or samples[step] != counts[part]:
            return False
        allowed = weights[part] * scale - counts[part] + scale * LAST_BITS
        for other in range(len(weights)):
            if weights[other] * scale - counts[other] > allowed:
                return False
        counts[part] += 1.0
        if counts[part] == limits[part]:
            weights[part] = -np.inf
    return True


def is_blend_of(recipe: BlendRecipe, parts: Array, samples: Array) -> bool:
    """Whether each step picks a part that is furthest behind, but for the last bits of its score.

    On aarch64, Megatron's loop rounds once where it does twice on x86, so near-ties fall otherwise.
    """
    if any(
        found.dtype.kind not in "iu" or found.shape != (recipe.size,) for found in (parts, samples)
    ):
        return False
    weights, limits = _weights_and_limits(recipe)
    loop = compiled_if_worth_it(recipe.size * len(weights), _fair_loop) or _fair_loop
    return loop(weights, limits, np.asarray(parts), np.asarray(samples), np.zeros(len(weights)))
