"""A local copy of a hub data set is read as its card says."""

from pathlib import Path

import pytest

from listing import listed, names, touch
from tokenmill.base.errors import UsageError
from tokenmill.config.load import parse_config
from tokenmill.steps.planning import plan_run

CARD = """---
license: mit
configs:
- config_name: default
  data_files:
  - {split: train, path: data/train-*}
  - {split: test, path: [data/test-*]}
- config_name: small
  data_files: small/**.jsonl
---
# About
"""


@pytest.fixture(autouse=True)
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    touch(*(f"c/{name}.jsonl" for name in ("data/train-0", "data/test-0", "small/en/a")))
    touch("c/dataset_infos.json", "c/.gitattributes")
    Path("c/README.md").write_bytes(CARD.replace("\n", "\r\n").encode("utf-8-sig"))


def test_the_card_chooses_the_files_and_the_others_are_named():
    assert names(files="c") == ["data/train-0.jsonl"]
    assert "c/data/test-0.jsonl, c/small/en/a.jsonl" in listed(files="c").notices[0]
    assert names(files="c", split="test") == ["data/test-0.jsonl"]
    assert names(files="c", config="small") == ["small/en/a.jsonl"]
    with pytest.raises(UsageError, match="its card names test, train"):
        names(files="c", split="dev")
    with pytest.raises(UsageError, match="Did you mean 'small'"):
        names(files="c", config="smal")


def test_the_card_is_heeded_from_below_and_where_it_names_only_folders():
    Path("c/README.md").write_text(CARD.replace("data/test-*", "data/b*"))
    touch("c/data/b.jsonl")
    for files in "c/data", "c/**/*.jsonl":
        with pytest.raises(UsageError, match=r"its card calls these test .* \[.c/data/b.jsonl.\]"):
            listed(files=files)
    Path("c/README.md").write_text("---\nconfigs: [{config_name: en, data_dir: data}]\n---\n")
    assert names(files="c", config="en") == ["data/b.jsonl", "data/train-0.jsonl"]
    assert names(files="c", split="test") == ["data/test-0.jsonl"]


def test_without_a_card_metadata_is_passed_over():
    Path("c/README.md").unlink()
    assert names(files="c", skip=["data/test-*"]) == ["data/train-0.jsonl", "small/en/a.jsonl"]


def test_decontamination_reads_every_split(model):
    settings = {"name": "t", "tokenizer": {"source": str(model)}, "sources": {"s": {"files": "c"}}}
    plan = plan_run(parse_config(settings | {"sample": {"decontaminate": {"files": "c"}}})).plan
    assert "data/test-0.jsonl" in [file.name for file in plan.evaluation_files]


def test_a_glob_under_a_folder_with_brackets_in_its_name():
    touch("[raw]/x/a.jsonl", "r/x/b.jsonl")
    assert names(files="[raw]/*/*.jsonl") == ["x/a.jsonl"]
    assert names(files="[qr]/*/*.jsonl") == ["r/x/b.jsonl"]


def test_archives_in_a_folder_are_read_only_if_nothing_is_unpacked_beside_them():
    touch("d/a.tar.gz", "d/AA/wiki_00")
    assert names(files="d") == ["AA/wiki_00", "a.tar.gz"]
    touch("d/a.txt")
    with pytest.raises(UsageError, match=r"would not be read: AA/wiki_00, a\.tar\.gz"):
        names(files="d")
