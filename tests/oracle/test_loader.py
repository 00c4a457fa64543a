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
from training import pasted_order

pytestmark = pytest.mark.oracle
ENV = {"PYTHONPATH": str(ROOT / "scripts"), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
ENV["GLOO_SOCKET_IFNAME"] = "lo"
MIX = {"a": 0.7, "b": 0.3}
FLAGS = "--seq-length 16 --global-batch-size 4 --train-samples 40 --eval-iters 1 --eval-interval 10"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """An order with padding and a drop, the same one lengthened, and one with another seed."""
    mill, made = Mill(tmp_path_factory.mktemp("loader"), longest=12), []
    options = {
        "order": {"drop": [{"samples": [3, 7]}]},
        "trainers": {"gpt": {"kind": "megatron-core", "args": f"{FLAGS} --eod-mask-loss"}},
    }
    for rows, seed in (20, 0), (40, 0), (20, 1):
        sample = {"holdout": {"valid": 0.1}, "seed": seed}
        mill([(24, MIX), (rows, MIX, 16, "best-fit")], sample=sample, **options)
        made.append(mill.bundle)
    return made


@pytest.fixture(scope="module")
def found(bundles):
    return oracle("load_rows", *bundles[:2], env=ENV)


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


@pytest.fixture(scope="module", params=["4.57", "5"])
def trained(request, bundles, tmp_path_factory):
    """What hf_trainer.py found. Transformers 5 lies over the oracle's environment."""
    out, newer = tmp_path_factory.mktemp("trainer"), f"{ROOT}/.venv-transformers5:"
    env = ENV | {"PYTHONPATH": newer * (request.param == "5") + ENV["PYTHONPATH"]}
    words = ROOT / "tests/oracle/hf_trainer.py", *bundles, out
    run(ORACLE_PYTHON, *words, env=env)
    (out / "first/checkpoint-6/optimizer.pt").unlink()  # 4.57 cannot load it on several CPU ranks.
    run(*on_two_ranks(*words), env=env)
    found, *ranks = (json.loads((out / f"found{n}.json").read_text()) for n in ("", 0, 1))
    assert found["version"].startswith(request.param)
    return found | {"ranks": ranks}


def test_the_trainer_learns_the_right_labels_in_order_and_never_starts_over(bundles, trained):
    for name in "first", "too many steps", "subclass":
        assert trained[name]["rows"] == inputs(bundles[0]), name
        assert trained[name]["loss"] == pytest.approx(trained["wanted"], rel=1e-3), name
    assert len(trained["first"]["eval_loss"]) == 1 and trained["finished"]["rows"] == []


def test_the_trainer_resumes_with_other_batch_sizes_and_ranks(bundles, trained):
    rows = inputs(bundles[1])
    assert trained["resumed"]["rows"] == trained["adopted"]["rows"] == rows[24:40]
    assert (trained["larger"]["rows"], trained["smaller"]["rows"]) == (rows[24:], rows[36:])
    assert [rank["rows"] for rank in trained["ranks"]] == [rows[24::2], rows[25::2]]


def test_the_trainer_refuses_changed_data_and_an_unknown_place(bundles, trained):
    place = {"bundle": str(bundles[0]), "samples": 24}
    assert pasted_order(trained["changed"]["refusal"]) == {"continue_from": place}
    assert trained["accepted"]["rows"] == inputs(bundles[2])[24:]
    assert "`consumed_rows`" in trained["no state"]["refusal"]


def test_a_stock_trainer_can_neither_shift_twice_nor_shuffle(trained):
    assert "would shift them again" in trained["shifted"]["refusal"]
    assert all("would shuffle these rows" in each["refusal"] for each in trained["shuffled"])


def on_two_ranks(*words):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    return list(map(str, [ORACLE_PYTHON, *launcher.split(), *words]))


def example(*words):
    return on_two_ranks(ROOT / "examples/train.py", "--steps", 20, "--batch-size", 2, *words)


def test_the_example_is_killed_resumes_and_reaches_the_same_weights(tmp_path):
    config = yaml.safe_load((ROOT / "config/config.yaml").read_text())
    if "order" not in config:
        mix = {name: source.pop("weight") for name, source in config["sources"].items()}
        del config["sample"]["tokens"]
        config["order"] = {"length": 256, "phases": [{"tokens": 256 * 1600, "mix": mix}]}
    write_config(tmp_path, config)
    snakemake(tmp_path, "prepare")
    bundle, env = tmp_path / "results/demo/bundle", ENV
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
