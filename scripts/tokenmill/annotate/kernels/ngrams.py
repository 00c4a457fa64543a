"""Measure repeated n-grams of tokens, for n from 2 to 10.

An n-gram can repeat only where both of its (n-1)-grams do. So each n looks only at the
candidates that the last one left, and in ordinary prose few are left after n = 3.
"""

import numpy as np

from tokenmill.annotate.kernels.hashing import HALF, ODD, Scratch, find_firsts, length_of
from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array

LONGEST_TOP = 4
LONGEST = 10


@kernel
def list_pairs(tokens: int, scratch: Scratch) -> int:
    """Replace the tokens' hashes with those of all 2-grams, and return how many there are."""
    keys = scratch.keys
    for index in range(tokens - 1):
        keys[index] = keys[index] * ODD + keys[index + 1]
        scratch.places[index] = index
    return max(tokens - 1, 0)


@kernel
def tally(candidates: int, scratch: Scratch) -> None:
    find_firsts(scratch.keys[:candidates], scratch.slots, scratch.firsts)
    for index in range(candidates):
        scratch.tallies[index] = 0  # No candidate's first occurrence lies after it.
        scratch.tallies[scratch.firsts[index]] += 1


@kernel
def top_characters(candidates: int, n: int, scratch: Scratch) -> int:
    """The commonest n-gram's count times its length with spaces. Ties go to the earliest."""
    most, place = 1, 0
    for index in range(candidates):
        if scratch.tallies[index] > most:
            most, place = scratch.tallies[index], scratch.places[index]
    return int(most * (length_of(scratch.offsets, place, place + n) + n - 1))


@kernel
def repeated_characters(candidates: int, n: int, scratch: Scratch) -> int:
    """The length of n-grams seen before. The scan jumps over each, and sees nothing inside."""
    characters = resume = 0
    for index in range(candidates):
        scratch.seen[index] = False
        place, first = scratch.places[index], scratch.firsts[index]
        if place >= resume:
            if scratch.seen[first]:
                resume = place + n
                characters += length_of(scratch.offsets, place, resume)
            scratch.seen[first] = True
    return characters


@kernel
def lengthen(candidates: int, scratch: Scratch) -> int:
    """Replace the n-grams with the (n+1)-grams that may repeat, and return how many there are."""
    firsts, tallies, places = scratch.firsts, scratch.tallies, scratch.places
    found = 0
    for index in range(candidates - 1):
        left, right, place = firsts[index], firsts[index + 1], places[index]
        adjacent = places[index + 1] == place + 1
        # Writing every candidate, and advancing only past the found ones, avoids a branch.
        scratch.keys[found] = np.uint64(left) << HALF | right
        places[found] = place
        found += adjacent & (tallies[left] > 1) & (tallies[right] > 1)
    return found


@kernel
def measure_ngrams(tokens: int, scratch: Scratch, characters: Array) -> None:
    """Set `characters[n - 2]` for each n, from the tokens that `split_tokens` left in `scratch`."""
    candidates = list_pairs(tokens, scratch)
    for n in range(2, min(LONGEST, tokens) + 1):
        tally(candidates, scratch)
        if n <= LONGEST_TOP:
            characters[n - 2] = top_characters(candidates, n, scratch)
        else:
            characters[n - 2] = repeated_characters(candidates, n, scratch)
        candidates = lengthen(candidates, scratch)
