"""`exec` knows what a checkpoint has read, and resumes it only on data that agrees."""

import json
import os
import shlex
import shutil
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from indexing import command
from ordering import Mill, require_no_replay_or_skip
from staging import make_bundle, started
from support import BIN, make_texts, write_jsonl
from tokenmill.base.errors import TokenmillError, UsageError
from training import FLAGS, MIX, TRACKER, TRAINERS, Training, execute, pasted_order

HALVED = "--global-batch-size 2"


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """One run's orders: the first, a longer one, one annealed after 120 samples, and another."""
    mill, made = Mill(tmp_path_factory.mktemp("resuming")), {}
    changes = {"first": [(200, MIX)], "longer": [(300, MIX)], "other": [(200, MIX)]}
    for name, phases in (changes | {"annealed": [(120, MIX), (80, {"c": 1})]}).items():
        mill(phases, trainers=TRAINERS, sample={"seed": int(name == "other")})
        made[name] = mill.bundle
    return SimpleNamespace(**made)


@pytest.fixture
def training(tmp_path, monkeypatch, bundles):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(bundles.first.with_name("launches"), ignore_errors=True)
    return Training(tmp_path / "it's saved")


def place(refusal):
    """The bundle and the count that a refusal tells the user to continue from."""
    setting = pasted_order(refusal)["continue_from"]
    return Path(setting["bundle"]), setting["samples"]


def launches(training):
    return json.loads((training.folder / "tokenmill.json").read_text())["launches"]


def test_a_restart_on_changed_data_stops_and_both_remedies_work(tmp_path, training):
    rows = (mill := Mill(tmp_path))([(200, MIX)], trainers=TRAINERS)
    training.launch(old := mill.bundle)
    training.save(10, 20)
    mill.add_file("a", "new", 3000)
    mill([(200, MIX)], trainers=TRAINERS)
    shutil.rmtree(training.scratch)
    refusal = training.refusal(mill.bundle)
    assert not list(training.scratch.rglob("*.bin")) and len(launches(training)) == 1
    assert f"  {old}" in refusal.splitlines()
    training.launch(old)
    later = mill([(200, MIX)], order=pasted_order(refusal), trainers=TRAINERS)
    training.launch(mill.bundle)
    require_no_replay_or_skip(mill, rows[:80] + later[80:])


def test_an_extension_or_an_anneal_needs_no_flag_until_the_checkpoint_is_past_it(bundles, training):
    training.launch(bundles.first)
    training.save(30)
    training.launch(bundles.annealed)
    training.launch(bundles.longer, "--train-samples 300 --seed 7")
    training.save(31)
    assert place(training.refusal(bundles.annealed)) == (bundles.longer, 124)


def test_accepting_new_data_is_recorded_and_holds_for_the_restarts(bundles, training):
    training.launch(bundles.first)
    training.save(10)
    training.launch(bundles.other, accept_new_data=True)
    assert [each.get("accepted_new_data") for each in launches(training)] == [None, True]
    training.launch(bundles.other)
    training.save(20)
    training.launch(bundles.other)
    assert place(training.refusal(bundles.first)) == (bundles.other, 80)


def test_the_count_holds_across_batch_sizes_and_roll_backs(bundles, training):
    def count(flags=""):
        return place(training.refusal(bundles.other, flags))[1]

    training.launch(bundles.first, "--rampup-batch-size 2 2 8")
    training.save(6, 12, 18)
    assert [count(f"--ckpt-step {n}") for n in (6, 12, 18)] == [16, 40, 64]
    training.roll_back(6)
    training.launch(bundles.first, f"{HALVED} --exit-interval 98")
    training.roll_back(18)  # The new launch has not saved this one again.
    assert count() == 64
    training.save(12)
    assert (count(), count("--ckpt-step 18"), count("--ckpt-step 6")) == (28, 64, 16)
    training.save(18, 24)
    assert (count("--ckpt-step 18"), count()) == (40, 52)


def test_a_branch_with_another_save_folder_keeps_its_past(bundles, training, tmp_path):
    training.launch(bundles.first)
    training.save(10, 40)
    branch, load = Training(tmp_path / "branch"), f"--load {shlex.quote(str(training.folder))}"
    assert place(branch.refusal(bundles.annealed, load)) == (bundles.first, 160)
    branch.launch(bundles.annealed, f"{load} --ckpt-step 10 {HALVED} --exit-interval 90")
    branch.save(60)
    shutil.rmtree(training.folder)
    assert place(branch.refusal(bundles.first)) == (bundles.annealed, 140)


