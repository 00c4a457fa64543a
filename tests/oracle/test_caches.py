"""Caches against real megatron-core 0.16.1."""

import contextlib
import json
import random
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from indexing import (
    NULL,
    SMALL,
    command,
    files_in,
    index,
    prepare_bundle,
    write_documents,
    write_prefix,
)
from support import ROOT, oracle, tokenmill
from tokenmill.base import compiled

pytestmark = pytest.mark.oracle

KINDS = {"gpt": "megatron-core", "bert": "megatron-core-bert", "t5": "megatron-core-t5"}
IDENTIFIERS = json.loads((ROOT / "tests/golden/mcore-tokenizer-identifiers.json").read_text())
SPLITS = ["90,5,5", "70,20,10", "8/1/1", "969, 30, 1", "1,0,0", "0,1,1", "3,1", "0.6,0,0.4"]


def model_flags(model):
    """BERT and T5 need more of a tokenizer than NullTokenizer has, so a stand-in has its name."""
    stand_in = ["--tokenizer-identifiers", json.dumps(IDENTIFIERS["0.16"][NULL])]
    return ["--model", model, *(stand_in if model != "gpt" else [])]


def megatron(tmp_path, jobs):
    (tmp_path / "jobs.json").write_text(json.dumps(jobs, default=str))
    return oracle("mcore_many", tmp_path / "jobs.json")


def random_prefix(draw, name, model):
    numbers = np.random.RandomState(draw.getrandbits(32))
    count = draw.randint(600, 900) if draw.random() < 0.3 else draw.randint(40, 200)
    if model == "gpt":
        lengths = numbers.randint(draw.choice([0, 1, 30]), draw.choice([40, 100, 400]), count)
        if draw.random() < 0.1:
            lengths[draw.randrange(count)] = draw.choice([65534, 65535, 65536, 70000])
        write_prefix(name, lengths)
    else:
        per_document = numbers.randint(0, draw.choice([4, 9, 30]), count)
        longest = draw.choice([10, 60, 530])
        write_prefix(name, numbers.randint(1, longest, per_document.sum()), per_document)
    return name


def random_flags(draw, model):
    """Write data in the working folder, and return a command line for it."""
    gpt = model == "gpt"
    full = gpt and draw.random() < 0.2
    names = [random_prefix(draw, f"d/{name}", model) for name in ("a", "b", "é", "x y")]

    def blend(weighted=True):
        count = draw.choice([1, 1, 2, 3, 4, 30 if gpt else 2])
        prefixes = draw.choices(names, k=count)
        if not weighted or ((gpt or count == 1) and draw.random() < 0.35):
            return prefixes
        weights = [draw.choice([1, draw.randint(1, 99), draw.random() + 0.01]) for _ in prefixes]
        return [str(word) for pair in zip(weights, prefixes, strict=True) for word in pair]

    flags = {
        "--seq-length": draw.choice([8, 16, 33, 128]),
        "--seed": draw.choice([1234, draw.getrandbits(30)]),
        "--global-batch-size": draw.choice([1, 4, 8]),
        draw.choice(["--train-iters", "--train-samples"]): draw.randint(8, 900),
        "--eval-iters": draw.randint(0 if gpt else 1, 6),
        "--eval-interval": draw.choice([10, 100, 1000]),
    }
    if draw.random() < 0.2:
        flags["--mid-level-dataset-surplus"] = draw.choice([0.0, 0.02, 0.5])
    if draw.random() < 0.7:
        flags["--data-cache-path"] = "cache"
    if not gpt:
        flags["--short-seq-prob"] = draw.choice([0, 0.1, 0.4, 0.125, 1])
        flags["--mask-prob"] = draw.choice([0.15, 0.3])
    if model == "t5":
        flags["--decoder-seq-length"] = draw.choice([64, 128])
    words = [str(word) for pair in flags.items() for word in pair] + NULL.split()
    words += ["--full-validation"] * full
    words += ["--bert-no-binary-head"] * (model == "bert" and draw.random() < 0.4)
    if draw.random() < 0.6:
        return [*words, "--data-path", *blend(not full), "--split", draw.choice(SPLITS)]
    words += ["--multiple-validation-sets"] * (draw.random() < 0.3)
    words += ["--train-data-path", *blend(), "--valid-data-path", *blend(not full)]
    return words + (["--test-data-path", *blend()] if draw.random() < 0.5 else [])


