"""A run with an order under `tokenmill run --profile slurm`, annealed after its first phase."""

import json
import shlex

import pytest

import tokenmill
from support import oracle, prepare, write_config

pytestmark = pytest.mark.cluster
RUN = ("tokenmill", "run", "--profile", "slurm")


def test_a_second_phase_keeps_the_first_and_megatron_follows_both_on_a_node(cluster, configure):
    config, bundle = configure(("a", "b"), nodes="n2"), cluster.folder / "results/t/bundle"
    config["sources"] = {name: {"files": [f"data/{name}.jsonl"]} for name in "ab"}
    config["order"] = {"length": 32, "phases": [{"tokens": 80 * 32, "mix": {"a": 3, "b": 1}}]}
    prepare(cluster.folder, config)
    first = [row["input_ids"].tolist() for row in tokenmill.rows(bundle)]

    config["order"]["phases"].append({"tokens": 40 * 32, "mix": {"a": 1, "b": 3}})
    write_config(cluster.folder, config)
    output = cluster.run(*RUN).output
    assert "the first 80 of these 120 samples are those of the last bundle" in output
    assert len(output.splitlines()) < 40
    assert cluster.states("write_segment") and not cluster.states("tokenize_shard")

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
