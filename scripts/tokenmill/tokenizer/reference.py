"""The reference tokenizers, whose ids every shard must equal: sentencepiece and tokenizers."""

import os
import re
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, Protocol

import msgspec
import numpy as np

from tokenmill.base.errors import UsageError
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.specs import steps_of, vocab_of
from tokenmill.tokenizer.vocabulary import DataTokenizer, SpecialIds, Vocabulary

LONG_TEXT = 1 << 16
BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
WORD_LOCAL = {"BertNormalizer", "Precompiled", "Lowercase", "NFC", "NFD", "NFKC", "NFKD", None}


class Engine(Protocol):
    name: str

    def encode(self, texts: list[str]) -> list[Array]: ...


def use_one_thread() -> None:
    """The Rust engines size their pools from these. Processes, not threads, share the work."""
    os.environ.update(
        RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1", TOKENIZERS_PARALLELISM="false"
    )


def plain_text_spec(vocabulary: Vocabulary) -> dict[str, Any]:
    """The tokenizer.json in which no text can turn into a special token."""
    spec = vocabulary.spec()
    if "merges" not in spec["model"] and isinstance(pieces := vocab_of(spec), list):
        # T5 lists </s> among its pieces too, where Viterbi would find it. sentencepiece never does.
        for token in spec["added_tokens"]:
            if token["special"] and token["id"] < len(pieces):
                pieces[token["id"]][0] = token["content"] = f"\U0010ffff {token['id']} \U0010ffff"
    return spec


class SentencePiece:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.processor = vocabulary.processor
        self.name = f"sentencepiece {import_module('sentencepiece').__version__}"

    def encode(self, texts: list[str]) -> list[Array]:
        return [self.processor.encode(text, return_type="numpy") for text in texts]

    def decode(self, ids: Array) -> str:
        # A folder's settings may add a special token beyond the model's own.
        return str(self.processor.decode(ids[ids < len(self.processor)].tolist()))


class Tokenizers:
    """Works with tokenizers 0.2x, which transformers needs, and with the 1.x rewrite."""

    def __init__(self, vocabulary: Vocabulary, added: Iterable[dict[str, Any]] = ()) -> None:
        use_one_thread()
        library = import_module("tokenizers")
        self.name = f"tokenizers {library.__version__}"
        spec = plain_text_spec(vocabulary)
        for number, token in enumerate(added):
            spec["added_tokens"].append(token | {"id": vocabulary.size + number})
        try:
            self.tokenizer = library.Tokenizer.from_str(msgspec.json.encode(spec).decode())
        except Exception as error:  # The library raises nothing narrower.
            raise UsageError(f"{vocabulary.path}: {self.name} cannot load it ({error}).") from None
        self.compiled = hasattr(self.tokenizer, "compile")
        if self.compiled:
            library.set_max_threads(1)
            self.tokenizer = self.tokenizer.compile()
        else:
            self.tokenizer.encode_special_tokens = True
        self.splits_at_spaces = _splits_at_spaces(spec)

    def encode(self, texts: list[str]) -> list[Array]:
        return [
            np.concatenate([self._encode(part) for part in _parts(text)])
            if len(text) > LONG_TEXT and self.splits_at_spaces
            else self._encode(text)
            for text in texts
        ]

    def _encode(self, text: str) -> Array:
        if self.compiled:
            found = self.tokenizer.encode(
                text, add_special_tokens=False, encode_special_tokens=True
            )
            return np.from_dlpack(found.ids_dlpack)
        (found,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        return np.array(found.ids, np.uint32)

    def decode(self, ids: Array) -> str:
        return str(self.tokenizer.decode(ids.tolist(), skip_special_tokens=True))


def _splits_at_spaces(spec: dict[str, Any]) -> bool:
    """Whether a cut before a space keeps the ids. Uncut, 10 MB of text takes 1.4 GB in 0.2x."""
    steps = steps_of(spec.get("pre_tokenizer"))
    kinds = [step.get("type") for step in steps if step.get("type") != "Digits"]
    return (
        (spec.get("normalizer") or {}).get("type") in WORD_LOCAL
        and kinds in (["BertPreTokenizer"], ["WhitespaceSplit", "Metaspace"], ["ByteLevel"])
        and all(step.get("use_regex", True) for step in steps)
        and all(step.get("prepend_scheme", "always") == "always" for step in steps)
        and all(token["special"] for token in spec["added_tokens"])
    )


def _parts(text: str) -> Iterator[str]:
    start = 0
    while cut := BETWEEN_WORDS.search(text, start + LONG_TEXT):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]


def decode_documents(
    engine: SentencePiece | Tokenizers, special: SpecialIds, lengths: Array, tokens: Array
) -> list[str]:
    """The texts of a shard's documents, without the BOS and EOS that each has there."""
    first, last = (0 if mark is None else 1 for mark in (special.bos, special.eos))
    documents = np.split(tokens, np.cumsum(lengths)[:-1]) if len(lengths) else []
    return [engine.decode(ids[first : len(ids) - last]) for ids in documents]


def spelled_with_specials(
    texts: list[bytes], tokenizer: DataTokenizer, lengths: Array, tokens: Array
) -> list[bytes]:
    """Add to each decoded text the special tokens within its document, which decoding leaves out.

    Documents are known by these bytes, so two that differ only in such tokens are no duplicates.
    """
    ends = np.cumsum(lengths)
    inner = np.isin(tokens, tokenizer.special_ids)
    inner[ends - 1] &= tokens[ends - 1] != tokenizer.special.eos
    opening = tokenizer.ids.get(tokenizer.vocabulary.usual_name("bos", tokenizer.ids) or "")
    inner[ends - lengths] &= ~np.isin(
        tokens[ends - lengths], [n for n in (opening, tokenizer.special.bos) if n is not None]
    )
    texts, places = list(texts), np.flatnonzero(inner)
    documents, firsts = np.unique(np.searchsorted(ends, places, "right"), return_index=True)
    for document, own in zip(documents.tolist(), np.split(places, firsts)[1:], strict=True):
        pairs = np.column_stack([tokens[own], ends[document] - own])
        texts[document] += b"\0" + " ".join(map(str, pairs.ravel().tolist())).encode()
    return texts


def load_reference(vocabulary: Vocabulary) -> SentencePiece | Tokenizers:
    return SentencePiece(vocabulary) if vocabulary.is_sentencepiece else Tokenizers(vocabulary)
