"""Which files a folder or a glob stands for."""

import os
from pathlib import Path

import pytest

from listing import listed, names, touch
from tokenmill.base.errors import UsageError


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_folder_names_what_it_passes_over():
    touch("data/a.jsonl", "data/sub/B.JSONL.GZ", "data/README.md", "data/x.png", "data/.git/c.json")
    Path("data/sub/loop").symlink_to("..")
    Path("data/empty.jsonl").touch()
    found = listed(files="data")
    assert [file.name for file in found.files] == ["a.jsonl", "empty.jsonl", "sub/B.JSONL.GZ"]
    assert found.notices == [
        "passed over, as not data: README.md, x.png",
        "empty, as a failed export may leave them: empty.jsonl",
    ]


def test_globs():
    touch("data/a.jsonl", "data/b.JSONL", "data/part-0", "data/README.md", "results/x.jsonl")
    assert names(files="**/*.jsonl") == ["data/a.jsonl", "data/b.JSONL"]
    assert names(files="data/*") == ["a.jsonl", "b.JSONL", "part-0"]
    assert names(files="data/*.md") == ["README.md"]
    assert names(files=["data/a.jsonl", "./data/a.jsonl", os.path.abspath("data/a.*")]) == [
        "a.jsonl"
    ]
    assert names(files="data/b.jsonl") == ["b.JSONL"]
    with pytest.raises(UsageError, match=r"data/\*\.csv matches no data file"):
        listed(files="data/*.csv")


@pytest.mark.parametrize("files", [".", "**/*.json"])
def test_a_staged_copy_is_never_input(files):
    touch("a.json", f"scratch/tokenmill-{os.getuid()}/files/b.json")
    assert names(files=files) == ["a.json"]


def test_a_split_that_nothing_has_is_refused():
    touch("data/train.jsonl", "data/validation.jsonl")
    with pytest.raises(UsageError, match="name the split's own files"):
        names(files="data", split="train")


def test_a_file_that_links_list_again_is_read_once_under_its_own_name():
    touch("data/v2/a.jsonl", "elsewhere/b.jsonl")
    Path("data/latest").symlink_to("v2")
    Path("data/a-link.jsonl").symlink_to("v2/a.jsonl")
    Path("data/b.jsonl").symlink_to("../elsewhere/b.jsonl")
    found = listed(files="data")
    assert [file.name for file in found.files] == ["b.jsonl", "v2/a.jsonl"]
    assert "data/latest/a.jsonl is v2/a.jsonl" in found.notices[-1]
    assert names(files="data/latest") == ["a.jsonl"]
    assert found.names["data/latest/a.jsonl"] == "v2/a.jsonl"
    assert names(files="data", root="data/latest") == ["a.jsonl", "../b.jsonl"]
    assert names(files="data", skip=["v2/a.jsonl"]) == ["b.jsonl"]
    assert names(files="data", skip=["latest/*"]) == ["b.jsonl", "v2/a.jsonl"]


def test_root_sets_the_names_and_must_hold_a_file():
    touch("web/2023/a.jsonl", "web/2024/a.jsonl")
    assert names(files="web", root="web/2023/") == ["a.jsonl", "../2024/a.jsonl"]
    assert names(files="web/2024", root=".") == ["web/2024/a.jsonl"]
    with pytest.raises(UsageError, match="`root` is web/2032, but none of the files"):
        listed(files="web", root="web/2032")
