"""Whichever engine a random small tokenizer is given to, its ids are the reference's."""

import json
import random
from collections import Counter
from pathlib import Path

import sentencepiece
import tokenizers

from support import SAMPLES, needs_samples
from tokenmill.tokenizer.engines import fastest_engine
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.rank_files import LLAMA3
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import Vocabulary
from vocabularies import (
    BYTE_PIECES,
    LETTERS,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    random_merges,
    random_texts,
    sentencepiece_model,
)


def engine_of(vocabulary):
    return fastest_engine(vocabulary, lambda: load_reference(vocabulary))


def random_sentencepiece(draw):
    def has(_feature, share=0.15):
        return draw.random() < share

    tokens, _ = random_merges(draw, "▁", inner_spaces=has("spaces inside pieces", 0.3))
    if has("a character that is no piece"):
        tokens.remove("c")
    pieces = {
        text: [-rank, NORMAL] for rank, text in enumerate(sorted(tokens, key=lambda t: len(t) == 1))
    }
    merged = [text for text in tokens if len(text) > 1]
    for text in draw.sample(merged, len(merged) // 2) if has("ties") else ():
        pieces[text][0] = 0
    if has("Llama's runs of spaces", 0.4):
        pieces |= {"▁" * size: [-1e9, NORMAL] for size in draw.sample(range(2, 9), 5)}
    for kind in UNUSED, USER_DEFINED:
        if merged and has("pieces of this kind", 0.1):
            pieces[draw.choice(merged)][1] = kind
    rows = [(text, *rest) for text, rest in pieces.items()]
    return sentencepiece_model(rows, not has("no prefix", 0.3), has("trimming", 0.1))


def test_random_sentencepiece_models():
    used = Counter()
    for seed in range(150):
        model = random_sentencepiece(draw := random.Random(seed))
        engine = engine_of(Vocabulary(Path("m"), {"tokenizer.model": model}))
        used[engine and engine.name] += 1
        if engine:
            texts = random_texts(draw)
            wanted = sentencepiece.SentencePieceProcessor(model_proto=model).encode(texts)
            assert [ids.tolist() for ids in engine.encode(texts)] == wanted, seed
    assert used["gigatoken"] > 30 and used[None] > 30


def byte_level(**changed):
    usual = {"add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {"type": "ByteLevel"} | usual | changed


def split_then(last, **changed):
    split = {"type": "Split", "pattern": {"Regex": LLAMA3}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [split | changed, last]}


MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREFIXED = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]}
BYTE_LEVEL_STEPS = [
    *((normalizer, byte_level()) for normalizer in (None, {"type": "NFC"}, {"type": "Lowercase"})),
    (None, byte_level(add_prefix_space=True)),
    (None, byte_level(use_regex=False)),
    (None, split_then(byte_level())),
    (None, split_then(byte_level(use_regex=False))),
    (None, split_then(byte_level(use_regex=False, add_prefix_space=True))),
    (None, split_then(byte_level(use_regex=False), behavior="Removed", invert=True)),
]
BYTE_FALLBACK_STEPS = [
    (PREFIXED, None),
    (MARK_SPACES, None),
    *(
        (None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split})
        for scheme in ("first", "always", "never")
        for split in (False, True)
    ),
]


def random_tokenizer_json(draw):
    falls_back = draw.random() < 0.5
    tokens, merges = random_merges(draw, "▁" if falls_back else "Ġ")
    names = [*dict.fromkeys([*(["<unk>", *BYTE_PIECES] if falls_back else LETTERS), *tokens, "ab"])]
    if draw.random() < 0.1:
        names.remove("<0x78>" if falls_back else "x")
    for listed in merges, names:
        if draw.random() < 0.3:
            draw.shuffle(listed)
    model = {
        "type": "BPE",
        "vocab": {name: id for id, name in enumerate(names)},
        "merges": merges + merges[:1] * (draw.random() < 0.15),
        "ignore_merges": draw.random() < 0.3,
    } | ({"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"} if falls_back else {})
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    added = [
        {"id": len(names) + n, "content": text} | {flag: draw.random() < 0.15 for flag in flags}
        for n, text in enumerate(draw.sample(["xa", "  ", "xab", "<s>"], draw.choice([0, 0, 1, 3])))
    ]
    normalizer, splitter = draw.choice(BYTE_FALLBACK_STEPS if falls_back else BYTE_LEVEL_STEPS)
    steps = {"normalizer": normalizer, "pre_tokenizer": splitter, "decoder": None}
    return json.dumps({"version": "1.0", "added_tokens": added, "model": model} | steps)


def test_random_tokenizer_json_files():
    used = Counter()
    for seed in range(150):
        text = random_tokenizer_json(draw := random.Random(seed))
        engine = engine_of(Vocabulary(Path("m"), {"tokenizer.json": text.encode()}))
        used[engine and engine.name] += 1
        if engine:
            library, texts = tokenizers.Tokenizer.from_str(text), random_texts(draw)
            library.encode_special_tokens = True
            wanted = [library.encode(text, add_special_tokens=False).ids for text in texts]
            assert [ids.tolist() for ids in engine.encode(texts)] == wanted, seed
    assert min(used["gigatoken"], used["fastokens"], used[None]) > 10


@needs_samples
def test_a_stock_model_of_llamas_kind_stays_fast():
    assert engine_of(load_vocabulary(SAMPLES / "tokenizer/tokenizer.model.v1")).name == "gigatoken"
