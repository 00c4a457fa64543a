"""Folders against transformers, rank files against tiktoken, and `eod` against megatron-core."""

import json
import random
import shlex
import shutil

import pytest
from tokenizers import ByteLevelBPETokenizer

from staging import FLAGS, make_bundle
from support import ROOT, make_texts, oracle, tokenmill
from texts import shard_of
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.rank_files import LLAMA3, QWEN
from vocabularies import (
    NORMAL,
    random_ranks,
    random_texts,
    rank_file,
    sentencepiece_model,
    write_gpt2_files,
)

pytestmark = pytest.mark.oracle
# To transformers a special token's string in a text is that token, and to tokenmill it is text.
TEXTS = [
    *make_texts(5),
    *(text for text in random_texts(random.Random(0), 300) if "<s>" not in text and text.strip()),
    *("a<new>b <new> c", "<new>", " Café 日本語 the  end \n", "1234567 IT'S a/b\n/ \n  "),
]
LLAMA, GPT2 = {"tokenizer_class": "LlamaTokenizer"}, {"tokenizer_class": "GPT2Tokenizer"}
BERT = {"tokenizer_class": "BertTokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}


def added(id, content, **flags):
    return {"added_tokens_decoder": {id: {"content": content, "special": False} | flags}}


# The form of the tokenizer, its tokenizer_config.json, and its added_tokens.json.
FOLDERS = [
    ("model", LLAMA, None),
    ("model", LLAMA | {"legacy": False}, None),
    ("model", LLAMA | {"add_prefix_space": False}, None),
    ("model", LLAMA | {"add_prefix_space": False, "legacy": False}, None),
    ("model", LLAMA | {"add_prefix_space": None, "legacy": False}, None),
    ("model", LLAMA | {"add_prefix_space": None}, None),
    ("model", LLAMA, {"<new>": 1000}),
    ("model", LLAMA | {"legacy": False}, {"<new>": 1000}),
    ("model", LLAMA | {"eos_token": "<end>"}, {"<end>": 1000}),
    ("model", LLAMA | {"eos_token": "<end>"}, {"<new>": 1000, "<end>": 1001}),
    ("model", LLAMA | added(1000, "<new>", normalized=False, lstrip=True), None),
    ("model", LLAMA | {"eos_token": "<end>", "pad_token": "<pad>", "bos_token": "<go>"}, None),
    ("model without a prefix", LLAMA, None),
    ("vocab.json", GPT2, None),
    ("vocab.json", GPT2 | {"add_prefix_space": True}, None),
    ("vocab.json", GPT2 | {"eos_token": "<end>"}, {"<new>": 400, "<end>": 401}),
    ("vocab.json", {"tokenizer_class": "Qwen2Tokenizer"}, None),
    ("tokenizer.json", GPT2 | {"add_prefix_space": True}, None),
    ("tokenizer.json", GPT2 | added(400, "<new>", rstrip=True), None),
    ("tokenizer.json", GPT2, {"<new>": 400}),
    ("tokenizer.json with a prefix", GENERIC, None),
    ("vocab.txt", BERT, None),
    ("vocab.txt", BERT | {"unk_token": "[MASK]"}, None),
    ("vocab.txt", BERT | {"do_lower_case": False}, None),
    ("vocab.txt", BERT | {"strip_accents": False, "tokenize_chinese_chars": False}, None),
    ("vocab.txt", BERT, {"<new>": 400}),
]


def write_folder(folder, model, form, settings, added_tokens=None):
    folder.mkdir()
    if form == "model":
        shutil.copy(model, folder)
        (folder / "chinese_sp.model").write_bytes(sentencepiece_model([("▁", 0, NORMAL)]))
    elif form == "model without a prefix":
        pieces = [(text, -rank, NORMAL) for rank, text in enumerate(["▁a", "ab", *"▁abc"])]
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(pieces, prefix=False))
    elif form == "vocab.txt":
        letters = [*"abcA1xéeCf日本語", "ab"]
        names = [
            "[PAD]",
            "[UNK]",
            "[CLS]",
            "[SEP]",
            "[MASK]",
            *letters,
            *(f"##{x}" for x in letters),
        ]
        (folder / form).write_text("\n".join(names) + "\n")
    else:
        write_gpt2_files(folder)
    if form.startswith("tokenizer.json"):
        files = str(folder / "vocab.json"), str(folder / "merges.txt")
        tokenizer = ByteLevelBPETokenizer(*files, add_prefix_space="prefix" in form)
        tokenizer.add_special_tokens(["<|endoftext|>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if added_tokens:
        (folder / "added_tokens.json").write_text(json.dumps(added_tokens))
    return folder


def encoded_by_oracle(folder, jobs, release=4):
    (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
    newer = {"PYTHONPATH": str(ROOT / ".venv-transformers5")} if release == 5 else {}
    return oracle("encode_texts", folder / "jobs.json", env={"HF_HUB_OFFLINE": "1"} | newer)


def differing(tmp_path, folders, found):
    """The names of the folders whose ids here are not those that were `found`."""
    wanted = {
        name: [[*ids, each["eos"]] for ids in each["ids"] if ids] for name, each in found.items()
    }
    return [
        f.name
        for f in folders
        if shard_of(tmp_path, TEXTS, load_vocabulary(f))[1] != wanted[f.name]
    ]


def test_a_folder_gives_the_ids_of_the_transformers_that_saved_it(tmp_path, model):
    folders = [write_folder(tmp_path / str(n), model, *row) for n, row in enumerate(FOLDERS)]
    jobs = {f.name: {"folder": f, "texts": TEXTS} for f in folders}
    assert differing(tmp_path, folders, encoded_by_oracle(tmp_path, jobs)) == []
    jobs = {name: job | {"save_to": tmp_path / "saved" / name} for name, job in jobs.items()}
    newer = differing(tmp_path, folders, encoded_by_oracle(tmp_path, jobs, release=5))
    # docs/tokenizers.md lists these, where the two releases disagree with each other.
    forms = {"model", "model without a prefix", "tokenizer.json with a prefix"}
    assert {FOLDERS[int(n)][0] for n in newer} == forms
    saved = [job["save_to"] for job in jobs.values()]
    jobs = {f.name: {"folder": f, "texts": TEXTS} for f in saved}
    assert [
        FOLDERS[int(n)] for n in differing(tmp_path, saved, encoded_by_oracle(tmp_path, jobs, 5))
    ] == []


def test_a_staged_tokenizer_keeps_its_prefix_space_under_both_releases(tmp_path, model):
    settings = GENERIC | {"tokenizer_class": "TokenizersBackend"}
    folder = write_folder(tmp_path / "tokenizer", model, "tokenizer.json with a prefix", settings)
    jobs = {
        "tokenizer": {"folder": make_bundle(tmp_path, folder) / "data/tokenizer", "texts": TEXTS}
    }
    for release in 4, 5:
        assert differing(tmp_path, [folder], encoded_by_oracle(tmp_path, jobs, release)) == []


def test_a_rank_file_gives_the_ids_of_tiktoken_by_a_fast_engine(tmp_path):
    patterns = {name: name for name in ("r50k_base", "cl100k_base", "o200k_base", r"\s+|\S+")}
    patterns |= {"llama3": LLAMA3, "qwen": QWEN}
    texts, jobs = [text.replace("e\u0301", "é") for text in TEXTS], {}
    for seed, (name, pattern) in enumerate(patterns.items()):
        (path := tmp_path / f"{seed}.tiktoken").write_bytes(
            rank_file(random_ranks(random.Random(seed)))
        )
        jobs[name] = {"path": path, "pattern": pattern, "texts": texts}
    for name, theirs in encoded_by_oracle(tmp_path, jobs).items():
        receipt, ids = shard_of(tmp_path, texts, load_vocabulary(jobs[name]["path"], pattern=name))
        assert [document[:-1] for document in ids] == theirs["ids"], name
        assert receipt.engine in ("gigatoken", "fastokens")


@pytest.mark.parametrize(
    ("form", "name"),
    [("tokenizer.json", "<|endoftext|>"), ("vocab.json", "<|im_end|>"), ("model", "<s>")],
)
def test_megatron_masks_exactly_the_ends_of_documents(tmp_path, model, form, name):
    """The folder's settings name one EOS, as a chat model's do, and the data may have another."""
    settings = (LLAMA if form == "model" else GPT2) | {"eos_token": "<|im_end|>"}
    folder = write_folder(tmp_path / "tokenizer", model, form, settings, {"<|im_end|>": 1000})
    (folder / "special_tokens_map.json").write_text('{"pad_token": {"content": "<|im_end|>"}}')
    bundle = make_bundle(tmp_path, model, tokenizer={"source": folder, "eos_token": name})
    flags = shlex.split(tokenmill("stage", bundle, "--scratch", tmp_path / "scratch").stdout)
    found, vocabulary = oracle("read_samples", *flags, *FLAGS), load_vocabulary(folder)
    eos = (vocabulary.ids() | vocabulary.extra)[name]
    ends = [[at for at, id in enumerate(ids[:-1]) if id == eos] for ids in found["train"]]
    assert found["masked"] == ends and sum(map(len, ends)) > 10
