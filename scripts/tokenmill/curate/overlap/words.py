"""Find the evaluation items' phrases in the decoded text of shards.

A phrase is a window of an item's words, or the whole of a shorter item. Only its letters are
compared, so "don't", "don t" and "dont" are alike, but a match must open and close with a word.
Phrases differ in length, so the hash of a phrase's first letters tells which lengths to try.
"""

import codecs
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.curate.overlap.decode import Decoder, joined
from tokenmill.curate.overlap.hashes import HashTable, SpanHashes
from tokenmill.curate.overlap.letters import END_CODE, GAP, Normalizer, split_words
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import Vocabulary

# A phrase is found by the longest of these heads that it can fill.
HEAD_LETTERS = np.array([1, 4, 8, 16, 32])
TOKENS_AT_ONCE = 1 << 14  # The arrays for this many stay in the CPU's cache.
ITEMS_AT_ONCE = 256


class WordMatcher:
    def __init__(self, vocabulary: Vocabulary, texts: list[str], window: int, fewest: int) -> None:
        self.window, self.fewest = window, min(window, fewest)
        self.decoder, self.normalizer = Decoder(vocabulary), Normalizer()
        self.tokenizer = load_reference(vocabulary)
        if self.words(self.as_stored(["a a"]))[1].sum() == 2:  # That is one word, and END.
            raise TokenmillError(
                "sample.decontaminate: this tokenizer's ids do not show where words end. "
                "Use `tokens` in place of `words`."
            )
        self.usable = np.zeros(len(texts), bool)  # The items that a search can find.
        parts = [
            part
            for first in range(0, max(1, len(texts)), ITEMS_AT_ONCE)
            for part in self._phrases_of_items(texts[first : first + ITEMS_AT_ONCE], first)
        ]
        hashes, heads, lengths, items = map(np.concatenate, zip(*parts, strict=True))
        del parts
        self.table, self.heads = HashTable(hashes, items), HashTable(heads, lengths)
        self.head_sizes = np.unique(_head_sizes(np.unique(lengths))).tolist()
        self.longest = int(lengths.max(initial=0))

    def words(self, text: str) -> tuple[Array, Array]:
        return split_words(self.normalizer.codes(text))

    def as_stored(self, texts: list[str]) -> str:
        """The texts as they would come back from a shard."""
        ids = self.tokenizer.encode(texts)
        ends = np.cumsum(list(map(len, ids)), dtype=np.int64)
        tokens = np.concatenate([np.empty(0, np.int64), *ids])
        return self.decoder.decode(tokens, ends).decode(errors="replace")

    def _phrases_of_items(self, texts: list[str], first: int) -> Iterator[tuple[Array, ...]]:
        written = self.words(joined(texts))
        letters, words = _counts(*written)
        usable = words >= self.fewest
        self.usable[first : first + len(texts)] = usable
        yield self._phrases(*written, usable, first)
        # What a tokenizer loses from an item, such as unknown words, it loses from documents too.
        stored = self.words(self.as_stored(texts))
        if not all(map(np.array_equal, written, stored)):
            letters_left, words_left = _counts(*stored)
            # A small remnant of an item would match documents that have nothing to do with it.
            spelled = (2 * letters_left >= letters) & (words_left >= self.fewest)
            self.usable[first : first + len(texts)] &= spelled
            yield self._phrases(*stored, usable & spelled, first)

    def _phrases(self, letters: Array, opens: Array, used: Array, first: int) -> tuple[Array, ...]:
        """The hash, the head's hash, the length and the item of each phrase of the used items."""
        edges = np.flatnonzero(opens)
        is_end = letters[edges] == END_CODE
        ends, words = np.flatnonzero(is_end), np.flatnonzero(~is_end)
        items = np.searchsorted(ends, words)
        opens_item = np.append(True, is_end)[words]
        wanted = used[items] & (opens_item | (words + self.window <= ends[items]))
        words, items = words[wanted], items[wanted]
        starts, stops = edges[words], edges[np.minimum(words + self.window, ends[items])]
        spans, lengths = SpanHashes(letters), (stops - starts).astype(np.int32)
        heads = spans.of(starts, starts + _head_sizes(lengths))
        return spans.of(starts, stops), heads, lengths, (first + items).astype(np.int32)

    def search(self, lengths: Array, tokens: Array) -> Iterator[tuple[Array, Array]]:
        """The document and the table's entry of each match, a slice of the tokens at a time."""
        ends = np.cumsum(lengths)
        utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        letters, opens, before, done = np.empty(0, np.uint32), np.empty(0, bool), GAP, 0
        for start, stop in pairwise(range(0, len(tokens) + TOKENS_AT_ONCE + 1, TOKENS_AT_ONCE)):
            low, high = np.searchsorted(ends, [start, stop])
            data = self.decoder.decode(tokens[start:stop], ends[low:high] - start)
            codes = self.normalizer.codes(utf8.decode(data))
            more_letters, more_opens = split_words(codes, before)
            before = int(codes[-1]) if len(codes) else before
            letters, opens = np.append(letters, more_letters), np.append(opens, more_opens)
            closed = np.flatnonzero(letters == END_CODE)
            places, entries = self._matches(letters, opens)
            yield done + np.searchsorted(closed, places), entries
            # A match may run on into the next slice, so the open document's last letters stay.
            cut = max(len(letters) - self.longest, closed[-1] + 1 if len(closed) else 0)
            letters, opens, done = letters[cut:], opens[cut:], done + len(closed)

    def _matches(self, letters: Array, opens: Array) -> tuple[Array, Array]:
        spans, edges = SpanHashes(letters), np.flatnonzero(opens)
        found = [(np.empty(0, np.intp), np.empty(0, np.intp))]
        for size in self.head_sizes:
            starts = edges[: np.searchsorted(edges, len(letters) - size)]
            words, entries = self.heads.find(spans.of(starts, starts + size))
            lengths, counts = self.heads.values_of(entries)
            words = np.repeat(words, counts)
            stops = edges[words] + lengths
            whole = (stops < len(letters)) & opens.take(stops, mode="clip")
            words, stops = words[whole], stops[whole]
            places, entries = self.table.find(spans.of(edges[words], stops))
            words, stops = words[places], stops[places]
            # Without this, the choice "2, 0, 1, 9" would match every mention of that year.
            enough = np.searchsorted(edges, stops) - words >= self.fewest
            found.append((edges[words[enough]], entries[enough]))
        places, entries = map(np.concatenate, zip(*found, strict=True))
        return places, entries


def _head_sizes(lengths: Array) -> Array:
    return HEAD_LETTERS.take(np.searchsorted(HEAD_LETTERS, lengths, side="right") - 1)


def _counts(letters: Array, opens: Array) -> tuple[Array, Array]:
    """The numbers of letters and of words in each text."""
    ends = np.flatnonzero(letters == END_CODE)
    return np.diff(ends, prepend=-1) - 1, np.diff(np.cumsum(opens)[ends], prepend=0) - 1


def count_words(texts: list[str]) -> Iterator[int]:
    normalizer = Normalizer()
    for first in range(0, len(texts), ITEMS_AT_ONCE):
        codes = normalizer.codes(joined(texts[first : first + ITEMS_AT_ONCE]))
        yield from _counts(*split_words(codes))[1].tolist()
