"""Hash pieces of text, and find those that repeat. Equal 64-bit hashes count as equal text."""

from typing import Any, NamedTuple

import numpy as np

from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array

ODD = np.uint64(0x9E3779B97F4A7C15)  # This is 2**64 divided by the golden ratio.
HALF = np.uint64(32)
SPARE_SLOTS = 1 << 16  # A sparse table is faster, but only a small one can afford it.


class Scratch(NamedTuple):
    """Room for the pieces of one text, which are its tokens, n-grams, rows or paragraphs."""

    keys: Array  # Equal pieces have equal keys.
    firsts: Array  # The index of the earliest piece with the same key.
    slots: Array  # The hash table that finds `firsts`.
    offsets: Array  # The characters in all earlier pieces.
    places: Array  # The token at which an n-gram starts.
    tallies: Array  # How often an n-gram occurs, kept at the index of its first occurrence.
    seen: Array


def scratch_for(characters: int) -> Scratch:
    """Room for any text of this length. Pages that the text does not reach use no memory."""
    most = characters + 2
    return Scratch(
        keys=np.empty(most, np.uint64),
        firsts=np.empty(most, np.uint32),
        slots=np.empty(2 * most + SPARE_SLOTS, np.uint32),
        offsets=np.empty(most, np.uint32),
        places=np.empty(most, np.uint32),
        tallies=np.empty(most, np.uint32),
        seen=np.empty(most, np.bool_),
    )


@kernel
def absorb(digest: Any, value: Any) -> Any:
    """The hash of a sequence, given the hash of all but its last value."""
    product = (np.uint64(digest) ^ np.uint64(value)) * ODD
    return product ^ (product >> HALF)


@kernel
def hash_codes(codes: Array) -> Any:
    """A sum over characters and their places. Unlike a chain of steps, it becomes vector code."""
    digest = np.uint64(0)
    for at in range(len(codes)):
        digest += absorb(absorb(ODD, np.uint64(at) << HALF | codes[at]), ODD)
    return digest


@kernel
def find_firsts(keys: Array, slots: Array, firsts: Array) -> None:
    """Set `firsts[i]` to the earliest index that holds `keys[i]`."""
    size = 2 * len(keys) + min(6 * len(keys), SPARE_SLOTS)
    for index in range(size):
        slots[index] = 0  # A used slot holds an index plus one.
    for index in range(len(keys)):
        key = keys[index]
        slot: Any = np.int64(((key * ODD) >> HALF) * np.uint64(size) >> HALF)
        while slots[slot] and keys[slots[slot] - 1] != key:
            slot = slot + 1 if slot + 1 < size else 0
        if not slots[slot]:
            slots[slot] = index + 1
        firsts[index] = slots[slot] - 1


@kernel
def length_of(offsets: Array, start: int, end: int) -> Any:
    """The characters in the pieces from `start` to just before `end`."""
    return np.int64(offsets[end] - offsets[start])
