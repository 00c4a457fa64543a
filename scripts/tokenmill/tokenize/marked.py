"""Tokenize a source whose special tokens count: chats, and `special_tokens: ids`."""

from functools import cached_property

import numpy as np

from tokenmill.edit.compose import Documents
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Composition
from tokenmill.readers.model import Drop
from tokenmill.tokenizer.chat import BadChat, ChatTemplate
from tokenmill.tokenizer.markers import Markers
from tokenmill.tokenizer.reference import Engine
from tokenmill.tokenizer.vocabulary import DataTokenizer

Marked = tuple[Array, list[int]]  # A document's ids, and the edges of those that are scored.


class MarkedEncoder:
    def __init__(self, tokenizer: DataTokenizer, composition: Composition) -> None:
        self.special, self.chat = tokenizer.special, composition.chat
        self.markers = Markers(tokenizer)
        self.marker_ids = set(self.markers.ids.values())

    @cached_property
    def template(self) -> ChatTemplate:
        assert self.chat is not None
        return ChatTemplate(self.chat.template, self.chat.variables, self.markers)

    def _bare(self, ids: Array, edges: list[int]) -> Marked:
        """Leave out a BOS or EOS that the document gets anyway. The edges count those two."""
        bos, eos, size = self.special.bos, self.special.eos, len(ids)
        if edges and edges[-1] == size and eos is not None and int(ids[-1]) not in self.marker_ids:
            edges[-1] += 1  # This template has no end marker, so the EOS is the answer's.
        if bos is not None and ids[:1].tolist() != [bos]:
            edges = [edge + 1 for edge in edges]
        elif bos is not None:
            ids = ids[1:]
        return ids[:-1] if ids[-1:].tolist() == [eos] else ids, edges

    def texts(self, texts: list[str], engine: Engine) -> list[Marked]:
        """Those that spell no marker are left to the fast engine."""
        has_marker = [bool(self.markers.pattern.search(text)) for text in texts]
        plain = iter(
            engine.encode([t for t, has in zip(texts, has_marker, strict=True) if not has])
        )
        pairs = zip(texts, has_marker, strict=True)
        return [
            self._bare(*self.markers.encode(t)) if has else (next(plain), []) for t, has in pairs
        ]

    def chats(self, documents: Documents) -> list[Marked]:
        """A chat that is left out has no ids, and is among the drops."""
        assert self.chat is not None
        found: list[Marked] = []
        for chat, line in zip(documents.chats, documents.lines, strict=True):
            try:
                rendered = self.template.render(chat, self.chat.masks)
            except BadChat as error:
                documents.drops.append(Drop(line, "bad_record", str(error)))
                found.append((np.empty(0, np.uint32), []))
                continue
            ids, edges = self._bare(*self.markers.encode(*rendered))
            if not len(ids) or (self.chat.masks and edges[::2] == edges[1::2]):
                documents.drops.append(Drop(line, "nothing_to_score" if len(ids) else "no_tokens"))
                ids = ids[:0]
            found.append((ids, edges))
        return found