def test_random_configurations_equal_megatron_byte_for_byte(tmp_path, monkeypatch):
    jobs, ours, overdrawn = {}, {}, set()
    for seed, model in enumerate(["gpt"] * 160 + ["bert"] * 50 + ["t5"] * 30):
        monkeypatch.setattr(compiled, "PYTHON_STEPS", 0 if seed % 2 else 10**12)
        name = f"{model}-{seed}"
        (tmp_path / name / "ours").mkdir(parents=True)
        with contextlib.chdir(tmp_path / name / "ours"):
            flags = random_flags(random.Random(seed), model)
            shutil.copytree(".", "../theirs")
            done = index(shlex.join(flags), KINDS[model], status=None)
            ours[name] = files_in()
        if "would draw" in done.err:
            overdrawn.add(name)
        elif done.status:  # Megatron would hang on these, or cache an empty map
            assert "Add data" in done.err or "no sample to consume" in done.err, (name, done.err)
            continue
        reads = "--read-samples", 4 * (model == "gpt")
        jobs[name] = [[tmp_path / name / "theirs", [*flags, *model_flags(model), *map(str, reads)]]]

    assert len(jobs) > 200
    for name, [report] in megatron(tmp_path, jobs).items():
        if name in overdrawn:
            assert "oversamples" in report.get("error", ""), name
            continue
        assert "error" not in report, (name, jobs[name])
        theirs = files_in(tmp_path / name / "theirs")
        assert ours[name].keys() == theirs.keys(), (name, jobs[name])
        assert [path for path in theirs if theirs[path] != ours[name][path]] == [], name


@pytest.fixture(scope="module")
def reports(tmp_path_factory, model):
    """Every scenario below, run by one process of the oracle."""
    top = tmp_path_factory.mktemp("scenarios")
    plain = f"{SMALL} {NULL}"
    jobs = {}

    def nodes(name):
        for node in (folders := [top / name / "node0", top / name / "node1"]):
            write_documents(node / "d/a")
        return folders

    def on(folder, flags):
        return [folder, shlex.split(flags)]

    alone = f"{plain} --split 1,0,0 --data-path"
    jobs["own disks"] = [on(node, f"{alone} d/a") for node in nodes("own")]
    shared = nodes("shared")[0]
    jobs["two spellings"] = [on(shared, f"{alone} d/a"), on(shared, f"{alone} ./d/a")]

    write_documents(top / "d/a")
    write_documents(top / "d/b", seed=1)
    original = f"{plain} --split 80,15,5 --data-path 3 d/a 1 d/b --data-cache-path cache"
    with contextlib.chdir(top):
        index(original, options="--bundle bundle")
    jobs["original"] = [on(top, original)]
    jobs["staged"] = []
    for node in top / "staged0", top / "staged1":
        node.mkdir()
        flags = command(["stage", top / "bundle", "--scratch", node / "scratch"]).out
        jobs["staged"].append(on(node, f"{plain} {flags}"))

    # GPT names no tokenizer, so the staged one is given to it, and Megatron really loads that.
    t5 = f"{plain} --decoder-seq-length 32"
    for unit, models in ("document", {"gpt": SMALL}), ("sentence", {"bert": plain, "t5": t5}):
        (folder := top / unit).mkdir()
        trainers = {KINDS[name]: flags for name, flags in models.items()}
        bundle = prepare_bundle(folder, model, unit, trainers)
        for name, flags in models.items():
            where = [bundle, "--scratch", folder / "scratch é", "--for", KINDS[name]]
            staged = shlex.split(command(["stage", *where]).out)
            jobs[f"stage {name}"] = [[folder, [*flags.split(), *staged, *model_flags(name)]]]
            other = f"{flags} --train-iters 70 --seed 7 --data-path gone --split 1,1,1".split()
            words = tokenmill("exec", *where, "--", "printf", r"%s\n", *other).stdout.splitlines()
            jobs[f"exec {name}"] = [[folder, [*words, *model_flags(name)]]]
    return megatron(top, jobs)


def test_a_rank_with_its_own_disk_dies_without_the_cache(reports):
    first, second = reports["own disks"]
    assert len(first["written"]) == 4
    assert second["error"].startswith("FileNotFoundError")
    assert "-GPTDataset-train-document_index.npy" in second["error"]


def test_a_rank_that_spells_the_path_differently_asks_for_another_hash(reports):
    first, second = reports["two spellings"]
    assert second["error"].startswith("FileNotFoundError")
    assert first["splits"]["train"]["hash"] not in second["error"]
    assert Path(first["written"][0]).name.startswith(first["splits"]["train"]["hash"])


def samples(report):
    return {name: (s["len"], s["sampled_tokens_sha256"]) for name, s in report["splits"].items()}


def test_after_stage_both_ranks_hit_and_read_the_same_samples(reports):
    first, second = reports["staged"]
    assert first["cache_hit"], first
    assert second["cache_hit"], second
    assert first["splits"]["train"]["hash"] != second["splits"]["train"]["hash"]
    assert samples(first) == samples(second)


def test_a_bundle_of_existing_data_keeps_its_split_and_order(reports):
    assert samples(reports["staged"][0]) == samples(reports["original"][0])


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("way", ["stage", "exec"])
def test_megatron_hits_what_the_workflow_built(reports, way, name):
    [report] = reports[f"{way} {name}"]
    assert report["cache_hit"], report
    assert report["splits"]["train"]["len"] >= (200 if way == "stage" else 280)
