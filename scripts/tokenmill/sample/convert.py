"""The job behind the rule convert_sample: the exported sample in other trainers' formats."""

from pathlib import Path

import numpy as np
from msgspec import structs

from tokenmill.bundle.sample import Conversion, ExportedSample
from tokenmill.bundle.stream import streams_by_source
from tokenmill.config.model import Export
from tokenmill.files import Stored, atomic, checksum, drafted, remove, write_json
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.mds import MdsWriter
from tokenmill.formats.shard import BLOCK_TOKENS, narrowest
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import exported_content, exported_sample
from tokenmill.plan.records import Converted
from tokenmill.plan.work import reuse_or_build


def _packed_mds(settings: Export, sample: ExportedSample, folder: Path) -> Conversion:
    assert settings.mds is not None
    length, result = settings.mds.length, Conversion(folder=folder.name)
    at_once = length * max(1, BLOCK_TOKENS // length)
    for split, parts in sample.trained_splits.items():
        writer = MdsWriter(folder / split, {"tokens": length})
        ledger = result.ledger[split] = {"samples": 0, "tokens": 0, "remainder_tokens": 0}
        for stream in streams_by_source(sample.folder, parts, list(sample.shares)).values():
            samples, remainder = divmod(len(stream), length)
            for start in range(0, samples * length, at_once):
                for row in stream.read(start, min(start + at_once, samples * length)).reshape(
                    -1, length
                ):
                    writer.write(tokens=row)
            ledger["samples"] += samples
            ledger["tokens"] += samples * length
            ledger["remainder_tokens"] += remainder
        if ledger["samples"]:
            result.files += writer.close()
        else:
            result.notices.append(
                f"export.mds: the {split} split does not fill one sample of {length}"
            )
    return result


def _flat(settings: Export, sample: ExportedSample, folder: Path) -> Conversion:
    vocab_size = sample.vocab_size
    dtype, result = narrowest(vocab_size), Conversion(folder=folder.name)
    for split, parts in sample.trained_splits.items():
        name = "val" if split == "valid" else split  # This is what nanoGPT calls it.
        with atomic(folder / f"{name}.bin") as out:
            for part in parts:
                for _, _, tokens in Indexed(sample.folder / part.prefix).blocks():
                    out.write(tokens.astype(dtype, copy=False))
        result.files.append(stored := out.stored())
        result.ledger[split] = {"tokens": stored.size // dtype.itemsize}
    meta = {"format": 1, "dtype": dtype.name, "vocab_size": vocab_size}
    result.files.append(write_json(folder / "meta.json", meta))
    return result


def _parquet(settings: Export, sample: ExportedSample, folder: Path) -> Conversion:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "source": pa.string()})
    result = Conversion(folder=folder.name)
    for split, parts in sample.trained_splits.items():
        for number, part in enumerate(parts):
            # `datasets` tells splits by these names, so no source's name may be in them.
            path = folder / f"{'validation' if split == 'valid' else split}-{number:05d}.parquet"
            with (
                drafted(path) as draft,
                pq.ParquetWriter(draft, schema, compression="zstd") as writer,
            ):
                batches = []
                for _, lengths, tokens in Indexed(sample.folder / part.prefix).blocks():
                    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
                    ids = pa.ListArray.from_arrays(offsets, tokens.astype(np.int32))
                    batches.append(
                        pa.record_batch([ids, pa.repeat(part.source, len(ids))], schema=schema)
                    )
                    if len(batches) == 64:
                        writer.write_table(pa.Table.from_batches(batches))
                        batches = []
                if batches:
                    writer.write_table(pa.Table.from_batches(batches))
            result.files.append(Stored.of(path, checksum(path)))
        documents, tokens_in_split = sum(p.documents for p in parts), sum(p.tokens for p in parts)
        result.ledger[split] = {"documents": documents, "tokens": tokens_in_split}
    return result


WRITERS = {"mds": _packed_mds, "flat": _flat, "parquet": _parquet}


def convert(plan: Plan, name: str) -> Converted:
    step, folder, sample = f"convert/{name}", plan.paths.sample / name, exported_sample(plan)

    def build() -> Converted:
        remove(folder)
        if name in WRITERS:
            made = WRITERS[name](plan.config.export, sample, folder)
        else:
            trainer = next(t for t in plan.configured_trainers() if t.demand.conversion == name)
            made = trainer.backend.convert(trainer, sample, folder)
        return Converted(**structs.asdict(made))

    mix = list(sample.shares.items()), sample.weighted, sample.seed
    content = plan.steps[step], exported_content(plan), mix, plan.tokenizer.name
    return reuse_or_build(plan, step, Converted, content, build)
