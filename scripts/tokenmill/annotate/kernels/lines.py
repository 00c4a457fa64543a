"""Count lines, rows and paragraphs. `tokenmill.config.filters.COUNTS` says how the three differ."""

import numpy as np

from tokenmill.annotate.kernels.hashing import Scratch, find_firsts, hash_codes, length_of
from tokenmill.annotate.kernels.kinds import LINE_BREAK, SENTENCE_END, SPACE
from tokenmill.annotate.kernels.tokens import DOT, ELLIPSIS, HYPHEN, count_code
from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array

NEWLINE, RETURN, BULLET = map(ord, "\n\r•")
STRIDE = 32  # Vector code searches this many characters at once.


@kernel
def stripped(codes: Array, kinds: Array) -> tuple[int, int]:
    """The start and end of the text without its outer whitespace."""
    start, end = 0, len(codes)
    while start < end and kinds[codes[start]] & SPACE:
        start += 1
    while start < end and kinds[codes[end - 1]] & SPACE:
        end -= 1
    return start, end


@kernel
def ends_in_ellipsis(line: Array) -> bool:
    if len(line) >= 3 and line[-3] == line[-2] == line[-1] == DOT:
        return True
    return bool(len(line) > 0 and line[-1] == ELLIPSIS)


@kernel
def count_lines(codes: Array, kinds: Array) -> tuple[int, int, int]:
    """All lines, those that start with a bullet, and those that end in an ellipsis."""
    lines = bullets = ellipses = start = 0
    while start < len(codes):
        end = start
        while end < len(codes) and not kinds[codes[np.uint64(end)]] & LINE_BREAK:
            end += 1
        left, right = stripped(codes[start:end], kinds)
        line = codes[start + left : start + right]
        lines += 1
        bullets += len(line) > 0 and (line[0] == BULLET) | (line[0] == HYPHEN)
        ellipses += ends_in_ellipsis(line)
        is_pair = end + 1 < len(codes) and codes[end] == RETURN and codes[end + 1] == NEWLINE
        start = end + 1 + is_pair
    return lines, bullets, ellipses


@kernel
def find_newline(codes: Array, at: int) -> int:
    """The index of the next newline, or the length of the text."""
    while at + STRIDE <= len(codes) and not count_code(codes[at:][:STRIDE], np.uint32(NEWLINE)):
        at += STRIDE
    while at < len(codes) and codes[np.uint64(at)] != NEWLINE:
        at += 1
    return at


@kernel
def next_cut(codes: Array, start: int, newlines: int) -> tuple[int, int]:
    """The start and end of the next run of at least this many newlines.

    If there is none, the run is taken to lie just beyond the text.
    """
    cut = find_newline(codes, start)
    while cut < len(codes):
        end = cut + 1
        while end < len(codes) and codes[end] == NEWLINE:
            end += 1
        if end - cut >= newlines:
            return cut, end
        cut = find_newline(codes, end)
    return len(codes), len(codes) + 1


@kernel
def count_repeats(pieces: int, scratch: Scratch) -> tuple[int, int]:
    """How many of the pieces in `scratch` repeat an earlier one, and their characters."""
    find_firsts(scratch.keys[:pieces], scratch.slots, scratch.firsts)
    repeats = characters = 0
    for index in range(pieces):
        if scratch.firsts[index] != index:
            repeats += 1
            characters += length_of(scratch.offsets, index, index + 1)
    return repeats, characters


@kernel
def count_pieces(codes: Array, newlines: int, scratch: Scratch) -> tuple[int, int, int]:
    """Cut at runs of this many newlines or more. Count pieces, repeats and their characters."""
    pieces = start = 0
    scratch.offsets[0] = 0
    while start <= len(codes):
        end, following = next_cut(codes, start, newlines)
        if end - start == len(codes):  # The only piece cannot repeat, so it needs no hash.
            return 1, 0, 0
        scratch.keys[pieces] = hash_codes(codes[start:end])
        scratch.offsets[pieces + 1] = scratch.offsets[pieces] + end - start
        pieces += 1
        start = following
    repeats, characters = count_repeats(pieces, scratch)
    return pieces, repeats, characters


@kernel
def count_filled_rows(
    codes: Array, kinds: Array, short_line: int, scratch: Scratch
) -> tuple[int, int, int, int]:
    """Rows that are not blank, those that end a sentence, short ones, and repeated characters."""
    rows = punctuated = short = start = 0
    scratch.offsets[0] = 0
    while start < len(codes):
        end, following = next_cut(codes, start, 1)
        row = codes[start:end]
        left, right = stripped(row, kinds)
        if left < right:
            scratch.keys[rows] = hash_codes(row)
            scratch.offsets[rows + 1] = scratch.offsets[rows] + len(row)
            rows += 1
            punctuated += kinds[row[-1]] & SENTENCE_END != 0
            short += len(row) <= short_line
        start = following
    return rows, punctuated, short, count_repeats(rows, scratch)[1]
