"""`continue_from` keeps what a fresh order promises: holdouts, near-copies, epochs, the ledger."""

import functools
from collections import Counter

import numpy as np
import pytest

import tokenmill as library
from curating import write_records
from ordering import EOS, SPAN, Mill, served
from tokenmill.curate.near.past import PastSearch

MASK = 3 * SPAN + 1  # No source has this word, nor any after it.
HELD_OUT = {"holdout": {"valid": 0.2}}
NEAR = HELD_OUT | {"dedup": "near"}
TEXTS = [range(start, start + 60) for start in range(1, 6000, 60)]


@pytest.fixture
def mill(tmp_path):
    return Mill(tmp_path)


def write(path, texts, score=5):
    records = [{"text": " ".join(f"w{id}" for id in ids), "score": score} for ids in texts]
    write_records(path, records)


def continuing(mill, samples):
    return {"continue_from": {"bundle": str(mill.bundle), "samples": samples}}


def held_out(mill):
    return {id for ids in library.open(mill.bundle, "valid") for id in ids.tolist()} - {EOS}


def require_whole_ledger(summary):
    for name, source in summary["sources"].items():
        splits = [split[name]["documents"] for split in summary["splits"].values() if name in split]
        assert sum(splits) + sum(source["sample_dropped"].values()) == source["documents"]


@pytest.mark.parametrize("change", ["new file", "threshold", "masked", "near is off", "twice"])
@pytest.mark.slow
def test_near_copies_of_held_out_and_read_texts_are_not_trained_on(mill, tmp_path, change):
    copies, least = [[*ids, MASK + n] for n, ids in enumerate(TEXTS)], 0
    write(tmp_path / "a/0.jsonl", TEXTS)
    if change in ("threshold", "near is off"):
        write(tmp_path / "a/1.jsonl", copies, score=9)

    def prepare(rows, order=None, sample=NEAR):
        sources = {"a": {"files": "a", "keep": {"score": {"min": least}}}}
        return mill([(rows, {"a": 1})], sources, order, sample)

    before, valid = prepare(200), held_out(mill)
    least = 6 if change == "threshold" else 0
    if change != "near is off":
        write(tmp_path / ("a/!.jsonl" if change == "new file" else "a/0.jsonl"), copies)
    sample = HELD_OUT if change == "near is off" else NEAR
    rows = prepare(260, continuing(mill, 100), sample)
    if change == "twice":
        write(tmp_path / "a/0.jsonl", [[*ids, MASK] for ids in TEXTS])
        rows = prepare(260, continuing(mill, 140))
    assert rows[:100] == before[:100] and held_out(mill) == valid
    assert valid and valid.isdisjoint(served(rows))
    if change != "near is off":  # Then copies are texts of their own, but never held-out ones.
        # An edited text that the kept rows had only begun may start again.
        again = {(id - 1) // 60 for id, count in served(rows).items() if count > 1 and id != MASK}
        assert len(again) <= (change == "twice")
    require_whole_ledger(mill.summary)


@pytest.mark.parametrize("dedup", [True, False])
def test_only_buckets_that_have_changed_are_searched_for_the_past(
    mill, tmp_path, monkeypatch, dedup
):
    write(tmp_path / "a/0.jsonl", TEXTS + TEXTS)
    before = mill([(200, {"a": 1})], "a", sample={"dedup": "near"})
    read = [ids for ids in TEXTS if ids[-1] in served(before[:100])][:2]
    new = [range(start, start + 60) for start in range(SPAN + 1, SPAN + 300, 60)]
    write(tmp_path / "d/0.jsonl", [[*ids, MASK] for ids in read] + new)
    # Listed first, the copies displace the texts that were read. Outside dedup, they stay anyway.
    sources = {"d": {"files": "d", "dedup": dedup}, "a": {"files": "a"}}
    compared, buckets = set(), PastSearch.buckets

    def noting(self, channel):
        for rows in buckets(self, channel):
            compared.update(np.bincount(rows[:, 1].astype(int) % self.texts).nonzero()[0])
            yield rows

    monkeypatch.setattr(PastSearch, "buckets", functools.wraps(buckets)(noting))
    phases = [(100, {"a": 1}), (18, {"d": 1})]
    rows = mill(phases, sources, continuing(mill, 100), {"dedup": "near"})
    assert MASK not in served(rows) and max(served(rows).values()) == 1
    assert 6 <= len(compared) < 120


def test_a_new_source_never_validates_on_texts_that_were_read(mill, tmp_path):
    read = served(mill([(200, {"a": 1})], "a", sample=HELD_OUT))
    valid = held_out(mill)
    write(tmp_path / "d/0.jsonl", mill.documents["a"] + mill.documents["b"])
    sample = {"holdout": {"valid": 0.5}}
    rows = mill([(200, {"a": 1}), (100, {"d": 1})], "ad", continuing(mill, 200), sample)
    assert valid < held_out(mill) and held_out(mill).isdisjoint(read | served(rows))
    require_whole_ledger(mill.summary)


def test_a_renamed_source_with_a_new_file_validates_once_and_is_all_in_the_ledger(mill):
    mill([(100, {"a": 1})], "a", sample=HELD_OUT)
    valid = [ids.tolist() for ids in library.open(mill.bundle, "valid")]
    mill.add_file("a", "new", 2000)
    mill([(200, {"web": 1})], {"web": {"files": "a"}}, continuing(mill, 50), HELD_OUT)
    assert [ids.tolist() for ids in library.open(mill.bundle, "valid")] == valid
    require_whole_ledger(mill.summary)


def test_a_file_that_is_added_in_the_fourth_epoch_joins_that_epoch(mill):
    mill([(1400, {"a": 1})], "a", sample={"max_epochs": 5})
    first_new = mill.documents["a"][-1].stop
    mill.add_file("a", "new", 1000)
    rows = mill([(1800, {"a": 1})], "a", continuing(mill, 1300), {"max_epochs": 5})
    starts = {ids[0] for ids in mill.documents["a"]}
    order = [id for row in rows for id in row[:-1] if id in starts]
    counts, fifth = Counter(), None
    for at, id in enumerate(order):
        counts[id] += 1
        if fifth is None and counts[id] == (2 if id >= first_new else 5):
            fifth = at
    assert Counter(order[:fifth]) == {id: 1 if id >= first_new else 4 for id in starts}
