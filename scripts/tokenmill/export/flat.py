"""Headerless ids, as nanoGPT and OLMo read them.

A split is one file, which one job copies. In a run too large for that, each part or segment is one.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from tokenmill.base.files import Stored, atomic, write_json
from tokenmill.bundle.blocks import Chunk, Dataset
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.config.model import Config
from tokenmill.formats.shard import narrowest


def _name(dataset: Dataset) -> str:
    return "val" if dataset.name == "valid" else dataset.name  # This is what nanoGPT calls it.


def _copy(chunks: Iterable[Chunk], path: Path, data: MixedSet) -> list[Stored]:
    """A mask has a byte for each token, as OLMo-core's `label_mask_paths` take it."""
    paths = [path, path.with_suffix(".mask")] if data.has_masks else [path]
    with ExitStack() as stack:
        ids, *masks = files = [stack.enter_context(atomic(each)) for each in paths]
        for block in (block for chunk in chunks for block in chunk.blocks()):
            ids.write(block.tokens.astype(narrowest(data.vocab_size), copy=False))
            for mask in masks:
                mask.write(block.scored)
    return [file.stored() for file in files]


def write(config: Config, data: MixedSet, folder: Path, share: slice) -> Iterator[Stored]:
    for dataset in data.datasets():
        for number, chunk in list(enumerate(dataset.chunks))[share]:
            yield from _copy([chunk], folder / _name(dataset) / f"{number:05d}.bin", data)


def finish(config: Config, data: MixedSet, folder: Path, files: list[Stored]) -> Conversion:
    dtype, result, widths = narrowest(data.vocab_size), Conversion(folder=folder.name), {}
    result.files += files
    for dataset in data.datasets():
        name = _name(dataset) if files else f"{_name(dataset)}.bin"
        if not files:
            result.files += _copy(dataset.chunks, folder / name, data)
        result.ledger[dataset.name] = {"tokens": dataset.tokens}
        if dataset.width:
            widths[name] = dataset.width
    meta = {"format": 1, "dtype": dtype.name, "vocab_size": data.vocab_size}
    rows = {"row_tokens": widths} if widths else {}
    result.files.append(write_json(folder / "meta.json", meta | rows))
    if dtype.itemsize > 2:
        result.notices.append(
            f"export.flat: {data.vocab_size:,} ids need 32 bits, so the files are uint32. "
            "nanoGPT would read them as uint16 without a word; change the dtype in its train.py"
        )
    return result
