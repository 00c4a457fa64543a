"""Turn one block of records into tokens. Worker processes run this."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress

import msgspec
import numpy as np
import xxhash

from tokenmill.formats.shard import Array, narrowest
from tokenmill.readers.model import Block, Drop, ReadOptions, Records
from tokenmill.readers.reader import parse
from tokenmill.tokenizer.reference import Engine
from tokenmill.tokenizer.vocabulary import SpecialIds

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
    span: int
    records: int
    unit: str
    drops: list[Drop]
    repaired: int
    notices: list[str]
    doubts: list[str]
    seen: set[str]
    text_bytes: int
    tokens: memoryview
    columns: dict[str, memoryview]  # Each column is an array of int64.
    # The line, text and ids of each document that the reference must confirm.
    comparisons: list[tuple[int, str, list[int]]]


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


def _raw(values: Iterable[int] | Array, dtype: str = "<i8") -> memoryview:
    array = values if isinstance(values, np.ndarray) else np.fromiter(values, dtype)
    return array.astype(dtype, copy=False).view(np.uint8).data


@dataclass(frozen=True)
class Encoder:
    engine: Engine
    special: SpecialIds
    options: ReadOptions
    language: str | None  # The language to split sentences in, or None to keep documents whole.
    end_marks: Callable[[], set[str]] = set  # The strings that may be meant to end a document.

    def __call__(self, task: Task) -> Encoded:
        records = parse(task.block, self.options)
        texts, lines, drops = records.texts, records.lines, records.drops

        def keep(wanted: list[bool], reason: str, cause: str = "") -> None:
            nonlocal texts, lines
            drops.extend(
                Drop(n, reason, cause) for n, stays in zip(lines, wanted, strict=True) if not stays
            )
            texts, lines = list(compress(texts, wanted)), list(compress(lines, wanted))

        if not all(texts) or any(map(str.isspace, texts)):
            keep([bool(text.strip()) for text in texts], "blank")
        if max(map(len, texts), default=0) > LONGEST_RUN:
            cause = (
                f"over {LONGEST_RUN:,} characters in a row have no whitespace, or nothing else, "
                "which is past the limit"
            )
            keep([not has_long_run(text) for text in texts], "bad_record", cause)
        if records.plain:
            self._look_for_marks(records)
        sentences: list[list[int]] = []
        if self.language is None:
            ids = self.engine.encode(texts)
        else:
            ids = [self._by_sentence(text, self.language, sentences) for text in texts]
        if not all(map(len, ids)):
            wanted = [len(some) > 0 for some in ids]
            keep(wanted, "no_tokens")
            ids, sentences = list(compress(ids, wanted)), list(compress(sentences, wanted))

        encoded = list(map(str.encode, texts))
        hashes = np.fromiter(map(xxhash.xxh3_64_intdigest, encoded), np.uint64, len(encoded))
        extra = len([mark for mark in (self.special.bos, self.special.eos) if mark is not None])
        columns = {
            "hash": _raw(hashes, "<u8"),
            "tokens": _raw(np.fromiter(map(len, ids), np.int64, len(ids)) + extra),
            "line": _raw(lines),
            "sentence_counts": _raw(map(len, sentences)),
            "sentences": _raw(length for document in sentences for length in document),
        }
        comparisons = self._comparisons(texts, lines, ids, hashes, task.compare_at_least)
        return Encoded(
            task.file,
            records.span,
            records.count,
            records.unit,
            drops,
            records.repaired,
            records.notices,
            records.doubts,
            records.seen,
            sum(map(len, encoded)),
            self._joined(ids).view(np.uint8).data,
            columns,
            comparisons,
        )

    def _look_for_marks(self, records: Records) -> None:
        """A mark that is alone on a line, or at the edge of several, is meant to end documents."""
        for mark in sorted(self.end_marks()):
            if not (texts := [text for text in records.texts if mark in text]):
                continue
            lines = [line.strip() for text in texts for line in text.split("\n") if mark in line]
            at_edges = sum(line.startswith(mark) or line.endswith(mark) for line in lines)
            setting = f"`separator: {json.dumps(mark, ensure_ascii=False)}`"
            if (mark in lines or at_edges > 1) and not self.options.trusts_marks:
                records.doubts.append(
                    f"{mark} seems to end its documents, but would be tokenized as plain text. Set "
                    f"{setting}, or state `document` if it is plain text here"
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
        lengths[0] += self.special.bos is not None
        lengths[-1] += self.special.eos is not None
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
            whole = len(text) == len(texts[index]) and self.language is None
            found = ids[index] if whole else self.engine.encode([text])[0]
            comparisons.append((lines[index], text, found.tolist()))
        return comparisons
