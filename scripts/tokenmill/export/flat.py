"""Headerless ids, as nanoGPT and OLMo read them. A split is one file, so one job copies it."""

from pathlib import Path

from tokenmill.base.files import Stored, atomic, write_json
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.config.model import Config
from tokenmill.formats.shard import narrowest


def finish(config: Config, data: MixedSet, folder: Path, files: list[Stored]) -> Conversion:
    dtype, result, widths = narrowest(data.vocab_size), Conversion(folder=folder.name), {}
    for dataset in data.datasets():
        name = "val" if dataset.name == "valid" else dataset.name  # This is what nanoGPT calls it.
        with atomic(folder / f"{name}.bin") as out:
            for block in (block for chunk in dataset.chunks for block in chunk.blocks()):
                out.write(block.tokens.astype(dtype, copy=False))
        result.files.append(stored := out.stored())
        result.ledger[dataset.name] = {"tokens": stored.size // dtype.itemsize}
        if dataset.width:
            widths[out.path.name] = dataset.width
    meta = {"format": 1, "dtype": dtype.name, "vocab_size": data.vocab_size}
    rows = {"row_tokens": widths} if widths else {}
    result.files.append(write_json(folder / "meta.json", meta | rows))
    if dtype.itemsize > 2:
        result.notices.append(
            f"export.flat: {data.vocab_size:,} ids need 32 bits, so the files are uint32. "
            "nanoGPT would read them as uint16 without a word; change the dtype in its train.py"
        )
    return result
