"""What real Snakemake redoes. A call costs seconds, so each test chains several cases."""

import contextlib
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from staging import FLAGS, contents, flip_a_bit, small_config, started, wait_for
from support import (
    BIN,
    make_texts,
    read_summary,
    snakemake,
    source_documents,
    write_config,
    write_jsonl,
)
from tokenmill.bundle.manifest import read_manifest
from tokenmill.formats.receipt import sidecar_path, spare_path


def configure(folder, model, **changes):
    """Source a is cut into three byte ranges, and b is one shard."""
    size = (folder / "a.jsonl").stat().st_size // 3 + 1
    settings = {"shards": {"size": size}, "tokenizer": {"source": model, "engine": "reference"}}
    write_config(folder, small_config(model, **settings | changes))


def write_inputs(folder):
    write_jsonl(folder / "a.jsonl", make_texts(600, 0))
    write_jsonl(folder / "b.jsonl", make_texts(100, 1))


def shards(folder):
    return sorted(folder.glob("results/_shards/*/*/*.npy"))


def written(folder):
    """When each shard was tokenized. Snakemake touches a reused shard, but not its sidecar."""
    return {path: sidecar_path(path).stat().st_mtime_ns for path in shards(folder)}


def tokenized_since(before, folder):
    return [path for path, time in written(folder).items() if time != before.get(path)]


def bundle(folder):
    return contents(folder / "results/t/bundle")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, model):
    """A folder in which three `tokenmill run` started together, and what each printed."""
    folder = tmp_path_factory.mktemp("finished")
    write_inputs(folder)
    configure(folder, model)
    with contextlib.ExitStack() as stack:
        runs = [stack.enter_context(head(folder, f"{n}.txt")) for n in range(3)]
        statuses = [run.wait(600) for run in runs]
    outputs = [(folder / f"{n}.txt").read_text() for n in range(3)]
    assert statuses == [0, 0, 0], outputs
    return folder, outputs


@pytest.fixture
def folder(finished, tmp_path):
    subprocess.run(["cp", "-a", finished[0], tmp_path / "moved"], check=True)
    return tmp_path / "moved"


@contextlib.contextmanager
def head(folder, log, *words):
    command = BIN / "tokenmill", "run", *words, "--cores", 2
    with (
        (folder / log).open("w") as out,
        started(*command, cwd=folder, stdout=out, stderr=out, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
def test_concurrent_runs_wait_and_then_reuse(finished):
    folder, outputs = finished
    assert len(shards(folder)) == 4
    assert sorted(text.count("4/4 shards") for text in outputs) == [0, 0, 1]
    assert sum("Nothing to be done" in text for text in outputs) == 2


@pytest.mark.slow
def test_a_deleted_and_a_corrupt_range_are_rebuilt_without_their_sibling(folder):
    deleted, _, corrupt, _ = shards(folder)
    expected, before = bundle(folder), written(folder)
    sound = [path.read_bytes() for path in shards(folder)]
    deleted.unlink()
    spare_path(deleted).unlink()
    flip_a_bit(corrupt)
    failed = snakemake(folder, status=1).output
    assert failed.count("rule tokenize_shard:") == 1
    assert "set aside" in failed and corrupt.name in failed
    assert snakemake(folder).output.count("rule tokenize_shard:") == 1
    assert tokenized_since(before, folder) == [deleted, corrupt]
    assert [path.read_bytes() for path in shards(folder)] == sound and bundle(folder) == expected


@pytest.mark.slow
def test_touched_inputs_and_a_new_mix_seed_and_flags_tokenize_nothing(folder, model):
    expected, before = bundle(folder), written(folder)
    for path in folder / "a.jsonl", model:
        path.touch()
    configure(
        folder,
        model,
        sources={n: {"files": [f"{n}.jsonl"], "weight": w} for n, w in [("a", 0.9), ("b", 0.1)]},
        sample={"seed": 7, "tokens": 9000, "holdout": {"valid": 0.1, "test": 0.1}},
        flags=[*FLAGS, "--seq-length", "16"],
        publish={"scratch": "scratch"},
    )
    snakemake(folder, "--set-resources", "tokenize_shard:mem_mb=3000")
    assert tokenized_since(before, folder) == [] and len(shards(folder)) == 4
    assert bundle(folder)["data/train/a-000.bin"] != expected["data/train/a-000.bin"]
    assert read_manifest(folder / "results/t/bundle").pick("gpt").trainer.flags["--seq-length"] == [
        "16"
    ]
    (staged,) = folder.glob("scratch/*/data-*")
    assert contents(staged) == contents(folder / "results/t/bundle/data")


@pytest.mark.slow
def test_a_changed_range_is_noticed_without_snakemakes_records(folder, encode):
    expected, before = bundle(folder), written(folder)
    texts = make_texts(600, 0)
    texts[300] = texts[300].swapcase()  # the same size
    os.utime(write_jsonl(folder / "a.jsonl", texts), (1e9, 1e9))  # and older than its shards
    shutil.rmtree(folder / ".snakemake")
    snakemake(folder)
    assert tokenized_since(before, folder) == [shards(folder)[1]]
    assert source_documents(folder, read_summary(folder), "a") == list(map(encode, texts))
    assert bundle(folder) != expected


@pytest.mark.slow
def test_a_killed_head_and_a_config_edited_mid_run_change_nothing(finished, tmp_path, model):
    write_inputs(tmp_path)
    configure(tmp_path, model)
    with head(tmp_path, "killed.txt") as killed:
        wait_for(lambda: shards(tmp_path))
        killed.kill()  # its jobs live on, and it stays unreaped
        done = written(tmp_path)
        with head(tmp_path, "again.txt", "--verbose") as again:
            wait_for(lambda: "Building DAG" in (tmp_path / "again.txt").read_text())
            configure(tmp_path, model, tokenizer={"source": model, "bos": True}, sources={})
            assert again.wait(600) == 0, (tmp_path / "again.txt").read_text()
    assert done.items() <= written(tmp_path).items()
    assert bundle(tmp_path) == bundle(finished[0])


@pytest.mark.slow
def test_a_head_killed_just_as_the_tokenizer_is_trained_carries_on(tmp_path):
    write_inputs(tmp_path)
    config = small_config(None, tokenizer={"train": {"vocab_size": 400}})
    write_config(tmp_path, config | {"sources": {"b": {"files": ["b.jsonl"]}}})
    with head(tmp_path, "killed.txt", "tokenize") as killed:
        # Held still from the job's start, the head can never record its end.
        log = Path(tmp_path, "logs/t/train_tokenizer.log")
        wait_for(log.exists)
        killed.send_signal(signal.SIGSTOP)
        wait_for(lambda: "finished" in log.read_text())
    snakemake(tmp_path, "tokenize")
    assert len(shards(tmp_path)) == 1
