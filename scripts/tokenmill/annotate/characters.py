"""Turn texts into code points, and build the tables that tell the kernels what each one is.

Each Python release has its own Unicode version, but all of them also carry version 3.2. The
tables use that one, so results do not depend on the interpreter. A character that is newer
counts as a letter without case, unless it lies in one of the blocks below.
"""

import string
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from unicodedata import ucd_3_2_0 as unicode

import numpy as np

from tokenmill.annotate.kernels import kinds
from tokenmill.annotate.kernels.hashing import ODD
from tokenmill.annotate.kernels.shingles import Alphabet
from tokenmill.annotate.kernels.utf8 import decode_batch
from tokenmill.formats.shard import Array

BATCH_BYTES = 1 << 16  # The code points of a batch this size stay in the processor's cache.
CODES = sys.maxunicode + 1

Blocks = tuple[tuple[int, int], ...]  # Each is a first code point, and the one after its last.
# The rest of Unicode 3.2 is Han, or of no importance.
LOOKED_UP: Blocks = ((0, 0x3400), (0xA000, 0xD800), (0xF900, 0x10500), (0x1D000, 0x1D800))
SYMBOLS: Blocks = (
    (0x2000, 0x2C00),
    (0x2E00, 0x2E80),
    (0xE000, 0xF900),
    (0x1F000, 0x1FC00),
    (0xF0000, CODES),
)
MARKS: Blocks = (
    (0x300, 0x370),
    (0x1AB0, 0x1B00),
    (0x1DC0, 0x1E00),
    (0x2060, 0x2070),
    (0xE0000, 0xE1000),
)
UNSPACED: Blocks = (
    (0xE00, 0x10A0),  # Thai, Lao, Tibetan and Myanmar
    (0x1780, 0x1800),  # Khmer
    (0x1950, 0x19E0),  # Tai Le and New Tai Lue
    (0x3000, 0x3130),  # kana and Bopomofo
    (0x31A0, 0xA4D0),  # Han and Yi
    (0xF900, 0xFB00),  # Han
    (0xFF66, 0xFFA0),  # half-width kana
    (0x20000, 0x40000),  # Han
)

LINE_BREAKS = "\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029"
SPACES = (
    LINE_BREAKS + " \t\x1f\xa0\u1680\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
)
SENTENCE_ENDS = ".!?։؝؞؟۔܀܁܂߹।॥၊။።፧፨᙮᜵᜶។៕៖៙៚᠃᠉᥄᥅᱾᱿‼‽⁇⁈⁉⸮⸼。꓿꘎꘏꛳꛷꧈꧉꯫﹒﹖﹗！．？｡"
# datatrove takes only these for punctuation. Any other symbol, such as a bullet, is a word to it.
PUNCTUATION = string.punctuation + SENTENCE_ENDS + "«´»–—’“”„…∶━►、〈〉《》「」【】％（），１：；～"
CONTROLS = "".join(map(chr, [*range(0x20), *range(0x7F, 0xA0)]))


def code_points(text: str) -> Array:
    """The array is writable like those of `batches`, or numba would compile kernels twice."""
    return np.array(list(map(ord, text)), np.uint32)


def batches(texts: list[bytes]) -> Iterator[tuple[slice, Array, Array]]:
    """Yield which texts a batch holds, their code points, and the bounds of each among those."""
    sizes = np.fromiter(map(len, texts), np.int64, len(texts))
    # Texts that end in the same stretch of BATCH_BYTES share a batch.
    cuts = np.flatnonzero(np.diff(sizes.cumsum() // BATCH_BYTES)) + 1
    for start, end in pairwise([0, *cuts.tolist(), len(texts)]):
        data = np.frombuffer(b"".join(texts[start:end]), np.uint8)
        codes, bounds = np.empty(len(data), np.uint32), np.empty(end - start + 1, np.int64)
        decode_batch(data, sizes[start:end], codes, bounds)
        yield slice(start, end), codes, bounds


@cache
def _categories() -> Array:
    """Each code point's class: Letter, Digit, accent or invisible Mark, or Other, by initial."""
    table = np.full(CODES, ord("L"), np.uint8)
    for blocks, initial in (SYMBOLS, "O"), (MARKS, "M"):
        for start, end in blocks:
            table[start:end] = ord(initial)
    for category, codes in _assigned().items():
        if category in ("Mn", "Me", "Cf"):
            table[codes] = ord("M")
        elif category == "Nd":
            table[codes] = ord("D")
        else:
            table[codes] = ord("L" if category[0] == "L" or category == "Mc" else "O")
    table[[0xAD, 0x200B]] = ord("M")  # Later versions made these two invisible, as they look.
    return table


@cache
def _assigned() -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for start, end in LOOKED_UP:
        for code in range(start, end):
            found.setdefault(unicode.category(chr(code)), []).append(code)
    del found["Cn"]
    return found


@cache
def kind_table() -> Array:
    """The bits of `kernels.kinds` for each code point."""
    by_category = np.full(128, kinds.IN_WORD, np.uint16)
    by_category[ord("L")] |= kinds.IN_RUN | kinds.LETTER
    by_category[ord("D")] |= kinds.IN_RUN | kinds.DIGIT
    by_category[ord("M")] |= kinds.IN_RUN
    table: Array = by_category[_categories()]
    table[code_points(PUNCTUATION + CONTROLS)] &= ~np.uint16(kinds.IN_WORD)
    table[code_points(SENTENCE_ENDS)] = kinds.SENTENCE_END
    table[code_points("-–—~…")] |= kinds.DASH
    table[code_points(":/<>=")] |= kinds.DIVIDER
    table[code_points("'’")] |= kinds.APOSTROPHE
    table[code_points(SPACES)] = kinds.SPACE
    table[code_points(LINE_BREAKS)] |= kinds.LINE_BREAK
    return table


def fold(character: str) -> str:
    """An assigned character without case, accents or a variant form such as full width."""
    if unicode.category(character) == "Nd":
        return str(unicode.decimal(character, 0))
    plain = unicode.normalize("NFKD", character).casefold()
    if plain.isascii():
        return plain
    return "".join(part for part in plain if unicode.category(part) != "Mn")


def _roles() -> Array:
    by_category = np.full(128, kinds.GAP, np.uint8)
    by_category[code_points("LDM")] = kinds.SPELLING, kinds.NUMERAL, kinds.IGNORED
    roles: Array = by_category[_categories()]
    for start, end in UNSPACED:
        block = roles[start:end]
        block[block == kinds.SPELLING] = kinds.ALONE
    roles[code_points(SENTENCE_ENDS)] = kinds.GAP
    return roles


@cache
def alphabet() -> Alphabet:
    roles = _roles()
    silent = (roles == kinds.GAP) | (roles == kinds.IGNORED)
    scales, shifts = np.full(CODES, ODD), np.arange(0, 2 * CODES, 2, dtype=np.uint64)
    scales[silent], shifts[silent] = 1, 0
    # Unicode 3.2 has no capital sharp s, and folds the Turkish "I" and its small form apart.
    folded = {ord("ẞ"): "ss", ord("ı"): "i"}
    for category, codes in _assigned().items():
        if category[0] == "L" or category in ("Mc", "Nd"):
            folded = {code: fold(chr(code)) for code in codes} | folded
    factor = int(ODD)
    for code, letters in folded.items():
        if letters != chr(code) and not silent[code]:
            scale, shift = 1, 0
            for letter in letters:
                scale, shift = scale * factor, shift * factor + 2 * ord(letter)
            scales[code], shifts[code] = scale % 2**64, shift % 2**64
    return Alphabet(roles, scales, shifts)
