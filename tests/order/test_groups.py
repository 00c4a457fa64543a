"""Groups: each has one queue, gets its share, and can be changed in mid-run."""

import json
import re
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenmill as package
from curating import edited, write_records
from ordering import Mill, require_no_replay_or_skip, served
from support import make_texts, prepare, snakemake, tokenmill, write_config
from tokenmill.base.errors import TokenmillError
from tokenmill.curate.near import clusters
from tokenmill.formats.fates import new_fates
from tokenmill.formats.matches import SortedFiles
from tokenmill.order import cursor, job
from tokenmill.plan.groups import groups_of_rows, rows_by_group

THIRDS = {"score": {"edges": [3, 6]}}


@pytest.fixture
def mill(tmp_path):
    return Mill(tmp_path)


def source(group_by=THIRDS, **more):
    return {"a": {"files": "a", "group_by": group_by, **more}}


def scores(mill):
    """Each id's score, which is that of its document."""
    return {id: ids[0] % 9 for ids in mill.documents["a"] for id in ids}


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
def test_an_anneal_on_a_bucket_goes_on_where_the_main_phase_left_it(mill, packing):
    phases = [(120, {"a": 1}, 16, packing), (40, {"a/2": 3, "b": 1}, 16, packing)]
    rows = mill(phases, source(upsample={0: 0, "1": 2}) | {"b": {"files": "b"}})
    require_no_replay_or_skip(mill, rows, queues=2)
    loaded, score = package.rows(mill.bundle), scores(mill)
    names = [loaded.group_of(n) for n in range(160)]
    for row, name in zip(rows, names, strict=True):
        assert {f"a/{score[id] // 3}" for id in row if id in score} == {name} - {None}
    assert Counter(names[120:]) == {"a/2": 30, None: 10} and loaded.source_of(-1) in "ab"
    tokens = {k: v["tokens"] for k, v in mill.summary["sources"]["a"]["groups"].items()}
    share = 2 * tokens["a/1"] / (2 * tokens["a/1"] + tokens["a/2"])
    assert names[:120].count("a/1") == pytest.approx(120 * share, abs=1) and "a/0" not in names
    anneal = mill.summary["order"]["phases"][1]["groups"]
    assert anneal["a/2"]["tokens"] == 480 and anneal["a/2"]["share"] == 0.75
    assert anneal["a/2"]["epochs"] == pytest.approx(names.count("a/2") * 16 / tokens["a/2"], 0.1)
    assert set(loaded[0]) == {"input_ids", "labels", "position_ids"}


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any), st.integers(1, 300))
def test_groups_keep_to_their_shares_whatever_follows(weights, rows):
    shares = np.array(weights) / sum(weights)
    groups = groups_of_rows(shares, 0, rows)
    assert (groups_of_rows(shares, 0, 400)[:rows] == groups).all()
    counts = np.bincount(groups, minlength=len(shares))
    assert (counts == rows_by_group(shares, rows)).all() and not counts[shares == 0].any()
    assert (abs(counts - shares * rows) <= 1 + shares * len(shares)).all()
    assert len(groups_of_rows(shares, rows, 400)) == 400 - rows


@pytest.mark.slow
def test_weights_and_the_grouping_change_in_mid_run_with_no_replay(mill):
    def go_on(samples):
        return {"continue_from": {"bundle": str(mill.bundle), "samples": samples}}

    first = mill([(100, {"a": 1})], "a")
    second = mill([(100, {"a": 1}), (60, {"a/2": 1})], source(), go_on(80))
    mill.add_file("a", "new", 2000)
    phases = [(140, {"a": 1}), (60, {"a/1": 1})]
    third = mill(phases, source({"score": {"quantiles": 2}}), go_on(140))
    rows = mill([(350, {"a": 1})], "a", go_on(190))
    assert (second[:80], third[:140], rows[:190]) == (first[:80], second[:140], third[:190])
    assert max(served(rows).values()) == 1
    assert [package.rows(mill.bundle).group_of(n) for n in (0, 120, 150, 200)] == [
        None,
        "a/2",
        "a/1",
        None,
    ]


