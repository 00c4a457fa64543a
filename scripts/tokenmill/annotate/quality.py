"""Count what the Gopher and FineWeb filters need to know about each text."""

from functools import cache

import numpy as np

from tokenmill.annotate.characters import batches, code_points, kind_table
from tokenmill.annotate.kernels.counts import count_batch
from tokenmill.annotate.kernels.hashing import scratch_for
from tokenmill.annotate.kernels.tokens import read_token
from tokenmill.config.filters import COUNTS, SHORT_LINE
from tokenmill.formats.shard import Array

STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")


@cache
def _stop_word_hashes() -> Array:
    hashes = [read_token(code_points(word), kind_table(), 0)[1] for word in STOP_WORDS]
    return np.array(hashes, np.uint64)


def count(texts: list[bytes]) -> Array:
    """One row of uint32 for each UTF-8 text, with the columns that `COUNTS` names."""
    rows = np.zeros((len(texts), len(COUNTS)), np.uint32)
    scratch = scratch_for(max(map(len, texts), default=0))
    kinds, stop_words = kind_table(), _stop_word_hashes()
    for chosen, codes, bounds in batches(texts):
        count_batch(codes, bounds, kinds, stop_words, SHORT_LINE, scratch, rows[chosen])
    return rows
