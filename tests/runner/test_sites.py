"""Clusters without SLURM's executor, allocations, and mistakes that are found before any job."""

import errno
import json
import re
import shlex

import pytest

from staging import small_config
from support import BIN, ROOT, make_texts, run, snakemake, tokenmill, write_config, write_jsonl
from tokenmill.base.allocation import allocated_megabytes
from tokenmill.base.errors import InputError, Interrupted, TokenmillError, is_final

# Like PBS's qsub, it gives a job no environment, and another working directory.
QSUB = """#!/bin/sh
echo job >> "$0.count"
cd / && env -i HOME="$HOME" PATH=/usr/bin:/bin /bin/sh "$1" >>"$0.log" 2>&1 </dev/null &
echo $!
"""


@pytest.fixture
def folder(tmp_path, model):
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"{name}.jsonl", make_texts(200, seed))
    write_config(tmp_path, small_config(model))
    return tmp_path


@pytest.fixture
def generic(tmp_path):
    (tmp_path / "qsub").write_text(QSUB)
    (tmp_path / "qsub").chmod(0o755)
    flags = ["--executor", "cluster-generic", "--cluster-generic-submit-cmd", f"{tmp_path}/qsub"]
    return [*flags, "--jobs", "2", "--retries=2", "--seconds-between-status-checks", "1"]


def submitted(folder):
    return len((folder / "qsub.count").read_text().splitlines())


@pytest.mark.slow
def test_prepare_works_with_no_environment_and_a_bad_file_is_submitted_once(folder, model, generic):
    write_config(folder, small_config(model, pathvars={"results": "my $HOME"}))
    whole = (folder / "b.jsonl").read_bytes()
    (folder / "b.jsonl").write_bytes(whole[:-9])
    said = tokenmill("run", "prepare", *generic, "--forceall", cwd=folder, status=1).output
    assert said.count("b.jsonl: it is truncated") == 1 and submitted(folder) == 1
    good, bad = json.loads(tokenmill("status", "--json", cwd=folder).stdout)["shards"]
    assert (good["state"], bad["state"]) == ("done", "failed")
    assert shlex.split(bad["rerun"]) == ["tokenmill", "run", bad["name"], *generic]

    (folder / "b.jsonl").write_bytes(whole)
    listed = tokenmill("run", "prepare", "-n", *generic, cwd=folder).stdout
    assert "it does the work of 1 tokenize_shard, 1 scan_shards, 1 gate_shards, " in listed
    on_head = ["link_bundle", "write_summary", "write_report", "prepare"]
    assert re.findall(r"(?m)^(?:local)?rule (\w+):", listed) == ["run_steps", *on_head]
    assert "metadata" not in listed
    tokenmill("run", "prepare", *generic, cwd=folder)
    assert submitted(folder) == 2 and (folder / "my $HOME/t/report.html").exists()


def test_the_dry_run_sees_an_executor_and_a_partition_wherever_they_are_set(folder, answer):
    answer("sinfo", "main* 8000 infinite 4\nshort 1000 infinite 4")
    (folder / "site").mkdir()
    (folder / "site/profile.yaml").write_text("executor: slurm\njobs: 4\n")
    words = "run", "-n", "--workflow-profile", "site"
    assert "rule run_steps:" in tokenmill(*words, cwd=folder).stdout
    short = "--set-resources", "run_steps:slurm_partition=short"
    assert "rule run_steps:" not in tokenmill(*words, *short, cwd=folder).stdout


def test_a_second_use_of_the_module_gets_a_sentence(folder):
    (folder / "Snakefile").write_text(
        f'module mill:\n    snakefile: "{ROOT}/workflow/Snakefile"\n'
        "use rule * from mill exclude select_documents as mill_*\n"
        "use rule select_documents from mill with:\n    threads: 2\n"
    )
    assert "rules twice" in run(BIN / "snakemake", "-n", cwd=folder, status=2).stderr


