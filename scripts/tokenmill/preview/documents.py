"""Read each source's first documents, and describe what a run would make of them."""

import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from msgspec import structs

from tokenmill.annotate.columns import Batch, annotator
from tokenmill.base.errors import InputError, TokenmillError, about
from tokenmill.config.curation import filter_limits
from tokenmill.config.model import Config
from tokenmill.curate.conditions import describe, judge
from tokenmill.edit.compose import Documents, compose
from tokenmill.formats.attributes import Values
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.preview.excerpt import fetch_start
from tokenmill.readers.model import Piece
from tokenmill.readers.reader import parse, read
from tokenmill.readers.tokens import read_tokens
from tokenmill.sources.fetched import is_fetched
from tokenmill.sources.model import InputFile
from tokenmill.steps.planning import plan_run
from tokenmill.tokenize.encode import split_sentences
from tokenmill.tokenize.imports import Importer
from tokenmill.tokenize.marked import MarkedEncoder
from tokenmill.tokenizer.reference import decode_documents, load_reference
from tokenmill.tokenizer.vocabulary import DataTokenizer

TEXT_SHOWN = 300
FIRST_TOKENS, LAST_TOKENS = 8, 3
MOST_FILES, MOST_BLOCKS = 8, 16  # A source that has no document this early is not searched further.


@dataclass
class Found:
    places: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    originals: list[str] = field(default_factory=list)  # Before any edit.
    rows: list[list[object] | None] = field(default_factory=list)
    ids: list[Array] = field(default_factory=list)  # With BOS and EOS, if there is a tokenizer.
    dropped: Counter[str] = field(default_factory=Counter)
    notices: list[str] = field(default_factory=list)
    first_fault: str = ""


def _shown(text: str, start: int = 0) -> str:
    more = f" ... ({len(text):,} characters)" if len(text) > start + TEXT_SHOWN else ""
    return f"{'... ' if start else ''}{text[start : start + TEXT_SHOWN]!r}{more}"


def _before_and_after(before: str, after: str) -> Iterator[str]:
    """Both are shown from a little before their first difference."""
    pairs = enumerate(zip(before, after, strict=False))
    same = next((at for at, (old, new) in pairs if old != new), len(after))
    start = same - TEXT_SHOWN // 4 if same > TEXT_SHOWN // 2 else 0
    yield f"    before   {_shown(before, start)}"
    yield f"    after    {_shown(after, start)}"


