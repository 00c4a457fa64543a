"""The job behind the rule clear_holdouts: take blocked documents out of the kept holdouts."""

from contextlib import nullcontext

import numpy as np
from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import digest
from tokenmill.bundle.blocks import part_blocks
from tokenmill.bundle.manifest import Part
from tokenmill.corpus.documents import Corpus, Document
from tokenmill.corpus.training import kept_path
from tokenmill.formats.indexed import Indexed, indexed_writer
from tokenmill.formats.masks import mask_writer
from tokenmill.formats.shard import Array, document_hashes
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Cleared, Selection


def _rewrite(corpus: Corpus, part: Part, stays: Array, record: Cleared) -> Part:
    folder, done = corpus.plan.paths.sample, 0
    name = f"kept/cleared/{digest(part.prefix, np.flatnonzero(~stays).tolist())}"
    with (
        indexed_writer(folder / name, corpus.checked.vocab_size) as writer,
        mask_writer(folder / name) if part.has_mask else nullcontext() as mask,
    ):
        for block in part_blocks(folder, part):
            own = stays[done : (done := done + len(block.lengths))]
            writer.append(block.tokens[chosen := np.repeat(own, block.lengths)], block.lengths[own])
            if mask:
                mask.append(block.scored[chosen])
    record.files += [*writer.files, *([mask.table.stored()] if mask else [])]
    return replace(part, prefix=name, documents=writer.documents, tokens=writer.tokens)


def clear(plan: Plan, instance: str) -> Cleared:
    takedown, corpus = plan.read("select", Selection).takedown, Corpus(plan)
    assert plan.continued is not None and takedown is not None
    documents = [corpus.locate(place) for place in takedown.held]
    blocked = np.array(
        [document_hashes([len(ids)], ids)[0] for ids in map(Document.tokens, documents)], "<u8"
    )
    record, found = Cleared(splits={}), np.zeros(len(blocked), bool)
    for split, parts in plan.continued.splits.items():
        for part in (replace(each, prefix=kept_path(each.prefix)) for each in parts):
            blocks = Indexed(plan.paths.sample / part.prefix).blocks()
            hashes = np.concatenate([document_hashes(lengths, ids) for _, lengths, ids in blocks])
            found |= np.isin(blocked, hashes)
            if (stays := np.isin(hashes, blocked, invert=True)).any():
                own = part if stays.all() else _rewrite(corpus, part, stays, record)
                record.splits.setdefault(split, []).append(own)
    # An edit may have changed a document's ids since it was held out.
    for document in (each for each, is_found in zip(documents, found, strict=True) if not is_found):
        if plan.sources[document.source].composition.edits:
            raise TokenmillError(
                f"sample.block: {document.file}, {document.unit} {document.line} was held out, but "
                "is not in the kept holdouts as `edit` makes it now. Run once with the edits that "
                "it had then, and continue from that bundle."
            )
    return record
