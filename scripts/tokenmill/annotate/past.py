"""The job behind the rule recall_past: mark the documents that a continued bundle has used.

Texts are matched by their hashes. One that is no longer in any file may still have near-copies
there, as after an edit. So its signature is made from the tokens that the bundle has of it.
"""

from collections.abc import Iterable, Iterator
from functools import cache, cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from tokenmill.corpus.passes import Share
from tokenmill.corpus.past import GONE, HELD, USE, USED, KeptPieces
from tokenmill.corpus.training import kept_path
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.receipt import SIGNATURE_BYTES
from tokenmill.formats.shard import BLOCK_TOKENS, Array
from tokenmill.formats.spills import EVERY_HASH, key_runs, viewed
from tokenmill.formats.tables import Tables, table_writer
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Recalled
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.tokenizer.reference import decode_documents, load_reference, spelled_with_specials

MarkedText = tuple[int, Array]  # A mark, and the text's tokens.
# The documents are numbered first, by their places, and then the kept pieces.
ENTRY = np.dtype(
    [
        ("key", "<u8"),  # The hash of its text.
        ("number", "<u8"),
        ("length", "<u8"),  # Of the whole document.
        ("tokens", "<u4"),  # Only a piece has the rest.
        ("epoch", "<u2"),  # This is one more than the piece's own.
        ("is_of_gone_source", "?"),
        ("ends_text", "?"),
    ]
)
LAST_EPOCH = 2**16 - 2
PIECES_MAPPED = 1 << 16  # SLURM counts mapped pages as memory in use.


def _entries(hashes: Array, numbers: Array | int) -> Array:
    entries = np.zeros(len(hashes), ENTRY)
    entries["key"], entries["number"] = hashes, numbers
    return entries


