"""Turn ids back into text with a table of each token's bytes, in place of the slow decoders.

The text has the words that were tokenized. Its spacing around punctuation may differ.
"""

import re

import numpy as np

from tokenmill.curate.overlap.hashes import ranges
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.specs import steps_of
from tokenmill.tokenizer.vocabulary import Vocabulary

END = "\0"  # It follows each document. No token decodes to it.
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level BPE spells a printable byte as itself, and the others as the letters from U+0100 on.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
BYTE_OF = {chr(byte): byte for byte in PRINTABLE} | {
    chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*PRINTABLE}))
}


def joined(texts: list[str]) -> str:
    return "".join(text.replace(END, " ") + END for text in texts)


def _sentencepiece_bytes(vocabulary: Vocabulary) -> dict[int, bytes]:
    model = vocabulary.processor
    return {
        id: bytes.fromhex(piece[3:5]) if model.is_byte(id) else piece.replace("▁", " ").encode()
        for piece, id in vocabulary.ids().items()
        if not (model.is_control(id) or model.is_unknown(id))
    }


def _tokenizers_bytes(vocabulary: Vocabulary) -> dict[int, bytes]:
    spec = vocabulary.spec()
    model = spec["model"]
    steps = [*steps_of(spec.get("normalizer")), *steps_of(spec.get("pre_tokenizer"))]
    byte_level = any(step.get("type") == "ByteLevel" for step in steps)
    space = next((step["replacement"] for step in steps if "replacement" in step), "▁")
    prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    opens_words = bool(prefix) or model.get("type") == "WordLevel"

    def spell(token: str) -> bytes:
        if model.get("byte_fallback") and (byte := BYTE_PIECE.fullmatch(token)):
            return bytes.fromhex(byte[1])
        before = b" " if opens_words and not (prefix and token.startswith(prefix)) else b""
        after = b" " if suffix and token.endswith(suffix) else b""
        token = token.removeprefix(prefix or "").removesuffix(suffix or "")
        if byte_level and all(letter in BYTE_OF for letter in token):
            return before + bytes(map(BYTE_OF.__getitem__, token)) + after
        return before + token.replace(space, " ").encode() + after

    ids = vocabulary.ids()
    table = {id: spell(token) for token, id in ids.items()}
    for added in spec["added_tokens"]:
        # An added token is plain text, even in a byte-level vocabulary.
        before = " " if opens_words or added.get("lstrip") else ""
        text = before + added["content"] + (" " if added.get("rstrip") else "")
        table[added["id"]] = b" " if added.get("special") else text.encode()
    table.pop(ids.get(model.get("unk_token"), model.get("unk_id", -1)), None)
    return table


class Decoder:
    """Special and unknown tokens decode to a space."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        spell = _sentencepiece_bytes if vocabulary.is_sentencepiece else _tokenizers_bytes
        table = spell(vocabulary)
        # A folder's settings may add special tokens past the vocabulary. They all take this id.
        self.beyond = max(table, default=0) + 1
        pieces = [table.get(id, b" ").replace(b"\0", b" ") for id in range(self.beyond + 1)]
        pieces.append(END.encode())
        self.sizes = np.array(list(map(len, pieces)))
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.bytes = np.frombuffer(b"".join(pieces), np.uint8)

    def decode(self, tokens: Array, ends: Array) -> bytes:
        """The UTF-8 of `tokens`, with END before each of the places in `ends`."""
        ids = np.insert(np.minimum(tokens.astype(np.int64), self.beyond), ends, self.beyond + 1)
        return self.bytes.take(ranges(self.starts.take(ids), self.sizes.take(ids))).tobytes()
