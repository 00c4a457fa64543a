"""Make a block's documents of its records. Tokenizing, annotating and `preview` all go by this."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from itertools import compress, islice
from typing import Any

from tokenmill.base.errors import TokenmillError
from tokenmill.plan.model import Composition, Edit
from tokenmill.plan.user_function import UserFunction
from tokenmill.readers.chats import Chat, text_places
from tokenmill.readers.fields import JOINER
from tokenmill.readers.model import SURROGATE, Drop, Records

Fields = dict[str, Any]
Editor = Callable[[list[str], list[Fields]], list[str | None]]


@dataclass
class Documents:
    """Lists that each have an entry for every document, and the records that were left out."""

    texts: list[str]  # As they are trained on. A chat's is its messages, without the template.
    lines: list[int]
    # As they were read. Documents are known by these, so an edit moves none to another split.
    originals: list[str]
    drops: list[Drop]
    chats: list[Chat] = field(default_factory=list)
    edited: Counter[str] = field(default_factory=Counter)  # How many each edit has changed.

    def keep(self, wanted: list[bool], reason: str, cause: str = "") -> None:
        pairs = zip(self.lines, wanted, strict=True)
        self.drops.extend(Drop(line, reason, cause) for line, stays in pairs if not stays)
        for name in "texts", "lines", "originals", "chats":
            setattr(self, name, list(compress(getattr(self, name), wanted)))

    def drop_blank(self) -> None:
        if not all(self.texts) or any(map(str.isspace, self.texts)):
            self.keep([bool(text.strip()) for text in self.texts], "blank")


def _checked(function: UserFunction, texts: list[str], fields: list[Fields]) -> list[str | None]:
    result = function([own | {"text": text} for text, own in zip(texts, fields, strict=True)])
    is_list = isinstance(result, list | tuple) and len(result) == len(texts)
    if not (is_list and all(isinstance(text, str | None) for text in result)):
        raise TokenmillError(
            f"{function.name} did not return a list of {len(texts):,} results. Return a text for "
            "each record, or None to drop it."
        )
    return [text and SURROGATE.sub("\ufffd", text) for text in result]


@cache
def _editor(edit: Edit) -> Editor:
    if ":" in edit.name:
        function = UserFunction(edit.name, edit.key)
        return lambda texts, fields: _checked(function, texts, fields)
    built_in = getattr(import_module(f"tokenmill.edit.{edit.name}"), edit.name)
    return lambda texts, fields: list(map(built_in, texts))


def _text_of(chat: Chat) -> str:
    return JOINER.join(filter(None, (holder[key] for holder, key in text_places(chat))))


def _edit_chats(chats: list[Chat], fields: list[Fields], editor: Editor) -> list[str | None]:
    """Each message is edited as a text of its own. If one is dropped, so is its chat."""
    places = list(map(text_places, chats))
    texts = [holder[key] for own in places for holder, key in own]
    results = iter(editor(texts, [f for f, own in zip(fields, places, strict=True) for _ in own]))
    edited: list[str | None] = []
    for chat, own in zip(chats, places, strict=True):
        found = list(islice(results, len(own)))
        for (holder, key), text in zip(own, found, strict=True):
            holder[key] = text
        edited.append(None if None in found else _text_of(chat))
    return edited


def compose(records: Records, composition: Composition) -> Documents:
    documents = Documents(records.texts, records.lines, records.texts, records.drops)
    if composition.chat:
        documents.chats = list(map(json.loads, records.texts))
        documents.texts = list(map(_text_of, documents.chats))
    documents.drop_blank()
    for edit in composition.edits:
        if not documents.texts:
            break
        # Plain text has no values. Any that follow these fields' are for annotating.
        rows = (records.values.get(n) or [None] * len(composition.fields) for n in documents.lines)
        fields = [dict(zip(composition.fields, row, strict=False)) for row in rows]
        if composition.chat:
            edited = _edit_chats(documents.chats, fields, _editor(edit))
        else:
            edited = _editor(edit)(documents.texts, fields)
        stays = [bool(text and not text.isspace()) for text in edited]
        changed = (new != old for new, old in zip(edited, documents.texts, strict=True))
        documents.edited[edit.name] += sum(compress(changed, stays))
        documents.texts = [text or "" for text in edited]
        documents.keep(stays, f"edit:{edit.name}")
    return documents
