"""Build the content of a tokenizer.json, which is called a spec here, from the older file forms."""

from typing import Any

import msgspec

Spec = dict[str, Any]
USUAL_NAMES = {
    "bos": ("<s>", "<|begin_of_text|>", "<bos>", "<|startoftext|>", "[CLS]", "<|endoftext|>"),
    "eos": ("</s>", "<|end_of_text|>", "<eos>", "<|endoftext|>", "[SEP]"),
}
BERT_SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
MATCHING = ("single_word", "lstrip", "rstrip", "normalized")  # How an added token is found in text.
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
# The normalizers with which SentencePiece's models mark the start of a text, and its spaces.
PREPEND = {"type": "Prepend", "prepend": "▁"}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def _decoded(data: Any, but: tuple[str, ...]) -> Spec:
    fields = msgspec.json.decode(data, type=dict[str, msgspec.Raw])
    return {key: raw if key in but else msgspec.json.decode(raw) for key, raw in fields.items()}


def json_spec(data: bytes) -> Spec:
    spec = _decoded(data, but=("model",))
    # Parsing these takes as long as tokenizing megabytes, and few callers look inside.
    spec["model"] = _decoded(spec["model"], but=("vocab", "merges"))
    return spec


def vocab_of(spec: Spec) -> Any:
    """A mapping of tokens to ids, or for a unigram model a list of (token, score)."""
    if isinstance(vocab := spec["model"]["vocab"], msgspec.Raw):
        spec["model"]["vocab"] = msgspec.json.decode(vocab)
    return spec["model"]["vocab"]


def steps_of(component: Spec | None) -> list[Spec]:
    """A normalizer or pre-tokenizer as a flat list, whether or not it is a Sequence."""
    if component and component.get("type") == "Sequence":
        members = component.get("normalizers") or component.get("pretokenizers") or []
        return [step for member in members for step in steps_of(member)]
    return [component] if component else []


def split_then_bytes(pattern: str) -> Spec:
    """The pre-tokenizer of byte-level BPE with a split pattern of its own."""
    regex = {"Regex": pattern}
    split = {"type": "Split", "pattern": regex, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split, BYTE_LEVEL | {"use_regex": False}]}


def special_tokens(tokens: dict[str, int], names: tuple[str, ...]) -> list[Spec]:
    flags = dict.fromkeys(MATCHING, False)
    return [
        {"id": tokens[name], "content": name, "special": True, **flags}
        for name in dict.fromkeys(names)
        if name in tokens
    ]


def wordpiece_spec(data: bytes, lowercase: bool) -> Spec:
    lines = data.decode("utf-8-sig").removesuffix("\n").split("\n")
    vocab = {line.rstrip("\r"): id for id, line in enumerate(lines)}
    if "[UNK]" not in vocab:
        raise ValueError("not a WordPiece vocabulary")
    cleaning = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None}
    words = {"unk_token": "[UNK]", "continuing_subword_prefix": "##"}
    return {
        "version": "1.0",
        "added_tokens": special_tokens(vocab, BERT_SPECIALS),
        "normalizer": {"type": "BertNormalizer", "lowercase": lowercase, **cleaning},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {"type": "WordPiece", "max_input_chars_per_word": 100, "vocab": vocab, **words},
    }


def byte_level_spec(vocab_json: bytes, merges_txt: bytes) -> Spec:
    vocab = msgspec.json.decode(vocab_json, type=dict[str, int])
    lines = merges_txt.decode("utf-8-sig").replace("\r\n", "\n").split("\n")
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    return {
        "version": "1.0",
        "added_tokens": special_tokens(vocab, USUAL_NAMES["bos"] + USUAL_NAMES["eos"]),
        "normalizer": None,
        "pre_tokenizer": dict(BYTE_LEVEL),
        "decoder": dict(BYTE_LEVEL),
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }
