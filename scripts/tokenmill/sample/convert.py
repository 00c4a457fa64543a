"""The job behind the rule convert_sample: the exported sample in other trainers' formats."""

from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.bundle.stream import streams_by_source
from tokenmill.files import Stored, atomic, checksum, digest, drafted, remove, write_json
from tokenmill.formats.indexed import Indexed, indexed_writer
from tokenmill.formats.mds import MdsWriter
from tokenmill.formats.shard import BLOCK_TOKENS, narrowest
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import exported_content, exported_parts
from tokenmill.plan.records import Checked, Converted, run_step
from tokenmill.trainers.cepe.windows import write_cepe
from tokenmill.trainers.megatron.flags import SPLITS

Splits = dict[str, list[Part]]


def _packed_mds(plan: Plan, splits: Splits, folder: Path) -> Converted:
    assert plan.config.export.mds is not None
    length, result = plan.config.export.mds.length, Converted(folder=folder.name)
    at_once = length * max(1, BLOCK_TOKENS // length)
    for split, parts in splits.items():
        writer = MdsWriter(folder / split, {"tokens": length})
        ledger = result.ledger[split] = {"samples": 0, "tokens": 0, "remainder_tokens": 0}
        for stream in streams_by_source(plan.paths.sample, parts, list(plan.sources)).values():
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


def _flat(plan: Plan, splits: Splits, folder: Path) -> Converted:
    vocab_size = plan.read("check", Checked).vocab_size
    dtype, result = narrowest(vocab_size), Converted(folder=folder.name)
    for split, parts in splits.items():
        with atomic(
            folder / f"{'val' if split == 'valid' else split}.bin"
        ) as out:  # nanoGPT's name
            for part in parts:
                for _, _, tokens in Indexed(plan.paths.sample / part.prefix).blocks():
                    out.write(tokens.astype(dtype, copy=False))
        result.files.append(stored := out.stored())
        result.ledger[split] = {"tokens": stored.size // dtype.itemsize}
    meta = {"format": 1, "dtype": dtype.name, "vocab_size": vocab_size}
    result.files.append(write_json(folder / "meta.json", meta))
    return result


def _parquet(plan: Plan, splits: Splits, folder: Path) -> Converted:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema({"input_ids": pa.list_(pa.int32()), "source": pa.string()})
    result = Converted(folder=folder.name)
    for split, parts in splits.items():
        for number, part in enumerate(parts):
            # `datasets` tells splits by these names, so no source's name may be in them.
            path = folder / f"{'validation' if split == 'valid' else split}-{number:05d}.parquet"
            with (
                drafted(path) as draft,
                pq.ParquetWriter(draft, schema, compression="zstd") as writer,
            ):
                batches = []
                for _, lengths, tokens in Indexed(plan.paths.sample / part.prefix).blocks():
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


def _joined(plan: Plan, splits: Splits, folder: Path) -> Converted:
    """One prefix with the splits in a row, for trainers that have no per-split paths."""
    result = Converted(folder=folder.name)
    with indexed_writer(folder / "all", plan.read("check", Checked).vocab_size) as writer:
        for split, parts in splits.items():
            start, tokens_before = writer.documents, writer.tokens
            for part in parts:
                data = Indexed(plan.paths.sample / part.prefix)
                for first, lengths, tokens in data.blocks():
                    edges = data.first_sequences[first : first + len(lengths) + 1]
                    writer.append(tokens, data.lengths[edges[0] : edges[-1]], np.diff(edges))
            documents, count = writer.documents - start, writer.tokens - tokens_before
            result.parts[split] = Part("", f"{folder.name}/all", documents, count, 1.0, start)
            result.ledger[split] = {"documents": documents, "tokens": count}
    result.files = writer.files
    return result


def convert(plan: Plan, name: str) -> None:
    step, folder, splits = f"convert/{name}", plan.paths.sample / name, exported_parts(plan)

    def build() -> Converted:
        remove(folder)
        if name.startswith("cepe-"):
            return write_cepe(plan, name.removeprefix("cepe-"), splits, folder)
        writers = {"mds": _packed_mds, "flat": _flat, "parquet": _parquet, "joined": _joined}
        return writers[name](plan, {s: splits[s] for s in SPLITS if s in splits}, folder)

    content = digest(plan.steps[step], exported_content(plan))
    run_step(plan.paths.marker(step), plan.steps[step], content, Converted, build)
