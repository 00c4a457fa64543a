"""Edits run before the tokenizer, are in the ledger, and move no document."""

import json
import re
import sys
from itertools import pairwise

import pytest

import tokenmill as package
from curating import Curator, write_records
from ordering import Mill, served
from support import make_texts, tokenmill, write_config
from tokenmill.base.errors import TokenmillError
from tokenmill.edit import pii as patterns
from tokenmill.edit.c4_lines import c4_lines
from tokenmill.edit.pii import pii

FIVE = "One two three. Four five! Six seven? Eight nine. Ten more."


@pytest.fixture
def curate(tmp_path, model, encode, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield Curator(tmp_path, model, encode)
    sys.modules.pop("edits", None)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Write to jo.e+x@mail.co.uk.", "Write to email@example.com."),
        ("<a@b.org>,c@163.com", "<email@example.com>,email@example.com"),
        ("邮箱是josé@uni.es。", "邮箱是email@example.com。"),
        (
            "At 8.8.8.8, 151.101.1.69:80 and root@93.184.216.34.",
            "At 192.0.2.1, 192.0.2.1:80 and root@192.0.2.1.",
        ),
        ("[2606:4700:4700::1111]:53", "[2001:db8::1]:53"),
        *(
            (text, text)
            for text in [
                *(
                    "version 1.2.3.4",
                    'Version="4.0.1.2"',
                    "v1.2.3.4",
                    "section 4.2.1.3",
                    "x==1.2.3.4",
                ),
                *(
                    "react@18.2.0",
                    "react@18.2.0-rc.next",
                    "logo@2x.png",
                    "x@w.T",
                    "git@github.com:a/b",
                ),
                *("1.3.6.1.4.1.311", "10.0.0.1 127.0.0.1 192.168.1.1 255.255.255.0", "1.2.3.256"),
                *("a[2000::2]", "2024:12:31 10:11:12", "fe80::1", "@user.name", "1234.5.6.7"),
            ]
        ),
    ],
)
def test_pii(text, wanted):
    assert pii(text) == wanted == pii(wanted)


def test_no_pattern_of_pii_repeats_without_bound():
    """That, and the bounded look back, is what makes its time linear."""
    for name in "DOMAIN", "MAILBOX_BACKWARDS", "OCTETS", "OCTET_BACKWARDS", "NUMBERING", "GROUPS":
        outside_sets = re.sub(r"\[[^]]*\]", "", getattr(patterns, name).pattern)
        assert not re.search(r"(?<!\})[*+]|,\}", outside_sets)


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("  It is kept.[1][edit] ", "It is kept."),
        ('He said "yes"', 'He said "yes"'),
        *(
            (line, "")
            for line in [
                "No mark here",
                "It trails off...",
                "Two words.",
                "a b " + "x" * 1000 + ".",
            ]
        ),
        *(
            (line, "")
            for line in ["Enable JavaScript { now.", "Read our Privacy Policy.", "A { menu"]
        ),
        ("Some Lorem Ipsum here.", None),
        ("Code has { braces.", None),
    ],
)
def test_c4_lines(line, wanted):
    assert c4_lines(f"{FIVE}\r\n{line}") == (
        None if wanted is None else f"{FIVE}\n{wanted}".strip()
    )
    assert c4_lines(FIVE.removesuffix(" Ten more.")) is None


def test_the_ledger_filters_and_duplicates_see_the_edited_text(curate, tmp_path, encode):
    texts = [f"Menu\n{FIVE} Ask {name}@b.com." for name in "xy"] + ["Too short a page.", FIVE]
    write_records(tmp_path / "a.jsonl", [{"text": text, "n": n} for n, text in enumerate(texts)])
    (tmp_path / "edits.py").write_text(
        "def menus(texts):\n    return {'menus': [t.count('Menu') for t in texts]}\n"
    )
    source = {"files": "a.jsonl", "edit": ["pii", "c4_lines"], "annotate": "edits:menus"}
    entry = curate({"dedup": True}, a=source | {"keep": {"menus": {"max": 0}}}).summary["sources"][
        "a"
    ]
    assert curate.splits["train"]["a"] == [
        tuple(encode(t)) for t in (f"{FIVE} Ask email@example.com.", FIVE)
    ]
    assert (entry["edited"], entry["dropped"]) == ({"pii": 2, "c4_lines": 2}, {"edit:c4_lines": 1})
    assert entry["sample_dropped"] == {"duplicate": 1}


