"""Real Snakemake: a look changes nothing and foretells the run, and forcing redoes the work."""

import os
import random
import re
import shutil
import subprocess

import pytest

import changes
import tokenmill as package
from hosts import Host
from staging import contents, identities
from support import (
    make_texts,
    read_summary,
    snakemake,
    source_documents,
    tokenmill,
    write_config,
    write_jsonl,
)
from tokenmill.base import locks


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("finished")
    changes.start(folder, model)
    snakemake(folder)
    return folder


@pytest.fixture
def run(finished, tmp_path, model):
    """A copy of a finished run, and its config."""
    subprocess.run(["cp", "-a", finished, tmp_path / "run"], check=True)
    return tmp_path / "run", changes.start(tmp_path / "unused", model)


def jobs(done):
    """Each job's rule and output, with the reason that was given for it."""
    found = {}
    for rule, block in re.findall(r"(?m)^(?:local)?rule (\w+):\n((?:    .*\n)+)", done.output):
        fields = dict(re.findall(r"(?m)^    (\w+): (.*)", block))
        found[rule, fields.get("output")] = fields["reason"]
    return found


def rules(done):
    return {rule for rule, _ in jobs(done)}


def state(folder):
    files = identities(folder).items()
    return {path: identity for path, identity in files if ".snakemake" not in path.parts}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_dry_run_lists_the_jobs_of_the_real_run_after_any_changes(run, seed):
    (folder, config), generator = run, random.Random(seed)
    names = generator.sample(sorted(changes.CHANGES), len(changes.CHANGES))
    for count, target in (1, "prepare"), (3, "check"), (2, "sample"), (8, "prepare"):
        for _ in range(count):
            changes.CHANGES[names.pop()](folder, config, generator)
        before = state(folder)
        dry = jobs(snakemake(folder, target, "-n"))
        assert state(folder) == before
        real = jobs(snakemake(folder, target))
        assert dry.keys() == real.keys()
        for job, reason in dry.items():
            assert reason.startswith("Out of date") == real[job].startswith("Out of date")
            for missing in re.findall(r"Missing output files: ([^;]+)|(\S+) is missing$", reason):
                assert folder / "".join(missing) not in before


@pytest.mark.slow
def test_a_dry_run_names_the_file_that_is_gone(run):
    folder, _ = run
    (folder / "results/t/sample/train/b-000.bin").unlink()
    found = jobs(snakemake(folder, "-n"))
    own = {job: reason for job, reason in found.items() if not reason.startswith("Input files")}
    assert own == {
        ("export_part", "results/t/steps/export/b-000.json"): (
            "Out of date: results/t/sample/train/b-000.bin is missing"
        )
    }
    assert "train/b-000.bin is missing" in tokenmill("status", cwd=folder).stdout


@pytest.mark.slow
def test_no_way_of_looking_changes_anything_or_waits_for_the_lock(run):
    folder, config = run
    changes.CHANGES["seed"](folder, config, random.Random(0))
    (folder / "results/.lock").symlink_to(locks.this_process())
    (folder / "results/t/.x@elsewhere@1.part").touch()
    before = state(folder)
    assert "steps/select.json" in snakemake(folder, "--list-params-changes", timeout=120).stdout
    for words in (
        ["--list-input-changes"],
        ["--summary"],
        ["--cleanup-shadow"],
        ["--delete-all-output", "-n"],
    ):
        snakemake(folder, *words, timeout=120)
    assert state(folder) == before


@pytest.mark.slow
def test_forcing_rereads_an_input_with_the_same_size_and_time(run, encode):
    folder, _ = run
    (shard,) = read_summary(folder)["sources"]["a"]["shards"]
    texts, before = [text.swapcase() for text in make_texts(120, 0)], (folder / "a/0.jsonl").stat()
    os.utime(write_jsonl(folder / "a/0.jsonl", texts), ns=(0, before.st_mtime_ns))
    other = identities(folder / "results/_shards/b")
    snakemake(folder, "prepare", "--forcerun", shard)
    assert source_documents(folder, read_summary(folder), "a") == list(map(encode, texts))
    assert identities(folder / "results/_shards/b") == other
    assert encode(texts[0]) in [
        ids.tolist()
        for split in ("train", "valid", "test")
        for ids in package.open(folder / "results/t/bundle", split)
    ]


@pytest.mark.slow
def test_forceall_rewrites_every_product_and_forcerun_only_the_rules(run):
    folder, _ = run

    def rewritten(*words):
        def products():
            found = identities(folder / "results").items()
            return {
                p: at
                for p, at in found
                if p.suffix in (".npy", ".bin") and "bundles" not in p.parts
            }

        before = products()
        snakemake(folder, *words)
        return {path for path, identity in products().items() if identity != before[path]}, before

    changed, _ = rewritten("--forcerun", "export_part")
    assert {path.suffix for path in changed} == {".bin"} and len(changed) == 6
    changed, before = rewritten("--forceall")
    assert changed == before.keys()


@pytest.mark.slow
def test_forcing_a_download_fetches_and_reads_it_again(tmp_path, model, encode):
    with Host() as host:
        host.etags = False
        url = host.put("/a.jsonl", b'{"text": "first"}\n')
        config = {"name": "t", "tokenizer": {"source": model}, "sources": {"a": {"files": url}}}
        write_config(tmp_path, config)
        snakemake(tmp_path, "tokenize")
        host.put("/a.jsonl", b'{"text": "other"}\n')
        snakemake(tmp_path, "download", "--forceall")
        snakemake(tmp_path, "check")
    assert source_documents(tmp_path, read_summary(tmp_path), "a") == [encode("other")]


@pytest.mark.slow
def test_records_from_the_future_hide_no_change(run):
    folder, _ = run
    old = (folder / "results/t/bundle").resolve()
    for path in folder.glob("results/t/steps/**/*.json"):
        os.utime(path, (0, path.stat().st_mtime + 3600))
    assert jobs(snakemake(folder, "-n")) == {}
    write_jsonl(folder / "b/0.jsonl", make_texts(90, 5))
    assert "Bundle" not in snakemake(folder, "check").stdout
    assert "no current bundle" in tokenmill("trace", "--sample", 0, cwd=folder, status=1).stderr
    snakemake(folder, "prepare")
    splits = (package.open(folder / "results/t/bundle", s) for s in ("train", "valid", "test"))
    assert (folder / "results/t/bundle").resolve() != old and sum(map(len, splits)) == 120 + 90


@pytest.mark.slow
@pytest.mark.parametrize("copy", ["cp -a", "cp -a --no-preserve=links", "cp -r"])
def test_results_can_be_moved(run, tmp_path, copy):
    (folder, config), moved = run, tmp_path / "other disk"
    trace = tokenmill("trace", "--sample", 5, cwd=folder).stdout
    subprocess.run([*copy.split(), folder / "results", moved], check=True)
    shutil.rmtree(folder / "results")
    write_config(folder, config | {"pathvars": {"results": moved}})
    assert tokenmill("trace", "--sample", 5, cwd=folder).stdout == trace
    data = (
        identities(moved / "_shards"),
        identities(moved / "t/sample"),
        contents(moved / "t/bundle"),
    )
    tokenmill("gc", cwd=folder)
    ran = rules(snakemake(folder))
    assert (
        identities(moved / "_shards"),
        identities(moved / "t/sample"),
        contents(moved / "t/bundle"),
    ) == data
    assert copy == "cp -r" or ran == {"write_summary", "write_report", "all"}
    assert str(moved) in (moved / "t/summary.json").read_text()
    assert not (folder / "results").exists()
