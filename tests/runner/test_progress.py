"""What `tokenmill run` prints."""

import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest

from hosts import Host
from staging import small_config
from support import BIN, make_texts, read_summary, tokenmill, write_config, write_jsonl
from tokenmill.base.units import format_count


@pytest.fixture
def folder(tmp_path, model):
    for seed, name in enumerate("ab"):
        write_jsonl(tmp_path / f"{name}.jsonl", make_texts(200, seed))
    write_config(tmp_path, small_config(model, shards={"size": 20_000, "max_jobs": 2}))
    return tmp_path


@pytest.mark.slow
def test_a_log_gets_a_line_for_each_stage_and_snakemakes_log_gets_the_rest(folder, model):
    with Host() as host:
        host.put("/b.jsonl", (folder / "b.jsonl").read_bytes())
        sources = {"a": {"files": "a.jsonl"}, "b": {"files": f"{host.url}/b.jsonl"}}
        write_config(
            folder, small_config(model, sources=sources, shards={"size": 20_000, "max_jobs": 2})
        )
        said = tokenmill("run", cwd=folder).output
    found = read_summary(folder)["sources"].values()
    shards, tokens = sum(len(s["shards"]) for s in found), sum(s["tokens"] for s in found)
    assert re.search(
        rf"tokenize +{shards}/{shards} shards, .*B, {format_count(tokens)} tokens, .*/s", said
    )
    assert "download  1/1 files" in said and "started on" not in said
    assert len(said.splitlines()) < 20 and "jobid" not in said and "\x1b" not in said
    assert "rule tokenize_shards:" in next(folder.glob(".snakemake/log/*")).read_text()
    assert "Nothing to be done" in tokenmill("run", cwd=folder).stderr


@pytest.mark.slow
def test_looking_and_verbose_keep_snakemakes_output(folder):
    assert "rule tokenize_shards:" in tokenmill("run", "-n", cwd=folder).stdout
    assert tokenmill("run", "--dag", cwd=folder).stdout.startswith("digraph")
    assert "rule tokenize_shards:" in tokenmill("run", "tokenize", "--verbose", cwd=folder).stderr


def test_a_failure_shows_its_cause_once_and_nothing_else(folder):
    with (folder / "a.jsonl").open("a") as file:
        file.write("{oops}\n")
    said = tokenmill("run", cwd=folder, status=1).output
    assert said.count("a.jsonl, line 201: invalid JSON") == 1 and len(said.splitlines()) < 8
    assert "1 failed" in said and "`tokenmill status`" in said
    assert "No rule to produce" in tokenmill("run", "nothing", cwd=folder, status=1).stderr


@pytest.mark.slow
def test_a_terminal_gets_live_lines(folder):
    ours, theirs = pty.openpty()
    environment, shown = os.environ | {"TERM": "xterm", "COLUMNS": "120"}, b""
    command = [BIN / "tokenmill", "run", "check"]
    with subprocess.Popen(
        command, cwd=folder, env=environment, stdout=theirs, stderr=theirs
    ) as run:
        os.close(theirs)
        with suppress(OSError):  # Linux ends a terminal's output with an error.
            while block := os.read(ours, 1 << 16):
                shown += block
    os.close(ours)
    assert run.returncode == 0 and b"waiting" in shown
    last = shown.rpartition(b"\x1b[2K")[2].decode()
    assert re.search(r"(?s)tokenize +(\d+)/\1 shards.* tokens .*check .*Summary", last)
    assert b"\x1b[?25h" in shown  # The cursor is shown again.
