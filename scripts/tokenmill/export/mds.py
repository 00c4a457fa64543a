"""MDS, as llm-foundry reads it: one column, with the same number of tokens in every sample."""

from collections.abc import Iterator
from pathlib import Path

from tokenmill.base.files import Stored
from tokenmill.bundle.sample import Conversion, ExportedSample
from tokenmill.bundle.stream import Stream, streams_by_source
from tokenmill.config.model import Config
from tokenmill.export.datasets import Dataset, datasets_of, row_blocks
from tokenmill.formats import mds
from tokenmill.formats.shard import Array

USUAL_LENGTH = 2048


class Packing:
    """A dataset's samples. Without an order, each source's stream is cut into them."""

    def __init__(self, config: Config, sample: ExportedSample, dataset: Dataset) -> None:
        self.sample, self.dataset = sample, dataset
        usual = sample.order.phases[0].length + 1 if sample.order else USUAL_LENGTH
        self.length = (config.export.mds and config.export.mds.length) or dataset.width or usual
        self.streams: list[Stream] = []
        self.count = dataset.records
        if dataset.samples is None:
            parts = sample.splits[dataset.name]
            sources = list(dict.fromkeys(part.source for part in parts))
            self.streams = list(streams_by_source(sample.folder, parts, sources).values())
            self.count = sum(len(stream) // self.length for stream in self.streams)

    def read(self, start: int, stop: int) -> Iterator[Array]:
        if self.dataset.samples is not None:
            for block in row_blocks(self.sample, self.dataset.samples[start:stop]):
                yield from block.tokens.reshape(len(block.lengths), -1)[:, : self.length]
        for stream in self.streams:
            held = len(stream) // self.length
            if (low := max(0, start)) < (high := min(held, stop)):
                yield from stream.read(low * self.length, high * self.length).reshape(
                    -1, self.length
                )
            start, stop = start - held, stop - held


def write(config: Config, sample: ExportedSample, folder: Path, share: slice) -> Iterator[Stored]:
    for dataset in datasets_of(sample):
        packing = Packing(config, sample, dataset)
        step = mds.samples_per_shard(packing.length)
        for start in range(0, packing.count, step)[share]:
            writer = mds.MdsWriter(folder / dataset.name, {"tokens": packing.length}, start // step)
            for tokens in packing.read(start, start + step):
                writer.write(tokens=tokens)
            yield from writer.flush()


def finish(config: Config, sample: ExportedSample, folder: Path, files: list[Stored]) -> Conversion:
    result = Conversion(folder=folder.name, files=list(files))
    for dataset in datasets_of(sample):
        packing, name = Packing(config, sample, dataset), dataset.name
        tokens = packing.count * packing.length
        counts = {"samples": packing.count, "tokens": tokens}
        result.ledger[name] = counts | {"remainder_tokens": dataset.tokens - tokens}
        own = (file for file in files if Path(file.path).parent.name == name)
        if shards := sorted(own, key=lambda file: (len(file.path), file.path)):
            result.files.append(mds.write_index(folder / name, {"tokens": packing.length}, shards))
        else:
            result.notices.append(
                f"export.mds: the {name} split does not fill one sample of {packing.length}"
            )
    return result
