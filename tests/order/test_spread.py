"""Work that is spread over many jobs gives the bytes that one job gives."""

import json
import os
import shutil

import numpy as np
import pytest

from curating import write_records
from ordering import Mill, read_rows
from support import snakemake, write_config
from tokenmill.corpus import gather
from tokenmill.curate import exact
from tokenmill.curate.near import search, sieve
from tokenmill.formats import spills
from tokenmill.order import cursor
from tokenmill.steps import spread
from tokenmill.steps.passes import PASSES

MIX = {"a": 0.7, "b": 0.3}
PHASES = [(300, MIX, 16, "best-fit"), (150, MIX, 24), (200, {"a": 1, "c": 1}, 16, "best-fit")]
SAMPLE = {"dedup": "near", "max_epochs": 4, "holdout": {"valid": 0.05}, "part_size": 16_000}
SPREAD = {"job_size": 9000, "size": 20_000}
KINDS = {kind.name for kinds in PASSES.values() for kind in kinds}


def add_copies(mill, source, name, start):
    """Some of the texts of `a` again, as they are and with their last word changed."""
    texts = [json.loads(line)["text"] for line in (mill.folder / "a/0.jsonl").open()][start::7]
    copies = [*texts[::2], *(f"{text} w5" for text in texts)]
    lines = (json.dumps({"text": text}) + "\n" for text in copies)
    (mill.folder / source / f"{name}.jsonl").write_text("".join(lines))


def joined(folder, name):
    return [row for path in sorted(folder.rglob(name)) for row in np.load(path).tolist()]


def outcome(mill, *arguments, **options):
    rows, sample = mill(*arguments, **options), mill.folder / "results/t/sample"
    arrays = [joined(sample, name) for name in ("fates.npy", "near_duplicates.npy")]
    order = json.loads((sample / "order.json").read_text())
    return rows, arrays, order["phases"], order["held_out"]


def programme(folder, shards):
    """A run, and then one that continues it after texts have been edited, copied and moved."""
    folder.mkdir()
    mill = Mill(folder, longest=90)
    add_copies(mill, "b", "copies", 0)
    first = outcome(mill, PHASES, sample=SAMPLE, shards=shards)
    records = map(json.loads, (folder / "a/0.jsonl").read_text().splitlines())
    edited = [r | {"text": r["text"] + " w7"} if n % 3 == 0 else r for n, r in enumerate(records)]
    write_records(folder / "a/0.jsonl", edited)
    add_copies(mill, "c", "copies", 3)
    mill.add_file("a", "new", 2000)
    shutil.move(folder / "b", folder / "d")
    later = [PHASES[0], PHASES[1], PHASES[2], (300, {"a": 2, "d": 1}, 16, "best-fit")]
    later = [
        (n, {k.replace("b", "d"): w for k, w in mix.items()}, *more) for n, mix, *more in later
    ]
    # In a copy that has lost its files' times, every file must be verified.
    os.utime(shutil.copytree(mill.bundle, folder / "copy") / "manifest.json", (0, 0))
    order = {"continue_from": {"bundle": str(folder / "copy"), "samples": 520}}
    sources = {name: {"files": name} for name in "acd"}
    sources["a"]["group_by"] = {"score": {"edges": [4]}, "tokens": {"quantiles": 2}}
    return first, outcome(mill, later, sources, order, SAMPLE, shards=shards)


@pytest.mark.slow
def test_no_number_of_jobs_changes_a_row_or_a_fate(tmp_path, monkeypatch):
    monkeypatch.setattr(cursor, "WINDOW", 20)
    whole = programme(tmp_path / "whole", {})
    assert not KINDS & {path.name for path in (tmp_path / "whole/results/t/steps").iterdir()}
    for module, name, value in [
        (spills, "ROWS_IN_MEMORY", 61),
        (exact, "PLACES_PER_WINDOW", 50),
        (search, "WINDOW", 70),
        (cursor, "ROWS_AT_ONCE", 7),
        (gather, "GAP_BYTES", 100),
        (gather, "READ_TOKENS", 500),
        (spread, "JUDGED_SIZES", 4),
        (spread, "LEAST_BYTES", 3000),
        (spread, "MOST_BYTES", 3000),
    ]:
        monkeypatch.setattr(module, name, value)
    with monkeypatch.context() as patch:
        patch.setattr(sieve, "MOST_SEEDS", 0)  # Then no bucket is passed over.
        assert programme(tmp_path / "small-buffers", {}) == whole
    assert programme(tmp_path / "spread", SPREAD) == whole
    run = tmp_path / "spread/results/t"
    assert {path.name for path in (run / "steps").iterdir()} >= KINDS
    assert not list((run / "sample/passes").iterdir())
    assert len(whole[1][1][1]) > 5 and any(joined(run, "inherited.npy"))


def jobs_of(done):
    rules = (line.split() for line in (done.stdout + done.stderr).splitlines())
    return {words[0]: int(words[1]) for words in rules if len(words) == 2 and words[1].isdigit()}


@pytest.mark.slow
def test_a_spread_run_redoes_only_what_a_change_needs(tmp_path):
    mill, run = Mill(tmp_path), tmp_path / "results/t"
    settings = {"sample": {"dedup": True, "max_epochs": 2, "part_size": 8000}, "sources": "a"}
    settings["shards"] = {"job_size": 6000}

    def prepare(rows, *flags):
        write_config(tmp_path, mill.config([(290, {"a": 1}), (rows - 290, {"a": 1})], **settings))
        return snakemake(tmp_path, "index", *flags)

    def stamps():
        files = [*run.glob("sample/queues/*-000.*"), *run.glob("sample/train/*0000.*")]
        return {path: path.stat().st_mtime_ns for path in files}

    prepare(330)
    before, rows = stamps(), read_rows((run / "bundle").resolve())
    assert len(before) == 9 and not list(run.glob("sample/passes/*"))
    assert "Nothing to be done" in prepare(330, "-n").stdout
    assert "file_hashes" not in jobs_of(prepare(360, "-n"))
    prepare(360)
    assert stamps() == before and read_rows((run / "bundle").resolve())[:330] == rows
    (lost := max(run.glob("sample/train/*.bin"))).unlink()
    assert jobs_of(prepare(360, "-n"))["write_segment"] == 1
    prepare(360)
    assert lost.exists() and stamps() == before and not list(run.glob("sample/passes/*"))
