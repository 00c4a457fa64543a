"""The `tokenizer` part of a megatron-core description, which is hashed with the rest."""

import json
from pathlib import Path
from typing import Any

from tokenmill.base.errors import UsageError, suggest
from tokenmill.trainers.megatron.command.flags import KEEP_WHITESPACE, Trainer

SENTENCEPIECE = ("SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer")
BERT = ("BertWordPieceLowerCase", "BertWordPieceCase")
BY_VOCAB_FILE = (*BERT, "GPT2BPETokenizer")
FIRST_RELEASE = {"HuggingFaceTokenizer": 8, "TikTokenizer": 8, "NullTokenizer": 7}
T5_SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
PASTE = "paste the trainer's tokenizer object (`tokenizer_object`, --tokenizer-object)"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
TIKTOKEN_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}"
    rf"| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",
}
# From 0.15: each type's options in order, and the release that added each. HF is shorthand.
HF = {"use_fast": 16, "trust_remote_code": 16, "include_special_tokens": 16, "use_gigatoken": 20}
FILES = {"vocab_file": 15, "merges_file": 15}
PIECES = {"chat_template": 18, "ignore_extra_whitespaces": 18, "legacy": 16, "special_tokens": 16}
OPTIONS = {
    "HuggingFaceTokenizer": {"chat_template": 18, **FILES, "additional_special_tokens": 16, **HF},
    "GPT2BPETokenizer": {"additional_special_tokens": 16, **FILES, **HF},
    "BertWordPieceLowerCase": {"additional_special_tokens": 16, **FILES, **HF},
    "BertWordPieceCase": {"additional_special_tokens": 15, **FILES, **HF},
    "TikTokenizer": {"chat_template": 18}
    | dict.fromkeys(("pattern", "vocab_size", "num_special_tokens", "special_tokens"), 15),
    "NullTokenizer": {"vocab_size": 15, "eod_id": 18, "pad_id": 18},
    **dict.fromkeys(SENTENCEPIECE, PIECES),
}


def read_pasted(description: object, tokenizer_object: object) -> str | None:
    """Each is a mapping, JSON text or a file's path. The result suits `Trainer.pasted`."""

    def load(value: object, what: str, key: str) -> dict[str, Any]:
        try:
            if isinstance(value, str):
                value = json.loads(value if "{" in value else Path(value).read_text())
        except (ValueError, OSError, RecursionError) as error:
            raise UsageError(
                f"the pasted {what} cannot be read ({error}). Paste it whole."
            ) from None
        if isinstance(value, dict) and isinstance(parts := value.get("datasets"), list) and parts:
            value = parts[0]  # A blend's description holds those of its parts.
        if not isinstance(value, dict):
            raise UsageError(f"the pasted {what} is not a JSON object. Paste it whole.")
        if key not in value:
            raise UsageError(f"the pasted {what} has no {key!r}. Paste it whole.")
        return dict(value)

    pasted = {} if description is None else load(description, "description", "tokenizer")
    if not isinstance(name := pasted.get("class", "absent"), str) or not name.isidentifier():
        raise UsageError(f"the pasted description's class {name!r} is not a name. Paste it whole.")
    if tokenizer_object is not None:
        found = load(tokenizer_object, "tokenizer object", "class")
        pasted["tokenizer"] = found.get("tokenizer", found)
    return json.dumps(pasted) if pasted else None


def tokenizer_object(trainer: Trainer) -> Any:
    if trainer.pasted:
        return json.loads(trainer.pasted)["tokenizer"]
    for name in "--tokenizer-metadata", "--use-checkpoint-args":
        if trainer.has(name):
            raise UsageError(f"{name} can change the cache's name in ways not known here: {PASTE}.")
    kind = trainer.tokenizer_type
    if kind is None:
        raise UsageError(
            "the trainer's flags lack --tokenizer-type, which names the cache. Add it."
        )
    if kind not in OPTIONS or trainer.minor < FIRST_RELEASE.get(kind, 0):
        raise UsageError(
            f"--tokenizer-type {kind} is not known in megatron-core 0.{trainer.minor}. "
            f"{suggest(kind, set(OPTIONS) - {kind})} For another, {PASTE}."
        )
    needed = "--vocab-size" if kind == "NullTokenizer" else "--tokenizer-model"
    if kind not in BY_VOCAB_FILE and not trainer.has(needed):
        raise UsageError(f"--tokenizer-type {kind} needs {needed}. Add it.")
    is_modern = trainer.release.has_one_tokenizer_class and not trainer.has("--legacy-tokenizer")
    name, path, options = _modern(trainer, kind) if is_modern else _legacy(trainer, kind)
    return {"class": name, "tokenizer_path": path} | {key: str(options[key]) for key in options}


