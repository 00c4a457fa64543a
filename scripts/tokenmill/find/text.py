"""Search tokens for texts, by normalized words as decontamination does, on all cores."""

import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Lock

import numpy as np

from tokenmill.base.errors import name_some, require
from tokenmill.curate.overlap.decode import END, joined
from tokenmill.curate.overlap.letters import END_CODE, GAP
from tokenmill.curate.overlap.words import WordMatcher, count_words
from tokenmill.find.kernel import RAW, SPREAD, mark_suspects
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.vocabulary import Vocabulary

HEAD_LETTERS = 16
CHARACTERS = 0x20000  # A document that has a rarer one, in several tokens, is compared in full.
BLOCKS_AT_ONCE = 64
Block = tuple[int, Array, Array]  # The number of its first document, their lengths and their ids.


class TextSearch:
    def __init__(self, vocabulary: Vocabulary, texts: list[str], window: int) -> None:
        self.matcher = matcher = WordMatcher(vocabulary, texts, window, 1)
        empty = [str(number) for number, count in enumerate(count_words(texts), 1) if not count]
        require(
            not empty, f"text {name_some(empty)} has no letter or digit to search for. Remove it."
        )
        size = min(HEAD_LETTERS, matcher.head_sizes[0])
        factor, heads = 2 ** (64 // size) % 2**64, []
        for text in joined(texts), matcher.as_stored(texts):
            letters, opens = matcher.words(text)
            starts = np.flatnonzero(opens[: max(0, len(opens) - size + 1)])
            heads.append(hashes := np.zeros(len(starts), np.uint64))
            for offset in range(size):
                hashes *= np.uint64(factor)
                hashes += letters[starts + offset]
        known = np.unique(np.concatenate(heads))
        likely = np.zeros(1 << min(24, max(14, len(known).bit_length() + 8)), bool)
        likely[(known * SPREAD >> 40) & len(likely) - 1] = True
        characters = [" " if 0xD800 <= n < 0xE000 or not n else chr(n) for n in range(CHARACTERS)]
        self.tables = self._by_token(), self._letters(characters), np.uint64(factor), likely, known
        self.lock = Lock()

    def _letters(self, texts: list[str]) -> tuple[Array, Array]:
        """The texts' letters, and the edges of each one's among them."""
        codes = self.matcher.normalizer.codes(END.join(texts) + END)
        codes = codes[codes != GAP]
        ends = np.flatnonzero(codes == END_CODE)
        return np.append(0, ends - np.arange(len(ends))).astype(np.uint32), codes[codes != END_CODE]

    def _by_token(self) -> tuple[Array, Array]:
        decoder = self.matcher.decoder
        pieces = [piece.tobytes() for piece in np.split(decoder.bytes, decoder.starts[1:])[:-1]]
        texts = [piece.decode(errors="replace") for piece in pieces]
        edges, letters = self._letters(texts)
        own = np.split(letters, edges[1:-1])
        for id in (id for id, text in enumerate(texts) if "\ufffd" in text):
            own[id] = np.frombuffer(pieces[id], np.uint8) + np.uint32(RAW)
        return np.cumsum([0, *map(len, own)], dtype=np.uint32), np.concatenate(own)

    def _in_block(self, block: Block) -> list[tuple[int, int]]:
        first, lengths, tokens = block
        suspects, pairs = np.zeros(len(lengths), bool), set[tuple[int, int]]()
        mark_suspects(lengths.astype(np.int64), tokens, *self.tables, suspects)
        if len(numbers := np.flatnonzero(suspects)):
            with self.lock:
                ids = tokens[np.repeat(suspects, lengths)]
                for documents, entries in self.matcher.search(lengths[suspects], ids):
                    texts, counts = self.matcher.table.values_of(entries)
                    places = (first + numbers[documents]).repeat(counts)
                    pairs.update(zip(places.tolist(), texts.tolist(), strict=True))
        return sorted(pairs)

    def search(self, blocks: Iterable[Block]) -> Iterator[tuple[int, int]]:
        """Yield each document that matches, with the number of each text that it has."""
        left = iter(blocks)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            while some := list(islice(left, BLOCKS_AT_ONCE)):
                for pairs in pool.map(self._in_block, some):
                    yield from pairs