def test_moved_and_copied_checkpoints_keep_their_count(bundles, training, tmp_path):
    training.launch(bundles.first)
    training.save(10)
    training.launch(bundles.first, f"{HALVED} --exit-interval 90")
    training.save(20)
    moved, copied, bare = (Training(tmp_path / name) for name in ("moved", "copied", "bare"))
    training.folder.rename(moved.folder)
    shutil.copytree(moved.folder, copied.folder, copy_function=shutil.copy)
    for each in moved, copied:
        assert place(each.refusal(bundles.other)) == (bundles.first, 60)
    shutil.copytree(moved.folder, bare.folder, ignore=shutil.ignore_patterns("*.json"))
    assert "bring its tokenmill.json along" in bare.refusal(bundles.first, HALVED)
    bare.launch(bundles.first, f"{HALVED} --exit-interval 90", consumed_samples=60)
    bare.save(25)
    assert place(bare.refusal(bundles.other)) == (bundles.first, 70)


def test_a_checkpoint_from_before_the_record_is_adopted_only_if_that_is_plain(tmp_path, training):
    (mill := Mill(tmp_path))([(200, MIX)], trainers=TRAINERS)
    old, second = mill.bundle, Training(tmp_path / "second")
    training.save(10), second.save(10)
    assert "batch size may have changed" in training.refusal(old, HALVED)
    training.launch(old)
    mill([(200, MIX)], trainers=TRAINERS, sample={"seed": 1})
    assert place(training.refusal(mill.bundle)) == (old, 40)
    assert "--consumed-samples 40" in second.refusal(mill.bundle)
    shutil.rmtree(old)
    assert "newer than its checkpoints" in second.refusal(mill.bundle)
    assert "cannot be compared" in training.refusal(mill.bundle)


@pytest.mark.parametrize(
    "flags",
    ["--finetune", "--override-ckpt-iteration 5", "--load new --pretrained-checkpoint {}"],
)
def test_weights_that_have_read_the_order_do_not_start_it_again(bundles, training, flags):
    training.launch(bundles.first)
    training.save(10)
    flags = "--save new " + flags.format(shlex.quote(str(training.folder)))
    assert "has read 40 samples of this data" in training.refusal(bundles.longer, flags)
    training.launch(bundles.longer, flags, accept_new_data=True)


def test_finetuning_another_models_weights_starts_a_new_record(bundles, training, tmp_path):
    Training(tmp_path / "theirs").save(7000)
    training.launch(bundles.first, "--load theirs --finetune")
    training.save(10)
    assert place(training.refusal(bundles.other)) == (bundles.first, 40)


def test_another_tokenizer_is_refused_though_the_ids_are_the_same(tmp_path, training):
    rows = (mill := Mill(tmp_path))([(200, MIX)], trainers=TRAINERS)
    training.launch(mill.bundle)
    training.save(10)
    (path := tmp_path / "tokenizer.json").write_text(path.read_text().replace('"w47000"', '"x"'))
    assert mill([(200, MIX)], trainers=TRAINERS) == rows
    assert "another tokenizer" in training.refusal(mill.bundle)


def test_without_an_order_all_that_reshuffles_is_a_change(tmp_path, model, training):
    def bundle(weight=1, **sample):
        sources = {
            "a": {"files": "a.jsonl", "weight": weight},
            "b": {"files": "b.jsonl", "weight": 1},
        }
        sample = {"max_epochs": 9, "tokens": 20_000} | sample
        return make_bundle(tmp_path, model, sources=sources, sample=sample, trainers=TRAINERS)

    training.launch(first := bundle())
    training.save(10)
    training.launch(first, "--train-samples 240 --eval-interval 5")  # It is still one epoch.
    assert "Go on with --seed 1234" in training.refusal(first, "--seed 1")
    assert "Go on with --seq-length 16" in training.refusal(first, "--seq-length 8")
    assert "another number of epochs" in training.refusal(first, "--train-samples 4000")
    assert "other data or another mix" in training.refusal(bundle(weight=2))
    write_jsonl(tmp_path / "b.jsonl", make_texts(200, 2))
    assert f"  {first}" in training.refusal(bundle()).splitlines()


def test_deepspeed_goes_by_its_own_tracker(tmp_path, training):
    mill, trainers = Mill(tmp_path), {"gpt": {"kind": "megatron-deepspeed", "args": FLAGS}}
    mill([(200, MIX)], trainers=trainers)
    training.launch(old := mill.bundle)
    for iteration in 10, 20, 30:
        (training.folder / f"global_step{iteration}").mkdir()
    training.roll_back(30), (training.folder / "latest").write_text("global_step20")
    mill([(200, MIX)], trainers=trainers, sample={"seed": 1})
    assert place(training.refusal(mill.bundle)) == (old, 80)
    assert place(training.refusal(mill.bundle, "--load-tag global_step10")) == (old, 40)
    assert "--use-checkpoint-opt_param-scheduler" in training.refusal(old, "--global-batch-size 8")


