"""Doing just the steps that are called stale must always give what a run from nothing gives."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import changes
from staging import contents, identities
from support import make_texts, prepare, write_jsonl
from tokenmill.config.load import parse_config
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.runner.jobs.head import freeze, frozen_path
from tokenmill.runner.jobs.main import run_job
from tokenmill.steps.planning import plan_run
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import steps_through


def catch_up(folder, config, stage, until=None):
    """Do the stale steps up to the end of `stage`, and return them."""
    with contextlib.chdir(folder):
        plan, tokenizer, _ = plan_run(parse_config(json.loads(json.dumps(config, default=str))))
        freeze_tokenizer(tokenizer.vocabulary, Path(plan.tokenizer.folder))
        freeze(plan, frozen_path(plan))
        shards, survey = [f"tokenize/{shard}" for shard in plan.shards], Survey(plan)
        steps = [*shards, *steps_through(plan, stage), f"summary/{stage}"]
        stale = [step for step in steps if not survey.is_current(step)]
        for step in stale:
            run_job(plan, *step.split("/", 1), *["1"] * (step in shards))
            if until and step.startswith(until):
                break
        return stale


rounds = st.tuples(
    st.lists(st.sampled_from(sorted(changes.CHANGES)), min_size=1, max_size=3),
    st.sampled_from(["check", "sample", "index"]),
)


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(rounds, min_size=1, max_size=4), st.integers(0, 99))
def test_any_history_ends_in_the_results_of_a_fresh_run(tmp_path_factory, model, history, seed):
    folder, generator = tmp_path_factory.mktemp("run"), random.Random(seed)
    catch_up(folder, config := changes.start(folder, model), "index")
    for names, stage in [*history, ([], "index")]:
        for name in names:
            changes.CHANGES[name](folder, config, generator)
        catch_up(folder, config, stage)
        assert catch_up(folder, config, stage) == []

    def results():
        return contents(folder / "results/t/bundle"), (
            folder / "results/t/summary.json"
        ).read_text()

    found = results()
    shutil.rmtree(folder / "results")
    catch_up(folder, config, "index")
    assert found == results()


def test_a_new_file_in_one_source_exports_no_other_again(tmp_path, model):
    prepare(tmp_path, config := changes.start(tmp_path, model))
    before = identities(tmp_path / "results/t/sample")
    write_jsonl(tmp_path / "a/1.jsonl", make_texts(50, 7))  # It moves b's place in the fates.
    prepare(tmp_path, config)
    rewritten = dict(identities(tmp_path / "results/t/sample").items() - before.items())
    assert {path.stem for path in rewritten} == {"a-000", "fates"}


def test_a_change_of_the_ledger_alone_reaches_the_check(tmp_path, model):
    catch_up(tmp_path, config := changes.start(tmp_path, model), "check")
    changes.CHANGES["add a blank record"](tmp_path, config, None)
    assert "check" in catch_up(tmp_path, config, "check", until="scan")
    assert catch_up(tmp_path, config, "check") == ["check", "summary/check"]
