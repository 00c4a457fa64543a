"""Turn one block of records into tokens. Worker processes run this."""

import json
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import compress

import msgspec
import numpy as np
import xxhash
from msgspec.structs import replace

from tokenmill.edit.compose import Documents, compose
from tokenmill.formats.shard import Array, narrowest
from tokenmill.formats.sidecar import COUNTS, EDITED, LISTED
from tokenmill.plan.model import Composition
from tokenmill.readers.model import Block, ReadOptions, Records
from tokenmill.readers.reader import parse
from tokenmill.tokenizer.markers import Markers
from tokenmill.tokenizer.reference import Engine
from tokenmill.tokenizer.vocabulary import DataTokenizer

SEARCHED_PER_BLOCK = 8
# The references are some 30 times slower, so comparing one text in 2,048 costs about 2%.
COMPARE_ONE_IN = 2048
COMPARE_CHARACTERS = 1 << 14
# A tokenizer takes such a run as one word, at a cost in memory of some hundred times its size.
LONGEST_RUN = 1 << 22
RUN = re.compile(r"\S+|\s+", re.ASCII)


class Task(msgspec.Struct, array_like=True):
    file: int
    block: Block
    compare_at_least: int  # Texts of at least this many characters in all go to the reference.


class Encoded(msgspec.Struct, array_like=True):
    """A block's results. Arrays are raw buffers, so that they cross between processes unpickled."""

    file: int
    ledger: Records  # Its counts, drops and notices, without its texts.
    text_bytes: int
    tokens: memoryview
    columns: dict[str, memoryview]  # Each column is an array of int64.
    # The line, text and ids of each document that the reference must confirm.
    comparisons: list[tuple[int, str, list[int]]]
    edited: dict[str, int]
    spelling: int  # About how many documents spell a special token.


def split_sentences(text: str, language: str) -> list[str]:
    from sentencex import segment

    return [sentence for part in segment(language, text) if (sentence := part.strip())]


def has_long_run(text: str) -> bool:
    """Whether over LONGEST_RUN characters in a row are all whitespace, or none of them is."""
    # Such a run must cover one of these places.
    for at in range(LONGEST_RUN, len(text), LONGEST_RUN):
        after = RUN.match(text, at, at + LONGEST_RUN + 1)
        before = RUN.match(text[at - LONGEST_RUN : at + 1][::-1])
        if after and before and after.end() - at + before.end() - 1 > LONGEST_RUN:
            return True
    return False


def _hashes(texts: list[bytes]) -> Array:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, texts), np.uint64, len(texts))


def _raw(values: Iterable[int] | Array, dtype: str = "<i8") -> memoryview:
    array = values if isinstance(values, np.ndarray) else np.fromiter(values, dtype)
    return array.astype(dtype, copy=False).view(np.uint8).data


