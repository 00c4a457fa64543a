"""The shard's layout, and every fault that `check` must find."""

import errno
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import make_texts, prepare, read_shard, tokenmill, write_jsonl
from texts import shard_of
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum, read_record
from tokenmill.check.verify import verify_shard
from tokenmill.formats import shard as shard_format
from tokenmill.formats.indexed import Indexed, indexed_writer
from tokenmill.formats.receipt import Receipt, receipt_path, sidecar_path
from tokenmill.tokenize.commit import new_shard
from tokenmill.tokenizer.load import load_vocabulary

corpora = st.lists(st.lists(st.integers(0, 70_000), max_size=30), max_size=20)


def flatten(documents):
    return np.array([len(d) for d in documents], int), np.array(
        [i for d in documents for i in d], int
    )


@given(documents=corpora, dtype=st.sampled_from(["int32", "int64"]), chunk=st.integers(1, 12))
def test_a_shard_round_trips_and_counts_as_the_np_load_loop_does(
    tmp_path, monkeypatch, documents, dtype, chunk
):
    monkeypatch.setattr(shard_format, "BLOCK_TOKENS", 16)
    monkeypatch.setattr(shard_format, "BLOCK_DOCUMENTS", 7)
    receipt = Receipt(tokenizer="", vocab_size=70_001, bos=None, eos=None, engine="", inputs=[])
    with new_shard(path := tmp_path / "a.npy", path, receipt, dtype, 0) as writer:
        lengths, ids = flatten(documents)
        writer.append(ids, tokens=lengths, hash=lengths, file=lengths, line=lengths)
    assert read_shard(path) == documents
    assert receipt.checksum == checksum(path)
    blocks = shard_format.Shard(path).blocks(receipt.checksum)
    assert [i for _, _, tokens in blocks for i in tokens] == flatten(documents)[1].tolist()
    data = np.load(path)
    assert verify_shard(path, chunk).chunks == sum(x // chunk for x in data[1 : data[0] + 1])


@given(documents=corpora.filter(any), cut=st.integers(0, 20))
def test_bin_and_idx_round_trip(tmp_path, documents, cut):
    with indexed_writer(tmp_path / "p", 70_001) as writer:
        for part in documents[:cut], documents[cut:]:
            writer.append(*reversed(flatten(part)))
    data = Indexed(tmp_path / "p")
    assert [data.document(n).tolist() for n in range(data.documents)] == documents


def test_cepes_own_shards_are_counted(tmp_path):
    np.save(tmp_path / "a.npy", np.concatenate([[3], [70_000, 5, 9000], np.ones(79_005, np.int64)]))
    np.save(tmp_path / "empty.npy", np.concatenate([[0], [], []]))
    done = tokenmill("check", tmp_path, "--chunk-size", 4096)
    assert done.stdout.splitlines()[-1].split() == ["total", "3", "79,005", str(17 + 0 + 2)]


def edit(index, value):
    def change(path):
        data = np.load(path, mmap_mode="r+")
        data[index] = value
        data.flush()

    return change


def edit_receipt(path):
    receipt = json.loads(receipt_path(path).read_text())
    receipt_path(path).write_text(json.dumps(receipt | {"records": 11}))


FAULTS = {
    "is truncated": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "extra bytes": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "not a plain .npy": lambda path: path.write_bytes(pickle.dumps([1, 2])),
    "is not a plain": lambda path: np.save(path, np.array([{}], object)),
    "not a 1-D array": lambda path: np.save(path, np.ones((2, 2), np.uint16)),
    "not a count of documents": edit(0, 10**9),
    "lengths add up": edit(1, 1),
    "length is negative": edit(1, -1),
    "document 0 has the id 5000": edit(12, 5000),
    "has the id -1": edit(12, -1),
    "document 9 lacks its EOS": edit(-1, 5),
    "checksum differs": edit(12, 3),
    "records are not its documents plus its drops": edit_receipt,
    "sidecar": lambda path: sidecar_path(path).unlink(),
    "is missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_named(tmp_path, model, cause):
    shard_of(tmp_path, make_texts(10), load_vocabulary(model))
    path = tmp_path / "a.npy"
    assert verify_shard(path, 8).problem is None
    FAULTS[cause](path)
    problem = verify_shard(path, 8).problem
    assert cause in problem and str(path) in problem


def test_a_missing_bos_is_named(tmp_path, model):
    shard_of(tmp_path, make_texts(3), load_vocabulary(model))
    receipt = receipt_path(tmp_path / "a.npy")
    receipt.write_text(json.dumps(json.loads(receipt.read_text()) | {"bos": 1}))
    assert "document 0 lacks its BOS" in verify_shard(tmp_path / "a.npy", 8).problem


def test_the_command_reports_every_bad_shard_and_counts_the_rest(tmp_path):
    np.save(tmp_path / "good.npy", np.array([1, 2, 7, 7]))
    for name in "bad1", "bad2":
        np.save(tmp_path / name, np.array([1, 5, 7]))
    done = tokenmill("check", tmp_path, status=1)
    assert "good.npy" in done.stdout and "bad1.npy" in done.stderr and "bad2.npy" in done.stderr


def test_a_record_from_a_newer_release_is_refused(tmp_path):
    (tmp_path / "r.json").write_text('{"format": 2}')
    with pytest.raises(TokenmillError, match="format 2 comes from a newer tokenmill"):
        read_record(tmp_path / "r.json", Receipt)


def test_a_folder_check_misses_no_shard_and_leaves_a_runs_other_arrays(tmp_path, model):
    write_jsonl(tmp_path / "a.jsonl", make_texts(5))
    config = {"tokenizer": {"source": model}, "sources": {"a": {"files": "a.jsonl"}}}
    (shard,) = prepare(tmp_path, config)["sources"]["a"]["shards"]
    (tmp_path / "results/t/plan.json").touch()
    assert shard in tokenmill("check", "results", cwd=tmp_path).stdout
    (tmp_path / shard).unlink()
    assert "is missing" in tokenmill("check", "results", cwd=tmp_path, status=1).stderr


def test_a_failing_disk_is_not_taken_for_a_bad_shard(tmp_path, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(np, "load", fail)
    with pytest.raises(OSError, match=r"Input/output error: .*a\.npy"):
        verify_shard(tmp_path / "a.npy", 8)