def _uses(entries: Array, held: int) -> tuple[Array, Array]:
    """For entries that are sorted by hash: their texts' uses, and their texts' lowest numbers."""
    starts, sizes = key_runs(entries["key"])

    def of_text(reduce: np.ufunc, values: Array) -> Array:
        return np.repeat(reduce.reduceat(values, starts), sizes)

    uses = np.empty(len(entries), USE)
    epochs = entries["epoch"]
    is_gone = entries["is_of_gone_source"]
    uses["living"] = of_text(np.maximum, np.where(is_gone, 0, epochs))
    uses["gone"] = of_text(np.maximum, np.where(is_gone, epochs, 0))
    last = np.maximum(uses["living"], uses["gone"])
    served = of_text(np.add, np.where(epochs == last, entries["tokens"], 0).astype("<u8"))
    # An edit or a template may have changed the text's length. What was begun then counts as read.
    was = of_text(np.maximum, np.where(epochs == last, entries["length"], 1)).clip(1)
    now = entries["length"]
    uses["tokens"] = np.where(was == now, served, (served + was - 1) // was * now)
    is_held = of_text(np.maximum, entries["number"]) == held
    uses["place"] = entries["number"]
    uses["mark"] = np.where(is_held, HELD, last.clip(max=HELD - 1))
    lowest = of_text(np.minimum, entries["number"])
    uses["is_copy"] = entries["number"] > lowest
    return uses, lowest


def _last_pieces(pieces: Array, unfinished: int) -> Array:
    """For pieces that are sorted by hash, the number of the piece that ends each reading."""
    own = np.where(pieces["ends_text"], np.arange(len(pieces)), len(pieces) - 1)
    last = pieces.take(np.minimum.accumulate(own[::-1])[::-1])
    return np.where(last["ends_text"] & (last["key"] == pieces["key"]), last["number"], unfinished)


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
    load = cache(lambda: (found := frozen_tokenizer(plan), load_reference(found.vocabulary)))
    for batch in _in_batches(texts):
        from tokenmill.annotate.minhash import signatures

        tokenizer, reference = load()
        marks, documents = zip(*batch, strict=True)
        lengths, tokens = np.array(list(map(len, documents))), np.concatenate(documents)
        decoded = decode_documents(reference, tokenizer.special, lengths, tokens)
        encoded = [text.encode() for text in decoded]
        rows = signatures(spelled_with_specials(encoded, tokenizer, lengths, tokens)).view("<u8")
        yield np.column_stack([np.array(marks, np.uint64), rows])


class Recall(Share):
    last, record = "history", Recalled

    @cached_property
    def pieces(self) -> KeptPieces:
        return KeptPieces(self.plan)

    @cached_property
    def held(self) -> int:
        """The number that all held-out texts share. The one before it is for unfinished texts."""
        return self.corpus.documents + len(self.pieces) + 1

    @cached_property
    def held_hashes(self) -> Tables:
        assert self.plan.order is not None
        return Tables(str(self.plan.paths.sample / file.path) for file in self.plan.order.held_out)

    def content(self) -> object:
        needs = [self.plan.read(step, Step).result for step in ("check", "kept")]
        return self.plan.steps["recall"], needs, self.count

    def keys(self, kind: str, channel: int) -> range:
        return EVERY_HASH if kind == "texts" else range(self.held + 1)

    def texts(self, channel: int) -> Iterator[Array]:
        documents = self.corpus.documents
        for first, rows in self.corpus.columns_in(self.own(range(documents)), "hash", "tokens"):
            entries = _entries(rows["hash"], first + np.arange(len(rows["hash"])))
            entries["length"] = rows["tokens"]
            yield entries
        number = documents + (numbers := self.own(range(len(self.pieces)))).start
        for pieces, names, sources in self.pieces.blocks(numbers):
            entries = _entries(pieces["hash"], np.arange(number, number := number + len(pieces)))
            entries["tokens"] = pieces["size"] - pieces["context"]
            entries["length"] = pieces["length"]
            entries["epoch"] = pieces["epoch"].clip(max=LAST_EPOCH) + 1
            entries["is_of_gone_source"] = np.take(
                [n not in self.plan.sources for n in names], sources
            )
            entries["ends_text"] = pieces["start"] + pieces["size"] == pieces["length"]
            yield entries.compress(pieces["length"] > 0)
        for hashes in self.held_hashes.blocks(self.own(range(len(self.held_hashes)))):
            yield _entries(hashes, self.held)

    def served(self, channel: int) -> Iterator[Array]:
        """The USE of each used document, and one for each piece whose text no document has.

        Such a piece is filed under the last piece of its reading, so that one job gets them all.
        Its own number goes in the place of its tokens.
        """
        documents = self.corpus.documents
        for block in self.spill(self.texts, self.held + len(self.held_hashes)).in_order():
            uses, lowest = _uses(entries := viewed(block, ENTRY), self.held)
            yield uses.compress((uses["place"] < documents) & (uses["mark"] > 0))
            if self.plan.least_similarity:
                is_gone, is_held = lowest >= documents, entries["number"] == self.held
                yield uses.compress(is_gone & is_held)[:1]
                pieces, gone = (each.compress(is_gone & ~is_held) for each in (entries, uses))
                gone["tokens"], gone["place"] = gone["place"], _last_pieces(pieces, self.held - 1)
                yield gone

    def _gone_texts(self, blocks: Iterable[Array]) -> Iterator[MarkedText]:
        """Join pieces into texts. One that was read only in part is given as far as that."""
        begun: dict[int, tuple[int, list[Array]]] = {}
        lacks_held = False
        for uses in blocks:
            lacks_held |= self.held in uses["place"]
            uses = uses.compress(uses["place"] != self.held)
            uses = uses.take(np.lexsort((uses["tokens"], uses["place"])))
            for some in np.split(uses, range(PIECES_MAPPED, len(uses), PIECES_MAPPED)):
                pieces = self.pieces.with_tokens(some["tokens"].astype(int) - self.corpus.documents)
                for (piece, ids), mark in zip(pieces, some["mark"].tolist(), strict=True):
                    begun.setdefault(text := int(piece["hash"]), (mark, []))[1].append(ids)
                    if piece["start"] + piece["size"] == piece["length"]:
                        yield mark, np.concatenate(begun.pop(text)[1])
        yield from ((mark, np.concatenate(parts)) for mark, parts in begun.values())
        # The bundle does not say which held-out text has which hash, so all are signed.
        yield from _held_texts(self.plan) if lacks_held else ()

    def result(self) -> Recalled:
        prefix, marks = f"{self.plan.paths.inherited.parent}/{self.number:03d}", set[int]()

        def of_gone_texts() -> Iterator[Array]:
            for block in self.spill(self.served, self.held).in_order():
                uses = viewed(block, USE)
                marks.update(np.flatnonzero(np.bincount(uses["mark"])).tolist())
                documents = int(np.searchsorted(uses["place"], self.corpus.documents))
                used.append(uses[:documents].view("<u8").reshape(-1, 3))
                yield uses[documents:]

        with (
            table_writer(Path(prefix + USED), "<u8", 3) as used,
            table_writer(Path(prefix + GONE), "<u8", 1 + SIGNATURE_BYTES // 8) as gone,
        ):
            for rows in _signed(self.plan, self._gone_texts(of_gone_texts())):
                gone.append(rows)
        return Recalled(files=[used.stored(), gone.stored()], marks=sorted(marks, reverse=True))


def recall(plan: Plan) -> Recalled:
    if parts := list(plan.read_all("history", Recalled)):
        marks = sorted({mark for part in parts for mark in part.marks}, reverse=True)
        return Recalled(files=[file for part in parts for file in part.files], marks=marks)
    with Recall.opened(plan) as whole:
        return reuse_or_build(plan, "recall", Recalled, whole.content(), whole.result)
