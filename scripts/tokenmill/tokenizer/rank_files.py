"""Read tiktoken's rank files and Mistral's tekken.json, as the tokenizer.json that equals them.

Both list byte strings by rank. tiktoken joins the two neighbours whose joined string ranks lowest,
so every way to cut a token into two others is a merge, at that token's rank.
"""

import re
from base64 import b64decode
from pathlib import Path
from typing import NamedTuple

import msgspec

from tokenmill.base.errors import UsageError, suggest
from tokenmill.tokenizer.specs import BYTE_LEVEL, Spec, special_tokens, split_then_bytes
from tokenmill.tokenizer.vocabulary import Vocabulary

_CONTRACTION, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n]*|{_SPACES}"
QWEN = LLAMA3.replace("{1,3}", "")
CL100K = LLAMA3.replace(_SPACES, r"\s+\z|\s*[\r\n]|\s+(?!\S)|\s+")
O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SYMBOLS}[\r\n/]*|{_SPACES}"
)


class Scheme(NamedTuple):
    """What a rank file leaves out. Its makers keep this in their code."""

    pattern: str
    ranks: int | None  # How many ranks the makers' own file has.
    special: dict[str, int]  # Each special token's id, less the number of ranks.
    composes: bool = False  # Whether text is put into Unicode's form NFC first.


def _numbered(names: list[str], filler: str, first: int, total: int) -> dict[str, int]:
    fillers = (filler.format(first + n) for n in range(total - len(names)))
    return {name: place for place, name in enumerate([*names, *fillers])}


_LLAMA3_NAMES = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
    )
]
_QWEN_NAMES = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_AFTER_A_GAP = {"<|unused|>": 0, "<|endoftext|>": 1}  # fastokens needs a name for every id.
SCHEMES = {
    "gpt2": Scheme(GPT2, 50256, {"<|endoftext|>": 0}),
    "cl100k": Scheme(CL100K, 100256, _AFTER_A_GAP),
    "o200k": Scheme(O200K, 199998, _AFTER_A_GAP),
    "llama3": Scheme(
        LLAMA3, 128000, _numbered(_LLAMA3_NAMES, "<|reserved_special_token_{}|>", 3, 256)
    ),
    "qwen": Scheme(QWEN, 151643, _numbered(_QWEN_NAMES, "<|extra_{}|>", 0, 208), composes=True),
}
ALIASES = {"r50k": "gpt2", "llama-3": "llama3", "qwen2": "qwen"}


def reads_alike(pattern: str) -> bool:
    """Whether the regex engines agree on it. They read {1,3}+, ^ and $ in different ways."""
    bare = re.sub(r"\[\^?(?:\\.|[^\]\\])*\]|\\[pP]\{[^}]*\}|\\.", "x", pattern)
    return not re.search(r"\}\+|[$^]", bare)


def is_rank_file(data: bytes) -> bool:
    return re.match(rb"([A-Za-z0-9+/]+=* \d+\r?\n){2}", data[:200]) is not None


def _scheme(path: Path, pattern: str | None, ranks: int) -> Scheme:
    if pattern is None:
        likely = [name for name, scheme in SCHEMES.items() if scheme.ranks == ranks]
        raise UsageError(
            f"{path} is a tiktoken rank file, which does not say how text is split. Set "
            f"`tokenizer.pattern` (--pattern) to {' or '.join(likely or SCHEMES)}, or to a regex."
        )
    name = pattern.lower().removesuffix("_base")
    if scheme := SCHEMES.get(ALIASES.get(name, name)):
        return scheme
    if re.fullmatch(r"[\w .-]*", pattern):
        raise UsageError(f"the pattern {pattern!r} is unknown. {suggest(name, SCHEMES)}")
    if not reads_alike(pattern):
        raise UsageError(
            "the pattern has ^, $ or a count such as {1,3}+, which the tokenizers library reads "
            rf"otherwise than tiktoken. Write \A, \z or {{1,3}}, or name one of "
            f"{', '.join(SCHEMES)}."
        )
    return Scheme(pattern, None, {"<|endoftext|>": 0})


def _byte_letters() -> dict[int, str]:
    """Byte-level BPE spells each byte as a visible character. Most bytes stand for themselves."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    return {byte: chr(256 + place) for place, byte in enumerate(hidden)}


def _as_vocabulary(
    path: Path, ids: dict[bytes, int], special: dict[str, int], scheme: Scheme
) -> Vocabulary:
    if any(bytes([byte]) not in ids for byte in range(256)) or len(set(ids.values())) < len(ids):
        raise ValueError("a byte is missing, or a rank repeats")
    letters = _byte_letters()
    vocab = {
        t.decode("latin-1").translate(letters): ids[t] for t in sorted(ids, key=ids.__getitem__)
    }
    merges = [
        (token[:at], token[at:])
        for token in vocab
        for at in range(1, len(token))
        if token[:at] in vocab and token[at:] in vocab
    ]
    spec: Spec = {
        "version": "1.0",
        "added_tokens": special_tokens(special, tuple(special)),
        "normalizer": {"type": "NFC"} if scheme.composes else None,
        "pre_tokenizer": BYTE_LEVEL if scheme.pattern == GPT2 else split_then_bytes(scheme.pattern),
        "decoder": BYTE_LEVEL,
        # The library numbers added tokens by itself, unless the model's vocabulary has them too.
        "model": {"type": "BPE", "ignore_merges": True, "vocab": vocab | special, "merges": merges},
    }
    return Vocabulary(path, {"tokenizer.json": msgspec.json.encode(spec)})


def from_rank_file(path: Path, data: bytes, pattern: str | None) -> Vocabulary:
    pairs = map(bytes.split, filter(None, data.splitlines()))
    # Whisper's last token is empty. No text gives it, but it has an id.
    ids = {b"" if t == b"=" else b64decode(t, validate=True): int(rank) for t, rank in pairs}
    scheme = _scheme(path, pattern, len(ids))
    # A gap in the ranks, as in p50k, was left for the one special token.
    first = next(id for id, rank in enumerate([*sorted(ids.values()), None]) if id != rank)
    special = {name: first + place for name, place in scheme.special.items()}
    if not set(special.values()).isdisjoint(ids.values()):
        raise ValueError("ranks are missing")
    if b"" in ids:
        special = {"<|empty|>": ids.pop(b"")} | special
    return _as_vocabulary(path, ids, special, scheme)


def from_tekken(path: Path, data: bytes) -> Vocabulary:
    """Read Mistral's format. Its special tokens come first, and only some ranks are in use."""
    content = msgspec.json.decode(data)
    config = content["config"]
    reserved, size = config["default_num_special_tokens"], config["default_vocab_size"]
    listed = content.get("special_tokens")
    names = [token["token_str"] for token in listed] if listed else ["<unk>", "<s>", "</s>"]
    special = _numbered(names, "<SPECIAL_{}>", len(names), reserved)
    used = content["vocab"][: size - reserved]
    ids = {b64decode(entry["token_bytes"]): reserved + entry["rank"] for entry in used}
    return _as_vocabulary(path, ids, special, _scheme(path, config["pattern"], len(ids)))
