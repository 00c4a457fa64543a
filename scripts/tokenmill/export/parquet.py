"""Parquet, for `datasets.load_dataset`: a file for each part or segment."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenmill.base.files import Stored, checksum, drafted
from tokenmill.bundle.blocks import Block, Chunk
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.config.model import Config

BLOCKS_PER_GROUP = 64


def _batch(block: Block, schema: Any) -> Any:
    offsets = np.concatenate([[0], np.cumsum(block.lengths)]).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, block.tokens.astype(np.int32))
    columns = {"input_ids": ids, "source": block.sources, "padding": block.padding.astype(np.int32)}
    if "loss_mask" in schema.names:
        columns["loss_mask"] = pa.ListArray.from_arrays(offsets, block.scored)
    return pa.record_batch([columns[name] for name in schema.names], schema=schema)


def _by_split(data: MixedSet) -> dict[str, list[Chunk]]:
    """A list may have any length, so rows of all lengths are one split here."""
    splits: dict[str, list[Chunk]] = {}
    for dataset in data.datasets():
        splits.setdefault(dataset.name.partition("-")[0], []).extend(dataset.chunks)
    return splits


def write(config: Config, data: MixedSet, folder: Path, share: slice) -> Iterator[Stored]:
    padding = {"padding": pa.int32()} if data.order else {}
    mask = {"loss_mask": pa.list_(pa.bool_())} if data.has_masks else {}
    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "source": pa.string()} | padding | mask)
    for split, chunks in _by_split(data).items():
        for number, chunk in list(enumerate(chunks))[share]:
            # `datasets` tells splits by these names, so no source's name may be in them.
            path = folder / f"{'validation' if split == 'valid' else split}-{number:05d}.parquet"
            with drafted(path) as draft, pq.ParquetWriter(draft, schema, compression="zstd") as out:
                batches = (_batch(block, schema) for block in chunk.blocks())
                while group := list(islice(batches, BLOCKS_PER_GROUP)):
                    out.write_table(pa.Table.from_batches(group))
            yield Stored.of(path, checksum(path))


def finish(config: Config, data: MixedSet, folder: Path, files: list[Stored]) -> Conversion:
    ledger = {}
    for split, chunks in _by_split(data).items():
        documents, tokens = sum(c.records for c in chunks), sum(c.tokens for c in chunks)
        ledger[split] = {"documents": documents, "tokens": tokens}
    return Conversion(folder=folder.name, files=files, ledger=ledger)
