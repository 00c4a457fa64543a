"""`tokenmill check` on Megatron prefixes, bundles and staged copies."""

import shutil
import tarfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ordering import EOS, Mill, read_rows
from support import ROOT, VOCAB_SIZE, make_texts, prepare, tokenmill, write_jsonl
from tokenmill import stage
from tokenmill.base.errors import TokenmillError
from tokenmill.check import prefixes
from tokenmill.check.command import check_paths
from tokenmill.check.prefixes import verify_prefix
from tokenmill.formats.indexed import HEADER, indexed_writer

MIX = {"a": 0.7, "b": 0.3}


def write_prefix(prefix, sequences, per_document=None):
    with indexed_writer(prefix, VOCAB_SIZE) as writer:
        tokens = np.array([id for ids in sequences for id in ids], np.int64)
        counts = None if per_document is None else np.array(per_document, np.int64)
        writer.append(tokens, np.array(list(map(len, sequences))), counts)
    return prefix


def total(output):
    return next(line for line in output.splitlines() if line.startswith("total")).split()[1:]


def problems(*paths):
    with pytest.raises(TokenmillError) as caught:
        check_paths(list(paths), 8, None)
    return str(caught.value)


def flip(path, at=-1):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()  # It may be a hard link.
    path.write_bytes(data)


@given(st.lists(st.lists(st.lists(st.integers(0, 5), max_size=7), max_size=4), max_size=12))
def test_counts_do_not_depend_on_where_blocks_end(tmp_path, monkeypatch, documents):
    monkeypatch.setattr(prefixes, "BLOCK_DOCUMENTS", 3)
    monkeypatch.setattr(prefixes, "BLOCK_TOKENS", 4)
    sequences = [ids for document in documents for ids in document]
    write_prefix(tmp_path / "p", sequences, list(map(len, documents)))
    found = verify_prefix(tmp_path / "p", 6, 2)
    joined = [[id for ids in document for id in ids] for document in documents]
    ids = [id for document in joined for id in document]
    assert (found.problem, found.documents, found.tokens) == ("", len(documents), len(ids))
    assert (found.lowest, found.highest) == (min(ids, default=None), max(ids, default=None))
    assert sorted(found.last_ids.elements()) == sorted(ids[-1] for ids in joined if ids)


def test_a_prefix_is_found_however_it_is_named(tmp_path, model, encode, capsys):
    documents = list(map(encode, texts := make_texts(4)))
    documents[3].pop()
    prefix = write_prefix(tmp_path / "web.v1", documents)
    for name in f"{'0' * 32}-GPTDataset-train-sample_index", "web.v1_train_indexmap_9ns_doc_idx":
        np.save(tmp_path / f"{name}.npy", np.zeros((2, 2)))
    ids = [id for document in documents for id in document]
    wanted = ["4", str(len(ids)), f"2-{max(ids)}", "75.0%"]
    both = [Path(f"{prefix}.bin"), Path(f"{prefix}.idx")]
    for paths in [prefix], both[:1], both, [tmp_path]:
        check_paths(paths, 8, None)
        output = capsys.readouterr()
        assert total(output.out) == wanted and "end in id 2" in output.out
        assert "not compared with a vocabulary" in output.err
    done = tokenmill("check", prefix, "--tokenizer", model)
    assert total(done.stdout) == wanted and texts[0][:20] in done.stdout
    done = tokenmill("check", prefix, "--tokenizer", model, "--eos-token", "<s>")
    assert total(done.stdout)[-1] == "0.0%" and "The commonest last id is 2" in done.stderr
    assert "not a file, a folder or a prefix" in problems(tmp_path / "web")


def test_ids_outside_the_vocabulary_fail(tmp_path, model):
    write_prefix(tmp_path / "good", [[VOCAB_SIZE - 1, 2]])
    write_prefix(tmp_path / "bad", [[5, 2], [VOCAB_SIZE, 65_535, 2]])
    np.save(tmp_path / "shard.npy", np.array([1, 2, VOCAB_SIZE, 2]))
    done = tokenmill("check", tmp_path, "--tokenizer", model, status=1)
    assert "2 ids are outside the vocabulary of 1,000; the first is 1000 at 2" in done.stderr
    assert "1 of 2 prefixes" in done.stderr and "1 of 1 shards" in done.stderr
    assert "2-65535" in done.stdout