def test_bridge_is_answered_in_overrides(tmp_path, training):
    args = "train.train_samples=200 train.global_batch_size=4 dataset.seq_length=16 "
    args += "validation.eval_iters=0 validation.eval_interval=9"
    mill, trainers = (
        Mill(tmp_path),
        {"b": {"kind": "megatron-bridge", "version": "0.21", "args": args}},
    )
    mill([(200, MIX)], trainers=trainers)
    old, line = mill.bundle, "run_recipe.py checkpoint.save=own checkpoint.load=own"
    execute(old, "disk", line)
    (training := Training(tmp_path / "own")).save(10)
    (training.folder / TRACKER).rename(training.folder / "latest_train_state.pt")
    mill([(200, MIX)], trainers=trainers, sample={"seed": 1})
    with pytest.raises(UsageError, match=r"samples: 40\}"):
        execute(mill.bundle, "disk", line)
    with pytest.raises(UsageError, match=r"train\.train_samples=240 scheduler\.") as refused:
        execute(old, "disk", line := f"{line} train.global_batch_size=8")
    assert "train.train_samples=240" in execute(
        old, "disk", f"{line} {str(refused.value).splitlines()[-1]}"
    )


@pytest.mark.parametrize(
    ("line", "seen_as"),
    [("bash run.sh", None), (f"apptainer exec a.sif train.py {FLAGS} --save /c --load /c", "/d")],
    ids=["a wrapper", "a container"],
)
def test_hidden_checkpoints_allow_no_change_until_they_are_named(bundles, training, line, seen_as):
    def launch(bundle, flags="", **options):
        execute(bundle, "disk", f"{line} {flags}", seen_as, **options)

    Path("run.sh").write_text('torchrun pretrain_gpt.py --save $C --load $C "$@"\n')
    launch(bundles.first)
    training.save(10)
    launch(bundles.longer)
    for bundle, flags in (bundles.other, ""), (bundles.annealed, ""), (bundles.longer, HALVED):
        with pytest.raises(UsageError, match="--checkpoints DIR"):
            launch(bundle, flags)
    launch(bundles.annealed, checkpoints=str(training.folder))
    training.save(40)
    with pytest.raises(UsageError, match=r"samples: 160\}"):
        launch(bundles.first, checkpoints=str(training.folder))


def test_many_ranks_record_one_launch_and_a_second_job_is_kept_out(bundles, training):
    words = BIN / "tokenmill", "exec", bundles.first, "--scratch", "disk", "--"
    waits = "sh", "-c", "echo; read _", *shlex.split(training.line())
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        ranks = [stack.enter_context(started(*words, *waits, **options)) for _ in range(4)]
        assert [rank.stdout.readline() for rank in ranks] == ["\n"] * 4
        assert len(launches(training)) == 1
        assert "is still saving" in training.refusal(bundles.other)
    training.launch(bundles.other)


def test_trackers_and_records_that_cannot_be_trusted_stop_the_launch(bundles, training):
    training.launch(bundles.first)
    training.save(10, 20)
    (training.folder / TRACKER).write_text("10\r\n")
    assert place(training.refusal(bundles.other))[1] == 40
    (state := training.folder / "latest_train_state.pt").touch()
    os.utime(state, (time.time() - 3600,) * 2)
    assert "use --ckpt-step 10" in training.refusal(bundles.first)
    (training.folder / TRACKER).write_text("")
    assert "not an iteration" in training.refusal(bundles.first)
    (training.folder / "tokenmill.json").write_text("{")
    with pytest.raises(TokenmillError, match="Restore it"):
        training.launch(bundles.first)


def test_trace_follows_the_launches_or_a_batch_size(bundles, training):
    def traced(*words):
        found = json.loads(command(["trace", *words, "--json"]).out)["samples"]
        return [(each["sample"], each["documents"][0]["source"]) for each in found]

    training.launch(bundles.first)
    training.save(29)
    training.launch(bundles.annealed, f"{HALVED} --exit-interval 71")
    training.save(40)
    found = traced("--checkpoint", training.folder, "--iteration", "29-32")
    assert [sample for sample, _ in found] == [*range(112, 122)]
    assert [source == "c" for _, source in found] == [False] * 8 + [True] * 2
    assert (
        traced("--bundle", bundles.annealed, "--iteration", 13, "--batch-size", 10)[:2] == found[8:]
    )
    said = command("trace --checkpoint nowhere --iteration 1", status=2).err
    assert "no tokenmill.json knows nowhere" in said
