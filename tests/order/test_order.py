"""The order's rows: the past stays, nothing is replayed or skipped, and the mix holds."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenmill as package
from ordering import EOS, Mill, require_no_replay_or_skip, served, source_of
from staging import identities
from support import SAMPLES, needs_samples, prepare, tokenmill, write_config
from tokenmill.base.errors import TokenmillError
from tokenmill.bundle.order import Phase, find_order
from tokenmill.formats import spills
from tokenmill.order import cursor, segments
from tokenmill.order.schedule import Schedule

MIX = {"a": 0.7, "b": 0.3}
PHASES = st.lists(
    st.tuples(
        st.integers(1, 25),
        st.dictionaries(st.sampled_from("abc"), st.integers(1, 5), min_size=1),
        st.sampled_from([4, 16, 50]),
        st.sampled_from(["concat", "best-fit"]),
    ),
    min_size=1,
    max_size=3,
)


@pytest.fixture
def mill(tmp_path):
    return Mill(tmp_path)


def continuing(mill, samples):
    return {"continue_from": {"bundle": str(mill.bundle), "samples": samples}}


@pytest.mark.slow
@settings(max_examples=12)
@given(PHASES, PHASES, st.integers(0, 9), st.floats(0, 1))
def test_no_change_moves_the_past_or_replays_a_token(tmp_path_factory, first, later, more, share):
    mill = Mill(tmp_path_factory.mktemp("order"))
    before = mill(first)
    longer = [*first[:-1], (first[-1][0] + more, *first[-1][1:]), *later[:1]]
    after = mill(longer)
    assert after[: len(before)] == before
    require_no_replay_or_skip(mill, after)

    mill.add_file("a", "new", 3000)
    kept = int(share * len(after))
    rows = mill([*longer, *later], order=continuing(mill, kept), sample={"seed": 7})
    assert rows[:kept] == after[:kept]
    require_no_replay_or_skip(mill, rows)


@pytest.mark.slow
@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_no_block_size_or_file_name_changes_a_row(mill, tmp_path, monkeypatch, packing):
    monkeypatch.setattr(cursor, "WINDOW", 20)
    phases = [(300, MIX, 16, packing), (200, MIX, 24, "best-fit"), (100, MIX)]
    before = mill(phases, sample={"max_epochs": 2})
    lines = (tmp_path / "a/0.jsonl").read_text().splitlines(keepends=True)
    shutil.rmtree(tmp_path / "a"), (tmp_path / "a").mkdir()
    for number in range(3):
        (tmp_path / f"a/x{number}.jsonl").write_text("".join(lines[::-1][number::3]))
    monkeypatch.setattr(spills, "ROWS_IN_MEMORY", 37)
    monkeypatch.setattr(cursor, "SPANS_AT_ONCE", 5)
    monkeypatch.setattr(cursor, "ROWS_AT_ONCE", 3)
    monkeypatch.setattr(segments, "TOKENS_AT_ONCE", 100)
    more = {"shards": {"size": 3000, "dtype": "int64"}}
    assert mill(phases, sample={"max_epochs": 2, "part_size": "1MB"}, **more) == before
    assert mill(phases, sample={"max_epochs": 2, "seed": 1})[:5] != before[:5]


def test_concatenated_rows_share_one_token_through_all_phases(mill):
    rows = mill([(50, MIX), (20, {"a": 1, "b": 1}, 64)])
    assert [len(row) for row in rows] == [17] * 50 + [65] * 20
    for name in "ab":
        own = [row for row in rows if source_of(row) == name]
        assert [row[-1] for row in own[:-1]] == [row[0] for row in own[1:]]


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_a_source_is_used_up_before_it_is_shuffled_anew(mill, packing):
    rows = mill([(1000, {"a": 1}, 16, packing)], sample={"max_epochs": 3})
    starts = {ids[0] for ids in mill.documents["a"]}
    order = [id for row in rows for id in row[:-1] if id in starts]
    first, second = order[: len(starts)], order[len(starts) : 2 * len(starts)]
    assert {*first} == {*second} == starts and first[:5] != second[:5]
    tokens = sum(len(ids) + 1 for ids in mill.documents["a"])
    assert mill.summary["sources"]["a"]["epochs"] == pytest.approx(16_000 / tokens, rel=0.05)


def test_copies_of_a_text_are_not_neighbours(mill, tmp_path):
    (tmp_path / "a/0.jsonl").write_text(2 * (tmp_path / "a/0.jsonl").read_text())
    starts = {ids[0] for ids in mill.documents["a"]}
    order = [id for row in mill([(700, {"a": 1})]) for id in row[:-1] if id in starts]
    assert np.count_nonzero(np.diff(order) == 0) < 5 and max(Counter(order).values()) == 2


def test_best_fit_cuts_only_long_documents_and_pads_after_an_end(mill):
    rows = mill([(200, {"a": 1}, 24, "best-fit")])
    holders = Counter(id for row in rows for id in row)
    for ids in (ids for ids in mill.documents["a"] if len(ids) < 25 and ids[0] in holders):
        row = next(row for row in rows if ids[0] in row)
        assert row[row.index(ids[0]) :][: len(ids) + 1] == [*ids, EOS]
    assert all(row[-1] == EOS for row in rows if len(row) < 25)
    padding = sum(25 - len(row) for row in rows) / (200 * 24)
    assert mill.summary["order"]["phases"][0]["padding"] == pytest.approx(padding, abs=1e-6)


@needs_samples
def test_best_fit_pads_under_a_hundredth_of_c4(tmp_path):
    config = {
        "tokenizer": {"source": SAMPLES / "tokenizer/tokenizer.model.v1"},
        "sources": {"c4": {"files": SAMPLES / "c4/c4-sample.00000-of-00001.json.gz"}},
        "order": {"length": 2048, "packing": "best-fit", "phases": [{"tokens": "500k"}]},
    }
    (phase,) = prepare(tmp_path, config)["order"]["phases"]
    assert phase["padding"] < 0.01 and phase["epochs"]["c4"] > 0.8


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(1, 64))
def test_the_mix_holds_in_every_batch(weights, batch):
    mix = {str(n): weight / sum(weights) for n, weight in enumerate(weights)}
    schedule = Schedule(Phase("p", 0, 700, 1, "concat", mix))
    totals = np.cumsum(np.eye(len(mix))[schedule.sources(0, 700)], axis=0)
    error = totals[batch:] - totals[:-batch] - batch * np.array([*mix.values()])
    assert np.abs(error).max() < (1 if len(mix) <= 2 else 2)
    assert schedule.counts(batch) == totals[batch - 1].tolist()


@pytest.mark.parametrize("weights", [(1, 1e-6), (1, 1e-7), (1, 3e-9), (7, 4), (5, 6, 1e-6, 2e-8)])
def test_a_weight_is_met_to_within_a_sample_however_small(weights):
    mix = {str(n): weight / sum(weights) for n, weight in enumerate(weights)}
    schedule, shares = Schedule(Phase("p", 0, 4 * 10**9, 1, "concat", mix)), [*mix.values()]
    for rows in 10**5, 6_300_000, 3_600_000_001:
        counts, stop = np.array(schedule.counts(rows)), rows + 700_000
        assert np.abs(counts - rows * np.array(shares)).max() <= 1 and counts.sum() == rows
        later = np.bincount(schedule.sources(rows, stop), minlength=len(mix))
        assert (counts + later).tolist() == schedule.counts(stop)


def test_an_export_without_a_mask_is_refused_much_padding(tmp_path):
    mill, padded = Mill(tmp_path, longest=12), [(50, {"a": 1}, 16, "best-fit")]
    mill(padded, export={"flat": True})
    (tmp_path / "a/0.jsonl").write_text(
        "".join(f'{{"text": "w{n} w1 w2 w3 w4 w5 w6 w7 w8 w9"}}\n' for n in range(1, 99))
    )
    mill(padded, export={"parquet": True})
    with pytest.raises(
        TokenmillError, match=r"3\d% of the phase phase-1 is padding, and export.flat"
    ):
        mill(padded, export={"flat": True})


def test_a_longer_run_rewrites_only_its_last_segment(mill, tmp_path):
    mill([(200, MIX)])
    before, count = (
        identities(tmp_path / "results/t/sample/train"),
        len(mill.summary["order"]["segments"]),
    )
    mill([(400, MIX), (20, {"c": 1})])
    after = identities(tmp_path / "results/t/sample/train")
    changed = {path.name.partition(".")[0] for path in before if before[path] != after[path]}
    assert len(changed) == 1 < count
    assert "the first 200 of these 420 samples" in (tmp_path / "results/t/outcome.txt").read_text()
    old = mill([(400, MIX)])
    new = mill([(130, MIX), (270, {"a": 1, "b": 1})])
    sample = next(n for n in range(400) if old[n] != new[n])
    assert f"from sample {sample} on" in (tmp_path / "results/t/outcome.txt").read_text()


def test_a_drop_moves_no_other_sample_and_rewrites_nothing(mill, tmp_path):
    rows, before = mill([(200, MIX)]), identities(tmp_path / "results/t/sample/train")
    drop = {"drop": [{"samples": [50, 90]}, {"samples": [0, 3]}, {"samples": [80, 100]}]}
    left = mill([(200, MIX)], order=drop)
    assert left == rows[3:50] + rows[100:] == [row.tolist() for row in package.open(mill.bundle)]
    assert identities(tmp_path / "results/t/sample/train") == before

    later = mill([(300, MIX)], order=continuing(mill, 60))
    assert later[:60] == left[:60] and len(later) == 247
    assert not served(later).keys() & served([row[1:-1] for row in rows[50:100]]).keys()
    with pytest.raises(TokenmillError, match="`drop` would change the 60 samples"):
        mill([(300, MIX)], order=continuing(mill, 60) | {"drop": [{"samples": [9, 10]}]})


def test_a_drop_past_the_kept_samples_waits_until_the_new_order_exists(mill):
    mill([(100, MIX)])
    order, drop = continuing(mill, 60), {"drop": [{"samples": [70, 80]}]}
    with pytest.raises(TokenmillError, match=r"\[70, 80\] is past the samples that are kept"):
        mill([(100, MIX)], order=order | drop)
    rows = mill([(100, MIX)], order=order)
    assert mill([(100, MIX)], order=order | drop) == rows[:70] + rows[80:]


@pytest.mark.slow
def test_a_continued_run_reads_every_unread_token_whatever_has_changed(mill, tmp_path):
    sample = {"holdout": {"valid": 0.1}}
    before = mill([(200, MIX)], sample=sample)
    valid = [ids.tolist() for ids in package.open(mill.bundle, "valid")]
    mill.add_file("a", "new", 3000)
    sources = {"renamed": {"files": "a"}, "c": {"files": "c"}}
    phases = [(120, {"c": 1}), (500, {"renamed": 1})]
    changed = {"max_epochs": 2, "seed": 3}
    rows = mill(phases, sources, continuing(mill, 120), changed)
    assert rows[:120] == before[:120]
    assert [ids.tolist() for ids in package.open(mill.bundle, "valid")] == valid
    summarized = mill.summary["splits"]["valid"].values()
    assert sum(source["tokens"] for source in summarized) == sum(map(len, valid))
    wanted = {id for ids in mill.documents["a"] for id in ids} - {id for ids in valid for id in ids}
    own = [row for row in rows if source_of(row) == "a"]
    assert served(own).keys() == wanted
    last_new = max(
        n for n in range(1, len(own)) if len(served(own[: n + 1])) > len(served(own[:n]))
    )
    assert max(served(own[:last_new]).values()) == 1

    again = mill([*phases, (10, {"c": 1})], sources, continuing(mill, 400), changed)
    assert again[:400] == rows[:400]


def test_a_link_that_has_moved_to_another_order_is_not_continued(mill, tmp_path):
    before, link = (
        mill([(50, MIX)]),
        {"continue_from": {"bundle": "results/t/bundle", "samples": 30}},
    )
    trained = mill.bundle
    mill([(50, MIX)], sample={"seed": 1})
    write_config(tmp_path, mill.config([(50, MIX)], sample={"seed": 1}))
    tokenmill("gc", cwd=tmp_path)
    with pytest.raises(
        TokenmillError, match=f"Name the bundle that you trained on: .*{trained.name}"
    ):
        mill([(50, MIX)], order=link)
    link["continue_from"]["bundle"] = str(trained)
    assert mill([(50, MIX)], order=link, sample={"seed": 1})[:30] == before[:30]
    with pytest.raises(TokenmillError, match="keeps samples of length 16 where"):
        mill([(50, MIX, 64)], order=link)


def test_gc_spares_the_bundle_that_is_continued(mill, tmp_path):
    mill([(50, MIX)])
    unused = mill.bundle
    mill([(60, MIX)])
    continued, order = mill.bundle, continuing(mill, 30)
    mill([(70, MIX)], order=order)
    write_config(tmp_path, mill.config([(70, MIX)], order=order))
    tokenmill("gc", cwd=tmp_path)
    assert continued.exists() and not unused.exists()


@pytest.mark.parametrize(("rows", "epochs"), [(420, 1), (620, 1.5)])
def test_a_shortfall_fails_before_any_token_is_written(mill, tmp_path, rows, epochs):
    with pytest.raises(TokenmillError, match=r"sources\.a runs out in the phase phase-2"):
        mill(
            [(10, MIX), (rows, {"a": 1})], sample={"holdout": {"valid": 0.01}, "max_epochs": epochs}
        )
    assert not list(tmp_path.rglob("*.bin"))


@pytest.mark.parametrize(
    ("phases", "options", "message"),
    [
        ([(9, {"x": 1})], {}, r"phases\[0\]: its mix names 'x'"),
        ([(9, None)], {}, "it needs a mix"),
        ([(9, MIX)], {"sample": {"tokens": 99}}, "Remove `sample.tokens`"),
        ([(9, MIX)], {"order": {"drop": [{"samples": [5, 10]}]}}, "not a part of the 9 samples"),
        ([(9, MIX)], {"order": {"continue_from": {"bundle": "a", "samples": 1}}}, "not a bundle"),
        (
            [(9, MIX)],
            {"trainers": {"c": {"kind": "cepe", "counts": {"train": 1}}}},
            "cannot follow",
        ),
    ],
)
def test_mistakes_are_explained(mill, phases, options, message):
    with pytest.raises(TokenmillError, match=message):
        mill(phases, **options)


def test_a_bundle_with_another_tokenizer_or_damage_is_not_continued(mill):
    mill([(50, MIX)])
    order, other = continuing(mill, 30), {"source": "tokenizer.json", "eos_token": "w1"}
    with pytest.raises(TokenmillError, match="another tokenizer, BOS or EOS"):
        mill([(50, MIX)], order=order, tokenizer=other)
    (mill.bundle / find_order(mill.bundle / "data").segments[0].pieces.path).write_bytes(b"x")
    with pytest.raises(TokenmillError, match="is missing or altered"):
        mill([(50, MIX)], order=order)


@pytest.mark.slow
def test_trace_needs_only_the_bundle(mill, tmp_path):
    args = "--seq-length 16 --global-batch-size 4 --train-iters 20 --eval-iters 0 --eod-mask-loss"
    more = {"trainers": {"gpt": {"kind": "megatron-core", "args": args}}, "shards": {"size": 9000}}
    sources = {name: {"files": name, "fields": ["url"]} for name in "ab"}
    mill([(80, MIX)], sources, **more)
    mill.add_file("a", "!first", 500)
    rows = mill([(40, MIX), (40, MIX, 16, "best-fit")], sources, continuing(mill, 30), **more)
    shutil.copytree(mill.bundle, tmp_path / "copy")
    shutil.rmtree(tmp_path / "results")
    done = tokenmill("trace", "--bundle", "copy", "--iteration", "2-20", "--json", cwd=tmp_path)
    samples = json.loads(done.stdout)["samples"]
    assert [[id for d in s["documents"] for id in d["tokens"]] for s in samples] == rows[4:]
    for found in (document for sample in samples for document in sample["documents"]):
        record = json.loads((tmp_path / found["file"]).read_text().splitlines()[found["line"] - 1])
        ids = [*(int(word[1:]) for word in record["text"].split()), EOS]
        assert ids[found["start"] : found["stop"]] == found["tokens"]
        assert found["fields"] == {"url": record["url"]} and found["file"][0] == found["source"]
