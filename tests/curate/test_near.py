"""Near-duplicates: what is removed, what it matched, and that no number of jobs changes it."""

import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curating import edited, write_records
from support import make_texts, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.curate import exact
from tokenmill.curate.near import search
from tokenmill.formats import spills
from tokenmill.steps import spread

TEXTS = make_texts(80, words=(300, 400))
COPIES = [edited(text, n, 0.003) for n, text in enumerate(TEXTS[:30])]
NEAR = {"dedup": "near"}


def test_the_earliest_wins_within_and_across_sources(curate, tmp_path):
    own, other = make_texts(40, 1), [TEXTS[40].upper(), TEXTS[41], "too short", "Too short!"]
    write_jsonl(tmp_path / "a.jsonl", [*TEXTS, *COPIES[:10]])
    write_jsonl(tmp_path / "b.jsonl", [*COPIES[10:], *other, *own])
    curate(NEAR, a={"files": "a.jsonl"}, b={"files": "b.jsonl"})
    assert curate.kept(TEXTS) == list(range(80))
    assert curate.dropped() == {"near_duplicate": 10}
    assert curate.dropped("b") == {"near_duplicate": 21, "duplicate": 1}
    pairs = [[80 + n, n] for n in range(30)] + [[110, 40], [111, 41]]
    assert [row[:2] for row in curate.matches()] == pairs
    assert all(90 <= equal <= 112 for *_, equal in curate.matches())
    assert not any("more than half" in text for text in curate.summary["notices"])


def test_no_number_of_jobs_shards_or_partitions_changes_the_result(curate, tmp_path, monkeypatch):
    looser = [edited(text, n, 0.02) for n, text in enumerate(TEXTS)]
    write_jsonl(tmp_path / "a.jsonl", [*looser, *TEXTS, *COPIES, *COPIES[:1] * 30])
    for similarity in 0.8, 0.7:
        sample = {"dedup": {"similarity": similarity}}
        with monkeypatch.context() as patch:
            before = curate(sample, a={"files": "a.jsonl"}).matches()
            patch.setattr(spills, "ROWS_IN_MEMORY", 16)
            patch.setattr(exact, "PLACES_PER_WINDOW", 50)
            patch.setattr(search, "WINDOW", 70)
            more = {"shards": {"size": 100_000}}
            curate(sample | {"part_size": 90_000}, more, a={"files": "a.jsonl"})
        assert curate.matches() == before and len(before) > 90
        assert len(list(tmp_path.glob("results/t/steps/near/[!.]*.json"))) > 4
    assert any("more than half" in text for text in curate.summary["notices"])


def test_pages_from_one_template_survive(curate, tmp_path):
    pages = [f"{TEXTS[0]} {text}" for text in make_texts(300, 2, words=(130, 140))]
    sums = [f"What is {n} times {n + 7}? It is {n * (n + 7)}." for n in range(200)]
    write_jsonl(tmp_path / "a.jsonl", [*pages, *sums, edited(pages[250], 0, 0.002)])
    curate(NEAR, a={"files": "a.jsonl"})
    assert [row[:2] for row in curate.matches()] == [[500, 250]]


def test_a_near_copy_is_never_in_another_split(curate, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [*TEXTS, *COPIES])
    curate(NEAR | {"holdout": {"valid": {"tokens": 9000}, "test": 0.3}}, a={"files": "a.jsonl"})
    assert [curate.kept(COPIES, split) for split in ("train", "valid", "test")] == [[], [], []]


def test_a_filtered_document_does_not_take_its_copy_with_it(curate, tmp_path):
    scores = [(TEXTS[0], 1), (COPIES[0], 5), (TEXTS[1], 1), (TEXTS[1], 5)]
    write_records(tmp_path / "a.jsonl", [{"text": text, "s": score} for text, score in scores])
    for dedup_setting in True, "near":
        curate({"dedup": dedup_setting}, a={"files": "a.jsonl", "keep": {"s": {"min": 3}}})
        assert curate.dropped() == {"keep:s": 2}


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(40, 112))
def test_matching_equals_a_plain_loop(seed, count, least):
    generator = np.random.default_rng(seed)
    signatures = (generator.random((count, 112)) < generator.random() / 2).astype(np.uint8)
    buckets = generator.integers(1, 4, count, np.uint64)
    wanted, leaders = set(), {}
    for place, (bucket, signature) in enumerate(zip(buckets, signatures, strict=True)):
        for leader in leaders.setdefault(bucket, []):
            if (equal := int((signature == signatures[leader]).sum())) >= least:
                wanted.add((place, leader << 8 | equal))
                break
        else:
            leaders[bucket] = [*leaders[bucket], place][: search.LEADERS]
    rows = np.column_stack([buckets, np.arange(count, dtype=np.uint64), signatures.view("<u8")])
    kept, matches = search.match_leaders(rows, least)
    assert set(map(tuple, matches.tolist())) == wanted
    assert kept[:, 1].tolist() == sorted(place for some in leaders.values() for place in some)