class SourcePreview:
    def __init__(self, plan: Plan, tokenizer: DataTokenizer | None, name: str, count: int) -> None:
        self.plan, self.tokenizer, self.name, self.count = plan, tokenizer, name, count
        self.source, self.planned = plan.config.sources[name], plan.sources[name]
        self.found = Found()
        composition, attributes = self.planned.composition, self.planned.attributes
        self.fields = composition.fields + tuple(a.name for a in attributes if a.kind == "field")
        self.marked = None
        if tokenizer and composition.has_markers:
            self.marked = MarkedEncoder(tokenizer, composition)
        self.options = structs.replace(self.planned.options, stored_fields=self.fields)
        self.reference = load_reference(tokenizer.vocabulary) if tokenizer else None

    def _read_text(self, file: InputFile, path: str, is_whole: bool) -> None:
        found, base = self.found, 0
        try:
            for _, block in zip(range(MOST_BLOCKS), read(Piece(path), self.options), strict=False):
                records = parse(block, self.options)
                made = compose(records, self.planned.composition)
                for n in range(len(made.texts)):
                    if len(found.texts) == self.count:
                        break
                    if (ids := self._encode(made, n)) is not None and not len(ids):
                        continue
                    found.places.append(f"{file.path}, {records.unit} {base + made.lines[n]}")
                    found.texts.append(made.texts[n])
                    found.originals.append(made.originals[n])
                    found.rows.append(records.values.get(last := made.lines[n]))
                    found.ids += [] if ids is None else [ids]
                if len(found.texts) < self.count:
                    last = records.span
                for drop in (drop for drop in made.drops if drop.line <= last):
                    fault = f"{file.path}, {records.unit} {base + drop.line}: {drop.cause}."
                    if drop.cause and found.dropped[drop.reason] >= self.source.max_bad_records:
                        raise TokenmillError(fault)
                    found.first_fault = found.first_fault or fault
                    found.dropped[drop.reason] += 1
                for doubt in records.doubts:
                    raise TokenmillError(f"{file.path}: {doubt}.")
                found.notices += records.notices
                if len(found.texts) == self.count:
                    return
                base += records.span
        except InputError as error:
            if is_whole or not (base or "truncated" in str(error)):
                raise InputError(str(error).replace(path, file.path)) from None
            found.notices.append(f"only the start of {file.name} was fetched")

    def _read_tokens(self, file: InputFile) -> None:
        assert self.tokenizer and self.reference
        importer, found, special = Importer(self.tokenizer), self.found, self.tokenizer.special
        for first, lengths, ids in read_tokens(Piece(file.path), special.vocab_size, special.eos):
            importer.check_ids(file.path, first, lengths, ids)
            numbers = np.flatnonzero(lengths)[: self.count - len(found.texts)]
            lengths = lengths[lengths > 0]
            lengths, ids = importer.with_marks(file.path, lengths, ids.astype(np.int64))
            lengths = lengths[: len(numbers)]
            found.ids += np.split(ids, np.cumsum(lengths))[:-1]
            found.texts += decode_documents(self.reference, special, lengths, ids[: lengths.sum()])
            found.places += [f"{file.path}, document {first + number + 1}" for number in numbers]
            found.rows += [None] * len(numbers)
            if len(found.texts) == self.count:
                break
        found.notices += importer.notices()

    def _encode(self, made: Documents, number: int) -> Array | None:
        """None without a tokenizer, and no ids for a chat that is dropped."""
        if not (self.tokenizer and self.reference):
            return None
        settings, special = self.plan.config.tokenizer, self.tokenizer.special
        text = made.texts[number]
        if self.marked and made.chats:
            one = Documents([text], [made.lines[number]], [], made.drops, [made.chats[number]])
            if not len(ids := self.marked.chats(one)[0][0]):
                return ids
        elif self.marked:
            ids = self.marked.texts([text], self.reference)[0][0]
        else:
            by_sentence = settings.unit == "sentence"
            parts = split_sentences(text, settings.language) if by_sentence else [text]
            ids = np.concatenate([[], *self.reference.encode(parts)])
        bos, eos = ([] if mark is None else [mark] for mark in (special.bos, special.eos))
        return np.concatenate([bos, ids, eos]).astype(np.int64)

    def read(self) -> None:
        shards = (self.plan.shards[shard] for shard in self.planned.shards)
        files = list({file.path: file for shard in shards for file in shard.files}.values())
        for file in files[:MOST_FILES]:
            if self.source.tokenized:
                self._read_tokens(file)
            elif file.url and not is_fetched(Path(file.path), file.stamp):
                with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
                    path = Path(folder, Path(file.path).name)
                    is_whole = fetch_start(file, self.options, path)
                    self._read_text(file, str(path), is_whole)
                if not is_whole:
                    break
            else:
                self._read_text(file, file.path, True)
            if len(self.found.texts) == self.count:
                break

    def _measure(self) -> tuple[dict[str, Values], dict[str, Array]]:
        """The documents' fields and computed columns, and their counts for the filters."""
        texts, columns, counts = self.found.texts, {}, {}
        batch = Batch(texts, [text.encode() for text in texts], self.fields, self.found.rows, [])
        for attribute in reversed(self.planned.attributes):  # A computed column hides a field.
            if attribute.kind != "signature":
                for name, column in annotator(attribute)(batch).items():
                    if isinstance(column, Values):
                        columns[name] = column
                    else:
                        counts[name] = column
        return columns, counts

    def _verdicts(
        self, row: int, columns: dict[str, Values], counts: dict[str, Array]
    ) -> Iterator[str]:
        failures: dict[str, list[str]] = {}
        for name, criterion, limit in filter_limits(self.source.filters):
            value, failed = criterion.measure(counts)[row], failures.setdefault(name, [])
            if value < limit if criterion.bound == "min" else value > limit:
                failed.append(f"{criterion.setting} is {limit:g}, and it has {value:.3g}")
        for name, failed in failures.items():
            yield f"{name}: " + (f"drops it ({failed[0]})" if failed else "passes")
        lengths = np.array([len(ids) for ids in self.found.ids], float)
        known = columns | ({"tokens": Values(lengths)} if self.found.ids else {})
        for name in (name for name in self.source.keep if name in known):
            passed, lacking, _ = judge(self.source.keep[name], known[name])
            verdict = "passes" if passed[row] else "drops it"
            verdict += " (it has no value that can be compared with that)" if lacking[row] else ""
            yield f"keep {name} ({describe(self.source.keep[name])}): {verdict}"
        sample = self.plan.config.sample
        longest = sample.max_tokens or np.inf
        if self.found.ids and not sample.min_tokens <= lengths[row] <= longest:
            yield "min_tokens and max_tokens: drop it"

    def _tokens(self, ids: Array) -> str:
        assert self.tokenizer
        names = {id: name for name, id in self.tokenizer.ids.items()}
        is_long = len(ids) > FIRST_TOKENS + LAST_TOKENS
        ends = (ids[:FIRST_TOKENS], ids[-LAST_TOKENS:]) if is_long else (ids,)
        shown = (" ".join(f"{names.get(id, '')}({id})" for id in some.tolist()) for some in ends)
        return f"{len(ids):,}: " + " ... ".join(shown)

    def lines(self) -> Iterator[str]:
        found = self.found
        yield f"{self.name} ({self.planned.files:,} files)"
        columns, counts = self._measure() if found.texts else ({}, {})
        for row, (place, text) in enumerate(zip(found.places, found.texts, strict=True)):
            yield f"  {place}"
            if self.source.edit and not self.source.chat and found.originals[row] != text:
                yield from _before_and_after(found.originals[row], text)
            else:
                yield f"    text     {_shown(text)}"
            for name, values in reversed(columns.items()):
                yield f"    field    {name}: {repr(values[row])[:TEXT_SHOWN]}"
            if found.ids:
                yield f"    tokens   {self._tokens(found.ids[row])}"
            yield from (f"    filter   {line}" for line in self._verdicts(row, columns, counts))
        for reason, count in found.dropped.items():
            yield f"  {count:,} records were dropped as {reason}"
        yield from (f"  notice: {text}" for text in dict.fromkeys(found.notices))
        if not found.texts:
            yield "  notice: there is no document among its first records"


def try_reading(plan: Plan) -> None:
    """Fail as a run would on the first records of a source that has not been tokenized yet."""
    for name, source in plan.sources.items():
        if not (plan.config.sources[name].tokenized or plan.paths.shard(source.shards[0]).exists()):
            with about(f"sources.{name}"):
                (start := SourcePreview(plan, None, name, 1)).read()
                if not start.found.texts and set(start.found.dropped) == {"bad_record"}:
                    raise TokenmillError(start.found.first_fault)


def preview(config: Config, sources: list[str], count: int) -> Iterator[str]:
    plan, tokenizer, changes = plan_run(config)
    yield from (f"notice: {text}" for text in (*changes, *plan.notices))
    if tokenizer is None and plan.tokenizer.path.exists():
        tokenizer = frozen_tokenizer(plan)
    if tokenizer is None:
        yield "notice: the tokenizer is still to be trained, so no tokens are shown"
    for name in sources:
        with about(f"sources.{name}"):
            (source := SourcePreview(plan, tokenizer, name, count)).read()
            yield from source.lines()
