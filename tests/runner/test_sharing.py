"""Past `shards.max_jobs`, shards share jobs, and each is still made, failed and mended alone."""

import json
import re
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hosts import Host, Reply
from staging import contents, identities
from support import (
    ROOT,
    make_texts,
    prepare,
    read_summary,
    snakemake,
    source_documents,
    tokenmill,
    write_config,
    write_jsonl,
)
from tokenmill.config.load import parse_config
from tokenmill.runner.jobs.head import freeze, frozen_path
from tokenmill.steps import slices
from tokenmill.steps.planning import plan_run
from tokenmill.steps.sharing import _cut_evenly, jobs_left, only_shared
from tokenmill.steps.sizes import Sizes
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import cost_of

NAMES = "abcdef"


@pytest.fixture
def config(tmp_path, model):
    for seed, name in enumerate(NAMES):
        write_jsonl(tmp_path / f"data/{name}.jsonl", make_texts(50, seed))
    sources = {"s": {"files": "data"}}
    made = {
        "name": "t",
        "tokenizer": {"source": str(model)},
        "sources": sources,
        "shards": {"max_jobs": 2},
    }
    write_config(tmp_path, made)
    return made


def jobs_in(output):
    counts = dict(re.findall(r"(?m)^((?:tokenize|download)_\w+) +(\d+)$", output))
    return {rule: int(count) for rule, count in counts.items()}


def shards(folder):
    entries = json.loads(tokenmill("status", "--json", cwd=folder).stdout)["shards"]
    return {Path(entry["name"]).name[0]: entry for entry in entries}


@given(st.lists(st.floats(1, 1e6), min_size=1, max_size=60), st.integers(1, 20))
def test_runs_keep_the_order_and_are_few_and_even(weights, most):
    runs = _cut_evenly(dict(enumerate(weights)), most)
    assert [step for run in runs for step in run] == list(range(len(weights)))
    assert len(runs) <= most
    assert max(sum(weights[n] for n in run) for run in runs) <= sum(weights) / most + max(weights)


@pytest.mark.slow
def test_shared_jobs_make_the_same_paths_and_bytes_and_say_what_they_make(tmp_path, config):
    before = shards(tmp_path)
    assert [before[name]["job"][-1] for name in NAMES] == [*"000111"]
    dry = snakemake(tmp_path, "prepare", "-n", "--set-threads", "tokenize_shard=2").output
    assert jobs_in(dry) == {"tokenize_shards": 2} and dry.count("threads: 2") == 2
    assert all(entry["name"] in dry for entry in before.values())
    snakemake(tmp_path, "prepare", "--set-threads", "tokenize_shard=2")
    assert "Nothing to be done" in snakemake(tmp_path, "prepare", "-n").output

    (tmp_path / "results").rename(shared := tmp_path / "shared")
    summary = prepare(tmp_path, config | {"shards": {}})
    assert contents(shared / "t/bundle") == contents(tmp_path / "results/t/bundle")
    for path in summary["sources"]["s"]["shards"]:
        assert (tmp_path / path).read_bytes() == (
            shared / path.removeprefix("results/")
        ).read_bytes()


@pytest.mark.slow
def test_a_bad_shard_fails_alone_and_is_mended_alone(tmp_path, config):
    whole = (bad := tmp_path / "data/b.jsonl").read_bytes()
    bad.write_bytes(whole + b'{"text": "cut')
    said = snakemake(tmp_path, "check", "--retries", 1, status=1).output
    found = shards(tmp_path)
    assert [found[name]["state"] for name in NAMES] == ["done", "failed", *["done"] * 4]
    assert f"{found['b']['name']}: data/b.jsonl: it is truncated" in said
    assert (tmp_path / "logs/t/tokenize_shards/000.log").read_text().count(
        ": done"
    ) == 0  # the retry
    bad.write_bytes(whole)
    others = identities(tmp_path / "results/_shards")
    rerun = tokenmill(*shlex.split(found["b"]["rerun"])[1:], "--verbose", cwd=tmp_path)
    assert jobs_in(rerun.output) == {"tokenize_shard": 1}
    assert identities(tmp_path / "results/_shards").items() >= others.items()


