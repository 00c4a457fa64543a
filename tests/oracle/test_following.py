"""Real megatron-core follows an order, through `exec`, and fails loudly when it cannot."""

import json
import shlex

import pytest

from ordering import EOS, Mill, require_no_replay_or_skip
from support import oracle, tokenmill

pytestmark = pytest.mark.oracle
MIX = {"a": 0.7, "b": 0.3}
FLAGS = "--eval-iters 1 --eval-interval 10 --eod-mask-loss"


class Launcher:
    def __init__(self, folder):
        self.mill, self.launches, self.wanted = Mill(folder), [], []

    def prepare(self, phases, **options):
        args = f"--seq-length 16 --global-batch-size 4 --train-samples 40 {FLAGS}"
        trainers = {"gpt": {"kind": "megatron-core", "args": args}}
        options["sample"] = {"holdout": {"valid": 0.1}} | options.get("sample", {})
        self.rows = self.mill(phases, trainers=trainers, **options)

    def launch(self, start, stop, length=16, batch=4, ranks=1, seed=1234):
        typed = (
            f"--seq-length {length} --global-batch-size {batch} --train-samples {len(self.rows)} "
            f"--seed {seed} {FLAGS}"
        )
        words = "exec", self.mill.bundle, "--scratch", self.mill.folder / "disk", "--", "echo"
        flags = shlex.split(tokenmill(*words, *typed.split()).stdout)
        flags.remove("--eod-mask-loss")  # The oracle always masks.
        self.launches.append({"flags": flags, "start": start, "stop": stop, "ranks": ranks})
        self.wanted.append(self.rows[start:stop])

    def served(self):
        (path := self.mill.folder / "launches.json").write_text(json.dumps(self.launches))
        return oracle("serve", path)["launches"]


def test_a_run_that_changes_at_every_restart_replays_and_skips_nothing(tmp_path):
    run, remix = Launcher(tmp_path), {"a": 1, "b": 1}
    run.prepare([(40, MIX)])
    run.launch(0, 40)
    run.prepare([(80, MIX)])  # Twice as long.
    run.launch(40, 60, batch=10, ranks=5, seed=7)
    run.prepare([(60, MIX), (40, remix)])  # A new mix.
    run.launch(60, 80, batch=2, ranks=2)
    phases = [(60, MIX), (20, remix), (40, {"a": 1, "c": 1}, 16, "best-fit")]  # A new source.
    run.prepare(phases)
    run.launch(80, 100)
    run.mill.add_file("a", "new", 2000)
    order = {"continue_from": {"bundle": str(run.mill.bundle), "samples": 100}}
    run.prepare(phases := [*phases, (20, MIX, 64)], order=order, sample={"seed": 9})
    run.launch(100, 120)
    run.launch(120, 128, length=64)
    undropped = run.rows
    run.prepare(phases, order=order | {"drop": [{"samples": [128, 132]}]}, sample={"seed": 9})
    run.launch(128, 136, length=64)
    run.launch(0, 120)
    assert run.rows == undropped[:128] + undropped[132:]

    found = run.served()
    for launch, wanted in zip(found, run.wanted, strict=True):
        assert launch["hit"]
        for row, ids in zip(launch["rows"], wanted, strict=True):
            assert row["ids"] == ids + [EOS] * (len(row["ids"]) - len(ids))
            assert row["mask"] == [int(id != EOS) for id in row["ids"][:-1]]
            assert not any(row["mask"][len(ids) - 1 :])
    trained = [row for rows in run.wanted[:-1] for row in rows]
    assert trained == run.rows
    require_no_replay_or_skip(run.mill, undropped)


@pytest.mark.parametrize("part_size", [1000, "1GB"], ids=["a blend", "one segment"])
def test_megatron_never_serves_a_shuffle_of_its_own(tmp_path, part_size):
    run = Launcher(tmp_path)
    run.prepare([(80, MIX)], sample={"part_size": part_size}, order={"drop": [{"samples": [2, 9]}]})
    run.launch(0, 73)
    hit = run.launches[0]
    for flag, value in ("--seed", 1), ("--seed", 2), ("--train-samples", 72), ("--seq-length", 8):
        run.launches.append(hit | {"flags": [*hit["flags"], flag, str(value)]})
    first, *misses = run.served()
    assert first["hit"] and [row["ids"] for row in first["rows"]] == run.rows
    assert all(miss["error"] and miss["served"] < 2 for miss in misses)


def test_reading_into_a_phase_of_another_length_fails(tmp_path):
    run = Launcher(tmp_path)
    run.prepare([(40, MIX), (8, MIX, 64)])
    run.launch(36, 48)
    assert run.served() == [{"error": "IndexError", "served": 4}]
