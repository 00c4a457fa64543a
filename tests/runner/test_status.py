"""`tokenmill status`: each state, its cause and log, and a rerun command that works."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from support import BIN, ROOT, make_texts, prepare, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.config.load import load_config
from tokenmill.runner.jobs.main import run_job
from tokenmill.steps.planning import plan_run


@pytest.fixture
def config(tmp_path, model):
    for seed, name in enumerate("abcd"):
        write_jsonl(tmp_path / f"data/{name}.jsonl", make_texts(30, seed))
    sources = {"text": {"files": ["data/*.jsonl"]}}
    settings = {"name": "t", "tokenizer": {"source": model}, "sources": sources}
    write_config(tmp_path, settings)
    return settings


def status(folder, section, *words):
    report = json.loads(tokenmill("status", "--json", *words, cwd=folder).stdout)
    assert report["schema_version"] == 1
    return {Path(entry["name"]).name.split("-")[0]: entry for entry in report[section]}


def states(entries):
    return [entry["state"] for entry in entries.values()]


def rerun(folder, entry):
    program, *words = shlex.split(entry["rerun"])
    assert program == "tokenmill"
    tokenmill(*words, cwd=folder)


def flip_last_token(path):
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\x07")


def test_before_any_run_everything_is_missing_and_nothing_is_written(tmp_path, config):
    write_config(tmp_path, config | {"publish": {"scratch": "/local", "nodes": "gpu[1-2]"}})
    lines = tokenmill("status", cwd=tmp_path).stdout.splitlines()
    assert [line for line in lines if line[0] != " "] == [
        "Shards: 4 missing",
        "Steps: 5 missing",
        "Nodes: 2 missing",
    ]
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_running_failed_and_killed_shards_of_a_live_run(tmp_path, config):
    bad, faults = tmp_path / "data/b.jsonl", tmp_path / "faults"
    whole = bad.read_bytes()
    bad.write_bytes(whole + b"{oops\n")
    faults.mkdir()
    (faults / "d-.hold").touch()
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests/cluster/faults"), "FAULTS": str(faults)}
    command = [BIN / "tokenmill", "run", "tokenize", "--cores", "2"]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as head:
        while not (faults / "d-.held").exists():
            assert head.poll() is None
            time.sleep(0.1)
        pid = json.loads((faults / "d-.held").read_text())["pid"]
        try:
            running = status(tmp_path, "shards")["d"]
        finally:
            os.kill(pid, signal.SIGKILL)
    assert (running["state"], running["rerun"]) == ("running", None)
    assert f"process {pid}" in running["cause"]

    shards = status(tmp_path, "shards")
    assert states(shards) == ["done", "failed", "done", "failed"]
    assert "data/b.jsonl, line 31" in shards["b"]["cause"]
    assert shards["b"]["cause"] in (tmp_path / shards["b"]["log"]).read_text()
    assert "killed" in shards["d"]["cause"]
    text = tokenmill("status", cwd=tmp_path).stdout
    assert text.startswith("Shards: 2 done, 2 failed\n")
    assert all(f"    {key}: {shards['b'][key]}\n" in text for key in ("cause", "log", "rerun"))

    bad.write_bytes(whole)
    rerun(tmp_path, shards["b"])
    assert states(status(tmp_path, "shards")) == ["done", "done", "done", "failed"]


def test_corrupt_and_deleted_shards_and_a_rerun_from_another_folder(tmp_path, config):
    summary = prepare(tmp_path, config | {"name": "other"})
    a, b, c, d = (tmp_path / path for path in summary["sources"]["text"]["shards"])
    good = b.read_bytes()
    os.truncate(a, 200)
    flip_last_token(b)
    before = c.stat()
    flip_last_token(c)
    os.utime(c, ns=(before.st_atime_ns, before.st_mtime_ns))
    d.unlink()
    elsewhere = tmp_path / "a b"
    elsewhere.mkdir()
    shutil.move(tmp_path / "config/config.yaml", elsewhere / "run.yaml")
    words = ("--directory", "..", "--configfile", "run.yaml", "--config", "name=other")

    shards = status(elsewhere, "shards", *words)
    assert states(shards) == ["corrupt", "corrupt", "done", "missing"]
    rerun(elsewhere, shards["b"])
    assert b.read_bytes() == good
    verified = status(elsewhere, "shards", "--verify", *words)
    assert states(verified) == ["corrupt", "done", "corrupt", "missing"]


@pytest.mark.slow
def test_a_corrupt_shard_whose_download_is_gone_is_rerun_in_one_command(tmp_path, config):
    config["sources"] = {"text": {"preset": "python/docs", "max_files": 1}}
    write_config(tmp_path, config)
    shard = tmp_path / prepare(tmp_path, config)["sources"]["text"]["shards"][0]
    good = shard.read_bytes()
    flip_last_token(shard)
    with contextlib.chdir(tmp_path):
        shutil.rmtree(load_config([Path("config/config.yaml")], {}).download.dir)
    rerun(tmp_path, status(tmp_path, "shards")["docs"])
    assert shard.read_bytes() == good


@pytest.mark.slow
def test_a_shard_that_the_check_set_aside_is_corrupt(tmp_path, config):
    flip_last_token(tmp_path / prepare(tmp_path, config)["sources"]["text"]["shards"][0])
    tokenmill("run", "check", cwd=tmp_path, status=1)
    shard, step = status(tmp_path, "shards")["a"], status(tmp_path, "steps")["check"]
    assert (shard["state"], step["state"]) == ("corrupt", "failed")
    finding = shard["cause"].removeprefix("the check set it aside: ")
    assert finding in step["cause"] and shard["log"] == step["log"]


@pytest.mark.slow
def test_a_node_is_failed_then_done_then_behind(tmp_path, config):
    config["publish"] = {"scratch": "disk"}
    write_config(tmp_path, config)
    prepare(tmp_path, config)
    (tmp_path / "disk").touch()
    with contextlib.chdir(tmp_path), pytest.raises((OSError, TokenmillError)):
        run_job(plan_run(load_config([Path("config/config.yaml")], {}))[0], "stage", "marker")
    (node,) = status(tmp_path, "nodes").values()
    assert node["state"] == "failed" and str(tmp_path / "disk") in node["cause"]

    (tmp_path / "disk").unlink()
    rerun(tmp_path, node)
    (node,) = status(tmp_path, "nodes").values()
    assert node["state"] == "done" and str(tmp_path / "disk") in node["cause"]

    # A failure before publishing says nothing new about the node.
    (tmp_path / "data/a.jsonl").write_text("{oops\n")
    assert "is not ready" not in tokenmill("run", cwd=tmp_path, status=1).output
    write_jsonl(tmp_path / "data/a.jsonl", make_texts(9))
    prepare(tmp_path, config)
    (node,) = status(tmp_path, "nodes").values()
    assert (node["state"], node["cause"]) == ("missing", "it has an older bundle")


@pytest.mark.slow
def test_a_failure_is_not_blamed_on_a_config_that_has_been_mended(tmp_path, config):
    budget = ("--config", "sample={tokens: 2B}")
    tokenmill("run", *budget, cwd=tmp_path, status=1)
    assert status(tmp_path, "steps", *budget)["select"]["state"] == "failed"
    assert status(tmp_path, "steps")["select"]["state"] == "missing"
    assert "Report   results/t/report.html\n" in tokenmill("run", cwd=tmp_path).stdout
