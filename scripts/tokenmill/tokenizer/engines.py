"""Choose a fast engine that gives the same ids as the reference tokenizer, if there is one."""

import gc
import os
import unicodedata
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module

import msgspec
import numpy as np

from tokenmill.formats.shard import Array
from tokenmill.tokenizer.exactness import fast_spec
from tokenmill.tokenizer.reference import Engine, use_one_thread
from tokenmill.tokenizer.vocabulary import Vocabulary

CACHE_LIMIT = 150 << 20
ASCII = bytes(range(128))


@cache
def _memory_status(pid: int) -> int | None:
    """Kept open, since it is read twice for every block. A forked worker opens its own."""
    path = "/proc/self/statm"
    return os.open(path, os.O_RDONLY) if os.path.exists(path) else None


def resident_bytes() -> int:
    if (status := _memory_status(os.getpid())) is None:
        return int(import_module("psutil").Process().memory_info().rss)
    return int(os.pread(status, 256, 0).split()[1]) * os.sysconf("SC_PAGE_SIZE")


class Caching:
    """Fast engines remember every word they meet, so each is rebuilt when it has grown enough."""

    def __init__(self, name: str, load: Callable[[], Callable[[list[str]], list[Array]]]) -> None:
        self.name, self.load = name, load
        self.run: Callable[[list[str]], list[Array]] | None = load()
        self.grown = 0

    def encode(self, texts: list[str]) -> list[Array]:
        if self.grown > CACHE_LIMIT:
            self.run, self.grown = None, 0
            gc.collect()
        self.run = self.run or self.load()
        before = resident_bytes()
        ids = self.run(texts)
        self.grown += max(0, resident_bytes() - before)
        return ids


def _has_unassigned(text: str) -> bool:
    rare = text.encode().translate(None, ASCII).decode()
    return not rare.isprintable() and "Cn" in map(unicodedata.category, set(rare))


class Guarded:
    """Engines know different Unicode versions, so the reference takes the newest characters."""

    def __init__(self, fast: Engine, reference: Callable[[], Engine]) -> None:
        self.name, self.fast, self.reference = fast.name, fast, reference

    def encode(self, texts: list[str]) -> list[Array]:
        try:
            ids = self.fast.encode(texts)
        except ValueError:  # fastokens fails on a byte that has no token. The reference skips it.
            if len(texts) == 1:
                return self.reference().encode(texts)
            return [self.encode([text])[0] for text in texts]
        for index, text in enumerate(texts):
            if not text.isascii() and _has_unassigned(text):
                (ids[index],) = self.reference().encode([text])
        return ids


def _gigatoken(source: bytes) -> Callable[[list[str]], list[Array]]:
    from gigatoken.gigatoken_rs import load_hf_json

    # One call a document: the batch call of its SentencePiece backend starts cold each time.
    encode = load_hf_json(source).encode
    return lambda texts: list(map(encode, texts))


def _fastokens(source: bytes) -> Callable[[list[str]], list[Array]]:
    from fastokens._native import Tokenizer

    tokenizer = Tokenizer.from_json_str(source.decode())

    def encode(texts: list[str]) -> list[Array]:
        ids, offsets = tokenizer.encode_batch_flat(texts, False, True)
        return np.split(np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")[1:-1])

    return encode


def fastest_engine(vocabulary: Vocabulary, reference: Callable[[], Engine]) -> Engine | None:
    """The fastest engine that is exact for this tokenizer, or None if that is the reference."""
    use_one_thread()
    spec, exact = fast_spec(vocabulary)
    source = msgspec.json.encode(spec)
    del spec
    for name, load in ("gigatoken", _gigatoken), ("fastokens", _fastokens):
        if name not in exact or (name == "fastokens" and _reference_is_compiled()):
            continue
        try:
            engine = Caching(name, partial(load, source))
        except (ValueError, RuntimeError, ImportError):  # The engine refuses this tokenizer.
            continue
        return engine if vocabulary.is_sentencepiece else Guarded(engine, reference)
    return None


def _reference_is_compiled() -> bool:
    return hasattr(import_module("tokenizers").Tokenizer, "compile")
