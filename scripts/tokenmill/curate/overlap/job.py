"""The job behind the rule find_overlap: documents that share words or tokens with evaluations."""

from collections.abc import Iterator
from itertools import count, islice, repeat
from string import ascii_uppercase
from typing import NamedTuple

import numpy as np

from tokenmill.base.errors import Problems, TokenmillError, name_some
from tokenmill.config.model import USUAL_WINDOW, Decontaminate
from tokenmill.curate.overlap.hashes import HashTable, run_hashes
from tokenmill.curate.overlap.words import WordMatcher, count_words
from tokenmill.formats.shard import Array, Shard
from tokenmill.formats.tables import save_array
from tokenmill.plan.model import Plan
from tokenmill.readers.evaluations import Evaluation, read_evaluations
from tokenmill.readers.fields import JOINER
from tokenmill.steps.overlaps import ITEM_CHARACTERS, FileHits, ItemHit, Overlap
from tokenmill.steps.records import Scan
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import Vocabulary

# Real leaks are rare, so a batch with more matches than both of these gets a notice.
SUSPECT_SHARE = 0.01
SUSPECT_DOCUMENTS = 100


class TokenMatcher:
    def __init__(self, vocabulary: Vocabulary, texts: list[str], window: int) -> None:
        tokenizer = load_reference(vocabulary)
        # After a space, an item's first word may be other tokens than at the start of a text.
        forms = (tokenizer.encode([text, f" {text}"]) for text in texts)
        hashes = [[run_hashes(ids, window) for ids in pair] for pair in forms]
        runs = [np.union1d(*pair) for pair in hashes]
        counts = np.array(list(map(len, runs)), np.int64)
        items = np.repeat(np.arange(len(texts), dtype=np.int32), counts)
        self.table = HashTable(np.concatenate([np.empty(0, np.uint64), *runs]), items)
        self.window, self.usable = window, np.array([all(map(len, pair)) for pair in hashes], bool)

    def search(self, lengths: Array, tokens: Array) -> Iterator[tuple[Array, Array]]:
        """The document and the table's entry of each match."""
        starts, entries = self.table.find(run_hashes(tokens, self.window))
        ends = np.cumsum(lengths)
        documents = np.searchsorted(ends, starts, side="right")
        inside = starts + self.window <= ends[documents]
        yield documents[inside], entries[inside]


class Item(NamedTuple):
    """A text that is sought, and the record that it is from."""

    record: int
    text: str


def _wholes(strings: list[str]) -> list[str]:
    """A record as pages quote it: its question, then its choices, bare, lettered or numbered."""
    question, *choices = strings
    labels = (repeat(""), ascii_uppercase, map(str, count(1)))
    labelled = (
        [f"{label} {text}".lstrip() for label, text in zip(some, choices, strict=False)]
        for some in labels
    )
    return ["\n".join([question, *some]) for some in labelled]


def _word_items(records: list[Evaluation], fewest: int) -> list[Item]:
    """Each string is an item. A record with none that is long enough is sought whole."""
    items = []
    counts = iter(count_words([text for record in records for text in record.strings]))
    for number, record in enumerate(records):
        words = list(islice(counts, len(record.strings)))
        long = [text for text, size in zip(record.strings, words, strict=True) if size >= fewest]
        if not long and sum(words) >= fewest:
            long = _wholes(record.strings)
        items += [Item(number, text) for text in long or record.strings]
    return items


def _matchers(
    vocabulary: Vocabulary, records: list[Evaluation], settings: Decontaminate
) -> tuple[list[Item], dict[int, TokenMatcher | WordMatcher], Array]:
    """The items, each matcher by the number of its first one, and which records they protect."""
    items, matchers = list[Item](), dict[int, TokenMatcher | WordMatcher]()
    is_protected = np.zeros(len(records), bool)

    def add(some: list[Item], matcher: TokenMatcher | WordMatcher) -> None:
        matchers[len(items)] = matcher
        items.extend(some)
        is_protected[np.array([item.record for item in some])[matcher.usable]] = True

    if window := settings.word_window:
        some = _word_items(records, min(window, settings.min_words))
        add(some, WordMatcher(vocabulary, [item.text for item in some], window, settings.min_words))
    # A formula may have few words but many tokens, so by default such records are sought by those.
    if not settings.words and not is_protected.all():
        left = np.flatnonzero(~is_protected).tolist()
        some = [Item(number, JOINER.join(records[number].strings)) for number in left]
        window = settings.tokens or USUAL_WINDOW
        matcher = TokenMatcher(vocabulary, [item.text for item in some], window)
        if matcher.usable.any():
            add(some, matcher)
    return items, matchers, is_protected


