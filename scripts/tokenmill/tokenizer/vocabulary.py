"""Tokenizer files in every form, reduced to a SentencePiece model or a tokenizer.json."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from tokenmill.errors import UsageError, notice, suggest
from tokenmill.files import symlink

SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")
HUB_FILES = ["tokenizer.json", "*.model", "vocab.json", "merges.txt", "vocab.txt", *SETTINGS]
USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[CLS]", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[SEP]"),
}
BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
FORMS = "a SentencePiece .model, tokenizer.json, vocab.json with merges.txt, or vocab.txt"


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
            try:
                # These files may hold Infinity, which msgspec refuses.
                merged |= json.loads(self.files.get(name, b"{}"))
            except (ValueError, TypeError) as error:
                raise UsageError(
                    f"{self.path.with_name(name)} is not a JSON object ({error}). Mend it."
                ) from None
        return merged

    @cached_property
    def lowercase(self) -> bool:
        """vocab.txt does not say. Without settings: an uncased vocabulary has no capitals."""
        capitals = re.search(rb"(?m)^[A-Z]", self.files["vocab.txt"])
        return bool(self.settings.get("do_lower_case", capitals is None))

    def spec(self) -> dict[str, Any]:
        """A fresh copy of the tokenizer.json, without anything that cuts, pads or adds ids."""
        data = self.files[self.main]
        if self.main == "vocab.txt":
            spec = _wordpiece_spec(data, self.lowercase)
        elif self.main == "vocab.json":
            spec = _byte_level_spec(data, self.files["merges.txt"])
        else:
            spec = _decoded(data, but=("model",))
            # Parsing these takes as long as tokenizing megabytes, and few callers look inside.
            spec["model"] = _decoded(spec["model"], but=("vocab", "merges"))
        if spec["model"].get("dropout"):
            spec["model"]["dropout"] = None
        spec.setdefault("added_tokens", [])
        return spec | {"truncation": None, "padding": None, "post_processor": None}

    @property
    def added_tokens(self) -> list[str]:
        if self.main != "tokenizer.json":
            return []
        added = msgspec.json.decode(self.files[self.main], type=_Added).added_tokens
        return [token["content"] for token in added]

    def ids(self) -> dict[str, int]:
        """Every token's id, added tokens included."""
        if self.is_sentencepiece:
            pieces = self.processor.id_to_piece(list(range(len(self.processor))))
            return {piece: id for id, piece in enumerate(pieces)}
        spec = self.spec()
        vocab = vocab_of(spec)
        if isinstance(vocab, list):
            vocab = {piece: id for id, (piece, _) in enumerate(vocab)}
        return {**vocab, **{token["content"]: token["id"] for token in spec["added_tokens"]}}

    def usual_name(self, role: str, ids: dict[str, int]) -> str | None:
        if self.is_sentencepiece:
            id = getattr(self.processor, f"{role}_id")()
            return str(self.processor.id_to_piece(id)) if id >= 0 else None
        stated = self.settings.get(f"{role}_token")
        stated = stated.get("content") if isinstance(stated, dict) else stated
        return next((name for name in (stated, *USUAL_NAMES[role]) if name in ids), None)


def _decoded(data: Any, but: tuple[str, ...]) -> dict[str, Any]:
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return {key: raw if key in but else msgspec.json.decode(raw) for key, raw in fields.items()}


def vocab_of(spec: dict[str, Any]) -> Any:
    """A mapping of tokens to ids, or for a unigram model a list of (token, score)."""
    if isinstance(vocab := spec["model"]["vocab"], msgspec.Raw):
        spec["model"]["vocab"] = msgspec.json.decode(vocab)
    return spec["model"]["vocab"]


class SpecialIds(msgspec.Struct, frozen=True):
    """The size of a vocabulary, and the ids that open and close each document."""

    vocab_size: int
    bos: int | None
    eos: int | None


@dataclass(frozen=True)
class DataTokenizer:
    """The tokenizer as the data was made with it."""

    vocabulary: Vocabulary
    special: SpecialIds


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
            raise UsageError(f"{vocabulary.path} has no token {name!r}. {suggest(name, near)}")
        return ids[name]

    try:
        ids = vocabulary.ids()
        size = max(ids.values()) + 1
    except (ValueError, KeyError, TypeError, RuntimeError, AttributeError):
        raise DamagedTokenizer(vocabulary.path) from None
    return SpecialIds(size, find("bos", bos), find("eos", eos))


