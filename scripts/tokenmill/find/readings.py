"""Which samples of a bundle have read the documents that were found."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tokenmill.bundle.origins import CatalogShard
from tokenmill.bundle.stored_rows import OpenSegment
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.rounds import selected_fates
from tokenmill.find.search import Query
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.shard import Array, document_blocks
from tokenmill.formats.tables import Table
from tokenmill.report.trace import BundleTracer, Tracer
from tokenmill.trainers.interface import backend_of

Key = tuple[str, str, int]  # A document's source, its sidecar's checksum, and its number there.


@dataclass
class Found:
    source: str
    file: str
    unit: str
    line: int
    fate: str  # It is "gone" for a document that only a bundle's samples still have.
    texts: list[int] = field(default_factory=list)  # Those of the query that it has, from 1.
    samples: list[int] = field(default_factory=list)
    samples_of_copies: list[int] = field(default_factory=list)  # They read another of its text.
    iterations: list[int] | None = None
    seen: bool | None = None


def _pieces(
    tracer: BundleTracer, samples: range
) -> Iterator[tuple[OpenSegment, int, Array, Array]]:
    """Blocks of pieces, each with its first one's number in the segment, and their samples."""
    assert tracer.rows is not None
    for sample, number, row, rows in tracer.rows.runs:
        if own := range(max(sample, samples.start), min(sample + rows, samples.stop)):
            opened = tracer.rows.segments[number]
            edges = opened.indexed.first_sequences[row + own.start - sample :][: len(own) + 1]
            first, stop = int(edges[0]), int(edges[-1])
            for pieces in Table(tracer.whole(opened.segment.pieces)).blocks(stop, first):
                numbers = np.searchsorted(edges, first + np.arange(len(pieces)), "right") - 1
                yield opened, first, pieces, own.start + numbers
                first += len(pieces)
            opened.unmap()


def _holder(tracer: BundleTracer, sample: int, piece: np.void) -> tuple[Key, CatalogShard]:
    """The document that a piece of this sample is from, and its shard."""
    assert tracer.rows is not None
    source, segment = tracer.rows.origin(sample)[0], tracer.rows.locate(sample)[0].segment
    shard = tracer.catalog(segment.catalogs[source]).shards[piece["shard"]]
    return (source, shard.sidecar.checksum, int(piece["document"])), shard


class Finder:
    def __init__(self, corpus: Corpus, query: Query) -> None:
        self.query, self.plan = query, corpus.plan
        self.current = {(s.source, s.checked.sidecar_checksum) for s in corpus.shards.values()}
        self.by_text: dict[int, dict[Key, Found]] = {}  # By the hash of the text.
        self.places: dict[int, tuple[int, Found]] = {}  # With their texts' hashes.
        self._searched: dict[str, Array] = {}

    def _matches(self, opened: OpenSegment, first: int, pieces: Array) -> Iterator[tuple[int, int]]:
        tokens = opened.indexed.tokens[opened.indexed.token_start(first) :]
        blocks = ((n, sizes, tokens[a:b]) for n, sizes, a, b in document_blocks(pieces["size"]))
        return self.query.by_text.search(blocks)

    def add_gone(self, tracer: BundleTracer, samples: range) -> None:
        """An earlier bundle's samples may hold texts that no shard of the run has any more."""
        known = set(self.by_text)
        for opened, first, pieces, numbers in _pieces(tracer, samples):
            catalogs = opened.segment.catalogs.items()
            shards = [(name, s) for name, file in catalogs for s in tracer.catalog(file).shards]
            gone = [s for name, s in shards if (name, s.sidecar.checksum) not in self.current]
            if not gone:
                continue
            if self.query.field is None:
                pairs = list(self._matches(opened, first, pieces))
            else:
                listed = {s.sidecar.checksum: self._listed(tracer, s) for s in gone}
                maybe = np.isin(pieces["document"], np.concatenate(list(listed.values())))
                pairs = [(at, 0) for at in np.flatnonzero(maybe).tolist()]
            for at, text in pairs:
                piece = pieces[at]
                key, shard = _holder(tracer, int(numbers[at]), piece)
                source, checksum, number = key
                is_named = self.query.field is None or number in listed.get(checksum, ())
                if piece["length"] and is_named and int(piece["hash"]) not in known:
                    new = Found(source, *tracer.place_in(shard, number), "gone")
                    found = self.by_text.setdefault(int(piece["hash"]), {}).setdefault(key, new)
                    found.texts = sorted({*found.texts, text + 1})

    def _listed(self, tracer: BundleTracer, shard: CatalogShard) -> Array:
        if (key := shard.sidecar.checksum) not in self._searched:
            columns = {name: str(tracer.whole(file)) for name, file in shard.columns.items()}
            found = self.query.by_field.search(columns)
            self._searched[key] = np.flatnonzero([] if found is None else found)
        return self._searched[key]

    def read_in_order(self, tracer: BundleTracer, samples: range) -> None:
        """A piece whose shard has changed since is known by its text alone."""
        hashes = np.array(list(self.by_text), np.uint64)
        for _, _, pieces, numbers in _pieces(tracer, samples) if len(hashes) else ():
            for at in np.flatnonzero(np.isin(pieces["hash"], hashes) & (pieces["length"] > 0)):
                sample, piece = int(numbers[at]), pieces[at]
                key, _ = _holder(tracer, sample, piece)
                own = self.by_text[int(piece["hash"])]
                is_exact = key in own or key[:2] in self.current
                for name, found in own.items():
                    is_it = name == key if is_exact else found.fate != "duplicate"
                    (found.samples if is_it else found.samples_of_copies).append(sample)

    def read_by_megatron(self, tracer: Tracer, samples: range) -> None:
        """Without an order, the trainer's caches say which sample has which document of a part."""
        backend = backend_of(tracer.prepared.trainer.kind)
        places = np.array(sorted(self.places), int)
        with selected_fates(self.plan) as fates:
            for export in (each for each in tracer.exports if "train" in each.prefixes):
                is_train = fates.read(export.start, export.stop - export.start) == CODE["train"]
                own = places[(export.start <= places) & (places < export.stop)]
                if len(own := own[is_train[own - export.start]]):
                    numbers = np.searchsorted(np.flatnonzero(is_train), own - export.start)
                    readers = backend.readers(
                        tracer.prepared, tracer.caches, export.prefixes["train"], numbers
                    )
                    for place, read in zip(own.tolist(), readers, strict=True):
                        text, reader = self.places[place]
                        for found in self.by_text[text].values():
                            listed = found.samples if found is reader else found.samples_of_copies
                            listed += [sample for sample in read if sample in samples]
