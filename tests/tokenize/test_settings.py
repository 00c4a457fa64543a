"""Reading settings and tokenizer folders, from the command line and across releases."""

import json
import random
import shutil
from base64 import b64encode

import pytest

from support import (
    prepare,
    read_shard,
    snakemake,
    source_documents,
    tokenmill,
    write_config,
    write_jsonl,
)
from texts import shard_of
from tokenmill.base.errors import InputError, TokenmillError, UsageError
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.rank_files import LLAMA3
from vocabularies import NORMAL, random_ranks, rank_file, sentencepiece_model


@pytest.mark.parametrize(
    ("name", "data", "words", "texts"),
    [
        ("a.txt", "One.\n</s>\nTwo.\n</s>\n", "--separator </s>", ["One.", "Two."]),
        ("a.tsv", 'text\n"One.\nTwo."\n', "--quoted false", ['"One.', 'Two."']),
        (
            "a.csv",
            "a,b,n\nx,y,1.0\nz,z,2\nv,w,3\n",
            "--text-field a --text-field b --where n=1 --where n=3",
            ["x\n\ny", "v\n\nw"],
        ),
        (
            "a.txt",
            "One.\nToo long.\n",
            "--document line --max-record-size 5 --max-bad-records 1",
            ["One."],
        ),
    ],
)
def test_the_command_takes_every_reading_setting(tmp_path, model, encode, name, data, words, texts):
    (tmp_path / name).write_text(data)
    tokenmill("tokenize", name, "a.npy", "--tokenizer", model, *words.split(), cwd=tmp_path)
    assert read_shard(tmp_path / "a.npy") == list(map(encode, texts))


def test_the_eos_string_between_documents_stops_the_run_until_it_is_explained(
    tmp_path, model, encode
):
    (tmp_path / "a.txt").write_text("One.\n</s>\nTwo.")
    config = {"tokenizer": {"source": model}, "sources": {"s": {"files": "a.txt"}}}
    with pytest.raises(InputError, match='Set `separator: "</s>"`'):
        prepare(tmp_path, config)
    plain = {"sources": {"s": {"files": "a.txt", "special_tokens": "text"}}}
    assert "tokenized as plain text" in prepare(tmp_path, config | plain)["notices"][0]
    config["sources"]["s"]["separator"] = "</s>"
    summary = prepare(tmp_path, config)
    assert summary["notices"] == []
    assert source_documents(tmp_path, summary, "s") == [encode("One."), encode("Two.")]


def test_naming_utf8_redoes_only_a_shard_that_was_read_as_something_else(tmp_path, model, encode):
    (tmp_path / "a.txt").write_text("a\0b\0")
    config = {"tokenizer": {"source": model}, "sources": {"s": {"files": "a.txt"}}}
    assert source_documents(tmp_path, prepare(tmp_path, config), "s") == [encode("ab")]
    config["sources"]["s"]["encoding"] = "utf8"
    assert source_documents(tmp_path, prepare(tmp_path, config), "s") == [encode("a\0b\0")]


def test_a_setting_that_cannot_be_applied_is_refused_by_name(tmp_path, model):
    shutil.copy(model, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    with pytest.raises(UsageError, match="cannot apply the tokenizer_class XLMRobertaTokenizer"):
        load_vocabulary(tmp_path)


def test_a_named_file_is_read_alone_with_a_notice(tmp_path, model, encode):
    shutil.copy(model, tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<new>": 1000}')
    alone = load_vocabulary(tmp_path / model.name)
    assert "added_tokens changes its ids" in alone.notices[0]
    assert shard_of(tmp_path, ["a <new>"], alone)[1] == [encode("a <new>")]
    assert 1000 in shard_of(tmp_path, ["a <new>"], load_vocabulary(tmp_path))[1][0]


def test_tekken_is_its_rank_file_with_the_special_ids_first(tmp_path):
    ranks = random_ranks(random.Random(0))
    (tmp_path / "ranks").write_bytes(rank_file(ranks[:-1]))
    config = {
        "pattern": LLAMA3,
        "default_num_special_tokens": 10,
        "default_vocab_size": 9 + len(ranks),
    }
    vocab = [{"rank": n, "token_bytes": b64encode(token).decode()} for n, token in enumerate(ranks)]
    (tmp_path / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))
    texts = ["abc aA 1111 cab's </s>"]
    write_jsonl(tmp_path / "a.jsonl", texts)
    tokenmill(
        "tokenize", "a.jsonl", "b.npy", "--tokenizer", "ranks", "--pattern", "llama3", cwd=tmp_path
    )
    (plain,) = read_shard(tmp_path / "b.npy")
    receipt, (ids,) = shard_of(tmp_path, texts, load_vocabulary(tmp_path))
    assert (receipt.engine, ids) == ("gigatoken", [*(id + 10 for id in plain[:-1]), 2])
    with pytest.raises(UsageError, match=r"Set `tokenizer\.pattern`"):
        load_vocabulary(tmp_path / "ranks")


@pytest.mark.slow
@pytest.mark.parametrize(("scores", "redone"), [((0, 0), True), ((-1, -2), False)])
def test_an_old_shard_is_redone_only_if_its_engine_was_not_exact(tmp_path, scores, redone):
    pieces = [*zip(("bc", "ab"), scores, strict=True), *((c, -9 - n) for n, c in enumerate("▁abc"))]
    (tmp_path / "t.model").write_bytes(sentencepiece_model([(*row, NORMAL) for row in pieces]))
    write_jsonl(tmp_path / "a.jsonl", ["abc"])
    config = {
        "name": "t",
        "tokenizer": {"source": "t.model"},
        "sources": {"s": {"files": "a.jsonl"}},
    }
    write_config(tmp_path, config)
    prepare(tmp_path, config)
    (path,) = tmp_path.glob("results/_shards/s/*/*.receipt.json")
    receipt = json.loads(path.read_text()) | {"engine": "gigatoken"}
    del receipt["rules"]
    path.write_text(json.dumps(receipt))
    said = snakemake(tmp_path, "check").output
    assert ("which is not exact for this tokenizer" in said, "tokenize_shard" in said) == (
        redone,
        redone,
    )
    assert json.loads(path.read_text())["engine"].startswith(
        "sentencepiece" if redone else "gigatoken"
    )


def test_a_separator_must_be_in_some_file_of_its_source(tmp_path, model):
    (tmp_path / "a.txt").write_text("One.\n---\nTwo.")
    (tmp_path / "b.txt").write_text("Three.")
    config = {
        "tokenizer": {"source": model},
        "sources": {"s": {"files": "?.txt", "separator": "---"}},
    }
    assert prepare(tmp_path, config)["sources"]["s"]["documents"] == 3
    config["sources"]["s"]["separator"] = "==="
    with pytest.raises(TokenmillError, match="'===' is found nowhere"):
        prepare(tmp_path, config)
    words = "tokenize", "a.txt", "a.npy", "--tokenizer", model, "--separator", "==="
    assert "found nowhere" in tokenmill(*words, cwd=tmp_path, status=1).stderr


def test_a_rank_file_may_end_in_an_empty_token_as_whispers_does(tmp_path):
    (path := tmp_path / "a.tiktoken").write_bytes(
        rank_file([bytes([n]) for n in range(256)]) + b"= 256\n"
    )
    assert shard_of(tmp_path, ["a <|empty|>"], load_vocabulary(path, pattern="gpt2"))[1] == [
        [*b"a <|empty|>", 257]
    ]
