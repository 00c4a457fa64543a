"""Decode UTF-8 to code points, several times as fast as going through `str`, and with no copy."""

from typing import Any

import numpy as np

from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array

REPLACEMENT = 0xFFFD
LAST_CODE = 0x10FFFF
STRIDE = 64


@kernel
def widen(data: Array, codes: Array) -> bool:
    """Copy a stride of bytes as if they were ASCII, and say whether they were."""
    union = 0
    for at in range(STRIDE):
        codes[at] = data[at]
        union |= data[at]
    return union < 0x80


@kernel
def read_character(data: Array, at: int) -> tuple[Any, int]:
    """A code point and its bytes. Bad input never yields one that is beyond the tables."""
    lead = np.int64(data[at])
    if lead < 0x80:
        return lead, 1
    size = 2 + int(lead >= 0xE0) + int(lead >= 0xF0)
    if lead < 0xC0 or at + size > len(data):
        return REPLACEMENT, 1
    code = lead & (0x7F >> size)
    for index in range(at + 1, at + size):
        if data[index] & 0xC0 != 0x80:
            return REPLACEMENT, 1
        code = code << 6 | data[index] & 0x3F
    return (code if code <= LAST_CODE else REPLACEMENT), size


@kernel
def decode(data: Array, codes: Array) -> int:
    """Return how many code points were written. `codes` must be as long as `data`."""
    at = count = 0
    while at < len(data):
        end = min(at + STRIDE, len(data))
        if end - at == STRIDE and widen(data[at:], codes[count:]):
            at, count = end, count + STRIDE
        while at < end:
            codes[count], size = read_character(data, at)
            at, count = at + size, count + 1
    return count


@kernel
def decode_batch(data: Array, sizes: Array, codes: Array, bounds: Array) -> None:
    """Decode texts of these sizes in bytes. Text i becomes `codes[bounds[i] : bounds[i + 1]]`."""
    start = bounds[0] = 0
    for index in range(len(sizes)):
        end = start + sizes[index]
        bounds[index + 1] = bounds[index] + decode(data[start:end], codes[bounds[index] :])
        start = end
