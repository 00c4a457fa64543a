"""Hash a text's normalized words, then its 5-grams (shingles), and keep the least hashes."""

from typing import NamedTuple

import numpy as np

from tokenmill.annotate.kernels.hashing import HALF, ODD, absorb
from tokenmill.annotate.kernels.kinds import ALONE, GAP, IGNORED, NUMERAL, SPELLING
from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array

HASHES = 112
SHINGLE = 5
GROUP = 8  # Taking this many shingles for each load and store of a minimum halves the time.
DOT, COMMA = map(ord, ".,")
ONE = np.uint64(1)  # A word's hash is odd if, and only if, the word is a number.
POINT = np.uint64(2 * DOT)  # The shift of a dot or a comma inside a number.
ROLES = (GAP, SPELLING, NUMERAL, ALONE)
# This is indexed by the roles of the last character and of this one.
STARTS_WORD = np.array(
    [[role != GAP and (role != last or role == ALONE) for role in ROLES] for last in ROLES],
    np.uint64,
)


class Alphabet(NamedTuple):
    """Tables by code point. A character turns a word's hash into hash * scale + shift.

    That one step can stand for several letters, as "ß" does for "ss", or for none.
    Scales are odd and shifts are even, so no character changes the hash's lowest bit.
    """

    roles: Array
    scales: Array
    shifts: Array


@kernel
def is_inside_number(codes: Array, roles: Array, at: int) -> bool:
    """Whether this character, which follows a digit, is a dot or comma before another."""
    is_separator = (codes[at] == DOT) | (codes[at] == COMMA)
    return bool(is_separator and at + 1 < len(codes) and roles[codes[at + 1]] == NUMERAL)


@kernel
def hash_words(codes: Array, alphabet: Alphabet, words: Array) -> int:
    """Write the words' hashes from `words[1]` on, and return how many there are."""
    roles, scales, shifts = alphabet
    count, last, digest = np.uint64(0), np.uint8(GAP), ONE
    for at in range(len(codes)):
        code = codes[at]
        role = roles[code]
        if role == IGNORED:
            continue
        if last == NUMERAL and is_inside_number(codes, roles, at):
            digest = digest * ODD + POINT
            continue
        # Word ends cannot be predicted, so a table and masks take the place of branches.
        starts = STARTS_WORD[last, role]
        scale = scales[code] & (starts - ONE)
        digest = digest * scale + (shifts[code] | starts & np.uint64(role == NUMERAL))
        count += starts
        words[count] = digest
        last = role
    return int(np.int64(count))


@kernel
def hash_shingles(words: Array, shingles: Array) -> None:
    for index in range(len(shingles)):
        digest = ODD
        for offset in range(SHINGLE):
            digest = absorb(digest, words[index + offset])
        shingles[index] = (digest * ODD) >> HALF


@kernel
def find_minima(shingles: Array, permutations: Array, minima: Array) -> None:
    """The least shingle under each permutation of the 32-bit numbers. Shingles come in groups."""
    factors, addends = permutations[0], permutations[1]
    for column in range(HASHES):
        minima[column] = 0xFFFFFFFF
    for start in range(0, len(shingles), GROUP):
        group = shingles[start:]
        for column in range(HASHES):  # This loop becomes vector code.
            least = minima[column]
            for index in range(GROUP):
                least = min(least, np.uint32(group[index] * factors[column] + addends[column]))
            minima[column] = least


@kernel
def sign_batch(
    batch: Array,
    bounds: Array,
    alphabet: Alphabet,
    permutations: Array,
    words: Array,
    shingles: Array,
    minima: Array,
    rows: Array,
) -> None:
    """Fill the row of each text that has a shingle. The other rows are left as they are."""
    for index in range(len(rows)):
        count = hash_words(batch[bounds[index] : bounds[index + 1]], alphabet, words)
        if count < SHINGLE:
            continue
        found = count - SHINGLE + 1
        hash_shingles(words[1:], shingles[:found])
        # Copies of a shingle fill the last group, and change no minimum.
        padded = found + -found % GROUP
        for extra in range(found, padded):
            shingles[extra] = shingles[0]
        find_minima(shingles[:padded], permutations, minima)
        for column in range(HASHES):
            # A minimum's own high bits are mostly zero, so it is hashed again.
            rows[index, column] = (absorb(ODD, minima[column]) * ODD) >> np.uint64(56)