def test_a_users_edit_sees_fields_and_is_watched(curate, tmp_path, encode):
    write_records(tmp_path / "a.jsonl", [{"text": "Some text.", "n": n} for n in range(3)])
    source = {"files": "a.jsonl", "fields": "n", "edit": "edits:f"}

    def run(result):
        (tmp_path / "edits.py").write_text(f"def f(records):\n    return {result}\n")
        sys.modules.pop("edits", None)
        return curate(a=source).splits["train"]["a"]

    assert run("[r['text'] * r['n'] or None for r in records]") == [
        tuple(encode("Some text." * n)) for n in (1, 2)
    ]
    assert run("['Other.' for r in records]") == [tuple(encode("Other."))] * 3
    with pytest.raises(TokenmillError, match="did not return a list of 3 results"):
        run("records")
    with pytest.raises(TokenmillError, match="must give the same text each time"):
        run("[str(__import__('random').random()) for r in records]")


def test_texts_that_an_edit_makes_equal_are_in_one_split(curate, tmp_path):
    texts = [f"{text} u{n}@b.com" for text in make_texts(40) for n in range(3)]
    write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    for holdout in 0.2, {"tokens": 900}:
        before = curate({"holdout": {"valid": holdout}}, a={"files": "a.jsonl"}).summary["splits"]
        splits = curate(
            {"holdout": {"valid": holdout}}, a={"files": "a.jsonl", "edit": "pii"}
        ).splits
        assert len(splits["valid"]["a"]) == before["valid"]["a"]["documents"]
        assert splits["train"]["a"] and not {*splits["valid"]["a"]} & {*splits["train"]["a"]}


@pytest.mark.parametrize(
    "result", ["r['text'] + ' w47000 w47001'", "r['text'].partition(' ')[2] or None"]
)
def test_an_edit_in_mid_run_replays_nothing_and_keeps_the_holdout(curate, tmp_path, result):
    mill, sample = Mill(tmp_path), {"holdout": {"valid": 0.2}, "max_epochs": 2}
    before = mill([(150, {"a": 1})], "a", sample=sample)
    held = {id for ids in package.open(mill.bundle, "valid") for id in ids.tolist()} - {0}
    (tmp_path / "edits.py").write_text(f"def f(records):\n    return [{result} for r in records]\n")
    order = {"continue_from": {"bundle": str(mill.bundle), "samples": 150}}
    rows = mill([(280, {"a": 1})], {"a": {"files": "a", "edit": "edits:f"}}, order, sample)
    counts = {id: n for id, n in served(rows).items() if id < 47_000}
    assert rows[:150] == before and max(counts.values()) == 1 and not held & counts.keys()
    # An added ending must not be served apart from its document, which was read before.
    ids = [id for row in rows[150:] for id in row[:-1]]
    assert all(a not in (0, 47_001) for a, b in pairwise(ids) if b == 47_000)


def test_preview_shows_before_and_after(tmp_path, model):
    (tmp_path / "a.jsonl").write_text(
        json.dumps({"text": "A word. " * 100 + "Ask a@b.com."}) + "\n"
    )
    sources = {"a": {"files": "a.jsonl", "edit": "pii"}}
    write_config(tmp_path, {"name": "t", "tokenizer": {"source": model}, "sources": sources})
    shown = tokenmill("preview", cwd=tmp_path).stdout
    assert re.search(r"before .*a@b\.com.*\n +after .*email@example\.com", shown)
