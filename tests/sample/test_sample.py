"""Holdouts, budgets, drops and the ledger that joins them."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import make_texts, prepare, split_documents, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.config.load import parse_config
from tokenmill.curate import exact
from tokenmill.curate.overlap.job import run_hashes
from tokenmill.formats import spills
from tokenmill.sample import parts as export
from tokenmill.steps.planning import plan_run
from tokenmill.steps.staleness import Survey

HOLDOUT = {"valid": 0.1, "test": 0.1}
A, B = make_texts(400, 1), make_texts(150, 2)
TRAINER = "--seq-length 16 --global-batch-size 4 --eval-iters 1 --train-iters"


@pytest.fixture
def run(tmp_path, model):
    write_jsonl(tmp_path / "a/0.jsonl", A[:250])
    write_jsonl(tmp_path / "a/1.jsonl", A[250:])
    write_jsonl(tmp_path / "b/0.jsonl", B)

    def run(weights=(None, None), iterations=None, more=None, **sample):
        sources = {
            name: {"files": name, "weight": w} for name, w in zip("ab", weights, strict=True)
        }
        config = {"tokenizer": {"source": model}, "sources": sources, "sample": sample}
        if iterations:
            config["trainers"] = {
                "gpt": {"kind": "megatron-core", "args": f"{TRAINER} {iterations}"}
            }
        summary = prepare(tmp_path, config | (more or {}))
        return summary, split_documents(tmp_path, summary)

    return run


def exported_bytes(folder, summary):
    prefixes = [
        p for split in summary["splits"].values() for s in split.values() for p in s["prefixes"]
    ]
    return {
        p + end: (folder / (p + end)).read_bytes() for p in prefixes for end in (".bin", ".idx")
    }


def test_without_a_budget_every_document_is_in_one_split_in_input_order(run, encode):
    summary, splits = run(holdout=HOLDOUT)
    for name, texts in ("a", A), ("b", B):
        order = {tuple(encode(text)): number for number, text in enumerate(texts)}
        places = [[order[ids] for ids in split[name]] for split in splits.values()]
        assert all(some == sorted(some) for some in places)
        assert sorted(place for some in places for place in some) == list(range(len(texts)))
    assert 20 < summary["splits"]["valid"]["a"]["documents"] < 60
    assert summary["sources"]["a"]["wanted_share"] == pytest.approx(400 / 550, abs=0.05)


def test_no_seed_source_or_new_file_moves_a_text_to_another_split(run, tmp_path):
    _, before = run(holdout=HOLDOUT)
    write_jsonl(tmp_path / "b/copies.jsonl", A[::-1])
    _, after = run(holdout=HOLDOUT, seed=7)
    for split in "train", "valid", "test":
        assert set(after[split]["b"]) == {*before[split]["a"], *before[split]["b"]}
    _, larger = run(holdout={"valid": 0.3, "test": 0.1})
    assert larger["test"] == after["test"]
    assert set(after["valid"]["a"]) < set(larger["valid"]["a"])


@settings(max_examples=8)
@given(small=st.integers(2, 5000), more=st.integers(1, 5000), seed=st.integers(0, 99))
def test_shares_are_met_within_a_document_and_budgets_nest(run, small, more, seed):
    chosen = []
    for budget in small, small + more:
        summary, splits = run((3, 1), tokens=budget, seed=seed, holdout=HOLDOUT)
        for name, share in ("a", 0.75), ("b", 0.25):
            lengths = list(map(len, splits["train"][name]))
            assert budget * share - 1 <= sum(lengths) < budget * share + 1 + max(lengths)
            source = summary["sources"][name]
            written = sum(len(split.get(name, ())) for split in splits.values())
            assert source["documents"] == written + sum(source["sample_dropped"].values())
        chosen.append({ids for documents in splits["train"].values() for ids in documents})
    assert chosen[0] <= chosen[1]


def test_the_seed_changes_which_documents_are_taken(run):
    first, second = (run(tokens=5000, seed=seed)[1]["train"]["a"] for seed in (1, 2))
    assert len(set(first) & set(second)) < len(first) / 2


@pytest.mark.slow
@settings(max_examples=4)
@given(size=st.integers(5000, 60_000), seed=st.integers(0, 99))
def test_bytes_do_not_depend_on_shard_size(run, tmp_path, size, seed):
    sample = {"tokens": 9000, "seed": seed, "holdout": HOLDOUT, "dedup": True, "part_size": 40_000}
    whole = exported_bytes(tmp_path, run(**sample)[0])
    summary, _ = run(more={"shards": {"size": size}}, **sample)
    assert len(summary["sources"]["a"]["shards"]) > 2
    assert exported_bytes(tmp_path, summary) == whole


def test_bytes_do_not_depend_on_where_the_data_is_or_how_it_is_listed(run, tmp_path, model):
    here = exported_bytes(tmp_path, run(tokens=9000)[0])
    (elsewhere := tmp_path / "elsewhere").mkdir()
    sources = {"a": {"files": [tmp_path / "a/1.jsonl", "../a/0.jsonl"]}, "b": {"files": "../b/*"}}
    config = {"tokenizer": {"source": model}, "sources": sources, "sample": {"tokens": 9000}}
    assert exported_bytes(elsewhere, prepare(elsewhere, config)) == here


def test_parts_are_weighted_so_that_the_mix_holds(run, tmp_path):
    summary, splits = run((1, 1), part_size=20_000, tokens=9000)
    assert len(summary["splits"]["train"]["a"]["prefixes"]) > 3
    assert splits == run((1, 1), tokens=9000)[1]
    run((1, 1), part_size=20_000, tokens=9000)
    parts = json.loads((tmp_path / "results/t/bundle/data/splits.json").read_text())["splits"][
        "train"
    ]
    of_a = [part for part in parts if part["source"] == "a"]
    total = sum(part["tokens"] for part in of_a)
    assert [p["weight"] for p in of_a] == pytest.approx([0.5 * p["tokens"] / total for p in of_a])


def test_a_short_source_fails_before_export_with_a_budget_that_works(run, tmp_path):
    with pytest.raises(
        TokenmillError, match=r"sources\.b has .* largest budget that works is"
    ) as caught:
        run((0.3, 0.7), tokens="1M")
    assert not list(tmp_path.glob("results/t/sample/*/*.bin"))
    largest = int(str(caught.value).split("works is ")[1].split()[0].replace(",", ""))
    assert run((0.3, 0.7), tokens=largest)[0]["sources"]["b"]["sample_dropped"] == {}
    with pytest.raises(TokenmillError, match="largest budget"):
        run((0.3, 0.7), tokens=largest + 3)


def test_a_source_repeats_in_the_index_and_not_on_disk(run):
    summary, splits = run((0.5, 0.5), tokens=45_000, max_epochs=3)
    source = summary["sources"]["b"]
    assert len(splits["train"]["b"]) == len(B)
    assert source["epochs"] == pytest.approx(22_500 / source["tokens"]) and source["epochs"] > 1.2
    assert source["real_share"] == pytest.approx(0.5, abs=0.005)


def test_a_trainer_may_not_read_a_source_more_than_max_epochs(run, tmp_path):
    with pytest.raises(TokenmillError, match=r"trainers\.gpt would read sources\.b 1\.\d\d times"):
        run((0.5, 0.5), iterations=500)
    assert not list(tmp_path.glob("results/t/sample/*/*.bin"))
    assert 1 < run((0.5, 0.5), iterations=500, max_epochs=2)[0]["sources"]["b"]["epochs"] < 2


def test_auto_takes_what_the_trainer_reads_with_its_surplus(run, tmp_path):
    summary, _ = run((0.75, 0.25), iterations=100, tokens="auto")
    assert [s["wanted_tokens"] for s in summary["sources"].values()] == [302 * 16 + 1, 101 * 16 + 1]
    args = f"{TRAINER} 100000 --train-tokens 6400"
    more = {"trainers": {"gpt": {"kind": "megatron-deepspeed", "args": args}}}
    assert run((0.75, 0.25), tokens="auto", more=more)[0]["budget"] == summary["budget"]


def test_empty_holdouts_are_refused_or_named(run, tmp_path):
    with pytest.raises(TokenmillError, match="the valid split is empty"):
        run(holdout={"valid": 1e-9})
    write_jsonl(tmp_path / "b/0.jsonl", ["just one"])
    summary, _ = run(holdout={"test": 0.05})
    assert list(summary["splits"]["test"]) == ["a"]
    assert "sources.b has no test document, and is left out of it" in summary["notices"]


def test_length_filters_and_dedup_are_in_the_ledger(run, tmp_path, encode):
    write_jsonl(tmp_path / "b/1.jsonl", [*A[:40], *B[:5]])
    summary, splits = run(min_tokens=30, max_tokens=100, dedup=True)
    lengths = [len(encode(text)) for text in (*B, *A[:40], *B[:5])]
    assert summary["sources"]["b"]["sample_dropped"] == {
        "too_short": sum(n < 30 for n in lengths),
        "too_long": sum(n > 100 for n in lengths),
        "duplicate": sum(30 <= n <= 100 for n in lengths[len(B) :]),
    }
    for name, texts in ("a", A), ("b", B):
        assert splits["train"][name] == [
            ids for t in texts if 30 <= len(ids := tuple(encode(t))) <= 100
        ]


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=30), min_size=1, max_size=8))
def test_dedup_across_partitions_keeps_each_first(tmp_path_factory, monkeypatch, batches):
    monkeypatch.setattr(spills, "ROWS_IN_MEMORY", 16)
    texts = [text for batch in batches for text in batch]
    hashes = np.array(texts, np.uint64) * 0x9E3779B97F4A7C15
    rows = np.column_stack([hashes, np.arange(len(texts), dtype=np.uint64)])
    blocks = np.split(rows, np.cumsum(list(map(len, batches))))
    spill = spills.Spill(tmp_path_factory.mktemp("spill") / "hashes", blocks, 3)
    found = sorted(place for places in exact.repeats(spill) for place in places)
    assert found == [place for place, text in enumerate(texts) if text in texts[:place]]


@given(tokens=st.lists(st.integers(0, 3), max_size=40), length=st.integers(2, 5))
def test_runs_hash_alike_exactly_when_they_are_alike(tokens, length):
    hashes = run_hashes(np.array(tokens, np.int32), length).tolist()
    runs = [tuple(tokens[at : at + length]) for at in range(len(tokens) - length + 1)]
    assert len(set(hashes)) == len(set(runs)) == len(set(zip(hashes, runs, strict=True)))


def test_decontamination_drops_training_documents_that_share_a_run(run, tmp_path, encode):
    questions = [text[10:90] for text in (*A[::9], *B[::9])]
    write_jsonl(tmp_path / "eval.jsonl", [*questions, "short"])
    _, before = run(holdout=HOLDOUT)
    settings = {"files": ["eval.jsonl"], "tokens": 12}
    summary, after = run(holdout=HOLDOUT, decontaminate=settings, more={"shards": {"size": 9000}})

    def runs(ids):
        return {tuple(ids[at : at + 12]) for at in range(len(ids) - 11)}

    forms = [*questions, *(f" {question}" for question in questions)]
    known = {found for form in forms for found in runs(encode(form)[:-1])}
    for name in "ab":
        clean = [ids for ids in before["train"][name] if not runs(ids) & known]
        assert after["train"][name] == clean
        dropped = summary["sources"][name]["sample_dropped"]["contaminated"]
        assert dropped == len(before["train"][name]) - len(clean) > 5
    assert after["valid"] == before["valid"]
    assert any("nothing protects 1 of" in text for text in summary["notices"])


def test_export_verifies_checksums_again(run, tmp_path, monkeypatch):

    summary, _ = run()
    copy, plans = export._copy_shard, []

    def corrupt_first(shard, *rest):
        before = (path := shard.path).stat()
        np.load(path, mmap_mode="r+")[-2] += 1
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        plans.append(shard.plan)
        copy(shard, *rest)

    monkeypatch.setattr(export, "_copy_shard", corrupt_first)
    with pytest.raises(
        TokenmillError, match=f"{summary['sources']['a']['shards'][0]}: its checksum"
    ):
        run(tokens=9000)
    monkeypatch.chdir(tmp_path)
    causes = map(Survey(plans[0]).cause, plans[0].named("scan"))
    assert any("changed after it was checked" in str(cause) for cause in causes)


def test_all_of_redpajama_makes_few_enough_prefixes(tmp_path, model, monkeypatch):
    gibibytes = {"cc": 1338, "c4": 806, "github": 212, "arxiv": 88, "wiki": 111, "stack": 74}
    for name, size in gibibytes.items():
        with open(tmp_path / f"{name}.jsonl.zst", "wb") as sparse:
            sparse.truncate(size << 30)
    monkeypatch.chdir(tmp_path)
    sources = {name: {"files": f"{name}.jsonl.zst"} for name in gibibytes}
    config = parse_config({"name": "t", "tokenizer": {"source": str(model)}, "sources": sources})
    assert 50 < len(plan_run(config)[0].named("export")) <= 200 // 3


def test_megatrons_own_phases_are_refused_since_each_would_replay(run):
    args = TRAINER.replace("-train-iters", "-train-samples 360 --phase-transition-iterations 30,60")
    with pytest.raises(TokenmillError, match="each phase would replay the one before"):
        run(more={"trainers": {"g": {"kind": "megatron-core", "args": args}}}, tokens="auto")


def test_an_export_that_cannot_repeat_says_how_short_it_is(run):
    kept = sum(source["tokens"] for source in run()[0]["sources"].values())
    summary, _ = run(tokens=2 * kept, max_epochs=3, more={"export": {"flat": True}})
    assert f"export.flat holds each document once: {kept:,} training" in summary["notices"][-1]
