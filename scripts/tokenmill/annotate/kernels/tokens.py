"""Split a text into words and punctuation marks, nearly as spaCy's English tokenizer does.

datatrove's limits assume spaCy's tokens. A word here is a run of letters and digits, or several
runs with marks between them, as in "3.14", "x_1" or a URL. Any other mark is a token of its own,
but dots in a row are one token, and so are hyphens.
"""

from typing import Any

import numpy as np

from tokenmill.annotate.kernels.hashing import ODD, absorb
from tokenmill.annotate.kernels.kinds import (
    APOSTROPHE,
    DASH,
    DIGIT,
    DIVIDER,
    IN_RUN,
    IN_WORD,
    LETTER,
    SPACE,
)
from tokenmill.base.compiled import inlined_kernel, kernel
from tokenmill.formats.shard import Array

BLANK, DOT, HYPHEN, COMMA, COLON, SLASH, HASH, ELLIPSIS = map(ord, " .-,:/#…")


@kernel
def code_at(codes: Array, at: int) -> Any:
    """The character at an index, or a space beyond either end of the text."""
    return codes[at] if 0 <= at < len(codes) else np.uint32(BLANK)


@kernel
def skip_marks(codes: Array, kinds: Array, at: int) -> int:
    """The index of the next space or run."""
    while at < len(codes) and not kinds[codes[at]] & (SPACE | IN_RUN):
        at += 1
    return at


@kernel
def separates(codes: Array, kinds: Array, start: int, end: int) -> bool:
    """Whether the marks between two runs keep them apart, as in "and/or" but not "3/4"."""
    for at in range(start, end):
        if kinds[codes[at]] & DASH or codes[at] == codes[at + 1] == DOT:
            return True
    before, last, after = kinds[codes[start - 1]], codes[end - 1], kinds[codes[end]]
    if end - start > 1 or after & DIGIT:
        return False
    if last == COMMA:
        return not before & DIGIT
    return bool(kinds[last] & (APOSTROPHE | DIVIDER))


@kernel
def end_of_word(codes: Array, kinds: Array, start: int, at: int) -> int:
    """Where a token ends that began at `start` and has a run that ends at `at`."""
    is_url = False
    while True:
        end = skip_marks(codes, kinds, at)
        if not kinds[code_at(codes, end)] & IN_RUN:
            break
        is_url |= end - at == 3 and codes[at] == COLON and codes[at + 1] == codes[at + 2] == SLASH
        if not is_url and separates(codes, kinds, at, end):
            return at
        at = end
        while at < len(codes) and kinds[codes[at]] & IN_RUN:
            at += 1
    # An initial keeps its dot, as in "J." and "U.S."
    is_initial = kinds[codes[at - 1]] & LETTER != 0 and (at - start == 1 or codes[at - 2] == DOT)
    keeps_dot = is_initial and code_at(codes, at) == DOT and code_at(codes, at + 1) != DOT
    return at + 1 if keeps_dot else at


@kernel
def end_of_mark(codes: Array, kinds: Array, start: int) -> int:
    """Where a token ends that begins with something other than a run."""
    code, at = codes[start], start + 1
    if (code == DOT) | (code == HYPHEN):
        while code_at(codes, at) == code:
            at += 1
    elif kinds[code] & APOSTROPHE and kinds[code_at(codes, start - 1)] & LETTER:
        while kinds[code_at(codes, at)] & IN_RUN:  # The "'s" of "it's" is one token.
            at += 1
    return at


@inlined_kernel
def read_token(codes: Array, kinds: Array, start: int) -> tuple[int, Any, int]:
    """A token's end, its hash, and the union of its characters' kinds."""
    at, digest, union = start, ODD, 0
    # Most tokens are one run before a space, and this loop is all that they need.
    while at < len(codes):
        code = codes[np.uint64(at)]  # An unsigned index spares numba's test for a negative one.
        kind = kinds[code]
        if not kind & IN_RUN:
            break
        digest, union, at = absorb(digest, code), union | kind, at + 1
    if kinds[code_at(codes, at)] & SPACE:
        return at, digest, union
    end = end_of_word(codes, kinds, start, at) if at > start else end_of_mark(codes, kinds, start)
    for index in range(at, end):
        digest, union = absorb(digest, codes[index]), union | kinds[codes[index]]
    return end, digest, union


@kernel
def split_tokens(
    codes: Array, kinds: Array, hashes: Array, offsets: Array
) -> tuple[int, int, int, int]:
    """Count tokens, words, the words' characters, and tokens that hold a letter.

    Each token's hash goes to `hashes`, and the length of all earlier tokens to `offsets`.
    """
    tokens = words = word_characters = letter_tokens = at = 0
    offsets[0] = 0
    while at < len(codes):
        if kinds[codes[at]] & SPACE:
            at += 1
            continue
        end, hashes[tokens], kind = read_token(codes, kinds, at)
        offsets[tokens + 1] = offsets[tokens] + end - at
        tokens += 1
        is_word = kind & IN_WORD != 0
        words += is_word
        word_characters += is_word * (end - at)
        letter_tokens += kind & LETTER != 0
        # Skipping the usual single space here saves a branch that is hard to predict.
        at = end + (code_at(codes, end) == BLANK)
    return tokens, words, word_characters, letter_tokens


@kernel
def count_present(wanted: Array, hashes: Array) -> int:
    """How many of the wanted hashes occur."""
    present = 0
    for one in wanted:
        matches = 0
        for index in range(len(hashes)):  # Without an early exit this becomes vector code.
            matches += hashes[index] == one
        present += matches > 0
    return present


@kernel
def count_code(codes: Array, code: Any) -> int:
    total = 0
    for at in range(len(codes)):
        total += codes[at] == code
    return total


@kernel
def count_ellipses(codes: Array) -> int:
    """Occurrences of "…", and of "..." without overlap."""
    total = dots = 0
    for at in range(len(codes)):
        dots = dots + 1 if codes[at] == DOT else 0
        if dots == 3:
            total, dots = total + 1, 0
    return total + count_code(codes, np.uint32(ELLIPSIS))
