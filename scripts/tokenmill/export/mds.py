"""MDS, as llm-foundry reads it: one column, with the same number of tokens in every sample."""

from collections.abc import Iterator
from pathlib import Path

from tokenmill.base.files import Stored
from tokenmill.bundle.blocks import Dataset
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.config.model import Config
from tokenmill.formats import mds

USUAL_LENGTH = 2048


def _length(config: Config, data: MixedSet, dataset: Dataset) -> int:
    return config.export.mds.length or dataset.width or data.row_width or USUAL_LENGTH


def write(config: Config, data: MixedSet, folder: Path, share: slice) -> Iterator[Stored]:
    for dataset in data.datasets():
        count, read = dataset.cut(length := _length(config, data, dataset))
        step = mds.samples_per_shard(length)
        for start in range(0, count, step)[share]:
            writer = mds.MdsWriter(folder / dataset.name, {"tokens": length}, start // step)
            for tokens in read(range(start, start + step)):
                writer.write(tokens=tokens)
            yield from writer.flush()


def finish(config: Config, data: MixedSet, folder: Path, files: list[Stored]) -> Conversion:
    result = Conversion(folder=folder.name, files=list(files))
    for dataset in data.datasets():
        name, length = dataset.name, _length(config, data, dataset)
        tokens = (count := dataset.cut(length)[0]) * length
        counts = {"samples": count, "tokens": tokens}
        result.ledger[name] = counts | {"remainder_tokens": dataset.tokens - tokens}
        own = (file for file in files if Path(file.path).parent.name == name)
        if shards := sorted(own, key=lambda file: (len(file.path), file.path)):
            result.files.append(mds.write_index(folder / name, {"tokens": length}, shards))
        else:
            result.notices.append(
                f"export.mds: the {name} split does not fill one sample of {length}"
            )
    return result
