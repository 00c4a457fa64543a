"""GPT's document, sample and shuffle indices, equal to Megatron's byte for byte."""

from collections.abc import Callable, Iterator

import numpy as np

from tokenmill.base.compiled import compiled_if_worth_it
from tokenmill.formats.shard import Array
from tokenmill.trainers.megatron.caches.model import GptRecipe

BLOCK = 1 << 16
# numpy's own shuffle is quick, so compiling pays off only on larger arrays.
NUMPY_STEPS_PER_PYTHON_STEP = 4


def _shuffle_loop(values: Array, key: Array, used: int) -> int:
    """numpy's legacy shuffle on MT19937's state `key`, of which `used` words are spent.

    Positions are drawn for a whole refill of the generator and swapped afterwards, so that the
    cache misses of the swaps overlap, and no branch depends on a random number.
    """
    top = len(values) - 1
    mask = 1
    while mask < top:
        mask = 2 * mask + 1
    words = np.empty(624, np.uint32)
    picks = np.empty(625, np.int64)
    while top > 0:
        if used == 624:
            for i in range(227):
                y = (key[i] & 0x80000000) | (key[i + 1] & 0x7FFFFFFF)
                key[i] = key[i + 397] ^ (y >> 1) ^ ((y & 1) * 0x9908B0DF)
            for i in range(396):
                y = (key[i + 227] & 0x80000000) | (key[i + 228] & 0x7FFFFFFF)
                key[i + 227] = key[i] ^ (y >> 1) ^ ((y & 1) * 0x9908B0DF)
            y = (key[623] & 0x80000000) | (key[0] & 0x7FFFFFFF)
            key[623] = key[396] ^ (y >> 1) ^ ((y & 1) * 0x9908B0DF)
            used = 0
        for i in range(624):
            y = key[i] ^ (key[i] >> 11)
            y ^= (y << 7) & 0x9D2C5680
            y ^= (y << 15) & 0xEFC60000
            words[i] = y ^ (y >> 18)
        drawn, floor = 0, mask >> 1
        while used < 624 and top - drawn > floor:
            picks[drawn] = pick = words[used] & mask
            drawn += pick <= top - drawn
            used += 1
        for i in range(drawn):
            here, there = np.uint64(top - i), np.uint64(picks[i])
            values[here], values[there] = values[there], values[here]
        top -= drawn
        if top <= floor:
            mask = floor
    return used


def shuffler(seed: int, sizes: list[int]) -> Callable[[Array], None]:
    """`RandomState(seed).shuffle`, for arrays of about these sizes."""
    generator = np.random.RandomState(seed)
    loop = compiled_if_worth_it(sum(sizes) // NUMPY_STEPS_PER_PYTHON_STEP, _shuffle_loop)
    # For longer arrays numpy draws 64 bits at a time, which the loop does not imitate.
    if not loop or max(sizes) > 1 << 32:
        return generator.shuffle
    state = generator.get_state(legacy=False)["state"]

    def shuffle(values: Array) -> None:
        state["pos"] = loop(values, state["key"], state["pos"])

    return shuffle


def _sample_loop(lengths: Array, first: int, total: int, length: int, rows: Array, row: int) -> int:
    """Fill the rows that fall in these documents. No branch depends on a short one's length."""
    last = len(rows) - 1
    wanted = row * length
    for position in range(len(lengths)):
        end = total + lengths[position]
        rows[row, 0], rows[row, 1] = first + position, wanted - total
        taken = wanted < end and row < last
        row += taken
        wanted += taken * length
        while wanted < end and row < last:
            rows[row, 0], rows[row, 1] = first + position, wanted - total
            row += 1
            wanted += length
        total = end
    return row


def _sample_index(recipe: GptRecipe, documents: Array) -> Array:
    """Row k is the document position and offset of token k * length in the shuffled stream."""
    wide = recipe.wide or len(documents) > np.iinfo(np.int32).max
    # The loop may write one row past the last, so there is a spare.
    rows = np.zeros((recipe.samples + 2, 2), np.int64 if wide else np.int32)
    lengths = _narrow_lengths(recipe)
    loop = compiled_if_worth_it(len(documents) // NUMPY_STEPS_PER_PYTHON_STEP, _sample_loop)
    total, row = 0, 1
    for first in range(0, len(documents), BLOCK):
        chosen = documents[first : first + BLOCK] - recipe.start
        block = lengths.take(chosen).astype(np.int64)
        if (capped := block == 0xFFFF).any():
            block[capped] = recipe.data.lengths[chosen[capped] + recipe.start]
        end = total + int(block.sum())
        if loop:
            row = loop(block, first, total, recipe.length, rows, row)
        else:
            ends = total + np.cumsum(block)
            wanted = np.arange(row * recipe.length, end, recipe.length)
            found = np.searchsorted(ends, wanted, side="right")
            rows[row : row + len(found), 0] = first + found
            rows[row : row + len(found), 1] = wanted - (ends - block)[found]
            row += len(found)
        total = end
    return rows[:-1]


def _narrow_lengths(recipe: GptRecipe) -> Array:
    """Lengths in 16 bits, where 0xFFFF means "look it up": half the memory and cache misses."""
    lengths, at = np.empty(recipe.stop - recipe.start, np.uint16), 0
    for block in recipe.data.read_lengths(recipe.start, recipe.stop):
        np.minimum(block, 0xFFFF, out=lengths[at : at + len(block)], casting="unsafe")
        at += len(block)
    return lengths


def build_gpt(recipe: GptRecipe) -> Iterator[Array]:
    """Yield each array as it is done, so that no more than needed is held."""
    shuffle = shuffler(recipe.seed, [(recipe.stop - recipe.start) * recipe.epochs, recipe.samples])

    def shuffled(values: Array, last_epoch: int) -> Array:
        cut = last_epoch if recipe.separate_last_epoch else len(values)
        shuffle(values[:cut])
        shuffle(values[cut:])
        return values

    documents = np.arange(recipe.start, recipe.stop, dtype=np.int32)
    if recipe.epochs > 1:
        documents = np.tile(documents, recipe.epochs)
    yield shuffled(documents, len(documents) - (recipe.stop - recipe.start))
    rows = _sample_index(recipe, documents)
    del documents
    yield rows
    del rows
    order = np.arange(recipe.samples, dtype=np.int64 if recipe.samples >= 2**32 - 2 else np.uint32)
    yield shuffled(order, recipe.samples_in(recipe.epochs - 1))
