"""Fill the rows of quality counts, in the order of `tokenmill.config.filters.COUNTS`."""

import numpy as np

from tokenmill.annotate.kernels.hashing import Scratch
from tokenmill.annotate.kernels.lines import (
    NEWLINE,
    count_filled_rows,
    count_lines,
    count_pieces,
    stripped,
)
from tokenmill.annotate.kernels.ngrams import measure_ngrams
from tokenmill.annotate.kernels.tokens import (
    HASH,
    count_code,
    count_ellipses,
    count_present,
    split_tokens,
)
from tokenmill.base.compiled import kernel
from tokenmill.formats.shard import Array


@kernel
def count_batch(
    batch: Array,
    bounds: Array,
    kinds: Array,
    stop_words: Array,
    short_line: int,
    scratch: Scratch,
    rows: Array,
) -> None:
    """`rows` must hold zeros. `stop_words` are hashes from `read_token`."""
    for index in range(len(rows)):
        codes, row = batch[bounds[index] : bounds[index + 1]], rows[index]
        row[0] = len(codes)
        row[1] = count_code(codes, np.uint32(NEWLINE))
        row[2] = count_code(codes, np.uint32(HASH))
        row[3] = count_ellipses(codes)

        tokens, row[5], row[6], row[7] = split_tokens(codes, kinds, scratch.keys, scratch.offsets)
        row[4] = tokens
        row[8] = count_present(stop_words, scratch.keys[:tokens])
        measure_ngrams(tokens, scratch, row[22:])

        start, end = stripped(codes, kinds)
        row[9], row[10], row[11] = count_lines(codes, kinds)
        row[12], row[13], row[14] = count_pieces(codes[start:end], 2, scratch)
        row[15], row[16], row[17] = count_pieces(codes, 1, scratch)
        row[18], row[19], row[20], row[21] = count_filled_rows(codes, kinds, short_line, scratch)
