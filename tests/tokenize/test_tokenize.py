"""One shard: exact ids, marks, threads, the self-check and the ledger."""

import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import sentencepiece
import xxhash
from hypothesis import given

from support import (
    BIN,
    make_texts,
    prepare,
    read_shard,
    run,
    source_documents,
    tokenmill,
    write_jsonl,
)
from texts import awkward_texts, busy_threads, shard_of
from tokenmill.base import progress
from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.sidecar import read_lists
from tokenmill.readers.reader import parse
from tokenmill.tokenize import write
from tokenmill.tokenizer import engines
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.vocabulary import find_special_ids

WORDS = {f"w{number}": number for number in range(69_990)}


@pytest.fixture
def wide_tokenizer(tmp_path):
    """Its ids pass 65,535, and it asks for truncation, padding and marks of its own."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [("<added>", 69_990, False), ("<s>", 69_991, True), ("</s>", 69_992, True)]
    spec = {
        "version": "1.0",
        "truncation": {
            "direction": "Right",
            "max_length": 4,
            "strategy": "LongestFirst",
            "stride": 0,
        },
        "padding": {"strategy": {"Fixed": 16}, "direction": "Right", "pad_to_multiple_of": None}
        | {"pad_id": 0, "pad_type_id": 0, "pad_token": "w0"},
        "added_tokens": [{"id": i, "content": c, "special": s, **flags} for c, i, s in added],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["</s>", 69_992],
            "cls": ["<s>", 69_991],
        },
        "model": {"type": "WordLevel", "vocab": WORDS, "unk_token": "w0"},
    }
    (path := tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    return path


@given(texts=awkward_texts)
def test_awkward_text_gets_sentencepieces_ids_from_the_fast_engine(tmp_path, model, encode, texts):
    receipt, documents = shard_of(tmp_path, texts, load_vocabulary(model))
    assert documents == [encode(text) for text in texts if text.strip()]
    assert receipt.engine == "gigatoken"
    assert receipt.records == len(texts) == receipt.documents + receipt.dropped.get("blank", 0)


@pytest.mark.parametrize(
    "settings", [{"model_type": "unigram"}, {"model_type": "bpe", "byte_fallback": True}]
)
def test_models_that_normalize_use_sentencepiece_itself(tmp_path, settings):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(make_texts(200)),
        model_prefix=str(tmp_path / "m"),
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        **settings,
    )
    texts = ["\u00a0 two  spaces\u2003", "\ufb01ne e\u0301 </s>", *make_texts(5)]
    receipt, documents = shard_of(tmp_path, texts, load_vocabulary(tmp_path / "m.model"))
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "m.model"))
    assert documents == [[*reference.encode(text), 2] for text in texts]
    assert receipt.engine.startswith("sentencepiece")


@pytest.mark.parametrize(
    ("flags", "before", "after"),
    [
        ([], [], [2]),
        (["--bos"], [1], [2]),
        (["--no-eos"], [], []),
        (["--bos", "--no-eos", "--dtype", "int64"], [1], []),
        (["--bos-token", "</s>", "--eos-token", "<unk>", "--engine", "reference"], [2], [0]),
    ],
)
def test_marks_appear_exactly_as_asked(tmp_path, model, encode, flags, before, after):
    texts = ["one </s> two <s>", "three"]
    source = write_jsonl(tmp_path / "a.jsonl", texts)
    done = tokenmill("tokenize", source, tmp_path / "a.npy", "--tokenizer", model, *flags)
    assert read_shard(tmp_path / "a.npy") == [before + encode(t)[:-1] + after for t in texts]
    assert np.load(tmp_path / "a.npy").dtype == ("int64" if "int64" in flags else "int32")
    assert ("sentencepiece" if "reference" in flags else "gigatoken") in done.stdout


def test_a_mark_that_the_tokenizer_lacks_is_refused(tmp_path, model):
    (tmp_path / "vocab.txt").write_text("[UNK]\nword\n")
    with pytest.raises(UsageError, match="has no EOS token"):
        find_special_ids(load_vocabulary(tmp_path / "vocab.txt"), False, True)
    with pytest.raises(UsageError, match=r"no token '<\\\\s>'.*Did you mean '<"):
        find_special_ids(load_vocabulary(model), False, "<\\s>")


@pytest.mark.parametrize("content", [b"", b"<html>", b'{"model": {"type": "BPE"', b"\n\x15junk"])
def test_a_damaged_tokenizer_is_named(tmp_path, content):
    (tmp_path / "t.model").write_bytes(content)
    source = write_jsonl(tmp_path / "a.jsonl", ["text"])
    done = tokenmill("tokenize", source, "a.npy", "--tokenizer", "t.model", cwd=tmp_path, status=2)
    assert "t.model is damaged or not a tokenizer" in done.stderr


def test_wide_ids_and_long_documents_survive_to_the_bin(tmp_path, wide_tokenizer):
    write_jsonl(tmp_path / "a.jsonl", ["w69989 <added> w1 </s> w2 w3", "w7 " * 70_000])
    config = {
        "tokenizer": {"source": wide_tokenizer, "bos": True},
        "sources": {"a": {"files": "a.jsonl"}},
    }
    summary = prepare(tmp_path, config)
    wanted = [[69_991, 69_989, 69_990, 1, 0, 2, 3, 69_992], [69_991, *[7] * 70_000, 69_992]]
    assert source_documents(tmp_path, summary, "a") == wanted
    data = Indexed(tmp_path / summary["splits"]["train"]["a"]["prefixes"][0])
    assert [data.document(n).tolist() for n in range(2)] == wanted
    assert data.dtype == np.int32


@pytest.mark.slow
def test_threads_do_not_change_a_byte(tmp_path, model, encode):
    texts = make_texts(300, words=(200, 400)) * 80
    write_jsonl(tmp_path / "a.jsonl", texts)
    for threads in 1, 3:
        words = ["a.jsonl", f"{threads}.npy", "--tokenizer", model, "--threads", threads]
        tokenmill("tokenize", *words, cwd=tmp_path)
    for name in "{}.npy", "{}.npy.sidecar.parquet":
        assert (tmp_path / name.format(1)).read_bytes() == (tmp_path / name.format(3)).read_bytes()
    assert read_shard(tmp_path / "3.npy")[-1] == encode(texts[-1])


@pytest.mark.parametrize("threads", [1, 2])
def test_a_job_runs_as_many_threads_as_it_was_given(tmp_path, model, threads):
    write_jsonl(tmp_path / "a.jsonl", make_texts(300, words=(200, 400)) * 80)
    assert busy_threads(tmp_path / "a.jsonl", model, threads) == threads


def test_the_sidecar_gives_each_documents_hash_length_and_line(tmp_path, model, encode):
    shard_of(tmp_path, ["first", " \n", "third one"], load_vocabulary(model))
    assert pq.read_table(sidecar_path(tmp_path / "a.npy")).to_pydict() == {
        "hash": [xxhash.xxh3_64_intdigest(text) for text in (b"first", b"third one")],
        "tokens": [len(encode("first")), len(encode("third one"))],
        "file": [0, 0],
        "line": [1, 3],
    }


def test_sentences_partition_each_document(tmp_path, model, encode):
    texts = ["It rains. Dr. Smith came in.\n\nThe end", "One."]
    _, documents = shard_of(tmp_path, texts, load_vocabulary(model), language="en")
    sentences = [encode(s)[:-1] for s in ("It rains.", "Dr. Smith came in.", "The end", "One.")]
    assert documents == [[*sentences[0], *sentences[1], *sentences[2], 2], [*sentences[3], 2]]
    counts, lengths = read_lists(sidecar_path(tmp_path / "a.npy"), "sentences")
    assert counts.tolist() == [3, 1]
    assert lengths.tolist() == [
        len(s) + last for s, last in zip(sentences, (0, 0, 1, 1), strict=True)
    ]


@pytest.mark.parametrize(
    ("trigger", "place"), [("second", "a.jsonl, line 2"), ("\0", "awkward text")]
)
def test_an_engine_that_errs_is_replaced_by_the_reference(
    tmp_path, model, encode, monkeypatch, capsys, trigger, place
):
    vocabulary = load_vocabulary(model)
    faulty = engines.fastest_engine(vocabulary, None)
    sound = faulty.run
    faulty.run = lambda texts: sound([text.replace(trigger, "x") for text in texts])
    monkeypatch.setattr(write, "fastest_engine", lambda *_: faulty)
    receipt, documents = shard_of(tmp_path, ["first", "second"], vocabulary)
    assert documents == [encode("first"), encode("second")]
    assert receipt.engine.startswith("sentencepiece")
    assert place in receipt.notices[0] and "redone with sentencepiece" in capsys.readouterr().err


def test_an_engine_is_rebuilt_when_its_cache_has_grown(model, encode, monkeypatch):
    monkeypatch.setattr(engines, "CACHE_LIMIT", -(1 << 40))
    engine = engines.fastest_engine(load_vocabulary(model), None)
    first = engine.run
    assert [*engine.encode(["some text"])[0], 2] == encode("some text")
    assert engine.run is not first


def test_progress_is_lines_in_a_log_and_a_bar_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    with progress.progress("a.npy", 4000) as advance:
        advance(1000)
    assert capsys.readouterr().err == "a.npy: 1.0 kB of 4.0 kB (25%)\n"

    screen, terminal = pty.openpty()
    code = (
        "from tokenmill.base import progress as p; p.BAR_SECONDS = 0\n"
        "with p.progress('[a].npy', 4000) as advance: advance(1000)"
    )
    subprocess.run(
        [BIN / "python", "-c", code], stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    shown = os.read(screen, 1 << 16).decode()
    assert "[a].npy" in shown and "━" in shown and "1.0/4.0 kB" in shown


def test_many_threads_stay_within_the_usual_limit_on_open_files(tmp_path, model, encode):
    write_jsonl(tmp_path / "a.jsonl", ["some text"])
    command = [BIN / "tokenmill", "tokenize", "a.jsonl", "a.npy", "--tokenizer", model]
    run("sh", "-c", 'ulimit -n 1024; exec "$@" --threads 200', "sh", *command, cwd=tmp_path)
    assert read_shard(tmp_path / "a.npy") == [encode("some text")]


def test_a_record_lost_on_the_way_fails_the_shard(tmp_path, model, monkeypatch):
    def lossy(*arguments):
        records = parse(*arguments)
        del records.texts[0], records.lines[0]
        return records

    monkeypatch.setattr("tokenmill.tokenize.encode.parse", lossy)
    with pytest.raises(TokenmillError, match="1 of 3 records are neither documents nor drops"):
        shard_of(tmp_path, make_texts(3), load_vocabulary(model))
    assert not (tmp_path / "a.npy").exists()


def test_a_damaged_settings_file_is_named(tmp_path, wide_tokenizer):
    settings = Path(wide_tokenizer).with_name("tokenizer_config.json")
    settings.write_text('\ufeff{"eos_token": "<s>", "model_max_length": Infinity}')
    assert find_special_ids(load_vocabulary(wide_tokenizer), False, True).eos == 69_991
    settings.write_text("")
    with pytest.raises(UsageError, match=r"tokenizer_config\.json is not a JSON object"):
        find_special_ids(load_vocabulary(wide_tokenizer), False, True)