def test_a_continued_group_stays_in_its_epoch(mill):
    grouped, phases = source(max_epochs=9), [(300, {"a/2": 1}), (1, {"a/0": 1})]
    before = mill(phases, grouped)
    mill.add_file("a", "new", 600)
    order = {"continue_from": {"bundle": str(mill.bundle), "samples": 300}}
    rows = mill([phases[0], (60, {"a/2": 1, "a/0": 1})], grouped, order)
    assert rows[:300] == before[:300]
    new, score = served(rows[300:]), scores(mill)
    assert max(new.values()) == 1 and {score[id] // 3 for id in new} == {0, 2}
    epochs = mill.summary["order"]["phases"][-1]["groups"]
    assert 2 < epochs["a/2"]["epochs"] < 3 and epochs["a/0"]["epochs"] < 1


@pytest.mark.slow
def test_spread_jobs_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "TOKENS_PER_DEAL", 500)
    monkeypatch.setattr(cursor, "WINDOW", 32)
    phases = [(300, {"a": 1}, 16, "best-fit"), (200, {"a/*/1": 1, "a/3": 1})]
    grouped = source({"score": {}, "tokens": {"quantiles": 2}}, max_epochs=9, upsample={"*/1": 2})
    found = []
    for number, shards in enumerate([{}, {"job_size": 4000, "size": 9000}]):
        (tmp_path / str(number)).mkdir()
        found.append(Mill(tmp_path / str(number))(phases, grouped, shards=shards))
    assert found[0] == found[1] and list(tmp_path.glob("1/results/t/steps/pack/*"))


def test_quantiles_go_by_tokens_within_the_groups_above_and_stay(mill, tmp_path):
    records = [
        {
            "text": f"w{n + 1} " * (1 + n % 7),
            "topic": ["x", "y/z", None][n % 3],
            "q": n * (1 + n % 3),
        }
        for n in range(600)
    ]
    write_records(tmp_path / "d/0.jsonl", [*records, {"text": "w999", "topic": "x"}])
    grouped = {"d": {"files": "d", "group_by": {"topic": {}, "q": {"quantiles": 4}}}}
    mill([(5, {"d": 1})], grouped)
    before = mill.summary["sources"]["d"]["groups"]
    assert before.pop("d/x/(none)") == {"documents": 1, "tokens": 2}
    assert list(before) == [f"d/{t}/{n}" for t in ("(none)", "x", "y%2Fz") for n in range(4)]
    assert all(abs(group["tokens"] - 250) < 12 for group in before.values())
    write_records(
        tmp_path / "d/1.jsonl",
        [{"text": f"w{n} w1", "topic": "x", "q": 9e9} for n in range(2, 500)],
    )
    (tmp_path / "tokenmill.lock").unlink()
    mill([(5, {"d": 1})], grouped)
    after = mill.summary["sources"]["d"]["groups"]
    assert [name for name in before if after[name] != before[name]] == ["d/x/3"]


@pytest.mark.parametrize(
    ("mix", "settings", "message"),
    [
        ({"a/7": 1}, {}, r"no group is named 'a/7'.* a/0 \(\d,\d+\), a/1"),
        ({"a/1/2": 1}, {}, "the groups of a are a/score"),
        ({"a": 1}, {"upsample": {"x": 2}}, "upsample: no group is named 'a/x'"),
        ({"a/0": 1}, {"upsample": {"0": 0}}, "gives all of that 0"),
        ({"a": 1}, {"group_by": {"url": {"edges": [1]}}}, "'u1' is no number"),
        ({"a": 1}, {"group_by": {"score": {"edges": [2, 1]}}}, "its edges must rise"),
        ({"a": 1}, {"group_by": {"scroe": {}}}, "has a value for 'scroe'"),
    ],
)
def test_a_mistake_is_named(mill, mix, settings, message):
    with pytest.raises(TokenmillError, match=message):
        mill([(5, mix)], source(**settings))


def test_a_group_that_runs_out_gives_the_limit_that_works(mill):
    with pytest.raises(TokenmillError, match="the group a/2 runs out") as refusal:
        mill([(300, {"a": 1})], source(upsample={"2": 5}))
    limit = float(str(refusal.value).split("`max_epochs: ")[1].partition("`")[0])
    mill([(300, {"a": 1})], source(upsample={"2": 5}, max_epochs=limit))
    assert mill.summary["order"]["phases"][0]["groups"]["a/2"]["epochs"] > 0.9 * limit


