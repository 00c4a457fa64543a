"""Tokens that exist already, as a source."""

import json

import numpy as np
import pytest

from support import make_texts, source_documents, tokenmill, write_config, write_jsonl
from tokenmill.errors import TokenmillError
from tokenmill.formats.indexed import indexed_writer

TEXTS = make_texts(120, words=(40, 90))


def write_prefix(prefix, documents, sentences=1):
    with indexed_writer(prefix, 1000) as writer:
        for ids in documents:
            lengths = [len(some) for some in np.array_split(ids, sentences)]
            writer.append(np.array(ids, np.int64), np.array(lengths), np.array([sentences]))


def write_npy(path, documents):
    path.parent.mkdir(exist_ok=True)
    np.save(path, [len(documents), *map(len, documents), *(id for ids in documents for id in ids)])


@pytest.fixture
def documents(encode):
    return list(map(encode, TEXTS))


@pytest.mark.parametrize(
    "named", [["old/a", "old/b.idx", "old/*.npy"], "old", ["old/?", "old/c.npy"]], ids=str
)
def test_prefixes_and_shards_come_in_whole(curate, tmp_path, documents, named):
    write_prefix(tmp_path / "old/a", [*documents[:60], []])
    write_prefix(tmp_path / "old/b", documents[60:100], sentences=3)
    write_npy(tmp_path / "old/c.npy", documents[100:])
    (cache := tmp_path / "old/a/cache/GPTDataset_indices").mkdir(parents=True)
    np.save(cache / "1-GPTDataset-train-shuffle_index.npy", [1, 0])
    curate(a={"tokenized": named}, more={"shards": {"size": 3000}})
    found = curate.summary["sources"]["a"]
    assert source_documents(tmp_path, curate.summary, "a") == documents and len(found["shards"]) > 6
    assert (found["files"], found["records"], found["dropped"]) == (3, 121, {"no_tokens": 1})
    assert curate.summary["notices"] == []


def test_they_share_holdouts_and_duplicates_with_text(curate, tmp_path, documents):
    write_prefix(tmp_path / "old", documents)
    write_jsonl(tmp_path / "b.jsonl", [*TEXTS[:50], f"{TEXTS[60]} Share"])
    sources = {"a": {"tokenized": "old", "filters": "fineweb_quality"}, "b": {"files": "b.jsonl"}}
    curate({"holdout": {"valid": 0.3}}, **sources)
    assert (
        [n for n in curate.kept(TEXTS, "valid") if n < 50] == curate.kept(TEXTS, "valid", "b") != []
    )
    assert curate({"dedup": "near"}, **sources).dropped("b") == {
        "duplicate": 50,
        "near_duplicate": 1,
    }


def test_they_are_ordered_and_traced(curate, tmp_path, documents):
    write_prefix(tmp_path / "old", documents)
    order = {"length": 64, "phases": [{"tokens": 640}]}
    curate(a={"tokenized": "old"}, more={"order": order, "shards": {"size": 3000}})
    done = tokenmill(
        "trace", "--bundle", tmp_path / "results/t/bundle", "--sample", "0-9", "--json"
    )
    for found in (d for sample in json.loads(done.stdout)["samples"] for d in sample["documents"]):
        assert (found["file"], found["unit"]) == ("old.bin", "document")
        assert documents[found["line"] - 1][found["start"] : found["stop"]] == found["tokens"]


def test_a_missing_eos_or_bos_is_added_and_named(curate, tmp_path, model, documents):
    write_prefix(tmp_path / "old", [*documents[:20], *(ids[:-1] for ids in documents[20:])])
    curate(a={"tokenized": "old"}, more={"tokenizer": {"source": model, "bos": True}})
    assert source_documents(tmp_path, curate.summary, "a") == [[1, *ids] for ids in documents]
    assert curate.summary["notices"] == [
        "old.bin: 100 documents lacked the EOS '</s>' (2), which was added",
        "old.bin: 120 documents lacked the BOS '<s>' (1), which was added",
    ]


@pytest.mark.parametrize(
    ("documents", "source", "message"),
    [
        ([[5, 6, 2], [7, 1000, 2]], {}, "old.bin, document 2: the id 1000 is outside"),
        ([[5, 6, 1], [7, 1]], {}, r"EOS is '<s>' \(1\), but this run's is '</s>' \(2\)"),
        ([[5, 2]], {"keep": {"score": {"min": 1}}}, "tokens have no fields"),
        ([[5, 2]], {"where": {"lang": "en"}}, "tokens have no fields"),
        ([[5, 2]], {"tokenized": "older"}, "matches no Megatron prefix"),
    ],
)
def test_what_cannot_be_right_is_refused(curate, tmp_path, documents, source, message):
    write_prefix(tmp_path / "old", documents)
    with pytest.raises(TokenmillError, match=message):
        curate(a={"tokenized": "old"} | source)


@pytest.mark.parametrize("change", [-2, 2])
def test_a_bin_that_its_index_does_not_describe_is_refused(curate, tmp_path, documents, change):
    write_prefix(tmp_path / "old", documents)
    with (tmp_path / "old.bin").open("r+b") as file:
        file.truncate(file.seek(0, 2) + change)
    with pytest.raises(TokenmillError, match="Copy or preprocess it again"):
        curate(a={"tokenized": "old"})


def test_a_new_index_alone_makes_the_shard_stale(curate, tmp_path, model, documents):
    write_prefix(tmp_path / "old", documents)
    curate(a={"tokenized": "old"})
    sources = {"a": {"tokenized": "old"}}
    write_config(tmp_path, {"name": "t", "tokenizer": {"source": model}, "sources": sources})
    assert "Shards: 1 done" in tokenmill("status", cwd=tmp_path).stdout
    (tmp_path / "old.idx").touch()
    assert "Shards: 1 missing" in tokenmill("status", cwd=tmp_path).stdout
