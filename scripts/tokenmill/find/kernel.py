"""Rule out nearly all documents in one pass over their ids, before words are compared."""

import numpy as np

from tokenmill.base.compiled import inlined_kernel, kernel
from tokenmill.formats.shard import Array

RAW = 1 << 22  # This bit marks a byte of a token that holds only a part of a character.
SPREAD = np.uint64(0x9E3779B97F4A7C15)


@inlined_kernel
def _is_head(hashed: np.uint64, likely: Array, heads: Array) -> bool:
    if not likely[(hashed * SPREAD >> np.uint64(40)) & np.uint64(len(likely) - 1)]:
        return False
    low, high = 0, len(heads) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if heads[middle] < hashed else (low, middle)
    return bool(heads[low] == hashed)


@kernel
def mark_suspects(
    lengths: Array,
    tokens: Array,
    by_token: tuple[Array, Array],
    by_character: tuple[Array, Array],
    factor: np.uint64,
    likely: Array,
    heads: Array,
    suspects: Array,
) -> None:
    """Mark the documents in which some letters in a row have one of the hashes in `heads`.

    Both tables are (edges, letters). `factor` is a power of two, so earlier letters shift out.
    """
    (edges, letters), (character_edges, character_letters), stop = by_token, by_character, 0
    for document in range(len(lengths)):
        hashed, point, waiting, is_suspect = np.uint64(0), 0, 0, False
        start, stop = stop, stop + lengths[document]
        for at in range(start, stop):
            id = min(np.uint32(tokens[at]), np.uint32(len(edges) - 2))
            for place in range(edges[id], edges[id + 1]):
                code = letters[place]
                if code < RAW:
                    hashed = hashed * factor + np.uint64(code)
                    if _is_head(hashed, likely, heads):
                        is_suspect = True
                    continue
                byte = code - RAW
                if byte & 0xC0 == 0x80:
                    point, waiting = point << 6 | byte & 0x3F, waiting - 1
                else:
                    waiting = 0 if byte < 0x80 else 1 if byte < 0xE0 else 2 if byte < 0xF0 else 3
                    point = byte & (0x3F >> waiting) if waiting else byte
                if waiting == 0 and point >= len(character_edges) - 1:
                    is_suspect = True
                elif waiting == 0:
                    for own in range(character_edges[point], character_edges[point + 1]):
                        hashed = hashed * factor + np.uint64(character_letters[own])
                        if _is_head(hashed, likely, heads):
                            is_suspect = True
        suspects[document] = is_suspect
