"""The job behind the rule recall_past: mark the documents that a continued bundle has used.

Texts are matched by their hashes. One that is no longer in any file may still have near-copies
there, as after an edit. So its signature is made from the tokens that the bundle has of it.
"""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np

from tokenmill.base.files import Stored, checksum, temporary_folder
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import HELD, count_kept_pieces, kept_pieces
from tokenmill.corpus.training import kept_path
from tokenmill.formats.fates import Fates, new_fates
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import BLOCK_TOKENS, Array
from tokenmill.formats.spills import Spill, in_windows, partitions_for
from tokenmill.formats.tables import Table, table_writer
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Recalled
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.staleness import Survey
from tokenmill.tokenizer.reference import decode_documents, load_reference, spelled_with_specials

# An entry is a text's hash, and its number << 8 | its mark. The documents are numbered first, by
# their places, and then the kept pieces. All held-out texts share the last number.
ENTRY = np.dtype([("key", "<u8"), ("value", "<u8")])
NUMBERS_PER_WINDOW = 1 << 24
MarkedText = tuple[int, Array]  # A mark, and the text's tokens.


def _entries(hashes: Array, numbers: Array | int, marks: Array | int) -> Array:
    entries = np.empty(len(hashes), ENTRY)
    entries["key"], entries["value"] = hashes, numbers << 8 | marks
    return entries


def _all_entries(corpus: Corpus, held: list[Table]) -> Iterator[Array]:
    plan, number = corpus.plan, corpus.documents
    for name in plan.sources:
        for first, rows in corpus.columns(name, "hash"):
            yield _entries(rows["hash"], first + np.arange(len(rows["hash"])), 0)
    for _, _, pieces in kept_pieces(plan):
        marks = np.minimum(pieces["epoch"].astype(np.int64) + 1, HELD - 1)
        entries = _entries(pieces["hash"], number + np.arange(len(pieces)), marks)
        yield entries.compress(pieces["length"] > 0)
        number += len(pieces)
    for table in held:
        yield from (_entries(hashes, number, HELD) for hashes in table.blocks())


def _marked_numbers(entries: Array, documents: int) -> Array:
    """Of entries that are sorted by hash, the values of those that get their text's mark."""
    _, starts, sizes = np.unique(entries["key"], return_index=True, return_counts=True)
    numbers = entries["value"] >> 8
    mark = np.repeat(np.maximum.reduceat(entries["value"] & 255, starts), sizes)
    is_gone = np.repeat(np.minimum.reduceat(numbers, starts), sizes) >= documents
    values: Array = (numbers << 8 | mark)[(mark > 0) & (is_gone | (numbers < documents))]
    return values


def _mark(marks: Fates, corpus: Corpus, last_number: int, folder: Path) -> list[int]:
    """Mark each document, and each piece whose text no document has. Returns the marks used."""
    plan = corpus.plan
    assert plan.order is not None
    held = [Table(plan.paths.sample / file.path) for file in plan.order.held_out]
    count = partitions_for(last_number + sum(map(len, held)))
    texts = Spill(folder / "texts", _all_entries(corpus, held), count)
    found = (_marked_numbers(entries, corpus.documents) for entries in texts.in_order())
    used, keys = set(), range(last_number + 1 << 8)
    for values in in_windows(folder / "marks", found, keys, NUMBERS_PER_WINDOW << 8):
        for mark in np.unique(values & 255).tolist():
            marks.set((values[values & 255 == mark] >> 8).view(np.int64), mark)
            used.add(mark)
    return sorted(used, reverse=True)


def _gone_read_texts(plan: Plan, marks: Fates, number: int) -> Iterator[MarkedText]:
    """Join the marked pieces into texts. One that was read only in part is given as far as that."""
    begun: dict[int, tuple[int, list[Array]]] = {}
    for opened, numbers, pieces in kept_pieces(plan):
        found, data = marks.read(number, len(pieces)), opened.indexed
        number += len(pieces)
        for at in np.flatnonzero(found).tolist():
            piece, first = pieces[at], data.token_start(int(numbers[at]))
            parts = begun.setdefault(text := int(piece["hash"]), (int(found[at]), []))[1]
            parts.append(data.tokens[first : first + int(piece["size"])][piece["context"] :].copy())
            if piece["start"] + piece["size"] == piece["length"]:
                yield begun.pop(text)[0], np.concatenate(parts)
        opened.unmap()
    yield from ((mark, np.concatenate(parts)) for mark, parts in begun.values())


def _held_texts(plan: Plan) -> Iterator[MarkedText]:
    assert plan.continued is not None
    for part in chain.from_iterable(plan.continued.splits.values()):
        for _, lengths, tokens in Indexed(plan.paths.sample / kept_path(part.prefix)).blocks():
            yield from ((HELD, ids) for ids in np.split(tokens, np.cumsum(lengths)[:-1]))


def _in_batches(texts: Iterator[MarkedText]) -> Iterator[list[MarkedText]]:
    batch, tokens = [], 0
    for text in texts:
        batch.append(text)
        if (tokens := tokens + len(text[1])) >= BLOCK_TOKENS:
            yield batch
            batch, tokens = [], 0
    if batch:
        yield batch


def _signed(plan: Plan, texts: Iterator[MarkedText]) -> Iterator[Array]:
    """Rows of a mark and a signature, as uint64."""
    from tokenmill.annotate.minhash import signatures

    tokenizer = frozen_tokenizer(plan)
    reference = load_reference(tokenizer.vocabulary)
    for batch in _in_batches(texts):
        marks, documents = zip(*batch, strict=True)
        lengths, tokens = np.array(list(map(len, documents))), np.concatenate(documents)
        decoded = decode_documents(reference, tokenizer.special, lengths, tokens)
        encoded = [text.encode() for text in decoded]
        rows = signatures(spelled_with_specials(encoded, tokenizer, lengths, tokens)).view("<u8")
        yield np.column_stack([np.array(marks, np.uint64), rows])


def _recall(plan: Plan) -> Recalled:
    assert plan.continued is not None
    corpus, folder = Corpus(plan), plan.paths.inherited.parent
    last_number = corpus.documents + count_kept_pieces(plan)
    with (
        temporary_folder(folder / "spill") as spill,
        new_fates(marks_path := folder / "marks.npy", last_number + 1) as marks,
        table_writer(folder / "gone.npy", "<u8", 1 + SIGNATURE_BYTES // 8) as gone,
    ):
        used = _mark(marks, corpus, last_number, spill)
        if plan.continued.similarity:
            texts = _gone_read_texts(plan, marks, corpus.documents)
            # The bundle does not say which held-out text has which hash, so all are signed.
            if marks.read(last_number, 1)[0]:
                texts = chain(texts, _held_texts(plan))
            for rows in _signed(plan, texts):
                gone.append(rows)
    files = [Stored.of(marks_path, checksum(marks_path)), gone.stored()]
    return Recalled(files=files, marks=used, texts=corpus.documents + gone.rows)


def recall(plan: Plan) -> Recalled:
    content = plan.steps["recall"], Survey(plan).made_from("recall")
    return reuse_or_build(plan, "recall", Recalled, content, lambda: _recall(plan))