def test_a_later_near_copy_of_a_held_out_text_is_not_trained_on(curate, tmp_path):
    sample = NEAR | {"holdout": {"valid": {"tokens": 9000}}}
    write_jsonl(tmp_path / "a/1.jsonl", TEXTS)
    held = curate(sample, a={"files": "a"}).kept(TEXTS, "valid")
    write_jsonl(tmp_path / "a/0.jsonl", copies := [f"{TEXTS[n]} Share" for n in held])
    assert curate(sample, a={"files": "a"}).kept(copies) == [] != held
    assert "one token less cuts afresh" in str(curate.summary["notices"])


def test_a_source_that_only_validates_wins_wherever_it_is_listed(curate, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", TEXTS)
    write_jsonl(tmp_path / "b.jsonl", COPIES[:5])
    sample = NEAR | {"holdout": {"valid": {"tokens": 9000}}}
    curate(sample, a={"files": "a.jsonl"}, b={"files": "b.jsonl", "weight": 0})
    assert curate.kept(COPIES, "valid", "b") == [*range(5)] and curate.kept(TEXTS[:5]) == []


@pytest.fixture
def compared(monkeypatch):
    """The places whose whole signatures have been compared."""
    places, match_leaders = set(), search.match_leaders

    def noting(rows, least):
        places.update(rows[:, 1].tolist())
        return match_leaders(rows, least)

    monkeypatch.setattr(search, "match_leaders", noting)
    return places


@pytest.mark.parametrize("shards", [{}, {"job_size": 60_000}], ids=["one job", "spread"])
def test_only_the_shards_from_a_change_on_are_sought_again(
    curate, tmp_path, monkeypatch, compared, shards
):
    monkeypatch.setattr(spread, "JUDGED_SIZES", spread.SIDECAR_SIZES)

    def records(texts):
        return [{"text": text, "score": n % 3} for n, text in enumerate(texts)]

    def run(first=0, second=0):
        compared.clear()
        sources = {"a": {"files": "a.jsonl", "keep": {"score": {"min": first}}}}
        sources["b"] = {"files": "b", "keep": {"score": {"min": second}}}
        matches = curate(NEAR, {"shards": shards}, **sources).matches()
        return matches, len(compared & set(range(80, 110)))  # Those are the copies within `a`.

    def afresh(**limits):
        shutil.rmtree(tmp_path / "results/t")
        return run(**limits)[0]

    write_records(tmp_path / "a.jsonl", records(TEXTS + COPIES))
    write_records(tmp_path / "b/0.jsonl", records(make_texts(30, 1) + TEXTS[40:43]))
    assert run()[1] == 30
    write_records(tmp_path / "b/1.jsonl", records([TEXTS[50].upper(), COPIES[0], "x y z"]))
    matches, again = run()
    assert [row[:2] for row in matches[-2:]] == [[143, 50], [144, 0]] and again < 20
    matches, again = run(second=1)
    assert matches == afresh(second=1) and again < 20
    assert run(first=1, second=1)[0] == afresh(first=1, second=1) != matches


def test_a_spread_search_stops_if_it_loses_the_earlier_matches(curate, tmp_path, monkeypatch):
    def run():
        return curate(NEAR, {"shards": {"job_size": 60_000}}, a={"files": "a"}).matches()

    def losing(rows, least):
        (tmp_path / "results/t/sample/near_duplicates.npy").unlink(missing_ok=True)
        return match_leaders(rows, least)

    write_records(tmp_path / "a/0.jsonl", [{"text": text} for text in TEXTS + COPIES])
    before, match_leaders = run(), search.match_leaders
    write_records(tmp_path / "a/1.jsonl", [{"text": TEXTS[50].upper()}])
    with monkeypatch.context() as patch, pytest.raises(TokenmillError, match="Run again"):
        patch.setattr(search, "match_leaders", losing)
        run()
    assert run() == [*before, [110, 50, 112]]
