"""Normalize text to its letters and digits, and note which of them open a word.

Each character is normalized alone, so a table can do it, and a text may be cut anywhere.
"""

import re
import sys
import unicodedata

import numpy as np

from tokenmill.curate.overlap.decode import END
from tokenmill.curate.overlap.hashes import ranges
from tokenmill.formats.shard import Array

GAP = 0  # The code of spaces, punctuation and symbols.
ALONE = 1 << 21  # This bit, above all of Unicode, marks a letter that is a word by itself.
# The end of a document is a word that no item has, so no match can run past it.
END_CODE = ALONE
# Thai, Lao, Myanmar, Khmer, the Tai scripts, kana, Bopomofo, Han and Yi.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf\u3005-\u312f\u31a0-\u31ff"
    "\u3400-\ua48f\uf900-\ufaff\U0001b000-\U0001b16f\U00020000-\U0003ffff]"
)
ZERO_WIDTH_SPACE = "\u200b"


def _unaccented(text: str) -> str:
    """Invisible characters, such as a soft hyphen, go with the accents."""
    parts = unicodedata.normalize("NFKD", text.replace(ZERO_WIDTH_SPACE, " "))
    return "".join(part for part in parts if unicodedata.category(part) not in ("Mn", "Me", "Cf"))


def _codes(character: str) -> list[int]:
    if character == END:
        return [END_CODE]
    # Going through upper case makes the dotless i of Turkish equal to its capital.
    return [
        ord(part) | (ALONE if UNSPACED.match(part) else 0)
        if unicodedata.category(part)[0] in "LNM"
        else GAP
        for part in _unaccented(_unaccented(character).upper().casefold())
    ]


class Normalizer:
    """A table that is filled as characters are met, since few texts use much of Unicode."""

    def __init__(self) -> None:
        self.sizes = np.full(sys.maxunicode + 1, -1, np.int8)
        self.starts = np.zeros(sys.maxunicode + 1, np.int32)
        self.table = np.empty(0, np.uint32)

    def codes(self, text: str) -> Array:
        points = np.frombuffer(text.encode("utf-32-le"), "<u4").astype(np.intp)
        sizes = self.sizes.take(points)
        if (sizes < 0).any():
            added: list[int] = []
            for point in np.unique(points[sizes < 0]).tolist():
                codes = _codes(chr(point))
                self.starts[point], self.sizes[point] = len(self.table) + len(added), len(codes)
                added += codes
            self.table = np.append(self.table, np.array(added, np.uint32))
            sizes = self.sizes.take(points)
        starts = self.starts.take(points)
        if (sizes != 1).any():
            starts = ranges(starts, sizes.astype(np.intp))
        return self.table.take(starts)


def split_words(codes: Array, before: int = GAP) -> tuple[Array, Array]:
    """The letters among `codes`, and whether each opens a word. `before` precedes the codes."""
    previous = np.concatenate([np.array([before], np.uint32), codes])[:-1]
    opens = (previous == GAP) | ((previous | codes) >= ALONE)
    places = np.flatnonzero(codes != GAP)
    return codes.take(places), opens.take(places)
