"""CEPE's data and the other trainers' formats, rebuilt here from the raw text."""

import json
import os
import pickle
import shlex
import shutil

import numpy as np
import pytest
import sentencepiece

import tokenmill as api
from support import (
    SAMPLES,
    make_texts,
    needs_samples,
    oracle,
    prepare,
    split_documents,
    tokenmill,
    write_jsonl,
)
from tokenmill.base.errors import TokenmillError
from tokenmill.formats import mds

TEXTS = {"arxiv": make_texts(300, 1, (5, 200)), "wiki": make_texts(200, 2, (5, 200))}
PREVIOUS, DECODER, PASSAGE = 24, 16, 32
COUNTS = {"train": 101, "test": 11, "retrieval": 50}


def config_for(folder, model, **more):
    for name, texts in TEXTS.items():
        write_jsonl(folder / f"{name}.jsonl", texts)
    weights = {"arxiv": 2, "wiki": 1}
    sources = {name: {"files": f"{name}.jsonl", "weight": weights[name]} for name in TEXTS}
    return {"tokenizer": {"source": model}, "sources": sources} | more


def cepe(mode, counts=COUNTS):
    lengths = {"previous": PREVIOUS, "decoder": DECODER, "passage": PASSAGE}
    return {"kind": "cepe", "mode": mode, "counts": counts, **lengths}