DAMAGE = {
    "its .idx describes 12": lambda idx, bin: bin.write_bytes(bin.read_bytes()[:-2]),
    "from different runs": lambda idx, bin: bin.write_bytes(bin.read_bytes() + b"\0\0"),
    "p.bin is missing": lambda idx, bin: bin.unlink(),
    "is truncated": lambda idx, bin: idx.write_bytes(idx.read_bytes()[:-1]),
    "sequence 1 does not start": lambda idx, bin: flip(idx, HEADER.size + 12 + 8),
    "out of order": lambda idx, bin: flip(idx, HEADER.size + 36),
    "hold 2 of its 3": lambda idx, bin: flip(idx, -8),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_to_a_prefix_is_named(tmp_path, message):
    write_prefix(tmp_path / "p", [[5, 2], [6, 2], [7, 2]])
    DAMAGE[message](tmp_path / "p.idx", tmp_path / "p.bin")
    assert message in problems(tmp_path)


def test_memory_does_not_grow_with_a_prefix(tmp_path):
    with indexed_writer(tmp_path / "p", VOCAB_SIZE) as writer:
        writer.append(np.ones(12_000_000, np.uint16), np.full(3_000_000, 4))
    tracemalloc.start()
    found = verify_prefix(tmp_path / "p", VOCAB_SIZE, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.last_ids == {1: 3_000_000} and peak < 10 << 20


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("ordered"))
    args = "--seq-length 16 --global-batch-size 4 --train-samples 40 --eval-iters 0 --eod-mask-loss"
    trainers = {"gpt": {"kind": "megatron-core", "args": f"{args} --eval-interval 10"}}
    mill([(40, MIX), (40, MIX, 16, "best-fit")], trainers=trainers)
    return mill.bundle


def test_an_ordered_bundle_and_its_staged_copy_are_sound(ordered, tmp_path, capsys):
    ends = sum(row.count(EOS) for row in read_rows(ordered))
    staged = stage(ordered, tmp_path).data
    for path in ordered, ordered / "data", staged, tmp_path:
        check_paths([path], 8, None)
        output = capsys.readouterr().out
        documents, tokens, _, share = total(output)
        assert (int(documents), tokens, share) == (ends, f"{80 * 17:,}", "100.0%")
        assert "its order has 80 samples" in output and output.count("sample of") == 3
    flip(next(staged.glob("train/*.rows.npy")), -8)
    assert "altered, removed or added" in problems(staged)


@pytest.mark.slow
def test_any_file_of_a_bundle_that_is_altered_or_missing_is_named(ordered, tmp_path):
    copy = Path(shutil.copytree(ordered, tmp_path / "copy"))
    files = [path for path in copy.rglob("*") if path.is_file() and path.name != "manifest.json"]
    assert {path.relative_to(copy).parts[0] for path in files} == {"data", "caches", "origins"}
    for path in files:
        flip(path)
        assert str(path) in problems(copy)
        flip(path)
        path.rename(tmp_path / "aside")
        assert path.name.endswith(".hashes.npy") or str(path) in problems(copy)  # It is optional.
        (tmp_path / "aside").rename(path)


def test_a_bundles_own_tokenizer_gives_the_eos_that_it_was_made_with(tmp_path, model, capsys):
    write_jsonl(tmp_path / "a.jsonl", make_texts(50))
    tokenizer = {"source": model, "eos_token": "<s>"}
    prepare(tmp_path, {"tokenizer": tokenizer, "sources": {"a": {"files": "a.jsonl"}}})
    check_paths([tmp_path / "results/t/bundle"], 8, None)
    assert total(capsys.readouterr().out)[::3] == ["50", "100.0%"]


def test_a_wrapped_bundle_is_checked_against_the_tokenizer_given(tmp_path, model):
    prefix = write_prefix(tmp_path / "p", [[5, 6, 65_535, 2]] * 100)
    flags = "--seq-length 8 --global-batch-size 2 --train-iters 4 --eval-iters 1 --eval-interval 4"
    words = *flags.split(), "--split", "8,1,1", "--data-path", prefix
    words += "--tokenizer-type", "NullTokenizer", "--vocab-size", 65_535
    tokenmill("index", "--trainer", "megatron-deepspeed", "--bundle", tmp_path / "b", "--", *words)
    assert total(tokenmill("check", tmp_path / "b").stdout)[:3] == ["100", "400", "2-65535"]
    done = tokenmill("check", tmp_path / "b", "--tokenizer", model, status=1)
    assert "100 ids are outside the vocabulary" in done.stderr


def test_the_first_releases_bundles_are_sound(tmp_path, capsys):
    with tarfile.open(ROOT / "tests/release/2659b65.tar.gz") as archive:
        archive.extractall(tmp_path, filter="tar")
    bundles = list(tmp_path.rglob("results/*/bundle"))
    assert bundles
    check_paths(bundles, 8, None)
    assert capsys.readouterr().out.count("files have their checksums") == len(bundles)
