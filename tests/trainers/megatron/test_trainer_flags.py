"""From a trainer's command line to sample counts, names and refusals."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from indexing import NULL, SMALL, doctor, files_in, index, write_documents, write_sentences
from tokenmill.base.errors import UsageError
from tokenmill.config.load import parse_config
from tokenmill.steps.planning import plan_run
from tokenmill.trainers.megatron.command.counts import count_samples, samples_of_iteration
from tokenmill.trainers.megatron.command.flags import FLAGS, parse_trainer, replace_data_flags

GPT, DEEPSPEED, BERT = "megatron-core", "megatron-deepspeed", "megatron-core-bert"
PLAIN = f"{SMALL} {NULL}"
ONE = f"{PLAIN} --data-path a --split 8,1,1"
BY_SAMPLES = ONE.replace("--train-iters 50", "--train-samples 200")
G8 = "--global-batch-size 8 --eval-iters 2 --eval-interval 10"
RAMP = f"{G8} --rampup-batch-size 2 2 60"
STEPS = "--seq-length 10 --step-batch-size-schedule '0:2 1K:8' --eval-iters 2 --eval-interval 10"


@pytest.fixture(autouse=True)
def _with_data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sentences("a")
    write_sentences("b", seed=1)


def trainer(version, flags):
    kind, version = (DEEPSPEED, None) if version == "ds" else (GPT, version)
    return parse_trainer(kind, version, shlex.split(flags))


def descriptions(pattern="*description.txt"):
    return [json.loads(path.read_text()) for path in sorted(Path().rglob(pattern))]


@pytest.mark.parametrize(
    ("version", "flags", "wanted"),
    [
        ("0.13", "--global-batch-size 8 --train-iters 2500", [20000, 2400, 800]),
        ("0.16", f"{G8} --train-samples 319", [319, 64, 16]),
        ("0.16", f"{G8} --train-iters 1 --train-iters=40 --lr 1e-4 --bf16", [320, 80, 16]),
        # Ramping up takes 10 steps of 2, 5 of 4, 4 of 6: 64 samples in 19 iterations.
        ("0.16", f"{RAMP} --train-samples 232", [232, 80, 16]),
        ("0.16", f"{RAMP} --train-samples 231", [231, 64, 16]),
        ("0.18", f"{RAMP} --train-samples 232", [232, 48, 16]),
        ("0.9", f"{RAMP} --train-samples 10", [10, 16, 16]),
        ("0.8", f"{RAMP} --train-samples 10", [10, 32, 16]),
        ("ds", f"{RAMP} --train-samples 10", [10, 32, 16]),
        ("0.14", f"{G8} --train-iters 40 --full-validation", [320, None, 16]),
        ("0.15", f"{G8} --train-iters 40 --skip-train", [320, 80, 16]),
        ("0.16", f"{G8} --train-iters 40 --skip-train", [320, 16, 16]),
        (
            "0.16",
            f"{G8} --train-samples 320 --phase-transition-iterations 25,10",
            [80, 120, 120, 80, 16],
        ),
        ("0.18", f"{G8} --train-iters 40 --eval-global-batch-size 3", [320, 30, 6]),
        ("0.18", f"{G8} --train-iters 40 --start-eval-at-iter 25", [320, 48, 16]),
        ("0.18", f"{G8} --train-iters 40 --start-eval-at-iter 900", [320, 0, 16]),
        ("0.21", "--global-batch-size 8 --train-iters 2500", [20000, 800, 800]),
        # 50 steps of 2 reach 1K tokens. Ten more of 8 pass 173 samples, but nine reach 172.
        ("0.18", f"{STEPS} --train-samples 173 --eval-global-batch-size 4", [173, 56, 8]),
        ("0.18", f"{STEPS} --train-samples 172 --eval-global-batch-size 4", [172, 48, 8]),
        ("0.18", f"{STEPS} --train-samples 172 --eval-iters 0", [172, 0, 0]),
    ],
)
def test_sample_counts(version, flags, wanted):
    counts = count_samples(trainer(version, flags))
    assert [*counts.phases, counts.valid, counts.test] == wanted


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--train-samples 172", "Add --eval-global-batch-size"),
        ("--train-iters 9 --eval-global-batch-size 4", "Use --train-samples"),
    ],
)
def test_a_step_schedule_does_not_stand_in_for_the_global_batch_size(flags, remedy):
    with pytest.raises(UsageError, match=f"number of GPUs.*{remedy}"):
        count_samples(trainer("0.21", f"{STEPS} {flags}"))


def test_iterations_read_consecutive_samples_while_the_batch_grows():
    ramping = trainer("0.16", f"{RAMP} --train-samples 232")
    batches = [samples_of_iteration(ramping, iteration) for iteration in range(1, 41)]
    assert [sample for batch in batches for sample in batch] == list(range(232))
    assert list(map(len, batches)) == [2] * 10 + [4] * 5 + [6] * 4 + [8] * 21


def test_each_phase_gets_a_cache():
    index(f"{BY_SAMPLES} --phase-transition-iterations 10,25")
    assert sorted(d["num_samples"] for d in descriptions("*train-description.txt")) == [40, 60, 100]


@pytest.mark.parametrize("minor", range(6, 22))
def test_what_differs_between_releases(minor):
    flags = f"{SMALL} --tokenizer-type Llama2Tokenizer --tokenizer-model m --split 1"
    index(
        f"{flags} --data-path 3 a 1 b --data-cache-path c", options=f"--trainer-version 0.{minor}"
    )
    assert all(("-train-" in name) == (minor >= 7) for name in files_in())
    sample_index = np.load(next(Path("c").glob("*GPTDataset*sample_index.npy")))
    assert sample_index.dtype == (np.int64 if minor in (8, 9) else np.int32)
    [blend] = descriptions("*Blended*.txt")
    keys = ["class", "datasets", *["split"] * (minor >= 7), "weights", "size"]
    assert list(blend) == keys + ["renormalize_blend_weights"] * (minor in (9, 10))
    assert [part["num_samples"] for part in blend["datasets"]] == [151, 51]
    assert blend["size"] == (202 if minor < 11 else 200)


def test_every_way_to_name_data():
    Path("list").write_text("3 a\n1 b\n")
    Path("splits.json").write_text(json.dumps({"train": "3 a 1 b", "valid": ["b"], "test": None}))
    flags = f"{PLAIN} --data-cache-path c"
    index(f"{flags} --data-args-path list --split 8,1,1")
    assert "miss" not in doctor(f"{flags} --data-path 3 a 1 b --split=8,1,1").out
    index(f"{flags} --train-data-path 3 a 1 b --valid-data-path b")
    said = doctor(f"{flags} --per-split-data-args-path splits.json").out
    assert [line.split(":")[0] for line in said.splitlines()] == ["train"] * 3 + ["valid"]


def test_the_default_split_is_hashed_with_its_spaces():
    write_documents("a", 1000)
    index(f"{PLAIN} --data-path a")
    assert {description["split"] for description in descriptions()} == {"969, 30, 1"}


def test_gpt_takes_any_32_bit_seed():
    index(f"{ONE} --seed 4294967295")
    assert descriptions()[0]["random_seed"] == 2**32 - 1


UNSUPPORTED = [name for name, flag in FLAGS.items() if flag.role == "refused"]


@pytest.mark.parametrize(
    ("kind", "flags", "wanted"),
    [
        *((GPT, f"{ONE} {name}", f"{name} changes the data") for name in UNSUPPORTED),
        (DEEPSPEED, f"{ONE} --aml-data-download-path x", "changes the data"),
        (DEEPSPEED, f"{ONE} --train-doc-idx-path x", "changes the data"),
        ("megatron-cor", ONE, "Did you mean 'megatron-core'?"),
        (f"{GPT} --trainer-version 0.22", ONE, "0.22 is unknown; tokenmill knows 0.6 to 0.21"),
        (f"{GPT} --trainer-version 0.1", ONE, "0.1 is unknown"),
        (f"{GPT} --trainer-version 0.13", f"{ONE} --full-validation", "0.13 has no --full-valid"),
        (f"{GPT} --trainer-version 0.6", ONE, "NullTokenizer is not known in megatron-core 0.6"),
        (GPT, f"{ONE} --train-data-exact-num-epochs 2", "megatron-core has no --train-data-exact"),
        (GPT, ONE.replace("--global-batch-size", "--micro-batch-size"), "lack --global-batch-size"),
        (GPT, ONE.replace("--seq-length 32", ""), "lack --seq-length"),
        (GPT, ONE.replace(NULL, ""), "lack --tokenizer-type"),
        (GPT, f"{ONE} --tokenizer-type Lama2Tokenizer", "Did you mean 'Llama2Tokenizer'?"),
        (GPT, f"{ONE} --tokenizer-type Llama2Tokenizer", "needs --tokenizer-model"),
        (GPT, f"{ONE} --tokenizer-metadata m.json", "paste the trainer's tokenizer object"),
        (GPT, f"{ONE} --use-checkpoint-args", "paste the trainer's tokenizer object"),
        (GPT, f"{ONE} --train-samples 9", "and not both"),
        (GPT, f"{ONE} --seed", "--seed takes a value"),
        (GPT, f"{ONE} --seed $SEED", "--seed $SEED is not a whole number"),
        (GPT, f"{ONE} --seed 4294967296", "too large"),
        (BERT, f"{ONE} --seed 2147483647", "too large"),
        (GPT, f"{BY_SAMPLES} --phase-transition-iterations 50", "past the end"),
        (GPT, f"{ONE} --phase-transition-iterations 10", "Use --train-samples"),
        (GPT, f"{ONE} --split 0,0,0", "Write it like 98,1,1"),
        (GPT, f"{ONE} --split 1,1,1,1", "Write it like 98,1,1"),
        (DEEPSPEED, f"{ONE} --split nan,1", "Write it like 98,1,1"),
        (DEEPSPEED, f"{ONE} --split inf,1", "Write it like 98,1,1"),
        (GPT, f"{ONE} --data-path 0 a 1 b", "every weight must be above 0"),
        (GPT, f"{ONE} --data-path 1 a b", "a weight before each prefix"),
        (DEEPSPEED, f"{ONE} --data-path a b", "a weight before each prefix"),
        (DEEPSPEED, f"{ONE} --data-path {'1 a ' * 255}", "254 parts at most"),
        (GPT, f"{ONE} --data-path 1 a 1 b --full-validation", "cannot read a weighted blend"),
        (GPT, f"{ONE} --train-data-path a", "exactly one way"),
        (GPT, PLAIN, "exactly one way"),
        (GPT, f"{PLAIN} --train-data-path a --split 1", "refuses --split beside per-split"),
        (GPT, f"{PLAIN} --per-split-data-args-path a.idx", "must be a JSON object"),
        (GPT, f"{PLAIN} --per-split-data-args-path empty.json", "empty.json names no data"),
        (GPT, f"{ONE} --dataloader-fast-cache-load", "needs per-split paths"),
        (BERT, f"{ONE} --eval-iters 0", "no number of samples is asked"),
        (BERT, f"{ONE} --data-path a b", "Give the blend weights"),
        (BERT, f"{ONE} --short-seq-prob 2", "not a probability"),
        ("megatron-core-t5", ONE, "lack --decoder-seq-length"),
        (f"{GPT} --description gone.txt", ONE, "pasted description cannot be read"),
        (f"{GPT} --description empty.json", ONE, "has no 'tokenizer'"),
        (GPT + """ --description '{"datasets": [3]}'""", ONE, "not a JSON object"),
        (GPT + """ --description '{"class": "../x", "tokenizer": 1}'""", ONE, "is not a name"),
    ],
    ids=lambda value: value[-30:],
)
def test_wrong_usage_is_explained_and_writes_nothing(kind, flags, wanted):
    Path("empty.json").write_text("{}")
    assert wanted in index(flags, kind, status=2).err
    assert list(files_in()) == ["empty.json"]


def test_a_pasted_tokenizer_object_is_hashed_as_it_is():
    pasted = {"class": "fork.Tok", "z": "1", "a": None}
    options = f"--trainer-version 0.30 --tokenizer-object {shlex.quote(json.dumps(pasted))}"
    index(f"{ONE} --tokenizer-type ForkTokenizer --use-checkpoint-args", options=options)
    assert list(descriptions()[0]["tokenizer"].items()) == list(pasted.items())


@pytest.mark.parametrize("of_a_blend", [False, True])
def test_a_pasted_description_keeps_a_forks_class_and_keys(of_a_blend):
    index(f"{ONE} --split 1 --data-cache-path plain")
    [plain] = descriptions()
    forks = {"class": "ForkDataset", "packing": True} | plain | {"class": "ForkDataset"}
    Path("pasted").write_text(json.dumps({"datasets": [forks]} if of_a_blend else forks))
    index(f"{ONE} --split 1 --seed 9", options="--description pasted")
    [path] = Path("a/cache/ForkDataset_indices").glob("*-ForkDataset-train-description.txt")
    assert path.read_text() == json.dumps(forks | {"random_seed": 9}, indent=4)


def test_data_flags_are_replaced_where_they_stood():
    typed = "train.py --lr 1 --data-path 1 a 2 b --bf16 --split=1,1 --data-cache-path c --seed 3"
    replaced = replace_data_flags(typed.split(), ["--train-data-path", "x"])
    assert " ".join(replaced) == "train.py --lr 1 --train-data-path x --bf16 --seed 3"


@pytest.mark.parametrize(
    ("kind", "args", "wanted"),
    [
        (GPT, f"{PLAIN} --mock-data", "--mock-data changes the data"),
        (GPT, "--seq-length 8 --train-iters 9", "lack --global-batch-size"),
        (GPT, f"{PLAIN} --seed -1", "--seed -1"),
        (GPT, f"{PLAIN} --mid-level-dataset-surplus lots", "is not a number"),
        (GPT, f"{PLAIN} --tokenizer-type Lama2Tokenizer", "Did you mean"),
        (GPT, f"{PLAIN} --tokenizer-type Llama2Tokenizer", "needs --tokenizer-model"),
        (BERT, f"{PLAIN} --short-seq-prob 2", "not a probability"),
        (BERT, f"{PLAIN} --mask-prob x", "is not a number"),
        (BERT, f"{PLAIN} --full-validation", "--eval-iters above 0"),
        ("megatron-core-t5", PLAIN, "lack --decoder-seq-length"),
        (DEEPSPEED, f"{PLAIN} --train-data-exact-num-epochs 0", "not a whole number"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_the_config_alone_decides_is_refused_before_any_job(kind, args, wanted, model):
    Path("a.jsonl").write_text('{"text": "a"}\n')
    unit = "document" if kind in (GPT, DEEPSPEED) else "sentence"
    config = {
        "name": "t",
        "tokenizer": {"source": str(model), "unit": unit},
        "sources": {"a": {"files": ["a.jsonl"]}},
        "sample": {"holdout": {"valid": 0.1}},
        "trainers": {"mine": {"kind": kind, "args": args}},
    }
    with pytest.raises(UsageError, match=f"trainers.mine: .*{wanted}"):
        plan_run(parse_config(config))
