"""A tokenizer's files once they are read, and the ids that open and close a document."""

import json
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenmill.base.errors import UsageError, suggest
from tokenmill.tokenizer.specs import (
    USUAL_NAMES,
    Spec,
    byte_level_spec,
    json_spec,
    vocab_of,
    wordpiece_spec,
)

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
MALFORMED = (ValueError, KeyError, TypeError, RuntimeError, AttributeError)
FORMS = (
    "a SentencePiece .model, tokenizer.json, vocab.json with merges.txt, vocab.txt, a tiktoken "
    "rank file or tekken.json"
)


class DamagedTokenizer(UsageError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or not a tokenizer. Give {FORMS}.")


class _Added(msgspec.Struct):
    added_tokens: list[dict[str, Any]] = []


@dataclass(frozen=True)
class Vocabulary:
    path: Path
    # The files, under their usual names. The first one decides the kind of tokenizer.
    files: dict[str, bytes]
    # What a folder's settings add without changing the ids of any text: special tokens beyond the
    # vocabulary, and the names of BOS and EOS.
    extra: dict[str, int] = field(default_factory=dict)
    stated: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)
    # The settings that do change ids, and the digest that the files would have without them.
    changed_by: list[str] = field(default_factory=list)
    plain_digest: str | None = None

    @property
    def main(self) -> str:
        return next(iter(self.files))

    @property
    def is_sentencepiece(self) -> bool:
        return self.main == "tokenizer.model"

    @cached_property
    def digest(self) -> str:
        """Of all that decides ids. Chat templates and the like are left out."""
        parts = [data for name, data in self.files.items() if name not in SETTINGS]
        if self.main == "vocab.txt":
            parts.append(b"lower" if self.lowercase else b"cased")
        return xxhash.xxh3_128_hexdigest(b"\0".join(parts))[:16]

    @cached_property
    def processor(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        return SentencePieceProcessor(model_proto=self.files[self.main], num_threads=1)

    @cached_property
    def settings(self) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        for name in SETTINGS:
            merged |= parse_settings(self.path.with_name(name), self.files.get(name, b"{}"))
        return merged

    @cached_property
    def lowercase(self) -> bool:
        """vocab.txt does not say. Without settings: an uncased vocabulary has no capitals."""
        capitals = re.search(rb"(?m)^[A-Z]", self.files["vocab.txt"])
        return bool(self.settings.get("do_lower_case", capitals is None))

    def spec(self) -> Spec:
        """A fresh copy of the tokenizer.json, without anything that cuts, pads or adds ids."""
        data = self.files[self.main]
        if self.main == "vocab.txt":
            spec = wordpiece_spec(data, self.lowercase)
        elif self.main == "vocab.json":
            spec = byte_level_spec(data, self.files["merges.txt"])
        else:
            spec = json_spec(data)
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        spec.setdefault("added_tokens", [])
        return spec | {"truncation": None, "padding": None, "post_processor": None}

    @cached_property
    def added(self) -> list[dict[str, Any]]:
        if self.main != "tokenizer.json":
            return []
        return msgspec.json.decode(self.files[self.main], type=_Added).added_tokens

    @property
    def matched_tokens(self) -> set[str]:
        """The added tokens that a text can yield."""
        return {token["content"] for token in self.added if not token.get("special")}

    def ids(self) -> dict[str, int]:
        """Every token's id, added tokens included. The caller may change the result."""
        return dict(self._ids)

    @cached_property
    def _ids(self) -> dict[str, int]:
        if self.is_sentencepiece:
            pieces = self.processor.id_to_piece(list(range(len(self.processor))))
            return {piece: id for id, piece in enumerate(pieces)}
        spec = self.spec()
        vocab = vocab_of(spec)
        if isinstance(vocab, list):
            vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
        return {**vocab, **{token["content"]: token["id"] for token in spec["added_tokens"]}}

    @cached_property
    def size(self) -> int:
        return max(self._ids.values()) + 1

    def usual_name(self, role: str, ids: dict[str, int]) -> str | None:
        if role in self.stated:
            return self.stated[role]
        if self.is_sentencepiece:
            id = getattr(self.processor, f"{role}_id")()
            return str(self.processor.id_to_piece(id)) if id >= 0 else None
        stated = token_name(self.settings.get(f"{role}_token"))
        return next((name for name in (stated, *USUAL_NAMES[role]) if name in ids), None)


def parse_settings(path: Path, data: bytes) -> dict[str, Any]:
    try:
        return {**json.loads(data)}  # These files may hold Infinity, which msgspec refuses.
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a JSON object ({error}). Mend it.") from None


def token_name(setting: object) -> str | None:
    """Settings give a token as a string, or as an object with its `content`."""
    name = setting.get("content") if isinstance(setting, dict) else setting
    return name if isinstance(name, str) else None


class SpecialIds(msgspec.Struct, frozen=True):
    """The ids that open and close each document, and a bound on all ids in the data."""

    vocab_size: int
    bos: int | None
    eos: int | None


@dataclass(frozen=True)
class DataTokenizer:
    """The tokenizer as the data was made with it."""

    vocabulary: Vocabulary
    special: SpecialIds

    @cached_property
    def ids(self) -> dict[str, int]:
        return self.vocabulary.ids() | self.vocabulary.extra

    @cached_property
    def special_ids(self) -> list[int]:
        """The ids that stand for no text, which the unknown token does."""
        vocabulary = self.vocabulary
        if vocabulary.is_sentencepiece:
            ids = set(filter(vocabulary.processor.is_control, range(len(vocabulary.processor))))
        else:
            added = (token for token in vocabulary.spec()["added_tokens"] if token.get("special"))
            ids = {t["id"] for t in added if t["content"].strip("<>[]|").lower() != "unk"}
        marks = {self.special.bos, self.special.eos, *vocabulary.extra.values()}
        return sorted(ids | {id for id in marks if id is not None})

    @cached_property
    def markers(self) -> dict[str, int]:
        """The special tokens by name. This is quick, as every job that tokenizes asks for it."""
        vocabulary = self.vocabulary
        if vocabulary.is_sentencepiece:
            pieces = vocabulary.processor
            found = {pieces.id_to_piece(id): id for id in self.special_ids if id < len(pieces)}
        elif vocabulary.main == "tokenizer.json":
            found = {t["content"]: t["id"] for t in vocabulary.added if t.get("special")}
        else:
            found = {t["content"]: t["id"] for t in vocabulary.spec()["added_tokens"]}
        named = (found | vocabulary.extra).items()
        return {name: id for name, id in named if name.strip("<>[]|").lower() != "unk"}

    def name_of(self, id: int | None) -> str | None:
        return next((name for name, found in self.ids.items() if found == id), None)


def find_special_ids(vocabulary: Vocabulary, bos: bool | str, eos: bool | str) -> SpecialIds:
    """`bos` and `eos` are False, True for the tokenizer's own, or a token's name."""

    def find(role: str, wanted: bool | str) -> int | None:
        if wanted is False:
            return None
        name = vocabulary.usual_name(role, ids) if wanted is True else wanted
        if name is None:
            raise UsageError(
                f"{vocabulary.path} has no {role.upper()} token. Name one with "
                f"`tokenizer.{role}_token` (--{role}-token), or turn {role.upper()} off."
            )
        if name not in ids:
            near = [token for token in ids if token[:1] in "<["] or ids
            stated = f", which its settings name as {role}_token" if wanted is True else ""
            raise UsageError(
                f"{vocabulary.path} has no token {name!r}{stated}. {suggest(name, near)}"
            )
        return ids[name]

    try:
        size = max((ids := vocabulary.ids()).values()) + 1
    except MALFORMED:
        raise DamagedTokenizer(vocabulary.path) from None
    ids |= vocabulary.extra
    first, last = find("bos", bos), find("eos", eos)
    return SpecialIds(max(size, (first or 0) + 1, (last or 0) + 1), first, last)
