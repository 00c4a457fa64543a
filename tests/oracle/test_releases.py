"""Caches and flags against each of PyPI's wheels of megatron-core, and against Megatron-Bridge."""

import contextlib
import json
import os
import re
import shlex
import shutil
from types import SimpleNamespace

import pytest

from indexing import NULL, SMALL, files_in, index, write_documents
from ordering import Mill
from staging import make_bundle
from support import ORACLE_PYTHON, ROOT, oracle, tokenmill
from tokenmill.trainers.megatron.command.flags import FLAGS
from tokenmill.trainers.megatron.command.releases import NEWEST

pytestmark = pytest.mark.releases

WHEELS = ROOT / ".venv-releases"
PINNED = re.findall(r"==(0\.\d+)", (ROOT / "envs/releases.txt").read_text())
VERSIONS = os.environ.get("RELEASES", "").split() or PINNED
IDENTIFIERS = json.loads((ROOT / "tests/golden/mcore-tokenizer-identifiers.json").read_text())
BLEND = "--data-path 3 a 1 b --split 70,20,10"
COUNTS = "--seq-length 16 --global-batch-size 4 --train-samples 120 --eval-iters 1"
PIECES = "--tokenizer-type Llama2Tokenizer --tokenizer-model t.model"
FIM = " ".join(f"--fim-{role}-token <s>" for role in ("prefix", "middle", "suffix", "pad"))
# Each case has its first and last release, and its flags.
CASES = {
    "one prefix": (12, 99, f"{SMALL} {NULL} --data-path a --split 90,5,5"),
    "many epochs": (12, 99, f"{SMALL} {NULL} --train-iters 700 --seed 7 {BLEND}"),
    "no weights": (12, 99, f"{SMALL} {NULL} --data-path a b --split 8,1,1"),
    "per split": (12, 99, f"{SMALL} {NULL} --train-data-path 1 a 2 b --valid-data-path b"),
    "surplus": (13, 99, f"{SMALL} {NULL} {BLEND} --mid-level-dataset-surplus 0.5"),
    "sentencepiece": (15, 99, f"{SMALL} {PIECES} {BLEND}"),
    "skip train": (17, 99, f"{SMALL} {NULL} {BLEND} --skip-train"),
    "older special tokens": (17, 17, f"{SMALL} {PIECES} {BLEND} --tiktoken-special-tokens <s> "
        "--tokenizer-sentencepiece-legacy"),
    "fim": (17, 99, f"{SMALL} {PIECES} {BLEND} --fim-data {FIM} --fim-eod-token </s>"),
    "whitespace": (18, 99, f"{SMALL} {PIECES} {BLEND} "
        "--disable-tokenizer-sentencepiece-ignore-extra-whitespaces"),
    "evaluations": (18, 99, f"{SMALL} {NULL} {BLEND} --eval-global-batch-size 8 "
        "--start-eval-at-iter 25"),
    "no interval": (21, 99, f"{COUNTS} {NULL} {BLEND}"),
}  # fmt: skip
CRASHES = {
    "phases": (17, 99, f"{SMALL} {NULL} {BLEND} --phase-transition-iterations 10"),
    "unset interval": (17, 20, f"{COUNTS} {NULL} {BLEND}"),
}
OF_FORKS = {"--train-tokens", "--chat-template"}  # These are accepted for every release.
ECHO = "import json, sys; print(json.dumps(sys.argv[1:]))"


def launch(bundle, version, *words):
    """What a new training gets from `exec`, where Python would import this release."""
    options = "--scratch", bundle.parents[2] / "it's a disk", "--accept-new-data"
    command = *options, "--", ORACLE_PYTHON, "-c", ECHO
    path = os.pathsep.join([str(WHEELS / version), os.environ.get("PYTHONPATH", "")])
    return json.loads(tokenmill("exec", bundle, *command, *words, env={"PYTHONPATH": path}).stdout)


def with_stand_in(minor, words):
    """Before 0.15 the wheels hold no tokenizers, so a recorded name stands in for one."""
    if minor >= 15:
        return words
    name = IDENTIFIERS["0.8 to 0.14"][NULL] | {"vocab_size": words[words.index("--vocab-size") + 1]}
    return [*words, "--tokenizer-identifiers", json.dumps(name)]


@pytest.fixture(scope="module")
def ordered(tmp_path_factory):
    """A bundle with an order, whose trainer has no version."""
    mill = Mill(tmp_path_factory.mktemp("order"))
    trainers = {"gpt": {"kind": "megatron-core", "args": f"{COUNTS} --eval-interval 10"}}
    phases = [(80, {"a": 0.7, "b": 0.3}), (40, {"c": 1})]
    rows = mill(phases, trainers=trainers, sample={"holdout": {"valid": 0.1}})
    return SimpleNamespace(bundle=mill.bundle, rows=rows, folder=mill.folder)


