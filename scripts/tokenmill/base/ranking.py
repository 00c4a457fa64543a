"""A random but fixed order for documents. Changing these hashes would change users' samples."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def mix(values: Array) -> Array:
    """SplitMix64's finalizer, in place."""
    values ^= values >> 30
    values *= 0xBF58476D1CE4E5B9
    values ^= values >> 27
    values *= 0x94D049BB133111EB
    values ^= values >> 31
    return values


def ranks(keys: Array | int, positions: Array) -> Array:
    """A random but fixed order, from a key (of seed and file) and a position."""
    return mix(positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + keys)
