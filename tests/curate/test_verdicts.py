"""Thresholds and scoring functions that would silently do something else than they say."""

import re

import pytest
import yaml

from curating import scored, write_records
from support import make_texts, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.plan.user_code import code_checksum

PROSE = "The people of the town have built a bridge over the river, and walk with pride to work."
GERMAN = (
    "Die Leute aus der Stadt haben eine Brücke über den Fluss gebaut und gehen stolz zur Arbeit. "
)


def test_a_filter_that_takes_nine_tenths_at_its_defaults_must_be_meant(curate, tmp_path):
    texts = [f"{PROSE} " * 4, *(GERMAN * 4 + "Ja" * n for n in range(19))]
    write_jsonl(tmp_path / "a.jsonl", texts)
    with pytest.raises(TokenmillError, match=r"remove 19 of 20 .*min_stop_words") as refusal:
        curate(a={"files": "a.jsonl", "filters": "gopher_quality"})
    stated = yaml.safe_load(re.findall(r"`(.*?)`", str(refusal.value))[-1])
    assert curate(a={"files": "a.jsonl", "filters": stated}).kept(texts) == [0]


@pytest.mark.parametrize("files", [1, 70], ids=["a shard each", "grouped"])
@pytest.mark.parametrize("condition", [{"min": 1}, {"not_in": [0]}])
def test_a_file_that_lacks_a_keep_field_stops_the_run(curate, tmp_path, files, condition):
    for number in range(files):
        write_records(tmp_path / f"a/{number}.jsonl", scored(3, number))
    write_jsonl(tmp_path / "a/new.jsonl", make_texts(2, 99))
    with pytest.raises(TokenmillError, match=r"no record of a/new\.jsonl has a value for 'score'"):
        curate(a={"files": "a", "keep": {"score": condition}})


def test_a_file_of_nulls_passes_not_in(curate, tmp_path):
    write_records(tmp_path / "a/0.jsonl", scored(5))
    write_records(tmp_path / "a/1.jsonl", [record | {"score": None} for record in scored(5, 1)])
    assert curate(a={"files": "a", "keep": {"score": {"not_in": [0]}}}).dropped() == {
        "keep:score": 1
    }


@pytest.mark.parametrize(
    ("good", "odd", "limit"),
    [
        ("3.5", "3,5", 3),
        ("2024-06-02", "02/06/2024", "2024-01-01"),
        ("2024-06-02", "2024-6-2", "2024-01-01"),
        ("2024-06-02", 1717286400, "2024-01-01"),
        ("2024/06/02", "2024-06-02", "2024/01/01"),
    ],
)
def test_a_value_that_cannot_be_compared_stops_the_run(curate, tmp_path, good, odd, limit):
    write_records(tmp_path / "a.jsonl", [{"text": "a", "x": good}, {"text": "b", "x": odd}])
    with pytest.raises(TokenmillError, match=f"cannot be compared .* such as '{odd}' in a.jsonl"):
        curate(a={"files": "a.jsonl", "keep": {"x": {"min": limit}}})


def test_line_ends_change_no_verdict(curate, tmp_path):
    text = "\n\n".join(make_texts(6, words=(20, 30)))
    write_jsonl(tmp_path / "a.jsonl", [text, text.replace("\n", "\r\n")])
    assert not curate(
        a={"files": "a.jsonl", "filters": ["fineweb_quality", "gopher_repetition"]}
    ).dropped()


def test_every_local_import_of_a_function_is_watched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = {
        "scores.py": "import json, numpy\ndef f(texts):\n    from lists import words",
        "lists/__init__.py": "",
        "lists/words.py": "from .deep import BLOCKED\nimport scores",
        "lists/deep.py": "BLOCKED = []",
        "unused.py": "",
    }
    (tmp_path / "lists").mkdir()
    for name, text in code.items():
        (tmp_path / name).write_text(text)
    for name, text in code.items():
        before = code_checksum("scores")
        (tmp_path / name).write_text(f"{text}\n# Edited.")
        assert (code_checksum("scores") == before) == (name == "unused.py")


def test_a_function_gets_full_batches_from_small_files(curate, tmp_path):
    for number, text in enumerate(make_texts(200)):
        write_jsonl(tmp_path / f"a/{number}.jsonl", [text])
    (tmp_path / "sizes.py").write_text("def f(texts):\n    return {'n': [len(texts)] * len(texts)}")
    curate(a={"files": "a", "annotate": "sizes:f", "keep": {"n": {"min": 2}}})
    assert curate.dropped().get("keep:n", 0) <= 1
