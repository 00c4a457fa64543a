"""nanotron's .ds files: raw ids, with each document's end in .ds.index. Readers go by file name."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored, atomic, write_bytes
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.config.model import Config
from tokenmill.formats.shard import narrowest


def write(config: Config, data: MixedSet, folder: Path, share: slice) -> Iterator[Stored]:
    dtype = narrowest(data.vocab_size)
    # nanotron refuses data whose tokenizer is not spelled as in its own config.
    tokenizer = config.tokenizer.source or "tokenizer"
    for dataset in data.datasets():
        for number, chunk in list(enumerate(dataset.chunks))[share]:
            path, written = folder / dataset.name / f"{number:05d}.ds", 0
            with atomic(path) as ids, atomic(Path(f"{path}.index")) as ends:
                for block in chunk.blocks():
                    ids.write(block.tokens.astype(dtype, copy=False))
                    ends.write((written + np.cumsum(block.sequences, dtype=np.int64)).astype("<u8"))
                    written += len(block.tokens)
            metadata = f"{tokenizer}|{dtype.itemsize}\n{written}\n{written:,} tokens"
            yield from (ids.stored(), ends.stored())
            yield write_bytes(Path(f"{path}.metadata"), metadata.encode())


def finish(config: Config, data: MixedSet, folder: Path, files: list[Stored]) -> Conversion:
    ledger = {dataset.name: {"tokens": dataset.tokens} for dataset in data.datasets()}
    return Conversion(folder=folder.name, files=files, ledger=ledger)