def _unprotected(
    files: dict[str, list[Evaluation]], is_protected: Array, settings: Decontaminate
) -> tuple[dict[str, int], list[str]]:
    """For each file, the records that no copy of would be found. Also returns notices."""
    limit = "min_words" if settings.word_window else "tokens"
    counts, notices, problems = {}, [], Problems()
    flags = iter(is_protected.tolist())
    for name, records in files.items():
        places = [record.place for record in records if not next(flags)]
        counts[name] = len(places)
        text = (
            f"sample.decontaminate: nothing protects {len(places):,} of the {len(records):,} "
            f"records of {name} ({name_some(places, 3)}), which are too short or unknown to the "
            f"tokenizer. Lower `{limit}`, or add their other fields to `text_field`"
        )
        if 2 * len(places) > len(records):
            problems.append(f"{text}, or `skip` the file.")
        elif places:
            notices.append(text)
    problems.raise_any(TokenmillError)
    return counts, notices


class DocumentCounts:
    """Counts the documents that hit each of some things. The documents must come in order."""

    def __init__(self, things: int) -> None:
        self.counts, self.last = np.zeros(things, np.int64), np.full(things, -1)

    def add(self, document: int, things: Array) -> None:
        # numpy adds only once to an index that is given twice.
        self.counts[things[self.last[things] != document]] += 1
        self.last[things] = document


def _by_document(documents: Array, entries: Array) -> Iterator[tuple[int, Array]]:
    """Each document that matched, in order, with its distinct entries."""
    pairs = np.unique(documents.astype(np.int64) << 32 | entries)
    distinct, firsts = np.unique(pairs >> 32, return_index=True)
    return zip(distinct.tolist(), np.split(pairs & 0xFFFFFFFF, firsts)[1:], strict=True)


def _search(plan: Plan, batch: str, settings: Decontaminate) -> Overlap:
    paths = {file.name: file.path for file in plan.evaluation_files}
    files = read_evaluations(paths, settings.read_options())
    records = [record for some in files.values() for record in some]
    items, matchers, is_protected = _matchers(load_stored(plan.tokenizer.path), records, settings)
    record_of = np.array([item.record for item in items])
    unprotected, notices = _unprotected(files, is_protected, settings)
    file_of = np.repeat(np.arange(len(files)), list(map(len, files.values())))[record_of]
    by_item, by_file = DocumentCounts(len(items)), DocumentCounts(len(files))
    found, base = [np.empty(0, np.int64)], 0
    for name in plan.batches[batch]:
        shard = Shard(plan.paths.shard(name))
        for first, lengths, tokens in shard.blocks():
            hits: dict[int, list[Array]] = {}
            for first_item, matcher in matchers.items():
                for documents, entries in matcher.search(lengths, tokens):
                    for document, matched in _by_document(documents, entries):
                        numbers = first_item + matcher.table.values_of(matched)[0]
                        hits.setdefault(base + first + document, []).append(numbers)
            for document in sorted(hits):
                by_item.add(document, numbers := np.concatenate(hits[document]))
                by_file.add(document, file_of[numbers])
            found.append(np.array(list(hits), np.int64))
        base += shard.documents
    places = np.unique(np.concatenate(found))
    if settings.word_window and len(places) > max(SUSPECT_DOCUMENTS, SUSPECT_SHARE * base):
        notices.append(
            f"over {SUSPECT_SHARE:.0%} of the documents in some shards match an evaluation item. "
            "If the most-hit items are common phrases, raise `sample.decontaminate.min_words`"
        )
    stored = save_array(plan.paths.sample / "overlap" / f"{batch}.npy", places)
    evaluations = {}
    for number, name in enumerate(files):
        own, hit = np.flatnonzero(file_of == number), []
        for n in own[by_item.counts[own] > 0].tolist():
            place, text = records[items[n].record].place, items[n].text[:ITEM_CHARACTERS]
            hit.append(ItemHit(n, place, text, int(by_item.counts[n])))
        evaluations[name] = FileHits(
            len(own), int(by_file.counts[number]), hit, len(files[name]), unprotected[name]
        )
    return Overlap(files=[stored], notices=notices, evaluations=evaluations)


def find_overlap(plan: Plan, batch: str) -> Overlap:
    step, settings = f"overlap/{batch}", plan.config.sample.decontaminate
    assert settings is not None
    content = plan.steps[step], [s.checksum for s in plan.read(f"scan/{batch}", Scan).shards]
    return reuse_or_build(plan, step, Overlap, content, lambda: _search(plan, batch, settings))
