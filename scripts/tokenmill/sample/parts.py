"""The job behind the rule export_part: copy the chosen documents into Megatron prefixes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial

import numpy as np
from xxhash import xxh3_128_hexdigest

from tokenmill.base.errors import TokenmillError
from tokenmill.corpus.documents import Corpus, StoredShard
from tokenmill.corpus.gather import Gatherer
from tokenmill.corpus.rounds import selected_fates
from tokenmill.corpus.scored import Scored
from tokenmill.formats.fate_names import CODE, SPLIT_FATES
from tokenmill.formats.fates import Fates
from tokenmill.formats.indexed import IndexedWriter, indexed_writer
from tokenmill.formats.masks import MaskWriter, mask_writer
from tokenmill.formats.receipt import MASK, sidecar_path
from tokenmill.formats.shard import Array, BadShard, Shard, document_blocks
from tokenmill.formats.sidecar import SENTENCES, read_lists
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Exported, Scan, Tally
from tokenmill.steps.reuse import doubt, reuse_or_build

NOT_EXPORTED = 255  # In place of the fate of a dropped document, or of one in another part.


def _chosen_tokens(
    tokens: Array, lengths: Array, chosen: Array, dtype: "np.dtype[np.generic]"
) -> Array:
    """Copy runs of neighbouring documents, which is far quicker than masking every token."""
    flips = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    edges = np.concatenate([[0], np.cumsum(lengths)])[flips].tolist()
    runs = [tokens[start:stop] for start, stop in zip(edges[0::2], edges[1::2], strict=True)]
    return np.concatenate(runs, dtype=dtype, casting="unsafe")


def _copy_shard(
    shard: StoredShard, fates: Array, writer_of: Callable[[str], IndexedWriter]
) -> None:
    plan, path, found = shard.plan, shard.path, shard.checked
    if by_sentence := plan.config.tokenizer.unit == "sentence":
        counts, sentences = read_lists(sidecar_path(path), SENTENCES)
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
        for scan in plan.named("scan"):
            if any(each.path == found.path for each in plan.read(scan, Scan).shards):
                doubt(plan, scan, f"{path} changed after it was checked")
        raise TokenmillError(f"{error} It changed after it was checked. Run again.") from None


def _pick_from_shard(
    gatherer: Gatherer, shard: StoredShard, fates: Array, writer_of: Callable[[str], IndexedWriter]
) -> None:
    """Beside an order only the holdouts are exported, so the rest of the shard is not read."""
    starts, lengths = shard.extents()
    for code, split in enumerate(SPLIT_FATES):
        if (chosen := fates == code).any():
            writer_of(split).append(lengths[:0], lengths[chosen])
            for ids in gatherer.read(starts[chosen], lengths[chosen]):
                writer_of(split).append(ids, lengths[:0])


def _copy_mask(shard: StoredShard, fates: Array, mask_of: Callable[[str], MaskWriter]) -> None:
    (starts, lengths), scored = shard.extents(), Scored([shard])
    for code, split in enumerate(SPLIT_FATES):
        chosen = np.flatnonzero(fates == code)
        for first, some, _, _ in document_blocks(lengths[chosen]):
            mask_of(split).append(scored.of(starts[chosen[first : first + len(some)]], some))


def _shares(corpus: Corpus, span: range, fates: Fates) -> Iterator[tuple[StoredShard, Array]]:
    """Each shard that gives the part a document, with the fates of all that shard's documents."""
    # An order writes the train split itself.
    splits = SPLIT_FATES[1:] if corpus.plan.order else SPLIT_FATES
    for shard in corpus.shards_with(span):
        found = fates.read(first := shard.places.start, len(shard.places))
        found[: max(0, span.start - first)] = found[span.stop - first :] = NOT_EXPORTED
        found[np.isin(found, [CODE[split] for split in splits], invert=True)] = NOT_EXPORTED
        if (found != NOT_EXPORTED).any():
            yield shard, found


def _write(corpus: Corpus, part: str, shares: Iterator[tuple[StoredShard, Array]]) -> Exported:
    plan, vocab_size = corpus.plan, corpus.checked.vocab_size
    copy = partial(_pick_from_shard, Gatherer(corpus)) if plan.order else _copy_shard
    writers: dict[str, IndexedWriter] = {}
    masks: dict[str, MaskWriter] = {}
    with ExitStack() as stack:

        @cache
        def writer_of(split: str) -> IndexedWriter:
            prefix = plan.paths.sample / split / part
            writers[split] = stack.enter_context(indexed_writer(prefix, vocab_size))
            return writers[split]

        @cache
        def mask_of(split: str) -> MaskWriter:
            masks[split] = stack.enter_context(mask_writer(plan.paths.sample / split / part))
            return masks[split]

        for shard, fates in shares:
            copy(shard, fates, writer_of)
            if plan.config.sources[shard.source].has_mask:
                _copy_mask(shard, fates, mask_of)
    splits = [split for split in SPLIT_FATES if split in writers]
    for split in set(SPLIT_FATES) - set(splits):
        for suffix in ".bin", ".idx", MASK:
            (plan.paths.sample / split / f"{part}{suffix}").unlink(missing_ok=True)
    return Exported(
        source=part.rpartition("-")[0],
        prefixes={split: f"{split}/{part}" for split in splits},
        tallies={split: Tally(writers[split].documents, writers[split].tokens) for split in splits},
        files=[file for split in splits for file in writers[split].files]
        + [mask.table.stored() for mask in masks.values()],
    )


def export(plan: Plan, part: str) -> Exported:
    """Parts cut a source by document count, so their bytes do not depend on shard size."""
    corpus, (name, _, number) = Corpus(plan), part.rpartition("-")
    checked, places, parts = corpus.checked, corpus.places(name), plan.sources[name].parts
    span = places[len(places) * int(number) // parts : len(places) * (int(number) + 1) // parts]
    with selected_fates(plan) as fates:
        shares = partial(_shares, corpus, span, fates)
        # Only this part's own shards and fates count, so a change elsewhere rewrites nothing.
        copied = [
            (shard.checked.checksum, shard.checked.sidecar_checksum, xxh3_128_hexdigest(found.data))
            for shard, found in shares()
        ]
        content = checked.vocab_size, plan.config.tokenizer.unit, copied
        record = reuse_or_build(
            plan, f"export/{part}", Exported, content, lambda: _write(corpus, part, shares())
        )
    record.start, record.stop = span.start, span.stop
    return record
