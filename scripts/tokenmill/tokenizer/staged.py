"""The tokenizer's files as jobs and trainers get them. They must name the data's EOS."""

import json
from typing import Any

from tokenmill.tokenizer.vocabulary import SETTINGS, DataTokenizer, Vocabulary, token_name

CONFIG = "tokenizer_config.json"
CLASSES = {
    "tokenizer.json": "PreTrainedTokenizerFast",
    "tokenizer.model": "LlamaTokenizer",
    "vocab.json": "GPT2Tokenizer",
    "vocab.txt": "BertTokenizer",
}


def _as_config(settings: dict[str, Any]) -> bytes:
    """special_tokens_map.json gives tokens as objects, which transformers refuses in a config."""
    plain = dict(settings)
    for key, value in settings.items():
        if key.endswith("_token") and isinstance(value, dict):
            plain[key] = token_name(value)
        elif key == "additional_special_tokens" and isinstance(value, list):
            plain[key] = list(map(token_name, value))
    return json.dumps(plain, indent=1).encode()


def frozen_files(vocabulary: Vocabulary) -> dict[str, bytes]:
    """The copy that jobs read. Runs with another BOS or EOS share it."""
    files = dict(vocabulary.files)
    if vocabulary.main == "tokenizer.json" and "tokenizer_class" not in vocabulary.settings:
        # Without a model's config.json, transformers needs these to open the folder.
        ids = vocabulary.ids()
        names = {f"{role}_token": vocabulary.usual_name(role, ids) for role in ("bos", "eos")}
        settings = {"tokenizer_class": CLASSES[vocabulary.main], **names, **vocabulary.settings}
        files[CONFIG] = _as_config(settings)
    return files


def keeps_own_eos(tokenizer: DataTokenizer) -> bool:
    """Whether documents end as the frozen files say that they do, or else in no token at all."""
    vocabulary, eos = tokenizer.vocabulary, tokenizer.special.eos
    plain = Vocabulary(vocabulary.path, vocabulary.files)
    return eos is None or tokenizer.ids.get(plain.usual_name("eos", tokenizer.ids) or "") == eos


def staged_settings(tokenizer: DataTokenizer) -> dict[str, bytes]:
    """The files that a bundle has in place of the frozen ones, or besides them."""
    vocabulary = tokenizer.vocabulary
    main, own = vocabulary.main, vocabulary.settings
    # Megatron asks transformers for a slow class, and those cannot open a tokenizer.json.
    generic: dict[str, Any] = {"tokenizer_class": CLASSES[main]} if main == "tokenizer.json" else {}
    splitter = vocabulary.spec().get("pre_tokenizer") or {} if generic else {}
    if splitter.get("type") == "ByteLevel" and splitter.get("add_prefix_space"):
        generic["add_prefix_space"] = True  # transformers 4 would turn it off.
    opens = all(own.get(key, value) == value for key, value in generic.items())
    if opens and keeps_own_eos(tokenizer) and not main.startswith("vocab."):
        return {}
    roles = {"bos_token": tokenizer.special.bos, "eos_token": tokenizer.special.eos}
    names = {role: tokenizer.name_of(id) for role, id in roles.items() if id is not None}
    settings = {"tokenizer_class": CLASSES[main], **own, **generic, **names}
    if main == "vocab.txt":
        settings["do_lower_case"] = vocabulary.lowercase
    if vocabulary.is_sentencepiece:
        settings["legacy"] = True
    if vocabulary.extra:
        added = {
            str(id): {"content": name, "special": True} for name, id in vocabulary.extra.items()
        }
        settings["added_tokens_decoder"] = added | own.get("added_tokens_decoder", {})
    files = {CONFIG: _as_config(settings)}
    if (other := SETTINGS[1]) in vocabulary.files:
        files[other] = json.dumps(json.loads(vocabulary.files[other]) | names, indent=1).encode()
    return files
