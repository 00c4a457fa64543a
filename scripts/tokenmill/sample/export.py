"""The job behind the rule export_part: copy the chosen documents into Megatron prefixes."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import numpy as np

from tokenmill.errors import TokenmillError
from tokenmill.files import digest
from tokenmill.formats.fates import Fates, open_fates
from tokenmill.formats.indexed import IndexedWriter, indexed_writer
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array, BadShard, Shard
from tokenmill.formats.sidecar import read_sentences
from tokenmill.plan.model import Plan
from tokenmill.plan.records import (
    SPLIT_FATES,
    Checked,
    CheckedShard,
    Exported,
    Selection,
    Tally,
    run_step,
)

ELSEWHERE = 255  # a document of another part


def _chosen_tokens(
    tokens: Array, lengths: Array, chosen: Array, dtype: "np.dtype[np.generic]"
) -> Array:
    """Copy runs of neighbouring documents: far quicker than a mask over every token."""
    flips = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    edges = np.concatenate([[0], np.cumsum(lengths)])[flips].tolist()
    runs = [tokens[start:stop] for start, stop in zip(edges[0::2], edges[1::2], strict=True)]
    return np.concatenate(runs, dtype=dtype, casting="unsafe")


def _copy_shard(
    found: CheckedShard, fates: Array, by_sentence: bool, writer_of: Callable[[str], IndexedWriter]
) -> None:
    path = Path(found.path)
    if by_sentence:
        counts, sentences = read_sentences(sidecar_path(path))
        firsts = np.concatenate([[0], np.cumsum(counts)])
    try:
        for first, lengths, tokens in Shard(path).blocks(found.checksum):
            block = slice(first, first + len(lengths))
            for code, split in enumerate(SPLIT_FATES):
                if not (chosen := fates[block] == code).any():
                    continue
                writer = writer_of(split)
                copied = _chosen_tokens(tokens, lengths, chosen, writer.dtype)
                if by_sentence:
                    within = sentences[firsts[block.start] : firsts[block.stop]]
                    writer.append(
                        copied, within[np.repeat(chosen, counts[block])], counts[block][chosen]
                    )
                else:
                    writer.append(copied, lengths[chosen])
    except BadShard as error:
        path.touch()  # so that the next run checks it again, and sets it aside
        raise TokenmillError(f"{error} It changed after it was checked. Run again.") from None


def _write(
    plan: Plan, part: str, checked: Checked, first: int, span: range, fates: Fates
) -> Exported:
    source = part.rpartition("-")[0]
    writers: dict[str, IndexedWriter] = {}
    with ExitStack() as stack:

        @cache
        def writer_of(split: str) -> IndexedWriter:
            prefix = plan.paths.sample / split / part
            writers[split] = stack.enter_context(indexed_writer(prefix, checked.vocab_size))
            return writers[split]

        for shard in checked.sources[source].shards:
            if first < span.stop and span.start < first + shard.documents:
                ours = fates.read(first, shard.documents)
                ours[: max(0, span.start - first)] = ours[span.stop - first :] = ELSEWHERE
                if (ours < len(SPLIT_FATES)).any():
                    _copy_shard(shard, ours, plan.config.tokenizer.unit == "sentence", writer_of)
            first += shard.documents
    splits = [split for split in SPLIT_FATES if split in writers]
    for split in set(SPLIT_FATES) - set(splits):
        for suffix in ".bin", ".idx":
            (plan.paths.sample / split / f"{part}{suffix}").unlink(missing_ok=True)
    return Exported(
        source=source,
        start=span.start,
        stop=span.stop,
        prefixes={split: f"{split}/{part}" for split in splits},
        tallies={split: Tally(writers[split].documents, writers[split].tokens) for split in splits},
        files=[file for split in splits for file in writers[split].files],
    )


def export(plan: Plan, part: str) -> None:
    """Parts cut a source by document count, so their bytes do not depend on shard size."""
    checked, selection = plan.read("check", Checked), plan.read("select", Selection)
    source, _, number = part.rpartition("-")
    first, documents = selection.sources[source].first, checked.sources[source].documents
    parts = plan.sources[source].parts
    span = range(*(first + documents * n // parts for n in (int(number), int(number) + 1)))
    step = f"export/{part}"
    content = digest(checked.content, selection.files[0].checksum, span.start, span.stop)
    with open_fates(plan.paths.fates) as fates:
        run_step(
            plan.paths.marker(step),
            plan.steps[step],
            content,
            Exported,
            lambda: _write(plan, part, checked, first, span, fates),
        )