def _legacy(trainer: Trainer, kind: str) -> tuple[str, object, dict[str, object]]:
    model, vocab = trainer.text("--tokenizer-model"), trainer.text("--vocab-file")
    extra_ids = trainer.integer("--vocab-extra-ids", 0, 0)
    if kind == "GPT2BPETokenizer":
        return f"_{kind}", [vocab, trainer.text("--merge-file")], {}
    if kind in SENTENCEPIECE:
        extra_ids = extra_ids if kind == SENTENCEPIECE[0] else 0
        return f"_{kind}", [model], {"vocab_extra_ids": extra_ids}
    if kind in BERT:
        options: dict[str, object] = {"lower_case": kind == BERT[0], "vocab_extra_ids": extra_ids}
        return "_BertWordPieceTokenizer", [vocab], options
    if kind == "NullTokenizer":
        return f"_{kind}", [None], {"vocab_size": trainer.integer("--vocab-size")}
    if kind == "HuggingFaceTokenizer":
        return f"_{kind}", [model], {}
    if (pattern := trainer.text("--tiktoken-pattern")) not in TIKTOKEN_PATTERNS:
        raise UsageError("TikTokenizer needs --tiktoken-pattern v1 or v2. Add it.")
    options = {
        "pattern": TIKTOKEN_PATTERNS[pattern],
        "vocab_size": trainer.text("--vocab-size"),
        "num_special_tokens": trainer.integer("--tiktoken-num-special-tokens", 1000, 0),
        "special_tokens": trainer.flags.get("--tiktoken-special-tokens"),
    }
    return "CustomTikTokenizer", [model], options


def _modern(trainer: Trainer, kind: str) -> tuple[str, object, dict[str, object]]:
    def switch(option: str) -> bool:
        if trainer.release.hf_switches_on:
            return not trainer.has(f"--tokenizer-hf-no-{option}")
        return trainer.has(f"--tokenizer-hf-{option}")

    special = trainer.flags.get("--tokenizer-special-tokens")
    if trainer.minor == 17:  # Its parser copies the older flag into the newer, for every type.
        special = special or trainer.flags.get("--tiktoken-special-tokens")
    values: dict[str, object] = {
        "chat_template": trainer.text("--chat-template"),
        "vocab_file": trainer.text("--vocab-file"),
        "merges_file": trainer.text("--merge-file"),
        "additional_special_tokens": T5_SENTINELS if kind == BERT[1] else special or [],
        "use_fast": switch("use-fast"),
        "trust_remote_code": trainer.has("--trust-remote-code"),
        "include_special_tokens": switch("include-special-tokens"),
        "use_gigatoken": trainer.has("--use-gigatoken"),
        "ignore_extra_whitespaces": not any(map(trainer.has, KEEP_WHITESPACE)),
        "legacy": trainer.has("--tokenizer-sentencepiece-legacy"),
        "special_tokens": special or trainer.flags.get("--tiktoken-special-tokens"),
        "num_special_tokens": trainer.integer("--tiktoken-num-special-tokens", 1000, 0),
        "pad_id": trainer.integer("--null-tokenizer-pad-id", -1, -1),
    }
    if_set = {
        "pattern": "--tiktoken-pattern",
        "vocab_size": "--vocab-size",
        "eod_id": "--null-tokenizer-eod-id",
    }
    values |= {key: trainer.text(flag) for key, flag in if_set.items() if trainer.has(flag)}
    known = [key for key, since in OPTIONS[kind].items() if since <= trainer.minor]
    path = kind if kind in BY_VOCAB_FILE else trainer.text("--tokenizer-model")
    options = {key: values[key] for key in known if key in values}
    return trainer.release.tokenizer_class, None if kind == "NullTokenizer" else path, options
