"""Holdouts by token count, sources that only validate, and each source's own `max_epochs`."""

import re
import shutil

import pytest

from curating import scored, write_records
from support import make_texts, write_jsonl
from tokenmill.base.errors import TokenmillError

A, B = make_texts(400, 1), make_texts(60, 2)
HOLDOUT = {"holdout": {"valid": {"tokens": "2k"}, "test": {"tokens": 500}}}
SOURCES = {name: {"files": name} for name in "ab"}


@pytest.fixture(autouse=True)
def inputs(tmp_path):
    write_jsonl(tmp_path / "a/0.jsonl", A)
    write_jsonl(tmp_path / "b/0.jsonl", B)


def test_each_source_gives_its_tokens_to_within_a_document(curate):
    curate(HOLDOUT, **SOURCES)
    for split, wanted in ("valid", 2000), ("test", 500):
        for documents in curate.splits[split].values():
            assert 0 <= sum(map(len, documents)) - wanted < max(map(len, documents))


def test_later_files_move_no_held_out_text_into_training(curate, tmp_path):
    before = curate(HOLDOUT, **SOURCES).splits
    write_jsonl(tmp_path / "a/1.jsonl", make_texts(900, 3))
    shutil.rmtree(tmp_path / "results")
    for tokens in 2000, 2100:
        sample = {"holdout": HOLDOUT["holdout"] | {"valid": {"tokens": tokens}}}
        after = curate(sample, **SOURCES).splits
        assert all(set(before[s]["a"]) < set(after[s]["a"]) for s in ("valid", "test"))
    (lock := tmp_path / "tokenmill.lock").unlink()
    assert curate(sample, **SOURCES).splits == after and "t/a/valid" in lock.read_text()
    sample["holdout"]["valid"]["tokens"] -= 1
    assert curate(sample, **SOURCES).summary["splits"]["valid"]["a"]["tokens"] < 2400


@pytest.mark.parametrize("dedup", [False, True])
def test_a_text_held_out_anywhere_is_trained_on_nowhere(curate, tmp_path, dedup):
    held = curate(HOLDOUT, **SOURCES).kept(B, "valid", "b")
    write_jsonl(tmp_path / "a/1.jsonl", [B[n] for n in held])
    curate(HOLDOUT | {"dedup": dedup}, **SOURCES)
    assert curate.kept(B, "train", "a") == [] and curate.dropped()["held_out_elsewhere"] > 5


def test_a_source_too_small_for_its_holdout_is_named(curate):
    with pytest.raises(TokenmillError, match=r"sources\.b has fewer than the 9,000 tokens"):
        curate({"holdout": {"valid": {"tokens": 9000}}}, **SOURCES)


@pytest.mark.parametrize("weight", [None, 3])
def test_a_source_of_weight_zero_only_validates(curate, weight):
    args = "--seq-length 16 --global-batch-size 4 --eval-iters 1 --eval-interval 5 --train-iters 9"
    more = {"trainers": {"gpt": {"kind": "megatron-core", "args": args}}, "export": {"mds": {}}}
    sources = {"a": {"files": "a", "weight": weight}, "b": {"files": "b", "weight": 0}}
    curate({"holdout": {"valid": {"tokens": 9000}}}, more, **sources)
    assert list(curate.splits["train"]) == ["a"] and len(curate.splits["valid"]["b"]) == 60
    curate(HOLDOUT | {"tokens": "auto"}, more, **sources)
    assert list(curate.splits["train"]) == ["a"] and curate.dropped("b")["over_budget"] > 10
    assert [curate.summary["sources"][name]["real_share"] for name in "ab"] == [1, 0]
    with pytest.raises(TokenmillError, match="with weight 0 it gives only holdouts"):
        curate(**sources)


def test_max_epochs_of_a_source_overrides_the_samples(curate):
    a, b = {"files": "a", "weight": 1}, {"files": "b", "weight": 1}
    curate({"tokens": 20_000}, a=a, b=b | {"max_epochs": 4})
    assert 1.5 < curate.summary["sources"]["b"]["epochs"] < 4
    with pytest.raises(TokenmillError, match=r"sources\.b .* `max_epochs` is 1\."):
        curate({"tokens": 20_000, "max_epochs": 9}, a=a, b=b | {"max_epochs": 1})


def test_buckets_of_one_file_lose_no_document_to_each_others_holdouts(curate, tmp_path):
    write_records(tmp_path / "web.jsonl", scored(500))
    high, low = ({"files": "web.jsonl", "keep": {"score": c}} for c in ({"min": 4}, {"max": 3}))
    curate(HOLDOUT, a=high, b=low)
    assert (curate.dropped(), curate.dropped("b")) == ({"keep:score": 400}, {"keep:score": 100})


def test_a_book_that_would_take_most_of_a_source_is_refused_with_a_size_that_works(
    curate, tmp_path
):
    write_jsonl(tmp_path / "b/1.jsonl", [" ".join(A * 2)])
    with pytest.raises(
        TokenmillError, match=r"one document .* takes 9\d% of the source"
    ) as refusal:
        curate({"holdout": {"valid": {"tokens": 9000}}}, b={"files": "b"})
    tokens = int(re.search(r"tokens: (\d+)", str(refusal.value))[1])
    curate({"holdout": {"valid": {"tokens": tokens}}}, b={"files": "b"})
    assert curate.summary["splits"]["valid"]["b"]["tokens"] == tokens
    assert curate.summary["notices"] == []


def test_a_source_of_duplicates_is_not_blamed_on_the_holdout(curate):
    with pytest.raises(TokenmillError, match=r"went to duplicate \(60\). Of duplicates"):
        curate(HOLDOUT | {"dedup": True}, b={"files": "b"}, c={"files": "b"})