class Encoder:
    def __init__(
        self,
        engine: Engine,
        tokenizer: DataTokenizer,
        options: ReadOptions,
        language: str | None,  # The language to split sentences in. None keeps documents whole.
        composition: Composition,
    ) -> None:
        self.engine, self.tokenizer, self.special = engine, tokenizer, tokenizer.special
        self.options = replace(options, stored_fields=composition.fields)
        self.language, self.composition = language, composition
        self.marked = None
        if composition.has_markers:
            from tokenmill.tokenize.marked import MarkedEncoder

            self.marked = MarkedEncoder(tokenizer, composition)

    @cached_property
    def end_marks(self) -> set[str]:
        """The strings that may be meant to end a document."""
        eos = self.tokenizer.name_of(self.special.eos)
        # An ordinary token, such as a line feed, may serve as EOS, but text holds it by right.
        return {"<|endoftext|>", *([eos] if eos and eos[0] in "<[" and len(eos) > 2 else [])}

    @cached_property
    def marker_pattern(self) -> re.Pattern[str]:
        return Markers(self.tokenizer).pattern

    def _ids(self, documents: Documents) -> tuple[list[Array], list[list[int]]]:
        """Also returns each document's sentence lengths, or the edges of its scored tokens."""
        lists: list[list[int]] = []
        if self.marked and self.composition.chat:
            pairs, drops = self.marked.chats(documents), list(documents.drops)
            documents.keep([len(ids) > 0 for ids, _ in pairs], "")
            documents.drops = sorted(drops, key=lambda drop: drop.line)
            return [ids for ids, _ in pairs if len(ids)], [e for ids, e in pairs if len(ids)]
        if self.marked:
            ids = [ids for ids, _ in self.marked.texts(documents.texts, self.engine)]
        elif self.language is None:
            ids = self.engine.encode(documents.texts)
        else:
            ids = [self._by_sentence(text, self.language, lists) for text in documents.texts]
        if not all(map(len, ids)):
            documents.keep(wanted := [len(some) > 0 for some in ids], "no_tokens")
            ids, lists = list(compress(ids, wanted)), list(compress(lists, wanted))
        return ids, lists

    def _spelling(self, texts: list[str], is_first: bool) -> int:
        """A shard's first block is searched whole, and a few documents of each other one."""
        some = texts if is_first else texts[:: len(texts) // SEARCHED_PER_BLOCK + 1]
        if self.marked or not some:
            return 0
        found = list(filter(self.marker_pattern.search, some))
        return round(len(found) * len(texts) / len(some))

    def __call__(self, task: Task) -> Encoded:
        records = parse(task.block, self.options)
        if records.plain and self.composition.chat:
            records.doubts.append("it is plain text, and so has no chats. Remove `chat`")
            records.texts, records.lines = [], []
        documents = compose(records, self.composition)
        if max(map(len, documents.texts), default=0) > LONGEST_RUN:
            cause = (
                f"over {LONGEST_RUN:,} characters in a row have no whitespace, or nothing else, "
                "which is past the limit"
            )
            are_fine = [not has_long_run(text) for text in documents.texts]
            documents.keep(are_fine, "bad_record", cause)
        if records.plain and not self.marked:
            self._look_for_marks(records)
        ids, lists = self._ids(documents)
        texts, lines = documents.texts, documents.lines
        encoded = list(map(str.encode, texts))
        hashes = known_by = _hashes(encoded)
        if self.composition.edits or self.composition.chat:
            known_by = _hashes(list(map(str.encode, documents.originals)))
        extra = len([mark for mark in (self.special.bos, self.special.eos) if mark is not None])
        columns = {
            "hash": _raw(known_by, "<u8"),
            "tokens": _raw(np.fromiter(map(len, ids), np.int64, len(ids)) + extra),
            "line": _raw(lines),
            EDITED: _raw(hashes, "<u8"),
            COUNTS: _raw(map(len, lists)),
            LISTED: _raw(value for own in lists for value in own),
        }
        comparisons = self._comparisons(texts, lines, ids, hashes, task.compare_at_least)
        return Encoded(
            task.file,
            replace(records, texts=[], lines=[], values={}, keys=[], drops=documents.drops),
            sum(map(len, encoded)),
            self._joined(ids).view(np.uint8).data,
            columns,
            comparisons,
            dict(documents.edited),
            self._spelling(texts, task.compare_at_least > 0),
        )

    def _look_for_marks(self, records: Records) -> None:
        """A mark that is alone on a line, or at the edge of several, is meant to end documents."""
        for mark in sorted(self.end_marks):
            if not (texts := [text for text in records.texts if mark in text]):
                continue
            lines = [line.strip() for text in texts for line in text.split("\n") if mark in line]
            at_edges = sum(line.startswith(mark) or line.endswith(mark) for line in lines)
            setting = f"`separator: {json.dumps(mark, ensure_ascii=False)}`"
            if (mark in lines or at_edges > 1) and not self.options.trusts_marks:
                records.doubts.append(
                    f"{mark} seems to end its documents, but would be tokenized as plain text. Set "
                    f"{setting}, or `special_tokens: text` (--document) if it is plain text here"
                )
            else:
                records.notices.append(
                    f"it holds {mark}, which is tokenized as plain text, not as a special token. "
                    f"If it ends documents there, set {setting}"
                )

    def _by_sentence(self, text: str, language: str, sentences: list[list[int]]) -> Array:
        ids = [some for some in self.engine.encode(split_sentences(text, language)) if len(some)]
        sentences.append(lengths := list(map(len, ids)))
        if not ids:
            return np.empty(0, np.uint32)
        if self.special.bos is not None:
            lengths[0] += 1
        if self.special.eos is not None:
            lengths[-1] += 1
        return np.concatenate(ids)

    def _joined(self, ids: list[Array]) -> Array:
        dtype = narrowest(self.special.vocab_size)
        bos, eos = (
            np.array([] if mark is None else [mark], dtype)
            for mark in (self.special.bos, self.special.eos)
        )
        if not ids:
            return np.empty(0, dtype)
        parts = [np.concatenate([eos, bos])] * (2 * len(ids) + 1)
        parts[0], parts[1::2], parts[-1] = bos, ids, eos
        return np.concatenate(parts, dtype=dtype, casting="unsafe")

    def _comparisons(
        self, texts: list[str], lines: list[int], ids: list[Array], hashes: Array, at_least: int
    ) -> list[tuple[int, str, list[int]]]:
        chosen = set(np.flatnonzero(hashes % np.uint64(COMPARE_ONE_IN) == 0).tolist())
        for index in range(len(texts)):
            if at_least <= 0:
                break
            chosen.add(index)
            at_least -= min(len(texts[index]), COMPARE_CHARACTERS)
        comparisons = []
        for index in sorted(chosen):
            text = texts[index][:COMPARE_CHARACTERS]
            whole = len(text) == len(texts[index]) and not (self.language or self.marked)
            found = ids[index] if whole else self.engine.encode([text])[0]
            comparisons.append((lines[index], text, found.tolist()))
        return comparisons
