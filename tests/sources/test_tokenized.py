"""Tokens that exist already, as a source."""

import json
from pathlib import Path

import numpy as np
import pytest

from support import make_texts, source_documents, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.formats.indexed import indexed_writer
from tokenmill.readers import tokens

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
    write_jsonl(tmp_path / "b.jsonl", [*TEXTS[:50], f"{TEXTS[60]} Share", "Its own."])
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
        ([[5, 2]], {"tokenized": "older"}, "matches no file of tokens"),
        ([[5 + n] * n + [900] for n in range(1, 20)], {}, r"ends in .* \(900\), which is nowhere"),
        ([[5, 2, 6, 7], [8, 9, 2, 5], [6, 7, 8, 9]], {}, "packed or padded rows"),
        ([[5, 6, 2, 2], [8, 2, 2, 2], [6, 7, 8, 2]], {}, "packed or padded rows"),
        ([list(range(n, n + 99)) for n in range(5, 15)], {}, "packed or padded rows"),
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


def write_tokens(path, documents, dtype="<u2", opening=False):
    ids = np.concatenate([[2, *ids[:-1]] if opening else ids for ids in documents]).astype(dtype)
    np.save(path, ids) if path.stem == "header" else ids.tofile(path)
    if path.suffix == ".ds":
        np.cumsum(list(map(len, documents))).astype("<u8").tofile(f"{path}.index")
        Path(f"{path}.metadata").write_text("t|2")


@pytest.mark.parametrize("opening", [False, True], ids=["EOS last", "EOS first"])
@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
@pytest.mark.parametrize("name", ["train.bin", "part-0.npy", "header.npy", "web.ds"])
def test_flat_and_datatrove_files_give_each_document_one_eos(
    curate, tmp_path, monkeypatch, documents, name, dtype, opening
):
    monkeypatch.setattr(tokens, "BLOCK_TOKENS", 500)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/meta.pkl").touch()
    write_tokens(tmp_path / "old" / name, documents, dtype, opening)
    curate(a={"tokenized": "old"}, more={"shards": {"size": 20_001}})
    assert source_documents(tmp_path, curate.summary, "a") == documents


@pytest.mark.parametrize(
    ("name", "ids", "message"),
    [
        ("train.bin", np.array([5, 2, 6], "<u2"), "neither opens nor ends with this run's EOS"),
        ("a_text_document.bin", np.array([5, 2], "<u2"), r"\.idx is missing"),
        ("fineweb.bin", np.array([20240520, 1, 2], "<i4"), "llm.c"),
        ("rows.npy", np.full((3, 4), 2), "table of packed rows"),
        ("shard.00000.mds", np.array([2]), "is MDS"),
    ],
)
def test_other_files_of_ids_are_refused_by_name(curate, tmp_path, name, ids, message):
    np.save(tmp_path / name, ids) if name.endswith(".npy") else ids.tofile(tmp_path / name)
    with pytest.raises(TokenmillError, match=message):
        curate(a={"tokenized": name})


def test_a_folder_of_tokens_is_walked_like_any_other(curate, tmp_path, documents):
    write_prefix(tmp_path / "old/CodeDataset-0_text_document", documents[:30])
    write_prefix(tmp_path / "elsewhere/web_0_text_document", documents[30:70])
    write_prefix(tmp_path / "elsewhere/web_1_text_document", documents[70:])
    write_prefix(tmp_path / "elsewhere/web_text_document", documents[30:])
    write_jsonl(tmp_path / "elsewhere/web.jsonl", TEXTS)
    (tmp_path / "old/linked").symlink_to("../elsewhere")
    (tmp_path / "old/half.idx").touch()
    with pytest.raises(
        TokenmillError, match=r"(?s)half.idx \(an index.*web_text_document.bin joins"
    ):
        curate(a={"tokenized": "old"})
    curate(a={"tokenized": "old", "skip": ["half.idx", "web_text_document"]})
    assert source_documents(tmp_path, curate.summary, "a") == documents


@pytest.mark.parametrize("dedup", [True, "near"])
def test_documents_that_differ_only_in_special_tokens_are_no_duplicates(
    curate, tmp_path, encode, dedup
):
    ids = encode("A cat on a mat, at noon.")
    marked = [[*ids[:at], *[1] * 9, *ids[at:]] for at in (2, 5)]
    write_prefix(tmp_path / "old", [ids, *marked, marked[0], [1, *ids]])
    assert curate({"dedup": dedup}, a={"tokenized": "old"}).dropped() == {"duplicate": 2}
