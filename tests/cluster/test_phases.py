"""A run with an order under `tokenmill run --profile slurm`, annealed, or restarted on new data."""

import json
import shlex

import pytest

import tokenmill
from ordering import Mill, require_no_replay_or_skip
from support import oracle, prepare, write_config
from training import MIX, TRAINERS, Training, pasted_order

pytestmark = pytest.mark.cluster
RUN = ("tokenmill", "run", "--profile", "slurm")


def test_a_second_phase_keeps_the_first_and_megatron_follows_both_on_a_node(cluster, configure):
    config, bundle = configure(("a", "b"), nodes="n2"), cluster.folder / "results/t/bundle"
    config["sources"] = {name: {"files": [f"data/{name}.jsonl"]} for name in "ab"}
    config["order"] = {"length": 32, "phases": [{"tokens": 80 * 32, "mix": {"a": 3, "b": 1}}]}
    prepare(cluster.folder, config)
    first = [row["input_ids"].tolist() for row in tokenmill.rows(bundle)]
    shards = {path: path.stat().st_mtime_ns for path in cluster.folder.glob("*/_shards/**/*.npy")}

    config["order"]["phases"].append({"tokens": 40 * 32, "mix": {"a": 1, "b": 3}})
    write_config(cluster.folder, config)
    output = cluster.run(*RUN).output
    assert "the first 80 of these 120 samples are those of the last bundle" in output
    assert len(output.splitlines()) < 40
    assert len(cluster.jobs()) == 2
    assert len(shards) == 2 and shards == {path: path.stat().st_mtime_ns for path in shards}

    typed = "--seq-length 32 --global-batch-size 8 --train-iters 15 --eval-iters 1"
    typed += " --eval-interval 1000"
    command = ("tokenmill", "exec", bundle, "--scratch", cluster.scratch, "--", "echo")
    said = cluster.batch("--nodelist=n2", f"--wrap={shlex.join(map(str, command))} {typed}")
    launch = {"flags": shlex.split(said.splitlines()[-1]), "start": 0, "stop": 120}
    (path := cluster.folder / "launches.json").write_text(json.dumps([launch]))
    (found,) = oracle("serve", path, prefix=cluster.prefix("n2"))["launches"]
    served = [row["ids"][:-1] for row in found["rows"]]
    assert found["hit"] and served[:80] == first
    assert served == [row["input_ids"].tolist() for row in tokenmill.rows(bundle)]


def test_a_restart_on_changed_data_is_refused_on_every_node_and_then_replays_nothing(cluster):
    mill, training = Mill(cluster.folder), Training(cluster.folder / "ckpt")
    line = "tokenmill", "exec", "results/t/bundle", "--scratch", cluster.scratch, "--", "echo"
    job = "--nodes=3", f"--wrap=srun {shlex.join(map(str, line))} {training.line()}"

    def launch(start, stop):
        lines = [line for line in cluster.batch(*job).splitlines() if "--save" in line]
        assert len(lines) == 3 and len(set(lines)) == 1
        words = shlex.split(lines[0])[1:]
        del words[words.index("--save") : words.index("--load") + 2]
        return {"flags": words, "start": start, "stop": stop}

    mill([(200, MIX)], trainers=TRAINERS)
    first = launch(0, 80)
    training.save(20)
    mill.add_file("a", "new", 2000)
    mill([(200, MIX)], trainers=TRAINERS)
    copies = [cluster.staged(node) for node in cluster.nodes]
    refusal = cluster.batch(*job, status=2)
    assert refusal.count("continue_from: {") == 3
    assert [cluster.staged(node) for node in cluster.nodes] == copies

    order = pasted_order(refusal)
    write_config(cluster.folder, mill.config([(200, MIX)], order=order, trainers=TRAINERS))
    cluster.run(*RUN)
    (path := cluster.folder / "launches.json").write_text(json.dumps([first, launch(80, 200)]))
    found = oracle("serve", path, prefix=cluster.prefix("n3"))["launches"]
    assert all(each["hit"] for each in found)
    require_no_replay_or_skip(mill, [row["ids"] for each in found for row in each["rows"]])
    assert len(json.loads((training.folder / "tokenmill.json").read_text())["launches"]) == 2
