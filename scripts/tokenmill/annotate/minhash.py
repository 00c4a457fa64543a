"""MinHash signatures over 5-grams of normalized words.

A signature keeps one byte of each of 112 minima. Two texts whose sets of 5-grams have a Jaccard
similarity J agree in a share J + (1 - J) / 256 of their bytes, give or take 0.04.

Case, accents, punctuation and spacing are ignored. In a script without spaces, each character is a
word.
"""

import hashlib

import numpy as np

from tokenmill.annotate.characters import alphabet, batches
from tokenmill.annotate.kernels.shingles import GROUP, HASHES, sign_batch
from tokenmill.formats.shard import Array


def _permutations() -> Array:
    """A row of odd factors and one of addends. numpy's generators may change; SHAKE cannot."""
    noise = hashlib.shake_128(b"tokenmill minhash").digest(8 * HASHES)
    table = np.frombuffer(noise, "<u4").astype(np.uint32).reshape(2, HASHES)
    table[0] |= 1
    return table


PERMUTATIONS = _permutations()


def signatures(texts: list[bytes]) -> Array:
    """One row of 112 bytes for each UTF-8 text. A text of under 5 words gets a row of zeros."""
    rows = np.zeros((len(texts), HASHES), np.uint8)
    longest = max(map(len, texts), default=0)
    words, shingles = np.empty(longest + 1, np.uint64), np.empty(longest + GROUP, np.uint32)
    minima = np.empty(HASHES, np.uint32)
    for chosen, codes, bounds in batches(texts):
        sign_batch(codes, bounds, alphabet(), PERMUTATIONS, words, shingles, minima, rows[chosen])
    return rows