def test_a_field_of_too_many_values_is_refused_before_tokenizing(mill, tmp_path):
    write_records(tmp_path / "d/0.jsonl", [{"text": "w1", "url": n} for n in range(10_001)])
    with pytest.raises(TokenmillError, match="over 10,000 groups"):
        mill([(5, {"d": 1})], {"d": {"files": "d", "group_by": {"url": {}}}})
    assert not list(tmp_path.glob("results/_shards/d"))


@given(st.lists(st.none() | st.floats(0, 0.99), max_size=40))
def test_a_cluster_counts_every_document_that_leads_to_it(tmp_path_factory, monkeypatch, links):
    monkeypatch.setattr(clusters, "WINDOW", 7)
    folder, wanted = tmp_path_factory.mktemp("clusters"), [1] * (len(links) + 1)
    pairs = [(n, int(at * n), 0) for n, at in enumerate(links, 1) if at is not None]
    for removed, matched, _ in reversed(pairs):
        wanted[matched] += wanted[removed]
    np.save(folder / "m.npy", np.array(pairs, np.uint64).reshape(-1, 3))
    with new_fates(folder / "sizes.npy", len(wanted), False, "<u4") as sizes:
        clusters.count_clusters(SortedFiles([folder / "m.npy"]), len(wanted), sizes, folder)
        found = sizes.read(0, len(wanted))
    left = sorted(set(range(len(wanted))) - {removed for removed, _, _ in pairs})
    assert found[left].tolist() == [wanted[n] for n in left]


def test_cluster_sizes_group_a_source_and_another_stays_out_of_dedup(tmp_path, model):
    texts = make_texts(30, words=(150, 200))
    copies = [texts[0], edited(texts[0], 1), edited(texts[1], 2)]
    write_records(tmp_path / "a.jsonl", [{"text": text} for text in texts + copies])
    sources = {"a": {"files": "a.jsonl", "group_by": {"cluster_size": {}}}}
    sources["again"] = {"files": "a.jsonl", "dedup": False, "max_epochs": 2}
    order = {"length": 16, "phases": [{"tokens": 160, "mix": {"a/3": 1, "again": 1}}]}
    config = {"tokenizer": {"source": model}, "sources": sources, "order": order}
    summary = prepare(tmp_path, config | {"sample": {"dedup": "near"}})
    groups = summary["sources"]["a"]["groups"]
    assert {name: own["documents"] for name, own in groups.items()} == {
        "a/1": 28,
        "a/2": 1,
        "a/3": 1,
    }
    assert summary["splits"]["train"]["again"]["documents"] == 33
    assert len({path.stat().st_ino for path in tmp_path.glob("results/_shards/*/*/*.npy")}) == 1


@pytest.mark.slow
def test_a_new_grouping_reads_no_raw_file_and_plan_counts_it(mill, tmp_path):
    def configure(group_by):
        write_config(tmp_path, mill.config([(90, {"a": 1})], source(group_by)))

    configure(THIRDS)
    snakemake(tmp_path, "annotate")
    foreseen = [line.split() for line in tokenmill("plan", cwd=tmp_path).stdout.splitlines()]
    snakemake(tmp_path, "prepare")
    groups = json.loads((tmp_path / "results/t/summary.json").read_text())["order"]["phases"][0][
        "groups"
    ]
    for name, own in groups.items():
        assert ["phase-1", name, f"{own['tokens']:,}", f"{own['share']:.2%}"] in [
            w[:4] for w in foreseen
        ]
    page = (tmp_path / "results/t/report.html").read_text()
    most = max(
        re.findall(r"<td>(\d\.\d\d)\n", page.partition('id="groups"')[2].partition("</table>")[0])
    )
    assert "a/2" in page and f"<b>{most}</b>epochs, at most" in page
    configure({"score": {"quantiles": 2}})
    said = snakemake(tmp_path, "sample", "-n").output
    assert (
        "group_documents" in said and "annotate_shards" not in said and "tokenize_shard" not in said
    )
