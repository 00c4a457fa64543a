"""The job behind the rule find_overlap: documents that share words or tokens with evaluations."""

from collections.abc import Iterator

import numpy as np

from tokenmill.config.model import Decontaminate
from tokenmill.errors import TokenmillError, name_some
from tokenmill.formats.shard import Array, Shard, save_array
from tokenmill.plan.model import Plan
from tokenmill.plan.overlaps import ITEM_CHARACTERS, FileHits, ItemHit, Overlap
from tokenmill.plan.records import Scan
from tokenmill.plan.work import reuse_or_build
from tokenmill.readers.items import Item, read_records, read_strings
from tokenmill.sample.hashes import HashTable, run_hashes
from tokenmill.sample.words import WordMatcher
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import Vocabulary

# Real leaks are rare, so a batch with more matches than both of these gets a notice.
SUSPECT_SHARE = 0.01
SUSPECT_DOCUMENTS = 100


class TokenMatcher:
    def __init__(self, vocabulary: Vocabulary, texts: list[str], window: int) -> None:
        tokenizer = load_reference(vocabulary)
        runs = [run_hashes(tokenizer.encode([text])[0], window) for text in texts]
        counts = np.array(list(map(len, runs)), np.int64)
        items = np.repeat(np.arange(len(texts), dtype=np.int32), counts)
        self.table = HashTable(np.concatenate([np.empty(0, np.uint64), *runs]), items)
        self.window, self.short = window, int((counts == 0).sum())

    def search(self, lengths: Array, tokens: Array) -> Iterator[tuple[Array, Array]]:
        """The document and the table's entry of each match."""
        starts, entries = self.table.find(run_hashes(tokens, self.window))
        ends = np.cumsum(lengths)
        documents = np.searchsorted(ends, starts, side="right")
        inside = starts + self.window <= ends[documents]
        yield documents[inside], entries[inside]


def _matcher(
    vocabulary: Vocabulary, texts: list[str], settings: Decontaminate
) -> tuple[TokenMatcher | WordMatcher, list[str]]:
    """The matcher that the settings ask for, and notices about the items that it cannot find."""
    matcher: TokenMatcher | WordMatcher
    notices = []
    if settings.words is None:
        matcher = TokenMatcher(vocabulary, texts, settings.tokens)
        fact = f"evaluation texts are under {settings.tokens} tokens"
        remedy = "Set `words`, lower `tokens`"
        hint = "Set `sample.decontaminate.words` to match short texts whole"
    else:
        matcher = WordMatcher(vocabulary, texts, settings.words, settings.min_words)
        fact = f"evaluation items are under {matcher.fewest} words"
        remedy = "Lower `min_words`"
        hint = "`sample.decontaminate.min_words` sets that limit"
        if matcher.unspelled:
            notices.append(
                f"{matcher.unspelled:,} of {len(texts):,} evaluation items are largely unknown to "
                "the tokenizer, so the shards cannot show whether a document holds them"
            )
    fact = f"{matcher.short:,} of {len(texts):,} {fact}"
    if matcher.short == len(texts):
        raise TokenmillError(f"sample.decontaminate: {fact}. {remedy}, or check `text_field`.")
    return matcher, [f"{fact}, and so match nothing. {hint}"] * bool(matcher.short) + notices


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


def _file_hits(items: list[Item], counts: Array, documents: int) -> FileHits:
    hits = [
        ItemHit(n, items[n].place, items[n].text[:ITEM_CHARACTERS], int(counts[n]))
        for n in np.flatnonzero(counts).tolist()
    ]
    return FileHits(len(items), documents, hits)


def _search(plan: Plan, batch: str, settings: Decontaminate) -> Overlap:
    read = read_records if settings.words is None else read_strings
    options = settings.read_options()
    files = {file.name: list(read(file.path, options)) for file in plan.evaluation_files}
    texts = [item.text for items in files.values() for item in items]
    matcher, notices = _matcher(load_stored(plan.tokenizer.path), texts, settings)
    if empty := [name for name, items in files.items() if not items]:
        notices.append(f"no evaluation item was read from {name_some(empty)}")
    sizes = list(map(len, files.values()))
    file_of = np.repeat(np.arange(len(files)), sizes)
    by_item, by_file = DocumentCounts(len(texts)), DocumentCounts(len(files))
    found, base = [np.empty(0, np.int64)], 0
    for name in plan.batches[batch]:
        shard = Shard(plan.paths.shard(name))
        for first, lengths, tokens in shard.blocks():
            for documents, entries in matcher.search(lengths, tokens):
                found.append(base + first + np.unique(documents))
                for document, matched in _by_document(documents, entries):
                    items, _ = matcher.table.values_of(matched)
                    by_item.add(base + first + document, items)
                    by_file.add(base + first + document, file_of[items])
        base += shard.documents
    places = np.unique(np.concatenate(found))
    if settings.words and len(places) > max(SUSPECT_DOCUMENTS, SUSPECT_SHARE * base):
        notices.append(
            f"over {SUSPECT_SHARE:.0%} of the documents in some shards match an evaluation item. "
            "If the most-hit items are common phrases, raise `sample.decontaminate.min_words`"
        )
    stored = save_array(plan.paths.sample / "overlap" / f"{batch}.npy", places)
    counts = np.split(by_item.counts, np.cumsum(sizes)[:-1])
    hits = map(_file_hits, files.values(), counts, by_file.counts.tolist())
    return Overlap(files=[stored], notices=notices, evaluations=dict(zip(files, hits, strict=True)))


def find_overlap(plan: Plan, batch: str) -> Overlap:
    step, settings = f"overlap/{batch}", plan.config.sample.decontaminate
    assert settings is not None
    content = plan.steps[step], [s.checksum for s in plan.read(f"scan/{batch}", Scan).shards]
    return reuse_or_build(plan, step, Overlap, content, lambda: _search(plan, batch, settings))
