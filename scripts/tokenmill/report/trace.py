"""`tokenmill trace`: find the documents that a training iteration or sample is made of."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from msgspec import UNSET, UnsetType

from tokenmill.base.errors import TokenmillError, UsageError, require
from tokenmill.base.files import digest, read_record
from tokenmill.bundle.manifest import File, Prepared, read_manifest
from tokenmill.bundle.origins import Catalog, CatalogShard
from tokenmill.bundle.stored_rows import StoredRows
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.corpus.documents import Corpus, Document
from tokenmill.corpus.rounds import selected_fates
from tokenmill.formats.attributes import value_at
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import file_and_line
from tokenmill.formats.tables import Table
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.records import Bundled, Converted, Exported
from tokenmill.steps.staleness import Survey
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import DataTokenizer, SpecialIds
from tokenmill.trainers.interface import Span, backend_of


@dataclass
class Excerpt:
    """The part of one document that a sample holds."""

    source: str
    start: int  # These two count tokens from the start of the document.
    stop: int
    length: int
    text: str
    tokens: list[int]
    file: str | None = None  # A bundle without an order does not know it.
    unit: str | None = None
    line: int | None = None
    fields: dict[str, object] = field(default_factory=dict)
    group: str | UnsetType = UNSET
    scored: list[tuple[int, int]] | UnsetType = UNSET  # Ranges of `tokens`, if not all are scored.
    answers: list[str] | UnsetType = UNSET  # The texts of those.


class BundleTracer:
    """Traces samples with nothing but the bundle."""

    def __init__(self, bundle: Path, trainer: str | None) -> None:
        self.bundle, self.trainer = bundle.resolve(), trainer
        self.manifest, data = read_manifest(self.bundle), self.bundle / "data"
        stored = TrainingSet.open(data)
        self.splits = stored.splits
        self.rows = StoredRows(data, stored.order) if stored.order else None
        has_tokenizer = (data / "tokenizer").is_dir()  # `index --bundle` stores none.
        self.tokenizer = load_reference(load_stored(data / "tokenizer")) if has_tokenizer else None
        self.caches = self.bundle  # The folder that holds the arrays of `prepared`.
        self.catalog = cache(lambda file: read_record(self.whole(file), Catalog))

    @cached_property
    def prepared(self) -> Prepared:
        if (prepared := self.manifest.pick(self.trainer)) is None:
            remedy = " Give --batch-size, or use --sample." if self.rows else ""
            raise UsageError(
                f"trace follows a Megatron trainer's caches, and there is none here.{remedy}"
            )
        return prepared

    def samples_of(self, iteration: int) -> range:
        return backend_of(self.prepared.trainer.kind).samples_of(self.prepared, iteration)

    def excerpts(self, split: str, sample: int) -> list[Excerpt]:
        if self.rows and split == "train":
            return self._from_order(self.rows, sample)
        backend = backend_of(self.prepared.trainer.kind)
        spans = backend.spans(self.prepared, self.caches, split, sample)
        return [self._from_prefix(split, span) for span in spans]

    def _excerpt(self, source: str, tokens: Array, start: int, length: int) -> Excerpt:
        text = self._text(tokens, start + len(tokens) == length, start == 0)
        return Excerpt(source, start, start + len(tokens), length, text, tokens.tolist())

    def _text(self, tokens: Array, ends: bool = False, starts: bool = False) -> str:
        """Special tokens are spelled, but for the EOS and BOS that every document has."""
        if not self.tokenizer:
            return ""
        order, parts, done = self.rows.order if self.rows else None, [], 0
        for at in np.flatnonzero(np.isin(tokens, list(self.markers))).tolist():
            is_first = starts and at == 0 and (order is None or tokens[at] == order.bos)
            if not (is_first or (ends and at == len(tokens) - 1)):
                parts += [self.tokenizer.decode(tokens[done:at]), self.markers[int(tokens[at])]]
                done = at + 1
        return "".join([*parts, self.tokenizer.decode(tokens[done:])])

    @cached_property
    def markers(self) -> dict[int, str]:
        vocabulary = load_stored(self.bundle / "data/tokenizer")
        added = vocabulary.settings.get("added_tokens_decoder", {}).items()
        own = DataTokenizer(vocabulary, SpecialIds(0, None, None)).markers
        more = {int(id): token["content"] for id, token in added if token.get("special")}
        return more | {id: name for name, id in own.items()}

    def _add_mask(self, excerpt: Excerpt, scored: Array) -> None:
        if not scored.all():
            edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).tolist()
            excerpt.scored = list(zip(edges[::2], edges[1::2], strict=True))
            excerpt.answers = [self._text(np.array(excerpt.tokens[a:b])) for a, b in excerpt.scored]

    def _from_prefix(self, split: str, span: Span) -> Excerpt:
        whole = Indexed(self.bundle / "data" / span.prefix).document(span.document)
        sources = (part.source for part in self.splits[split] if part.prefix == span.prefix)
        source = next(sources, span.prefix)
        return self._excerpt(source, whole[span.start : span.stop], span.start, len(whole))

    def whole(self, file: File | None) -> Path:
        path = self.bundle / (file.path if file else "origins")
        if not (file and path.is_file() and path.stat().st_size == file.size):
            raise TokenmillError(f"{path} is missing or altered. Use a whole copy of the bundle.")
        return path

    def place_in(self, shard: CatalogShard, document: int) -> tuple[str, str, int]:
        """A document's file, that file's unit, and its line or row there."""
        number, line = file_and_line(self.whole(shard.sidecar), document)
        file = shard.inputs[number]
        return file.path, file.unit, file.base + line

    def _from_order(self, rows: StoredRows, sample: int) -> list[Excerpt]:
        total = rows.order.samples
        require(sample < total, f"there is no train sample {sample}: the order has {total:,}.")
        opened, row = rows.locate(sample)
        segment, tokens, excerpts = opened.segment, opened.tokens[row], []
        (source, group), scored = rows.origin(sample), opened.scored(row)
        pieces = Table(self.whole(segment.pieces)).read(*opened.indexed.first_sequences[row:][:2])
        for piece in pieces[pieces["length"] > 0]:
            start, size, length, document = piece[["start", "size", "length", "document"]].item()
            found, tokens = self._excerpt(source, tokens[:size], start, length), tokens[size:]
            found.group = group or UNSET
            if scored is not None:
                self._add_mask(found, scored[:size])
                scored = scored[size:]
            shard = self.catalog(segment.catalogs[source]).shards[piece["shard"]]
            found.file, found.unit, found.line = self.place_in(shard, document)
            found.fields = {
                k: value_at(self.whole(f), k, document) for k, f in shard.columns.items()
            }
            excerpts.append(found)
        return excerpts


def _records_agree(plan: Plan, bundled: Bundled) -> bool:
    """Whether the records that lead from tokens to files are those that the bundle was made of."""
    if bundled.format > 1:
        return Survey(plan, trusted="check").follows_from("bundle")
    checked, selection = (plan.find_at(plan.paths.marker(s), Step) for s in ("check", "select"))
    if checked is None or selection is None:
        return False
    return bundled.content == digest(checked.content, selection.content)


class Tracer(BundleTracer):
    """Also follows the run's records, and so knows the files of documents outside an order."""

    def __init__(self, plan: Plan, trainer: str | None) -> None:
        bundled = plan.find_at(plan.paths.marker("bundle"), Bundled)
        if bundled is None or not _records_agree(plan, bundled):
            raise TokenmillError(f"{plan.paths.run} has no current bundle. Run `prepare` first.")
        super().__init__(plan.paths.bundle_of(bundled.folder), trainer)
        self.plan, self.corpus = plan, Corpus(plan)
        self.exports = list(plan.read_all("export", Exported))

    def _from_prefix(self, split: str, span: Span) -> Excerpt:
        found = super()._from_prefix(split, span)
        if not span.prefix.startswith("kept/"):
            origin = self._origin(split, span.prefix, span.document)
            found.source, found.file = origin.source, origin.file
            found.unit, found.line = origin.unit, origin.line
            found.fields = origin.fields()
        return found

    def _origin(self, split: str, prefix: str, document: int) -> Document:
        exports = [export for export in self.exports if export.prefixes.get(split) == prefix]
        if not exports:  # The prefix is a conversion, which holds this split's exports in a row.
            conversion = self.plan.read(f"convert/{prefix.partition('/')[0]}", Converted)
            parts = [part for part in conversion.parts.values() if part.prefix == prefix]
            part = parts[0] if parts[0].source else conversion.parts[split]
            document -= part.start
            exports = [
                e for e in self.exports if split in e.prefixes and part.source in ("", e.source)
            ]
        for export in exports:
            if document < export.tallies[split].documents:
                break
            document -= export.tallies[split].documents
        with selected_fates(self.plan) as fates:
            return self.corpus.locate(fates.find(CODE[split], document, export.start, export.stop))