@pytest.mark.slow
def test_flags_that_name_the_rule_or_a_shard_reach_shared_jobs(tmp_path, config):
    one = shards(tmp_path)["c"]["name"]
    assert jobs_in(snakemake(tmp_path, one, "-n").output) == {"tokenize_shard": 1}
    said = snakemake(tmp_path, "--until", "tokenize_shard").output
    assert jobs_in(said) == {"tokenize_shards": 2} and "scan_shards" not in said
    before = identities(tmp_path / "results/_shards")
    snakemake(tmp_path, "check", "--forcerun", "tokenize_shard")
    assert not identities(tmp_path / "results/_shards").items() & before.items()


@pytest.mark.slow
def test_a_shard_that_kills_its_worker_spares_its_neighbours(tmp_path, config):
    (tmp_path / "faults").mkdir()
    (tmp_path / "faults/b-.kill").touch()
    env = {"PYTHONPATH": str(ROOT / "tests/cluster/faults"), "FAULTS": str(tmp_path / "faults")}
    snakemake(tmp_path, "tokenize", status=1, env=env)
    found = shards(tmp_path)
    assert [name for name in NAMES if found[name]["state"] != "done"] == ["b"]
    assert "its process was killed" in found["b"]["cause"]


@pytest.mark.slow
def test_downloads_share_jobs_and_a_refused_file_holds_up_no_other(tmp_path, config, encode):
    with Host() as host:
        urls = [host.put(f"/{n}.jsonl", (tmp_path / f"data/{n}.jsonl").read_bytes()) for n in NAMES]
        # The unused variable makes the plan large enough to be sliced.
        source = {"files": urls}
        write_config(
            tmp_path,
            config | {"sources": {"s": source}, "pathvars": {"x": "y" * slices.SLICED_FROM}},
        )
        host.faults["/b.jsonl"] = [Reply(403)] * 2
        said = snakemake(tmp_path, "download", status=1).output
        assert jobs_in(said) == {"download_shards": 2} and "b.jsonl: HTTP 403" in said
        for path in tmp_path.glob("downloads/*/*.jsonl"):
            path.unlink()
        snakemake(tmp_path, "check", status=1)
        found = shards(tmp_path)
        assert [name for name in NAMES if found[name]["state"] != "done"] == ["b"]
        assert "HTTP 403" in found["b"]["cause"]
        for path in tmp_path.glob("downloads/*/*.jsonl"):
            path.unlink()
        assert jobs_in(snakemake(tmp_path, "prepare").output) == {
            "download_files": 1,
            "tokenize_shard": 1,
        }
    assert list(tmp_path.glob("results/t/plans/*.slices/*"))
    texts = [text for seed in range(6) for text in make_texts(50, seed)]
    assert source_documents(tmp_path, read_summary(tmp_path), "s") == list(map(encode, texts))


def large_plan(folder, config, files, size=2 * 10**9):
    for number in range(files):
        with (folder / f"data/{number}.jsonl.gz").open("wb") as sparse:
            sparse.truncate(size)
    return plan_run(parse_config(config)).plan


def test_a_job_of_a_large_run_reads_only_its_own_shards(tmp_path, config, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = large_plan(tmp_path, config | {"shards": {"max_jobs": 50}}, 2000)
    plan.shared = only_shared(jobs := jobs_left(plan, Survey(plan)))
    assert len(jobs) == 50 and 10 < len(plan.batches) <= 50
    freeze(plan, path := frozen_path(plan), jobs)
    assert slices.read_slice(path).shards == {}
    for job, steps in jobs.items():
        assert [f"tokenize/{name}" for name in slices.read_slice(path, job).shards] == steps
    assert slices.read_slice(path, "check").shards == plan.shards


def test_decontamination_has_time_for_its_words_within_four_hours(tmp_path, config, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sample = {"decontaminate": {"files": str(write_jsonl(tmp_path / "q.jsonl", make_texts(5)))}}
    plan = large_plan(tmp_path, config | {"shards": {"max_jobs": 2}, "sample": sample}, 400)
    sizes = Sizes(plan)
    for batch, shards in plan.batches.items():
        assert sizes.text(shards) / 10e6 < cost_of(sizes, f"overlap/{batch}").seconds < 3.8 * 3600


def test_the_index_job_asks_for_memory_by_its_samples(tmp_path, config, monkeypatch):
    monkeypatch.chdir(tmp_path)
    args = "--seq-length 4096 --global-batch-size 1024 --train-iters 3600000"
    trainers = {"g": {"kind": "megatron-core", "args": args}}
    plan = large_plan(tmp_path, config | {"trainers": trainers}, 130, 10**11 * 2)
    assert 10 < cost_of(Sizes(plan), "index/g").memory / (1024 * 3_600_000) < 20