@pytest.fixture(scope="module")
def made(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("exports")
    config = config_for(
        folder,
        model,
        sample={
            "holdout": {"valid": 0.1, "test": 0.1, "retrieval": 0.3},
            "tokens": 24_000,
            "part_size": 60_000,
        },
        trainers={"concat": cepe("concat"), "ab": cepe("ab")},
        export={"mds": {"length": 64}, "flat": True, "parquet": True},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mds, "SHARD_SIZE", 4096 + 3000)
        summary = prepare(folder, config)
    return folder / "results/t/bundle", summary, split_documents(folder, summary)


def read_mds(folder):
    """By the published layout, with no tokenmill code."""
    samples = []
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        raw = (folder / shard["raw_data"]["basename"]).read_bytes()
        for at in np.frombuffer(raw, "<u4", shard["samples"], 4).tolist():
            variable = shard["column_sizes"].count(None)
            sizes, at = np.frombuffer(raw, "<u4", variable, at).tolist(), at + 4 * variable
            samples.append(sample := {})
            for name, size in zip(shard["column_names"], shard["column_sizes"], strict=True):
                value = raw[at : (at := at + (size or sizes.pop(0)))]
                sample[name] = np.frombuffer(value, "<i4").tolist() if size else value.decode()
    return samples


def joined(documents):
    return [token for ids in documents for token in ids]


@pytest.mark.parametrize("mode", ["concat", "ab"])
def test_cepe_windows_equal_those_rebuilt_from_the_raw_text(made, encode, mode):
    bundle, _, splits = made
    for split, wanted in ("train", {"arxiv": 67, "wiki": 34}), ("test", {"arxiv": 7, "wiki": 4}):
        for domain, count in wanted.items():
            documents = [
                ids for t in TEXTS[domain] if (ids := tuple(encode(t))) in splits[split][domain]
            ]
            spans = documents if mode == "ab" else [tuple(joined(documents))]
            starts = [
                (s, at) for s in spans for at in range(0, len(s) - PREVIOUS - DECODER + 1, DECODER)
            ]
            place = {s[at : at + PREVIOUS + DECODER]: n for n, (s, at) in enumerate(starts)}
            samples = read_mds(bundle / f"data/cepe-{mode}" / split / domain)
            found = [place[(*s["prev_token_ids"], *s["token_ids"])] for s in samples]
            assert len(found) == count and found == sorted(set(found))
            assert found != list(range(count))
            assert {(s["domain"], len(s["token_ids"])) for s in samples} == {(domain, DECODER)}


def test_retrieval_passages_come_from_documents_of_their_own(made, model):
    bundle, _, splits = made
    decode = sentencepiece.SentencePieceProcessor(model_file=str(model)).decode
    files = sorted(bundle.glob("data/cepe-concat/retrieval/*/*.jsonl"))
    rows = [
        (file.stem, json.loads(line)) for file in files for line in file.read_text().splitlines()
    ]
    assert len({row["id"] for _, row in rows}) == len(rows) == 50
    for domain, row in rows:
        held = splits["retrieval"][domain]
        assert not set(held) & {*splits["train"][domain], *splits["test"][domain]}
        passages = [
            ids[at : at + 2 * PASSAGE] for ids in held for at in range(0, len(ids), PASSAGE)
        ]
        assert (*row["contents_token_ids"], *row["neighbor_token_ids"]) in passages
        assert row["contents"] == decode(row["contents_token_ids"])
        assert len(row["contents_token_ids"]) == PASSAGE


def test_cepe_is_staged_with_its_loaders_flags(made, tmp_path):
    words = shlex.split(tokenmill("stage", made[0], "--scratch", tmp_path, "--for", "ab").stdout)
    flags = dict(zip(words[::2], words[1::2], strict=True))
    assert flags["--train_domains"] == flags["--validation_domains"] == "arxiv,wiki"
    assert len(read_mds(tmp_path / flags["--train_file"] / "wiki")) == 34
    assert len(read_mds(tmp_path / flags["--validation_file"] / "arxiv")) == 7


def test_too_few_windows_fail_with_their_number(tmp_path, model, encode):
    config = config_for(tmp_path, model, trainers={"c": cepe("ab", {"train": 30_000})})
    there = sum(max(0, (len(encode(text)) - PREVIOUS) // DECODER) for text in TEXTS["wiki"])
    with pytest.raises(TokenmillError, match=f"wiki has {there:,} train windows, but 10,000 are"):
        prepare(tmp_path, config)
    assert not (tmp_path / "results/t/sample/cepe-c").exists()


def test_auto_gives_cepe_enough_tokens(tmp_path, model):
    trainers = {"c": cepe("concat", {"train": 300})}
    summary = prepare(
        tmp_path, config_for(tmp_path, model, trainers=trainers, sample={"tokens": "auto"})
    )
    assert summary["exports"]["cepe-c"]["splits"] == {"train": {"arxiv": 200, "wiki": 100}}
    assert summary["budget"] == 300 * DECODER + 2 * PREVIOUS


@needs_samples
def test_cepe_works_from_one_c4_file(tmp_path):
    counts = {"train": 40, "test": 4, "retrieval": 100}
    config = {
        "tokenizer": {"source": SAMPLES / "tokenizer/tokenizer.model.v1", "bos": True},
        "sources": {"c4-rp": {"files": SAMPLES / "c4/c4-sample.00000-of-00001.json.gz"}},
        "sample": {"holdout": {"test": 0.1, "retrieval": 0.4}},
        "trainers": {"cepe": {"kind": "cepe", "counts": counts}},
    }
    prepare(tmp_path, config)
    samples = read_mds(tmp_path / "results/t/bundle/data/cepe-cepe/train/c4-rp")
    assert [(len(s["prev_token_ids"]), len(s["token_ids"])) for s in samples] == [(4096, 4096)] * 40


def test_packed_mds_and_flat_files_hold_the_sample(made):
    bundle, summary, splits = made
    for split, flat in ("train", "train"), ("valid", "val"), ("test", "test"):
        streams = [joined(documents) for documents in splits[split].values()]
        assert np.fromfile(bundle / f"data/flat/{flat}.bin", "<u2").tolist() == joined(streams)
        packed = [s[at : at + 64] for s in streams for at in range(0, len(s) - 63, 64)]
        assert [sample["tokens"] for sample in read_mds(bundle / "data/mds" / split)] == packed
        ledger = summary["exports"]["mds"]["splits"][split]
        assert ledger["tokens"] + ledger["remainder_tokens"] == len(joined(streams))


def test_datasets_opens_the_parquet(made, tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    loaded = datasets.load_dataset(str(made[0] / "data/parquet"), cache_dir=tmp_path)
    for split, name in ("train", "train"), ("valid", "validation"), ("test", "test"):
        wanted = [(source, ids) for source, found in made[2][split].items() for ids in found]
        assert [(row["source"], tuple(row["input_ids"])) for row in loaded[name]] == wanted


def test_open_gives_documents_from_a_bundle_or_a_staged_copy(made, tmp_path):
    bundle, _, splits = made
    wanted = joined(splits["valid"].values())
    for place in bundle, api.stage(bundle, tmp_path, trainer="ab").data:
        documents = api.open(place, "valid")
        assert [tuple(ids.tolist()) for ids in documents] == wanted
        assert [tuple(ids.tolist()) for ids in (documents[-1], *documents[1:3])] == [
            wanted[-1],
            *wanted[1:3],
        ]
    assert len(pickle.dumps(documents)) < 1000  # as a DataLoader sends it to its workers
    with pytest.raises(TokenmillError, match="Did you mean 'valid'"):
        api.open(bundle, "val")


@pytest.mark.oracle
def test_mosaicml_streaming_reads_every_mds_output(made):
    folders = sorted(index.parent for index in made[0].resolve().rglob("index.json"))
    assert len(folders) == 2 * 2 * 2 + 3
    assert oracle("read_mds", *folders) == {str(folder): read_mds(folder) for folder in folders}


def test_cepes_real_share_is_that_of_its_windows(tmp_path, model):
    trainers = {"c": cepe("concat", {"train": 30})}
    summary = prepare(tmp_path, config_for(tmp_path, model, trainers=trainers))
    assert summary["sources"]["arxiv"]["real_share"] == pytest.approx(2 / 3)


def test_a_source_that_was_filtered_away_stops_the_run_even_without_weights(tmp_path, model):
    config = config_for(tmp_path, model, trainers={"c": cepe("concat", {"train": 30})})
    short = write_jsonl(tmp_path / "short.jsonl", make_texts(900, words=(1, 2)))
    config["sources"] = {"arxiv": {"files": "arxiv.jsonl"}, "short": {"files": short}}
    with pytest.raises(TokenmillError, match=r"sources.short .* went to too_short \(900\)"):
        prepare(tmp_path, config | {"sample": {"min_tokens": 60}})


def test_open_refuses_a_truncated_copy(made, tmp_path):
    copy = shutil.copytree(made[0], tmp_path / "copy")
    os.truncate(next(copy.glob("data/train/*.bin")), 10)
    with pytest.raises(TokenmillError, match=r"\.bin has 10 bytes"):
        api.open(copy, "train")
