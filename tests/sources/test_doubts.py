"""Lists of files that would lose data, read it twice or train on a test set, and their remedies."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from curating import scored, write_records
from listing import RECORD, listed, names, touch
from support import make_texts, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError, UsageError

pytestmark = pytest.mark.usefixtures("hub")
# The files that are meant, those that raise a doubt, and a part of its message.
DOUBTS = [
    ("a.jsonl", "part-0 part-1.gz b.tar.gz c.pdf d.jsonl.part", "may be data"),
    ("a.md", " ".join(f"{n}.py" for n in range(30)), "may be data"),
    ("a.jsonl b.csv", "a.jsonl.gz b.parquet", "two forms"),
    ("part-0.json", "_temporary/0/part-0.json", "Spark"),
    ("train.jsonl", "validation.jsonl test.jsonl", "named like test"),
    ("web.jsonl", "gsm8k_test.jsonl", "named like test"),
    ("train/1.txt wiki.train.txt", "test/1.txt wiki.valid.txt", "named like test"),
    ("a.parquet", "urls.txt", "describe the data"),
]


@pytest.mark.parametrize("where", ["a folder", "the hub"])
@pytest.mark.parametrize(("meant", "doubted", "message"), DOUBTS)
def test_a_doubt_stops_the_run_and_its_skip_can_be_pasted(hub, where, meant, doubted, message):
    paths = [f"data/{name}" for name in f"{meant} {doubted}".split()]
    source = {"files": "data"} | ({"hub": "org/set"} if where == "the hub" else {})
    touch(*paths), hub.commit("org/set", dict.fromkeys(paths, RECORD))
    with pytest.raises(UsageError, match=message) as refusal:
        listed(**source)
    skip = yaml.safe_load(re.search(r"`(skip: .*?)`", str(refusal.value))[1])
    assert {name.removeprefix("data/") for name in names(**source, **skip)} == {*meant.split()}
    assert len(skip["skip"]) <= 8
    assert len(names(**source | {"files": paths})) == len(paths)


@pytest.mark.parametrize(
    "others",
    [
        "README.md LICENSE.txt get.sh load.py a.log logo.png .cache/x a.sha256 _SUCCESS _metadata",
        "train_times.txt test_plan.md dev/notes.txt",
        "a.md",
        "b.0.jsonl b.1.jsonl",
    ],
)
def test_ordinary_folders_raise_no_doubt(others):
    touch("data/a.txt", *(f"data/{name}" for name in others.split()))
    assert "a.txt" in names(files="data")


def test_test_files_are_read_where_the_config_asks_for_them():
    touch("data/train/a.jsonl", "data/test/a.jsonl", "data/dev-0.jsonl")
    assert len(names(files=["data/train", "data/test", "data/dev*"])) == 3
    assert len(names(files="data", weight=0)) == 3
    assert names(files="data", skip=["test", "dev-0.jsonl"]) == ["train/a.jsonl"]


def test_a_file_that_joins_others_or_copies_one_is_refused(curate):
    parts = [write_jsonl(Path(f"data/part-{n}.jsonl"), make_texts(9, n)) for n in range(2)]
    Path("data/all.jsonl").write_bytes(b"".join(map(Path.read_bytes, parts)))
    with pytest.raises(UsageError, match=r"all\.jsonl joins part-0\.jsonl, part-1\.jsonl"):
        listed(files="data")
    Path("data/all.jsonl").unlink(), shutil.copy(parts[0], "data/part-0 (1).jsonl")
    with pytest.raises(TokenmillError, match=r"part-0\.jsonl repeats data/part-0 \(1\)"):
        curate(a={"files": "data"})
    assert curate({"dedup": True}, a={"files": "data"}).dropped() == {"duplicate": 9}


def test_all_problems_are_listed_at_once_before_any_job(tmp_path, model):
    touch(
        "a/1.jsonl", "a/1.jsonl.gz", "a/x.dat", "b/mail.jsonl", "c/1.jsonl", "e/1.jsonl", "e/x.dat"
    )
    sources = {"a": {"files": "a"}, "b": {"files": "b", "skip": ["mial.jsonl"]}}
    sources |= {"c": {"files": "c"}, "d": {"files": "c"}}
    config = {"name": "t", "tokenizer": {"source": model}, "sources": sources}
    write_config(tmp_path, config | {"sample": {"decontaminate": {"files": "e"}}})
    lines = tokenmill("plan", status=2).stderr.splitlines()
    wanted = (
        "may be data",
        "two forms",
        "mean 'mail.jsonl'",
        "decontaminate: these",
        "c and d overlap",
    )
    assert all(text in line for text, line in zip(wanted, lines, strict=True))


@pytest.mark.parametrize(
    "name", ["config/config.yml", "config.yaml", "config/mine.yaml", "run.yml"]
)
def test_a_config_under_another_name_does_not_start_the_demo(name):
    Path("config").mkdir()
    Path(name).write_text("name: mine\nsources: {}\n")
    assert f"{name} looks like a config" in tokenmill("plan", status=2).stderr


@pytest.mark.parametrize("ordered", [False, True])
def test_sources_that_draw_the_same_documents_need_leave_to(curate, ordered):
    write_records(Path("web.jsonl"), [r | {"other": r["text"].upper()} for r in scored(100)])
    web, best = {"files": "web.jsonl"}, {"files": "web.jsonl", "keep": {"score": {"min": 4}}}
    phases = [{"tokens": 640, "mix": {name: 1}} for name in "ab"]
    more = {"order": {"length": 16, "phases": phases}} if ordered else {}
    with pytest.raises(TokenmillError, match=r"a and b overlap.* sources\.b `max_epochs: 2`"):
        curate(more=more, a=web, b=best)
    curate(more=more, a=web, b=best | {"max_epochs": 2})
    curate(more=more, a=web | {"keep": {"score": {"max": 3}}}, b=best)
    curate(more=more, a=web | {"text_field": "other"}, b=best)
