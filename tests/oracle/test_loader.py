"""The loader under its real consumers, and beside real megatron-core."""

import json
import os
import shlex
import socket
import subprocess
from contextlib import suppress

import psutil
import pytest
import yaml

import tokenmill as library
from ordering import EOS, Mill
from support import ORACLE_PYTHON, ROOT, oracle, run, snakemake, tokenmill, write_config

pytestmark = pytest.mark.oracle
ENV = {"PYTHONPATH": str(ROOT / "scripts"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
MIX = {"a": 0.7, "b": 0.3}
FLAGS = "--seq-length 16 --global-batch-size 4 --train-samples 40 --eval-iters 1 --eval-interval 10"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """An order with padding and a drop, and the same one lengthened."""
    mill, made = Mill(tmp_path_factory.mktemp("loader"), longest=12), []
    options = {
        "order": {"drop": [{"samples": [3, 7]}]},
        "sample": {"holdout": {"valid": 0.1}},
        "trainers": {"gpt": {"kind": "megatron-core", "args": f"{FLAGS} --eod-mask-loss"}},
    }
    for rows in 20, 40:
        mill([(24, MIX), (rows, MIX, 16, "best-fit")], **options)
        made.append(mill.bundle)
    return made


@pytest.fixture(scope="module")
def found(bundles, tmp_path_factory):
    return oracle("load_rows", *bundles, tmp_path_factory.mktemp("trainer"), env=ENV)


def inputs(bundle):
    return [row["input_ids"].tolist() for row in library.rows(bundle)]


def test_rows_are_those_that_megatron_serves(bundles, tmp_path):
    words = "exec", bundles[0], "--scratch", tmp_path, "--", "echo", *FLAGS.split()
    flags = shlex.split(tokenmill(*words, "--eod-mask-loss").stdout)
    flags.remove("--eod-mask-loss")  # The oracle always masks.
    (path := tmp_path / "l.json").write_text(json.dumps([{"flags": flags, "start": 0, "stop": 40}]))
    (served,), (staged,) = oracle("serve", path)["launches"], tmp_path.glob("*/data-*")
    rows = library.rows(staged)
    assert any(-100 in row["labels"] for row in rows)
    for theirs, ours in zip(served["rows"], rows, strict=True):
        labels = ours["labels"].tolist()
        assert ours["input_ids"].tolist() == theirs["ids"][:-1]
        assert [EOS if id == -100 else id for id in labels] == theirs["ids"][1:]
        assert not any(mask for mask, id in zip(theirs["mask"], labels, strict=True) if id == -100)


def test_a_dataloaders_workers_keep_the_order_and_cannot_save_a_state_ahead(bundles, found):
    assert found["plain"]["rows"] == inputs(bundles[0])
    assert "workers fetch ahead" in found["plain"]["ahead"]


def test_a_stateful_dataloader_resumes_on_other_ranks_and_a_longer_order(bundles, found):
    assert found["stateful"] == [inputs(bundles[1])] * 2


def test_the_trainer_learns_the_right_labels_in_order_and_resumes(bundles, found):
    trainer = found["trainer"]
    assert trainer["rows"] == inputs(bundles[0])
    assert trainer["resumed"] == inputs(bundles[0])[24:]
    assert trainer["losses"] == pytest.approx(trainer["wanted"], abs=2e-4)


def test_the_trainer_can_neither_shift_twice_nor_shuffle(found):
    assert "would shift them again" in found["trainer"]["shifted"]
    assert "would shuffle these rows" in found["trainer"]["shuffled"]


def example(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = "--steps", 20, "--batch-size", 2
    return list(
        map(str, [ORACLE_PYTHON, *launcher.split(), ROOT / "examples/train.py", *options, *words])
    )


def test_the_example_is_killed_resumes_and_reaches_the_same_weights(tmp_path):
    config = yaml.safe_load((ROOT / "config/config.yaml").read_text())
    if "order" not in config:
        mix = {name: source.pop("weight") for name, source in config["sources"].items()}
        del config["sample"]["tokens"]
        config["order"] = {"length": 256, "phases": [{"tokens": 256 * 1600, "mix": mix}]}
    write_config(tmp_path, config)
    snakemake(tmp_path, "prepare")
    bundle, env = tmp_path / "results/demo/bundle", ENV | {"GLOO_SOCKET_IFNAME": "lo"}
    whole, resumed = tmp_path / "whole.pt", tmp_path / "resumed.pt"
    lines = run(*example(bundle, "--checkpoint", whole), env=env).stdout.splitlines()
    assert float(lines[-1].split()[3]) < float(lines[0].split()[3])

    command, env = example("--checkpoint", resumed), env | {"TOKENMILL_DATA": f"{bundle}/data"}
    with subprocess.Popen(command, env=os.environ | env, stdout=subprocess.PIPE, text=True) as job:
        first, launcher = job.stdout.readline(), psutil.Process(job.pid)
        for process in launcher, *launcher.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    assert first.strip() == lines[0]
    rest = run(*command, env=env).stdout.splitlines()
    assert 0 < len(rest) < len(lines) and rest == lines[-len(rest) :]
    compare = (
        "import sys, torch; a, b = (torch.load(path)['model'] for path in sys.argv[1:]); "
        "torch.testing.assert_close(a, b, rtol=0, atol=0)"
    )
    run(ORACLE_PYTHON, "-c", compare, whole, resumed)