def test_a_folder_that_snakemake_would_misquote_is_refused(folder, model, generic):
    write_config(folder, small_config(model, pathvars={"results": "it's $(touch x)"}))
    assert "Use a folder without" in tokenmill("run", *generic, cwd=folder, status=2).stderr


def test_nodes_that_cannot_be_pinned_are_refused_before_any_job(folder, model, generic):
    write_config(folder, small_config(model, publish={"scratch": "disk", "nodes": "n[1-2]"}))
    said = tokenmill("run", *generic, cwd=folder, status=None).stderr
    assert "cannot pin a job" in said and "`tokenmill exec`" in said
    assert not (folder / "qsub.count").exists()


def test_a_scratch_of_one_job_is_refused_by_plan_and_the_dry_run(folder, model):
    write_config(folder, small_config(model, publish={"scratch": "/local/${SLURM_JOB_ID}"}))
    assert "belongs to one job" in tokenmill("plan", cwd=folder, status=2).stderr
    assert "belongs to one job" in snakemake(folder, "-n", status=None).stderr


def test_plan_counts_waits_and_catches_a_wrong_text_field(folder, model):
    assert "jobs: 1; waits in a row in the queue: 1" in tokenmill("plan", cwd=folder).stdout
    for more in {}, {"max_bad_records": 1000}:
        sources = {"a": {"files": "a.jsonl", "text_field": "body", **more}}
        write_config(folder, small_config(model, sources=sources))
        said = tokenmill("plan", cwd=folder, status=1).stderr
        assert "sources.a: a.jsonl, line 1: there is no field 'body' (keys seen: 'text')" in said


def test_a_shell_outside_its_allocation_does_no_work(folder):
    salloc = {"SLURM_JOB_ID": "34", "SLURM_JOB_NODELIST": "elsewhere[1-3]"}
    said = tokenmill("run", cwd=folder, env=salloc, status=2).stderr
    assert "outside your allocation, elsewhere[1-3]. Put `srun" in said
    assert not (folder / "results").exists()


def test_status_names_the_memory_of_an_allocation_that_was_killed(folder):
    log = folder / "logs/t/select.log"
    log.parent.mkdir(parents=True)
    log.write_text("started on n1, process 7, SLURM job 34 of 600 MB\n")
    said = tokenmill("status", cwd=folder).stdout
    assert "killed with SLURM job 34, which had 600 MB" in said and "--mem" in said


def test_an_allocations_memory_is_by_node_or_by_core(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "4")
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "0")
    assert allocated_megabytes() is None
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "500")
    assert allocated_megabytes() == 2000


@pytest.mark.slow
def test_a_shards_absolute_path_is_a_target(folder):
    shard = json.loads(tokenmill("status", "--json", cwd=folder).stdout)["shards"][1]["name"]
    (folder / "link").symlink_to(folder)
    snakemake(folder, folder / "link" / shard)
    assert [path.relative_to(folder).as_posix() for path in folder.glob("results/**/*.npy")] == [
        shard
    ]
    assert "Forced execution" in snakemake(folder, folder / shard, "-n", "--force").output


def test_a_target_after_configfile_gets_a_sentence(folder):
    words = "run", "--configfile", "config/config.yaml", "prepare"
    assert "Put targets first" in tokenmill(*words, cwd=folder, status=2).stderr


def caused(error, cause):
    error.__context__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "final"),
    [
        (caused(InputError("truncated"), EOFError()), True),
        (caused(InputError("corrupt"), OSError("Not a gzipped file")), True),
        (caused(InputError("a row does not fit"), MemoryError()), False),
        (TokenmillError("too small"), True),
        (OSError(errno.ENOSPC, "full"), True),
        (OSError(errno.ESTALE, "stale"), False),
        (caused(InputError("unreadable"), OSError(errno.EIO, "disk")), False),
        (caused(TokenmillError("the user's function failed"), MemoryError()), False),
        (caused(TokenmillError("gave up"), Interrupted("503")), False),
    ],
)
def test_only_a_failure_that_must_recur_is_final(error, final):
    assert is_final(error) == final
