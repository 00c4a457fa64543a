"""The sample map of BERT and T5: rows of (first sentence, end, target length)."""

import math
from collections.abc import Iterator

import numpy as np

from tokenmill.base.compiled import compiled_if_worth_it
from tokenmill.formats.shard import Array
from tokenmill.trainers.megatron.caches.model import MaskedRecipe
from tokenmill.trainers.megatron.caches.recipes import DOCUMENTS_AT_ONCE, eligible

SENTENCES_AT_ONCE = 1 << 18


def mt19937_64(seed: int) -> Iterator[Array]:
    """The outputs of C++'s std::mt19937_64, 312 at a time. numpy has only the 32-bit engine."""
    words = [seed]
    for index in range(1, 312):
        words.append((6364136223846793005 * (words[-1] ^ words[-1] >> 62) + index) % 2**64)
    state = np.array([*words, 0], np.uint64)

    def twist(start: int, stop: int, other: int) -> None:
        joined = (state[start:stop] & 0xFFFFFFFF80000000) | (
            state[start + 1 : stop + 1] & 0x7FFFFFFF
        )
        odd = (joined & 1) * 0xB5026F5AA96619E9
        state[start:stop] = state[other : other + stop - start] ^ (joined >> 1) ^ odd

    while True:
        twist(0, 156, 156)
        state[312] = state[0]  # The last word wraps round to the new first one.
        twist(156, 312, 0)
        output = state[:312] ^ ((state[:312] >> 29) & 0x5555555555555555)
        output ^= (output << 17) & 0x71D67FFFEDA60000
        output ^= (output << 37) & 0xFFF7EEE000000000
        yield output ^ (output >> 43)


def _rows_loop(
    firsts: Array, ends: Array, lengths: Array, least: int, targets: Array, rows: Array
) -> tuple[int, int]:
    """One pass over eligible documents. Returns the rows made and the targets used."""
    made = used = 0
    for document in range(len(firsts)):
        start, end, tokens = firsts[document], ends[document], 0
        for sentence in range(start, end):
            tokens += lengths[sentence]
            left = end - sentence - 1
            if left == 0 or (
                tokens >= targets[used] and left > 1 and sentence - start + 1 >= least
            ):
                rows[made, 0], rows[made, 1], rows[made, 2] = start, sentence + 1, targets[used]
                made, used = made + 1, used + 1
                start, tokens = sentence + 1, 0
        used += 1  # Megatron draws a target after a document's last row too, and discards it.
    return made, used


def _swap_loop(rows: Array, top: int, picks: Array) -> None:
    for index in range(len(picks)):
        here, there = top - index, picks[index]
        for column in range(3):
            rows[here, column], rows[there, column] = rows[there, column], rows[here, column]


def _draw_targets(recipe: MaskedRecipe, generator: np.random.RandomState, count: int) -> Array:
    if not recipe.short_probability:
        return np.full(count, recipe.length)
    # A half rounds up, as in Megatron's C++.
    one_in = math.floor(1 / recipe.short_probability + 0.5)
    drawn = generator.randint(0, 2**32, count, np.uint32).astype(np.int64)
    return np.where(drawn % one_in == 0, 2 + drawn % (recipe.length - 1), recipe.length)


def build_masked(recipe: MaskedRecipe) -> Array:
    data = recipe.data
    dtype = np.uint64 if data.sequences > 2**32 - 1 else np.uint32
    blocks = []
    for start in range(recipe.start, recipe.stop, DOCUMENTS_AT_ONCE):
        stop = min(start + DOCUMENTS_AT_ONCE, recipe.stop)
        keep, edges = eligible(data, start, stop, recipe.least_sentences), data.first_sequences
        blocks.append((edges[start:stop][keep], edges[start + 1 : stop + 1][keep]))
    sentences = [int((ends - firsts).sum()) for firsts, ends in blocks]
    work = sum(sentences) * (recipe.exact_epochs or 1) + 8 * recipe.target
    rows_loop = compiled_if_worth_it(work, _rows_loop) or _rows_loop
    swap_loop = compiled_if_worth_it(work, _swap_loop) or _swap_loop

    generator = np.random.RandomState(recipe.seed)
    targets = np.empty(0, np.int64)
    parts: list[Array] = []
    made = passes = 0
    while passes < recipe.exact_epochs if recipe.exact_epochs else made < recipe.target:
        # A little data may be read a million times, so passes that are sure to be needed go
        # together. A pass makes at most one row of each sentence.
        together = 1
        if len(blocks) == 1 and not recipe.exact_epochs:
            together = max(1, min(recipe.target - made, SENTENCES_AT_ONCE) // sentences[0])
        for block, held in zip(blocks, sentences, strict=True):
            firsts, ends = (np.tile(edges, together) for edges in block)
            most = held * together
            more = _draw_targets(recipe, generator, max(0, most + len(firsts) - len(targets)))
            targets, rows = np.concatenate([targets, more]), np.empty((most, 3), dtype)
            count, used = rows_loop(
                firsts, ends, data.lengths, recipe.least_sentences, targets, rows
            )
            parts.append(rows[:count].copy())
            made, targets = made + count, targets[used:]
        passes += 1

    rows = np.concatenate(parts)
    del parts
    outputs = mt19937_64(recipe.seed + 1)
    for top in range(len(rows) - 1, 0, -312):
        sizes = np.arange(top + 1, max(1, top - 311), -1).astype(np.uint64)
        picks = (next(outputs)[: len(sizes)] % sizes).astype(np.int64)
        swap_loop(rows, top, picks)
    return rows
