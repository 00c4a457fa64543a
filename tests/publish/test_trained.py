"""What a training depends on stays: its bundle under `gc`, and its tokenizer under `run`."""

import re
import shlex
import sys
from subprocess import PIPE

import pytest

import tokenmill as library
from indexing import command
from ordering import Mill
from staging import make_bundle, started
from support import make_texts, write_config, write_jsonl
from training import MIX, TRAINERS, Training, pasted_order


@pytest.fixture
def mill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (mill := Mill(tmp_path))([(200, MIX)], trainers=TRAINERS)
    return mill


def edit_twice(mill):
    """After two changes, the first bundle is no longer kept for being the one before."""
    for seed in 1, 2:
        mill([(200, MIX)], trainers=TRAINERS, sample={"seed": seed})
    write_config(mill.folder, mill.config([(200, MIX)], trainers=TRAINERS, sample={"seed": 2}))


def test_gc_keeps_a_trained_bundle_until_the_printed_command_releases_it(mill, tmp_path):
    (training := Training(tmp_path / "ckpt")).launch(trained := mill.bundle)
    edit_twice(mill)
    said = command("gc").err
    assert trained.exists() and f"the training of {training.folder} has read it" in said
    release = shlex.split(re.search("tokenmill (gc --release .*)", said)[1])
    command([*release, "--dry-run"]), command("gc")
    assert trained.exists()
    command(release)
    assert not trained.exists() and mill.bundle.exists()
    assert "is no bundle" in command(release, status=2).err


@pytest.mark.parametrize("opener", ["rows", "open"])
@pytest.mark.slow
def test_gc_keeps_a_bundle_while_a_process_reads_it(mill, opener):
    old, script = (
        mill.bundle,
        f"import tokenmill; tokenmill.{opener}('results/t/bundle'); input('\\n')",
    )
    with started(sys.executable, "-c", script, stdin=PIPE, stdout=PIPE) as reader:
        reader.stdout.readline()
        edit_twice(mill)
        assert "a running process reads it" in command("gc").err and old.exists()
    command("gc")
    assert not old.exists()


def test_gc_keeps_the_bundle_of_a_loaders_state(mill):
    library.Batches(library.rows(old := mill.bundle), 4).state_dict(40)
    edit_twice(mill)
    assert "--release" in command("gc").err and old.exists()


def test_after_two_edits_run_advises_the_bundle_that_was_trained_on(mill, tmp_path):
    (training := Training(tmp_path / "ckpt")).launch(trained := mill.bundle)
    training.save(10)
    edit_twice(mill)
    advice = (tmp_path / "results/t/outcome.txt").read_text()
    assert advice.count("continue_from") == 1
    setting = pasted_order(advice)["continue_from"]
    assert (tmp_path / setting["bundle"], setting["samples"]) == (trained, 40)


def test_a_new_source_retrains_the_tokenizer_only_while_nothing_was_trained(tmp_path):
    def tokenizer_for(names):
        write_jsonl(tmp_path / f"{names[-1]}.jsonl", make_texts(200, len(names)))
        sources = {name: {"files": f"{name}.jsonl"} for name in names}
        more = {"tokenizer": {"train": {"vocab_size": 400}}, "trainers": TRAINERS}
        bundle = make_bundle(tmp_path, None, sources=sources, **more)
        return (bundle / "data/tokenizer/tokenizer.model").read_bytes()

    first, second = tokenizer_for("a"), tokenizer_for("ab")
    Training(tmp_path / "ckpt").launch(tmp_path / "results/t/bundle")
    assert first != second == tokenizer_for("abc") == tokenizer_for("abcd")
