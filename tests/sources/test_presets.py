"""The presets for the hub's web corpora, against a loopback hub with their layouts."""

import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hosts import Hub, sha256
from listing import listed, names
from support import make_texts, prepare, source_documents
from tokenmill.base.errors import TokenmillError, UsageError

DUMPS = ["data/CC-MAIN-2013-20/000_00000.parquet", "data/CC-MAIN-2024-10/000_00000.parquet"]
SAMPLES = [f"sample/{size}BT/000_00000.parquet" for size in (10, 100, 350)]
GERMAN = [
    f"data/deu_Latn{part}/000_00000.parquet" for part in ("/train", "/test", "_removed/train")
]
MATH = [
    f"{part}/train-00000-of-00064.parquet"
    for part in ("finemath-3plus", "finemath-4plus", "infiwebmath-4plus")
]
DCLM = [
    f"global-shard_0{n}_of_10/local-shard_0_of_10/shard_00000000_processed.jsonl.zst" for n in "12"
]
REPOS = {
    "HuggingFaceFW/fineweb": DUMPS + SAMPLES,
    "HuggingFaceFW/fineweb-edu": DUMPS + SAMPLES,
    "HuggingFaceFW/fineweb-2": GERMAN,
    "HuggingFaceTB/finemath": MATH,
    "mlfoundations/dclm-baseline-1.0": DCLM,
}


@pytest.fixture(autouse=True)
def corpora(hub):
    for repo, files in REPOS.items():
        hub.commit(repo, {name: name.encode() for name in [*files, "README.md"]})


@pytest.mark.parametrize(
    ("preset", "split", "repo", "files"),
    [
        ("fineweb", None, "fineweb", DUMPS),
        ("fineweb-edu", "train", "fineweb-edu", DUMPS),
        ("fineweb/10BT", None, "fineweb", SAMPLES[:1]),
        ("fineweb-edu/100BT", None, "fineweb-edu", SAMPLES[1:2]),
        ("fineweb-edu/CC-MAIN-2024-10", None, "fineweb-edu", DUMPS[1:]),
        ("fineweb-2/deu_Latn", None, "fineweb-2", GERMAN[:1]),
        ("fineweb-2/deu_Latn", "test", "fineweb-2", GERMAN[1:2]),
        ("finemath/3plus", None, "finemath", MATH[:1]),
        ("finemath/4plus", None, "finemath", MATH[1:2]),
        ("dclm", None, "dclm-baseline-1.0", DCLM),
    ],
)
def test_a_preset_takes_its_own_files_and_no_others(preset, split, repo, files):
    found = listed(preset=preset, split=split)
    assert [file.name for file in found.files] == files
    assert all(f"/{repo}/resolve/{found.revision}/" in file.url for file in found.files)
    assert found.notices == []


def test_a_revision_and_a_mirror_are_used(hub):
    with Hub(hub.cdn) as mirror:
        older = mirror.commit("HuggingFaceFW/fineweb", {DUMPS[0]: b"a"})
        mirror.commit("HuggingFaceFW/fineweb", {DUMPS[1]: b"b"})
        assert names(preset="fineweb", revision=older, mirror=mirror.url) == DUMPS[:1]
    assert hub.requests == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"preset": "fineweb-edu/10bt"}, "fineweb-edu/10BT"),
        ({"preset": "fineweb/"}, "no preset"),
        ({"preset": "finemath/5plus", "revision": "main"}, "no preset"),
        ({"preset": "fineweb-2/de"}, "fineweb-2/deu_Latn"),
        ({"preset": "fineweb/10BT", "split": "test"}, "no split 'test'"),
        ({"preset": "fineweb-2/deu_Latn", "split": "validation"}, "no split 'validation'"),
    ],
)
def test_a_mistake_is_refused_before_any_request(hub, settings, message):
    with pytest.raises(UsageError, match=message):
        listed(**settings)
    assert hub.requests == []


def test_a_dump_that_does_not_exist_is_named():
    with pytest.raises(TokenmillError, match="CC-MAIN-2024-11"):
        listed(preset="fineweb/CC-MAIN-2024-11")


def test_parquet_and_zstd_presets_are_fetched_and_tokenized(hub, tmp_path, model, encode):
    texts, table = make_texts(6), io.BytesIO()
    pq.write_table(pa.table({"text": texts, "int_score": [3, 4] * 3}), table)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    hub.commit("HuggingFaceFW/fineweb-edu", {SAMPLES[0]: table.getvalue()})
    hub.commit("mlfoundations/dclm-baseline-1.0", {DCLM[0]: pa.compress(lines, "zstd", True)})
    edu = {"preset": "fineweb-edu/10BT", "where": {"int_score": 4}}
    sources = {"edu": edu, "dclm": {"preset": "dclm"}}
    summary = prepare(tmp_path, {"tokenizer": {"source": model}, "sources": sources})
    assert source_documents(tmp_path, summary, "edu") == list(map(encode, texts[1::2]))
    assert source_documents(tmp_path, summary, "dclm") == list(map(encode, texts))


def test_c4_is_listed_page_by_page_once_and_pinned(hub):
    files = {f"en/c4-train.{n:05d}-of-01024.json.gz": b"%d" % n for n in range(1024)}
    commit = hub.commit("allenai/c4", files | {"en/c4-validation.00000-of-00008.json.gz": b"v"})
    found = listed(preset="c4/en")
    assert (found.revision, len(hub.gets("/en"))) == (commit, 2)
    assert [(f.name, f.size, f.checksum) for f in found.files] == [
        (name, len(data), f"sha256:{sha256(data)}") for name, data in files.items()
    ]
    assert all(f"/resolve/{commit}/" in file.url for file in found.files)
    hub.commit("allenai/c4", {})
    hub.requests.clear()
    assert (listed(preset="c4/en"), hub.requests) == (found, [])
    assert commit in Path("tokenmill.lock").read_text()


C4_FILES = {
    ("en", "validation"): "en/c4-validation.00000-of-00008.json.gz",
    ("en.noblocklist", "train"): "en.noblocklist/c4-train.00000-of-01024.json.gz",
    ("en.noclean", "train"): "en.noclean/c4-train.00000-of-07168.json.gz",
    ("realnewslike", "train"): "realnewslike/c4-train.00000-of-00512.json.gz",
    ("multilingual/en-multi", "train"): "multilingual/c4-en.tfrecord-00000-of-11264.json.gz",
    ("multilingual/zh", "train"): "multilingual/c4-zh.tfrecord-00000-of-01024.json.gz",
    ("multilingual/zh-Latn", "train"): "multilingual/c4-zh-Latn.tfrecord-00000-of-00008.json.gz",
    ("multilingual/zh", "validation"): "multilingual/c4-zh-validation.tfrecord-00000-of-2.json.gz",
}


def test_each_c4_config_and_split_takes_only_its_own_files(hub):
    hub.commit("allenai/c4", dict.fromkeys(C4_FILES.values(), b"x"))
    for (config, split), name in C4_FILES.items():
        assert names(preset=f"c4/{config}", split=split) == [name]
