"""Which steps share a job on a cluster, and what such a job does."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from staging import contents, small_config
from support import make_texts, prepare, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.base.slurm import Limits
from tokenmill.config.load import parse_config
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.runner.jobs.head import freeze, frozen_path
from tokenmill.runner.jobs.main import run_job, run_mixed_job
from tokenmill.steps import waves
from tokenmill.steps.planning import plan_run
from tokenmill.steps.sharing import jobs_left, only_shared
from tokenmill.steps.sizes import Sizes
from tokenmill.steps.staleness import Survey


def curated(model, tokens, length=32, **more):
    sample = {"dedup": "near", "holdout": {"valid": 0.05}}
    mix = dict.fromkeys(more.get("sources", "ab"), 1)
    order = {"length": length, "phases": [{"tokens": tokens, "mix": mix}]}
    flags = f"--seq-length {length} --global-batch-size 4 --train-iters {tokens // length // 4}"
    config = small_config(str(model), flags.split(), sample=sample, order=order, **more)
    config["trainers"]["gpt"]["args"] += " --eval-interval 1000 --eval-iters 1"
    for source in config["sources"].values():
        source["filters"] = {"gopher_repetition": {}}
    return config


def shared_out(config, room=None, **options):
    plan, tokenizer, _ = plan_run(parse_config(config))
    freeze_tokenizer(tokenizer.vocabulary, plan.tokenizer.path.parent)
    graph = waves.steps_left(Survey(plan), waves.goals_of(plan, "prepare"))
    jobs = waves.share_steps(plan, graph, room or waves.Room(), **options)
    for job, (steps, threads) in jobs.items():
        plan.shared[job], plan.threads[job] = steps, threads
    return plan, graph


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"{name}.jsonl", make_texts(200, seed))


@pytest.fixture
def c4(tmp_path, monkeypatch, model):
    """As much text as C4 has, in sparse files."""
    monkeypatch.chdir(tmp_path)
    for number in range(1024):
        with write_jsonl(tmp_path / f"c4/{number}.jsonl", ["A page."] * 400).open("r+") as file:
            file.truncate(870_000_000)
    return curated(model, 170 * 2**30, 4096, sources={"c4": {"files": "c4"}})


def test_a_small_run_is_one_job_of_one_core(small, model):
    plan, graph = shared_out(curated(model, 6400))
    assert waves.count_waits(plan, graph, plan.shared) == (1, 1)
    assert plan.threads == {"run_steps/000": 1}
    assert set(graph) - set(plan.shared["run_steps/000"]) == {"bundle"}


def test_a_run_of_c4s_size_waits_at_most_five_times_before_it_is_published(c4):
    plan, graph = shared_out(c4)
    shared = only_shared(jobs_left(plan, Survey(plan))) | plan.shared
    assert waves.count_waits(plan, graph, shared)[1] <= 5
    assert waves.count_waits(plan, graph, {})[1] > 10
    assert not any(
        step.startswith(("tokenize", "annotate")) for s in plan.shared.values() for step in s
    )


def test_a_corpus_that_has_grown_is_not_priced_by_its_old_counts(c4, tmp_path):
    del c4["order"], c4["trainers"]
    (tmp_path / "c4").rename(tmp_path / "later")
    write_jsonl(tmp_path / "c4/first.jsonl", make_texts(200))
    prepare(tmp_path, c4)
    (tmp_path / "later").rename(tmp_path / "c4/later")
    plan, _ = shared_out(c4)
    (job,) = (job for job, steps in plan.shared.items() if "select" in steps)
    assert waves.cost_of_job(Sizes(plan), job, plan.threads[job]).seconds > 3600


def test_a_shared_job_fits_its_partition(c4):
    plan, _ = shared_out(c4, waves.room_in(Limits(mem_mb=6000, minutes=120, cores=4)))
    assert plan.threads
    for job, threads in plan.threads.items():
        cost = waves.cost_of_job(Sizes(plan), job, threads)
        assert threads <= 4 and cost.memory <= 5500e6 and cost.seconds <= 3600


def test_a_step_that_is_to_be_alone_parts_the_job(small, model):
    plan, graph = shared_out(curated(model, 6400), alone=lambda step: step == "select")
    assert waves.count_waits(plan, graph, plan.shared) == (3, 3)
    assert not any("select" in steps for steps in plan.shared.values())


@given(st.lists(st.sets(st.integers(0, 20)), max_size=20))
def test_a_wave_needs_only_earlier_ones(drawn):
    graph = {str(n): [str(need) for need in needs if need < n] for n, needs in enumerate(drawn)}
    done = set()
    for wave in waves.waves_of(graph):
        assert all(done.issuperset(graph[step]) for step in wave)
        done.update(wave)
    assert done == set(graph)


def started(config):
    plan, _ = shared_out(config)
    freeze(plan, frozen_path(plan))
    return plan


@pytest.mark.parametrize("more", [{}, {"shards": {"job_size": 12_000, "size": 20_000}}])
@pytest.mark.slow
def test_the_bytes_are_those_of_single_steps_also_in_a_second_attempt(small, tmp_path, model, more):
    config = curated(model, 6400, **more)
    plan = started(config)
    assert bool(plan.named("scatter")) == bool(more)
    (obstacle := plan.paths.sample / "order.json").mkdir(parents=True)
    with pytest.raises(TokenmillError, match=r"order\.json"):
        run_mixed_job(plan, "run_steps/000", 2)
    assert not plan.paths.log("index/gpt").exists()
    obstacle.rmdir()
    for log in tmp_path.glob("logs/**/*.log"):
        log.unlink()
    run_mixed_job(plan, "run_steps/000", 2)
    assert {log.stem for log in tmp_path.glob("logs/**/*.log")} == {"order", "gpt"}
    run_job(plan, "bundle")
    assert Survey(plan).is_current("bundle")

    prepare(tmp_path, config | {"pathvars": {"results": "single"}})
    assert contents(tmp_path / "results/t/bundle/data") == contents(
        tmp_path / "single/t/bundle/data"
    )


def test_a_bad_file_holds_up_only_what_needs_it(small, tmp_path, model):
    with (tmp_path / "a.jsonl").open("a") as file:
        file.write(json.dumps({"text": "cut short"})[:-5])
    plan = started(curated(model, 6400))
    with pytest.raises(TokenmillError, match=r"a\.jsonl: it is truncated") as caught:
        run_mixed_job(plan, "run_steps/000", 1)
    assert not caught.value.may_pass
    done = [step for step in plan.shared["run_steps/000"] if Survey(plan).is_current(step)]
    assert [step.split("/")[0] for step in done] == ["tokenize", "annotate"]


def test_a_forced_step_that_fails_is_not_done_and_a_retry_forces_only_the_rest(
    small, tmp_path, model
):
    prepare(tmp_path, config := curated(model, 6400))
    plan = plan_run(parse_config(config)).plan
    plan.forced, plan.shared = (
        {"select", "order"},
        {"run_steps/000": ["select", *plan.named("queue"), *plan.named("segment"), "order"]},
    )
    (obstacle := plan.paths.sample / "order.json").unlink()
    obstacle.mkdir()
    with pytest.raises(TokenmillError):
        run_mixed_job(plan, "run_steps/000", 1)
    assert not plan.paths.marker("order").exists()
    obstacle.rmdir()
    plan.paths.log("select").unlink()
    run_mixed_job(plan, "run_steps/000", 1)
    assert Survey(plan).is_current("order") and not plan.paths.log("select").exists()