@pytest.fixture(scope="module", params=VERSIONS)
def release(request, tmp_path_factory, model, ordered):
    version, top = request.param, tmp_path_factory.mktemp("release")
    assert (WHEELS / version).exists(), "the wheels are missing: run `make test-releases`"
    minor, jobs, said = int(version[2:]), {}, {}
    for name, (first, last, flags) in (CASES | CRASHES).items():
        if first <= minor <= last:
            write_documents(top / name / "ours/a")
            write_documents(top / name / "ours/b", seed=1)
            shutil.copy(model, top / name / "ours/t.model")
            shutil.copytree(top / name / "ours", folder := top / name / "theirs")
            flags += " --data-cache-path cache"
            with contextlib.chdir(top / name / "ours"):
                said[name] = index(flags, options=f"--trainer-version {version}", status=None)
            jobs[name] = {"folder": folder, "flags": with_stand_in(minor, shlex.split(flags))}
    typed = f"{COUNTS} --eval-interval 10 --tokenizer-type NullTokenizer --vocab-size 48001"
    words = with_stand_in(minor, launch(ordered.bundle, version, *typed.split()))
    jobs["order"] = {"folder": ordered.folder, "flags": words, "rows": len(ordered.rows)}
    if minor >= 16:
        words = launch(ordered.bundle, version, *typed.split()[:10])
        jobs["staged tokenizer"] = jobs["order"] | {"flags": words}
    (top / "jobs.json").write_text(json.dumps(jobs, default=str))
    found = oracle("mcore_release", WHEELS / version, top / "jobs.json")
    return SimpleNamespace(minor=minor, top=top, said=said, **found)


def test_the_matrix_reaches_the_newest_release():
    assert [f"0.{minor}" for minor in range(12, NEWEST + 1)] == PINNED


def test_caches_are_equal_byte_for_byte(release):
    for name in release.said.keys() & CASES.keys():
        assert release.said[name].status == 0, (name, release.said[name].err)
        assert "error" not in release.jobs[name], name
        ours, theirs = (files_in(release.top / name / side) for side in ("ours", "theirs"))
        assert len(ours) > 4 and ours.keys() == theirs.keys(), name
        assert [path for path in ours if ours[path] != theirs[path]] == [], name


def test_flags_that_crash_megatron_are_refused(release):
    for name in release.said.keys() & CRASHES.keys():
        assert "NoneType" in release.jobs[name]["error"], name
        assert release.said[name].status == 2 and "crashes" in release.said[name].err


def test_exec_builds_for_the_installed_release_which_then_follows_the_order(release, ordered):
    for name in release.jobs.keys() - release.said.keys():
        assert release.jobs[name] == {"hit": True, "rows": ordered.rows}, name


def test_the_flag_table_agrees_with_the_real_parser(release):
    if (real := release.flags) is None:
        pytest.skip("this wheel has no parser")
    wrong = []
    for name, flag in FLAGS.items():
        is_ours = "megatron-core" in flag.kinds and flag.since <= release.minor <= flag.until
        if name in real:
            wrong += [f"{alias} is unknown" for alias in real[name]["names"] if alias not in FLAGS]
        if flag.role == "refused" or name in OF_FORKS:
            continue
        if is_ours != (name in real):
            wrong.append(f"{name} is {'ours' if is_ours else 'theirs'} alone")
        elif is_ours and flag.values != (real[name]["values"] if real[name]["values"] < 2 else -1):
            wrong.append(f"{name} takes {real[name]['values']} values")
    # A new flag with such a name is likely to change a cache, and must be looked at.
    harmless = (
        r"checkpoint-args|sft-|mock-|-assets|(titles|evidence|block)-data-path|builder-threads"
    )
    suspects = [name for name in real if re.search(r"tokenizer|tiktoken|data-path|dataset", name)]
    wrong += [f"{n} is new" for n in suspects if n not in FLAGS and not re.search(harmless, n)]
    assert not wrong, "\n".join(wrong)
    defaults = {"--seed": "1234", "--eval-iters": "100", "--eval-interval": "None"}
    assert {name: real[name]["default"] for name in defaults} == defaults


def test_bridge_hits_its_caches_whatever_its_recipe_says(tmp_path, model):
    newest, args = PINNED[-1], "train.train_iters=20 train.global_batch_size=4"
    args += " dataset.seq_length=16 validation.eval_iters=1 validation.eval_interval=10"
    trainers = {"bridge": {"kind": "megatron-bridge", "version": newest, "args": args}}
    bundle = make_bundle(tmp_path, model, trainers=trainers)
    (tmp_path / "order").mkdir()
    rows = (mill := Mill(tmp_path / "order"))([(80, {"a": 0.7, "b": 0.3})], trainers=trainers)
    staged = tokenmill("stage", bundle, "--scratch", tmp_path / "disk").stdout
    other = "train.train_samples=200", "dataset.random_seed=5", "dataset.data_path=old"
    commands = {
        "stage": shlex.split(staged),
        "exec": launch(bundle, newest),
        "other": launch(bundle, newest, *other),
        "same caches": launch(bundle, newest, "train.train_samples=80"),
        "order": launch(mill.bundle, newest),
        "flags": ["--data-path", "a"],
    }
    (path := tmp_path / "commands.json").write_text(json.dumps(commands))
    found = oracle("mcore_bridge", WHEELS / newest, WHEELS / "bridge", path)
    assert "Failed to parse" in found.pop("flags")["error"]
    assert {name: report.get("hit") for name, report in found.items()} == dict.fromkeys(found, True)
    assert found["stage"]["rows"] == found["exec"]["rows"] == found["same caches"]["rows"]
    assert len(found["other"]["rows"]) == 200
    assert found["order"]["rows"] == rows and found["order"]["sampler"] == "single"