def _added(tokens: dict[str, int], names: tuple[str, ...]) -> list[dict[str, Any]]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return [
        {"id": tokens[name], "content": name, "special": True, **flags}
        for name in dict.fromkeys(names)
        if name in tokens
    ]


def _wordpiece_spec(data: bytes, lowercase: bool) -> dict[str, Any]:
    lines = data.decode("utf-8-sig").removesuffix("\n").split("\n")
    vocab = {line.rstrip("\r"): id for id, line in enumerate(lines)}
    if "[UNK]" not in vocab:
        raise ValueError("not a WordPiece vocabulary")
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    words = {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    return {
        "version": "1.0",
        "added_tokens": _added(vocab, BERT_SPECIALS),
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "max_input_chars_per_word": 100, "vocab": vocab, **words},
    }


def _byte_level_spec(vocab_json: bytes, merges_txt: bytes) -> dict[str, Any]:
    vocab = msgspec.json.decode(vocab_json, type=dict[str, int])
    lines = merges_txt.decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": _added(vocab, USUAL_NAMES["bos"] + USUAL_NAMES["eos"]),
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def load_vocabulary(source: str | Path, merges: Path | None = None) -> Vocabulary:
    """From a file, a folder or a hub id."""
    path = Path(source).expanduser()
    if not path.exists():
        path = _fetch(str(source))
    if path.is_dir():
        names = ("tokenizer.json", "*.model", "*vocab.json", "*vocab.txt")
        found = [file for name in names for file in sorted(path.glob(name))]
        if not found:
            raise UsageError(f"{source} holds no tokenizer. It needs {FORMS}.")
        path = found[0]
    data = path.read_bytes()
    if data.startswith(b"version https://git-lfs"):
        raise UsageError(f"{path} is a Git LFS pointer, not the tokenizer. Run `git lfs pull`.")
    # A SentencePiece model is a protobuf message that starts with a piece and its score.
    if data[:1] == b"\n" and b"\x15" in data[:64]:
        return Vocabulary(path, {"tokenizer.model": data})
    data = data.removeprefix(b"\xef\xbb\xbf")
    if not data.lstrip().startswith(b"{"):
        files = {"vocab.txt": data}
    elif re.search(rb'"model"\s*:\s*\{', data):
        files = {"tokenizer.json": data}
    else:
        stem = re.sub(r"(vocab)?\.json$", "", path.name)
        beside = (merges, path.with_name(f"{stem}merges.txt"), path.with_name("merges.txt"))
        merges = next((file for file in beside if file and file.exists()), None)
        if merges is None:
            raise UsageError(f"{path} has no merges.txt beside it. Give {FORMS}.")
        files = {"vocab.json": data, "merges.txt": merges.read_bytes()}
    added = path.with_name("added_tokens.json")
    if "tokenizer.json" not in files and added.exists() and b'"' in added.read_bytes():
        notice(f"{added} is not read. To use its tokens, save the tokenizer as tokenizer.json")
    beside_it = [path.with_name(name) for name in SETTINGS]
    return Vocabulary(path, files | {f.name: f.read_bytes() for f in beside_it if f.exists()})


def is_hub_id(source: str) -> bool:
    shaped = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?", source)
    return bool(shaped) and not re.search(r"\.(model|json|txt)(\.v\d+)?$", source)


def _fetch(source: str) -> Path:
    """Once only, so that a tokenizer never changes under a run."""
    if not is_hub_id(source):
        raise UsageError(f"the tokenizer {source} does not exist. Give a file, folder or hub id.")
    from huggingface_hub import constants, snapshot_download

    # A link of its own: the hub's cache cannot tell a file that is absent from one never asked for.
    fetched = Path(constants.HF_ASSETS_CACHE, "tokenmill", source.replace("/", "--"))
    if fetched.is_dir():
        return fetched.resolve()
    repo, _, revision = source.partition("@")
    try:
        folder = str(snapshot_download(repo, revision=revision or None, allow_patterns=HUB_FILES))
    except Exception as error:
        # The client raises many kinds of error, and their texts may quote signed URLs.
        raise UsageError(
            f"the tokenizer {source} is not a path here, and the hub did not give it "
            f"({type(error).__name__}). Check the name, the network and HF_TOKEN."
        ) from None
    with suppress(OSError):
        symlink(Path(folder).absolute(), fetched)
    return Path(folder)
