"""Tokenize text in which special tokens are meant as such: a rendered chat, or code with FIM marks.

No engine ever makes a special id of text. So each marker is respelled as a name that no corpus has,
and the reference tokenizer gets that name as an ordinary added token, with the marker's settings.
"""

import re
from functools import cached_property
from typing import Any

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.reference import SentencePiece, Tokenizers
from tokenmill.tokenizer.vocabulary import DataTokenizer

STAND_IN = "<marker7c1f09be{}x>"
FLAGS = ("lstrip", "rstrip", "normalized")


class Markers:
    def __init__(self, tokenizer: DataTokenizer) -> None:
        self.vocabulary, self.ids = tokenizer.vocabulary, tokenizer.markers
        names = sorted(self.ids, key=len, reverse=True)
        self.pattern = re.compile("|".join(map(re.escape, names)) or "(?!)")

    @cached_property
    def _engine(self) -> SentencePiece | Tokenizers:
        if self.vocabulary.is_sentencepiece:
            return SentencePiece(self.vocabulary)
        stated = self.vocabulary.settings.get("added_tokens_decoder", {}).values()
        known = {token["content"]: token for token in (*stated, *self.vocabulary.added)}
        tokens: list[dict[str, Any]] = [
            {flag: known.get(name, {}).get(flag, False) for flag in FLAGS}
            | {"content": STAND_IN.format(id), "single_word": False, "special": False}
            for name, id in self.ids.items()
        ]
        return Tokenizers(self.vocabulary, tokens)

    @cached_property
    def _real_ids(self) -> dict[int, int]:
        assert isinstance(self._engine, Tokenizers)
        find = self._engine.tokenizer.token_to_id
        return {find(STAND_IN.format(id)): id for id in self.ids.values()}

    def _encode(self, parts: list[str | int]) -> tuple[Array, Array]:
        """The ids of texts and markers, and the markers' places among them."""
        if isinstance(self._engine, SentencePiece):
            some = [self._engine.encode([p])[0] if isinstance(p, str) else [p] for p in parts]
            is_marker = np.repeat([isinstance(p, int) for p in parts], list(map(len, some)))
            return np.concatenate(some).astype(np.uint32), np.flatnonzero(is_marker)
        text = "".join(p if isinstance(p, str) else STAND_IN.format(p) for p in parts)
        ids = self._engine.encode([text])[0].astype(np.uint32)
        places = np.flatnonzero(ids >= min(self._real_ids, default=2**31))
        if [self._real_ids[id] for id in ids[places].tolist()] != (wanted := parts[1::2]):
            raise TokenmillError(
                f"{self.vocabulary.path} does not find its own special tokens wherever they stand. "
                'Set `"normalized": false` for them there.'
            )
        ids[places] = wanted
        return ids, places

    def _parts(self, text: str, escape: str) -> list[str | int]:
        texts = [part.replace(escape, "") for part in self.pattern.split(text)]
        parts: list[str | int] = [""] * (2 * len(texts) - 1)
        parts[::2], parts[1::2] = texts, [self.ids[name] for name in self.pattern.findall(text)]
        return parts

    def encode(
        self, text: str, escape: str = "", edges: list[int] | None = None
    ) -> tuple[Array, list[int]]:
        """Returns the ids, and `edges` as places among them. Those are starts and ends of spans.

        The character `escape` is left out. It keeps a marker that it stands in from being found.
        """
        ids, places = self._encode(self._parts(text, escape))
        starts = [match.start() for match in self.pattern.finditer(text)] if edges else []
        found = []
        for number, edge in enumerate(edges or ()):
            # No token reaches across a marker, so only the text since the last one is done again.
            marker = int(np.searchsorted(starts, edge)) - 1
            start, first = (starts[marker], int(places[marker])) if marker >= 0 else (0, 0)
            head = self._encode(self._parts(text[start:edge], escape))[0]
            count = min(len(head), len(ids) - first)
            same = int(np.argmin(np.append(head[:count] == ids[first : first + count], False)))
            # A token that lies across an edge belongs to the span.
            is_across_end = number % 2 and same < len(head)
            found.append(min(len(ids), first + same + 1) if is_across_end else first + same)
        return ids, np.maximum.accumulate(found).tolist() if found else []
