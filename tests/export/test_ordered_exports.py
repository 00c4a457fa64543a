"""With an order, every format holds its rows in training order."""

import json

import numpy as np
import pytest

from ordering import EOS, Mill
from support import oracle
from tokenmill.base.errors import TokenmillError
from tokenmill.formats import mds

MIX = {"a": 0.7, "b": 0.3}
PHASES = [(60, MIX), (500, {"a": 1, "c": 1}, 16, "best-fit"), (200, {"a": 1}), (10, MIX, 64)]
EXPORT = {"mds": {}, "flat": True, "parquet": True, "nanotron": True}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    mill, sample = (
        Mill(tmp_path_factory.mktemp("ordered")),
        {"max_epochs": 2, "holdout": {"valid": 0.05}},
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mds, "SHARD_SIZE", 4096 + 3000)
        # The files of this longer order must not stay among those of the next.
        mill([*PHASES, (9, MIX, 64)], sample=sample, export=EXPORT)
        rows = mill(PHASES, order={"drop": [{"samples": [50, 70]}]}, sample=sample, export=EXPORT)
    padded = [row + [EOS] * (17 - len(row)) for row in rows]
    return mill.folder / "results/t/sample", padded[:740], padded[740:], rows


def test_flat_files_and_parquet(made, tmp_path, monkeypatch):
    import datasets

    data, short, long, unpadded = made
    meta = json.loads((data / "flat/meta.json").read_text())
    assert meta["row_tokens"] == {"train.bin": 17, "train-from-740.bin": 65}
    found = [
        np.fromfile(data / "flat" / n, "<u2").reshape(-1, w).tolist()
        for n, w in meta["row_tokens"].items()
    ]
    assert found == [short, long]
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    train = datasets.load_dataset(str(data / "parquet"), cache_dir=tmp_path)["train"]
    assert list(train["input_ids"]) == short + long
    assert [r["input_ids"][: len(r["input_ids"]) - r["padding"]] for r in train] == unpadded
    assert list(train["source"]) == ["abc"[(max(row) - 1) // 12_000] for row in unpadded]


@pytest.mark.oracle
def test_mosaicml_streaming(made):
    data, short, long, _ = made
    found = oracle("read_mds", data / "mds/train", data / "mds/train-from-740")
    assert [[sample["tokens"] for sample in samples] for samples in found.values()] == [short, long]


@pytest.mark.oracle
def test_datatrove_and_olmo_core(made):
    data, short, _, unpadded = made
    found = oracle("read_rows", data / "nanotron/train", data / "flat/train.bin", 17)
    assert found["datatrove"] == found["olmo"] == short
    for row, positions in zip(unpadded, found["positions"], strict=False):
        assert [p == 0 for p in positions[1 : len(row)]] == [id == EOS for id in row[:-1]]
    assert (data / "nanotron/train/00000.ds.metadata").read_text().startswith("tokenizer.json|2\n")


def test_an_mds_length_that_is_no_rows_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match=r"Remove `export\.mds\.length`"):
        Mill(tmp_path)(PHASES[:1], export={"mds": {"length": 8}})


def test_ids_of_32_bits_get_a_notice(tmp_path, monkeypatch):
    monkeypatch.setattr("ordering.SPAN", 20_000)
    mill = Mill(tmp_path)
    rows = mill(PHASES[:1], export={"flat": True})
    assert np.fromfile(mill.bundle / "data/flat/train.bin", "<u4").reshape(-1, 17).tolist() == rows
    assert "nanoGPT would read them as uint16" in mill.summary["notices"][-1]
