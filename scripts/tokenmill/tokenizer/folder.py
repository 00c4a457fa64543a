"""Apply the settings in a tokenizer's folder as transformers' AutoTokenizer does, or refuse them.

The settings are in tokenizer_config.json, special_tokens_map.json, added_tokens.json and
config.json. If they change the ids of any text, the result is a new tokenizer.json that needs none
of them. If not, the files stay as they are, and so does the digest that names the shards.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.base.errors import UsageError
from tokenmill.tokenizer.exactness import sentencepiece_obstacle, sentencepiece_spec
from tokenmill.tokenizer.rank_files import QWEN
from tokenmill.tokenizer.specs import (
    MARK_SPACES,
    MATCHING,
    PREPEND,
    Spec,
    split_then_bytes,
    steps_of,
)
from tokenmill.tokenizer.vocabulary import Vocabulary, parse_settings, token_name

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# transformers' tokenizer classes, in lower case and without "Tokenizer", and the models' types.
GENERIC = {"", "pretrained", "tokenizersbackend"}
LLAMA = {"llama", "mistral", "mixtral"}
BERT = {"bert", "distilbert", "electra", "mpnet", "mobilebert", "squeezebert", "convbert", "funnel"}
GPT2 = {"gpt2", "gptneo", "gptj", "gptneox", "opt", "roberta", "bart", "longformer", "codegen"}
QWEN2 = {"qwen2", "qwen3", "qwen2moe", "qwen3moe"}
# The classes that are known for each of the forms that transformers has to convert.
CONVERTED = {
    "tokenizer.model": LLAMA | {"codellama"},
    "vocab.json": GPT2 | QWEN2,
    "vocab.txt": BERT,
}
MORE_SPECIAL = "additional_special_tokens"
METASPACE = {"type": "Metaspace", "replacement": "▁"}
UNMARK_SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}


@dataclass
class Settings:
    folder: Path
    config: dict[str, Any]
    named_class: str  # As the files spell it, or "" if they do not.
    added: list[Spec]
    changed_by: list[str] = field(default_factory=list)

    @property
    def family(self) -> str:
        name = self.named_class.lower()
        return name.removesuffix("fast").removesuffix("tokenizer").replace("_", "")

    def refuse(self, setting: str, cause: str, file: str) -> UsageError:
        return UsageError(
            f"{self.folder}: tokenmill cannot apply {setting} as transformers does, since {cause}. "
            f"Name the file {file} to use it without that setting, or save the tokenizer as "
            "tokenizer.json with transformers' save_pretrained."
        )

    def set(self, spec: Spec, key: str, value: Any, setting: str) -> None:
        if steps_of(spec.get(key)) != steps_of(value):
            spec[key] = value
            if setting not in self.changed_by:
                self.changed_by.append(setting)


def _read_settings(folder: Path) -> Settings:
    def read(name: str) -> dict[str, Any]:
        path = folder / name
        return parse_settings(path, path.read_bytes()) if path.is_file() else {}

    config = read("tokenizer_config.json")
    if (listed := config.get("added_tokens_decoder")) is None:
        # Older releases of transformers wrote these two files, and newer ones then ignore them.
        names = read("special_tokens_map.json")
        more = [*(config.get(MORE_SPECIAL) or []), *(names.get(MORE_SPECIAL) or [])]
        config |= names | {MORE_SPECIAL: more}
        listed = {id: {"content": name} for name, id in read("added_tokens.json").items()}
    named = [config.get(f"{role}_token") for role in ROLES]
    special = set(map(token_name, [*named, *(config.get(MORE_SPECIAL) or [])]))
    added = []
    for id, token in sorted(listed.items(), key=lambda pair: int(pair[0])):
        is_special = bool(token.get("special") or token["content"] in special)
        flags = dict.fromkeys(MATCHING, False) | {"normalized": not is_special}
        flags |= {name: token[name] for name in MATCHING if name in token}
        added.append({"id": int(id), "content": token["content"], "special": is_special, **flags})
    named_class = config.get("tokenizer_class")
    if not named_class:
        model = read("config.json")
        named_class = model.get("tokenizer_class") or model.get("model_type")
    return Settings(folder, config, str(named_class or ""), added)


def _llama(spec: Spec, settings: Settings) -> None:
    """How spaces are marked follows from two settings, whatever the files themselves say."""
    config = settings.config
    prefix, legacy = config.get("add_prefix_space", True), config.get("legacy") is not False
    normalizer = splitter = None
    if legacy:
        steps = [PREPEND, MARK_SPACES] if prefix else [MARK_SPACES]
        normalizer = {"type": "Sequence", "normalizers": steps}
    else:
        splitter = METASPACE | {"prepend_scheme": "first" if prefix else "never", "split": False}
    setting = "add_prefix_space" if legacy or not prefix else "legacy"
    settings.set(spec, "normalizer", normalizer, setting)
    settings.set(spec, "pre_tokenizer", splitter, setting)


def _splitting(spec: Spec, settings: Settings, main: str) -> None:
    config, family = settings.config, settings.family
    # transformers 4 turns the prefix space off unless it is stated. Release 5's own class does not.
    keeps_own = not settings.named_class or family == "tokenizersbackend"
    prefix = config.get("add_prefix_space", None if keeps_own else False)
    converts_again = config.get("add_prefix_space") is not None or config.get("from_slow")
    if family in LLAMA and converts_again and any(settings.folder.glob("*.model")):
        _llama(spec, settings)  # Either setting makes transformers convert the .model again.
    if family in QWEN2 and main == "vocab.json":
        settings.set(spec, "normalizer", {"type": "NFC"}, "tokenizer_class")
        settings.set(spec, "pre_tokenizer", split_then_bytes(QWEN), "tokenizer_class")
    splitter = spec.get("pre_tokenizer") or {}
    if splitter.get("type") == "ByteLevel" and prefix is not None:
        changed = splitter | {"add_prefix_space": bool(prefix)}
        settings.set(spec, "pre_tokenizer", changed, "add_prefix_space")
    elif config.get("add_prefix_space") is not None and family in ("t5", "bloom", "qwen2"):
        has = any(
            s.get("add_prefix_space") or s.get("prepend_scheme") in ("always", "first")
            for s in steps_of(splitter)
        )
        if has != bool(prefix) and (family != "qwen2" or main == "vocab.json"):
            raise settings.refuse("add_prefix_space", f"{main} says otherwise", main)


def _letter_case(spec: Spec, settings: Settings, main: str) -> None:
    config, normalizer = settings.config, spec.get("normalizer") or {}
    if normalizer.get("type") != "BertNormalizer":
        return
    if main == "vocab.txt" and (unknown := token_name(config.get("unk_token"))):
        settings.set(spec, "model", spec["model"] | {"unk_token": unknown}, "unk_token")
    is_bert = settings.family in BERT or (main == "vocab.txt" and not settings.named_class)
    if is_bert or settings.family not in GENERIC:
        # Without a class, the vocabulary itself has shown whether it is cased.
        lower = bool(settings.named_class) or normalizer["lowercase"]
        for key, setting, usual in (
            ("lowercase", "do_lower_case", lower),
            ("strip_accents", "strip_accents", None),
            ("handle_chinese_chars", "tokenize_chinese_chars", True),
        ):
            # The many classes that derive from BERT's apply these too, with their own defaults.
            value = config.get(setting, usual if is_bert else normalizer[key])
            settings.set(spec, "normalizer", spec["normalizer"] | {key: value}, setting)


def _added_tokens(vocabulary: Vocabulary, settings: Settings, own: list[Spec]) -> list[Spec]:
    """The tokens that the settings add or alter, with the ids that transformers gives them."""
    named = [token_name(settings.config.get(f"{role}_token")) for role in ROLES]
    if not (settings.added or any(named)):
        return []
    ids, present = vocabulary.ids(), {token["content"]: token for token in own}
    following, new = max(ids.values()) + 1, []
    for token in settings.added:
        name, before = token["content"], present.get(token["content"])
        if before and (
            "added_tokens_decoder" not in settings.config
            or token["special"]
            or all(before.get(key) == token[key] for key in (*MATCHING, "special"))
        ):
            continue
        if name not in ids:
            ids[name], following = following, following + 1
        new.append(token | {"id": ids[name]})
    # A special token that the settings only name is appended to the vocabulary.
    absent = [name for name in dict.fromkeys(named) if name and name not in ids]
    for id, name in enumerate(absent if settings.named_class else [], following):
        new.append({"id": id, "content": name, "special": True} | dict.fromkeys(MATCHING, False))
    return new


def _from_sentencepiece(vocabulary: Vocabulary, settings: Settings, in_text: bool) -> Spec | None:
    """The model as transformers converts it, or None if sentencepiece itself is to be used."""
    config, name = settings.config, vocabulary.path.name
    marks_otherwise = config.get("legacy") is False or not config.get("add_prefix_space", True)
    # transformers puts a space first, even if the model itself does not.
    gains_prefix = settings.family in LLAMA and vocabulary.processor.normalize("a") == "a"
    if not (in_text or marks_otherwise or gains_prefix):
        return None
    if (spec := sentencepiece_spec(vocabulary)) is None:
        setting = "added_tokens" if in_text else "legacy or add_prefix_space"
        raise settings.refuse(setting, "the model is not BPE with byte fallback", name)
    _llama(spec, settings)
    decoders = [UNMARK_SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
    return spec | {"decoder": {"type": "Sequence", "decoders": decoders}}


def apply_settings(vocabulary: Vocabulary) -> Vocabulary:
    settings, main = _read_settings(vocabulary.path.parent), vocabulary.main
    config, name = settings.config, vocabulary.path.name
    if main in CONVERTED and settings.family not in GENERIC | CONVERTED[main]:
        setting = f"the tokenizer_class {settings.named_class}"
        raise settings.refuse(setting, f"that class converts {name} in its own way", name)
    stated = {r: found for r in ("bos", "eos") if (found := token_name(config.get(f"{r}_token")))}
    spec = None if vocabulary.is_sentencepiece else vocabulary.spec()
    new = _added_tokens(vocabulary, settings, spec["added_tokens"] if spec else [])
    in_text = any(not token["special"] for token in new)
    notices = []
    if spec:
        _splitting(spec, settings, main)
        _letter_case(spec, settings, main)
    else:
        spec = _from_sentencepiece(vocabulary, settings, in_text)
        if not spec and settings.named_class and (obstacle := sentencepiece_obstacle(vocabulary)):
            notices.append(
                f"{vocabulary.path} {obstacle}. Its ids are sentencepiece's, as with "
                "`use_fast=False`; transformers' fast tokenizer gives others for some texts"
            )
    if in_text:
        settings.changed_by.append("added_tokens")
    if spec is None or not settings.changed_by:
        extra = {token["content"]: token["id"] for token in new}
        return replace(vocabulary, extra=extra, stated=stated, notices=notices)
    tokens = {token["content"]: token for token in (*spec["added_tokens"], *new)}
    spec["added_tokens"] = sorted(tokens.values(), key=lambda token: token["id"])
    ids = vocabulary.ids()
    usual = {role: found for role in ("bos", "eos") if (found := vocabulary.usual_name(role, ids))}
    files = {"tokenizer.json": msgspec.json.encode(spec)}
    return Vocabulary(
        vocabulary.path, files, {}, usual | stated, [], settings.changed_by, vocabulary.digest
    )
