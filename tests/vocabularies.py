"""Small random tokenizers of every form, written without any of tokenmill's code."""

import json
import random
import struct
from base64 import b64encode

from tokenizers.pre_tokenizers import ByteLevel

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
LETTERS = sorted(ByteLevel.alphabet())
BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, value):
    """One field of a protobuf message."""
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def sentencepiece_model(pieces, prefix=True, trims=False):
    """BPE with byte fallback. `pieces` holds the text, score and type of each further piece."""
    fixed = [
        ("<unk>", UNKNOWN),
        ("<s>", CONTROL),
        ("</s>", CONTROL),
        *((b, BYTE) for b in BYTE_PIECES),
    ]
    rows = [*((text, 0, kind) for text, kind in fixed), *pieces]
    listed = b"".join(
        _field(1, _field(1, text.encode()) + _field(2, float(score)) + _field(3, kind))
        for text, score, kind in rows
    )
    normalizer = _field(1, b"identity") + _field(2, b"") + _field(3, prefix) + _field(4, trims)
    return listed + _field(2, _field(3, 2) + _field(35, 1)) + _field(3, normalizer)


def random_merges(draw, space, inner_spaces=True):
    tokens, merges = ["a", "b", "c", "1", space], []
    for _ in range(draw.randint(5, 30)):
        left, right = draw.choice(tokens), draw.choice(tokens)
        if (
            len(left + right) < 6
            and [left, right] not in merges
            and (inner_spaces or space not in right)
        ):
            merges.append([left, right])
            tokens += [left + right] * (left + right not in tokens)
    return tokens, merges


def random_texts(draw, count=80):
    parts = [*"aabbc  1xA\n▁²", "e\u0301", "   ", " " * 13, "<s>", "'s"]
    mixed = ["".join(draw.choices(parts, k=draw.choice([3, 8, 20, 90]))) for _ in range(count)]
    return mixed + ["".join(draw.choices("abc", k=draw.choice([3, 14, 300]))) for _ in range(20)]


def write_gpt2_files(folder, seed=0):
    """vocab.json and merges.txt. <|endoftext|> has the last id, which is returned."""
    tokens, merges = random_merges(random.Random(seed), "Ġ")
    names = [*dict.fromkeys([*LETTERS, *tokens]), "<|endoftext|>"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({name: id for id, name in enumerate(names)}))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    return len(names) - 1


def random_ranks(draw):
    """Byte strings in the order of their ranks."""
    tokens = [*random_merges(draw, " ")[0], "11", "111", "1111", " \n", "\n\n", "  ", "'s", "aA"]
    return list(dict.fromkeys([*(bytes([b]) for b in range(256)), *map(str.encode, tokens)]))


def rank_file(ranks):
    return b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(ranks))
