import re
import shlex
import shutil
import sys

import pytest

from staging import FLAGS, after, contents, identities, make_bundle, require_cache_hit
from support import BIN, ROOT, prepare, run, tokenmill, write_jsonl
from tokenmill.base.errors import UsageError
from tokenmill.publish.command import prepare_command
from tokenmill.publish.stage import staging

VERSIONED = {"gpt": {"kind": "megatron-core", "version": "0.16", "args": shlex.join(FLAGS)}}


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, model):
    return make_bundle(tmp_path_factory.mktemp("run"), model, trainers=VERSIONED)


def prepared(bundle, scratch, *command, **options):
    with staging(bundle, scratch, **options) as stager:
        return prepare_command(stager, None, list(map(str, command)))


def arrays(words):
    return {path.read_bytes() for path in after(words, "--data-cache-path").glob("*.npy")}


def test_exec_becomes_the_command_without_slurm(bundle, tmp_path):
    script = 'echo $$ "$KEPT" "${OPENBLAS_NUM_THREADS-unset}"; kill -PIPE $$'
    command = BIN / "tokenmill", "exec", bundle, "--scratch", tmp_path, "--", "/bin/sh", "-c"
    bare = "env", "-i", "KEPT=a b", "PATH=", "/bin/sh", "-c", 'echo $$; exec "$@"', "sh"
    done = run(*bare, *command, script, status=-13)
    launcher, trainer = done.stdout.splitlines()
    assert trainer == f"{launcher} a b unset"


def test_the_commands_own_data_flags_are_replaced(bundle, tmp_path, capsys):
    own = shlex.split("--data-path x y --lr 1 --split=9,1,0 --data-cache-path c")
    words = prepared(bundle, tmp_path, "train.py", *own, *FLAGS, "--bf16")
    assert words[0] == "train.py" and words[-len(FLAGS) - 3 :] == ["--lr", "1", *FLAGS, "--bf16"]
    assert not {"--data-path", "x", "--split=9,1,0", "c"} & set(words)
    assert capsys.readouterr().err == ""
    require_cache_hit(words)


def test_pasted_weights_are_refused_unless_the_config_has_a_mix(bundle, tmp_path, model, capsys):
    own = shlex.split("train.py --data-path 1 x 3 y")
    with pytest.raises(UsageError, match="Give each source its `weight`"):
        prepared(bundle, tmp_path, *own, *FLAGS)
    sources = {"a": {"files": "a.jsonl", "weight": 1}, "b": {"files": "b.jsonl", "weight": 3}}
    mixed = make_bundle(tmp_path, model, trainers=VERSIONED, sources=sources)
    prepared(mixed, tmp_path, *own, *FLAGS)
    assert "weights" not in capsys.readouterr().err
    prepared(mixed, tmp_path, *own, "2", "z", *FLAGS)
    assert "weights in the command's --data-path are discarded" in capsys.readouterr().err


def test_other_flags_get_the_cache_that_the_workflow_would_build_once(
    bundle, tmp_path, model, capsys
):
    flags, scratch = [*FLAGS, "--train-iters", "100", "--seed", "5"], tmp_path / "scratch"
    words = prepared(bundle, scratch, "train.py", *flags)
    assert "would miss the bundle's cache" in capsys.readouterr().err
    require_cache_hit(words)
    before = identities(after(words, "--data-cache-path"))
    assert prepared(bundle, scratch, "train.py", *flags) == words
    assert "would miss" not in capsys.readouterr().err
    assert identities(after(words, "--data-cache-path")) == before
    planned = make_bundle(tmp_path, model, flags=flags)
    assert arrays(words) == set(contents(planned / "caches").values())


def test_a_purged_cache_that_exec_built_is_built_again(bundle, tmp_path):
    words = prepared(bundle, tmp_path, "train.py", *FLAGS, "--seed", "5")
    sound = arrays(words)
    for path in [*tmp_path.rglob("*.npy"), *tmp_path.glob("*/files/*")]:
        path.unlink()
    assert arrays(prepared(bundle, tmp_path, "train.py", *FLAGS, "--seed", "5")) == sound


@pytest.mark.parametrize("shown", [[], ["--seed", "5"]])
def test_a_wrapper_script_is_taken_to_hold_the_bundles_flags(bundle, tmp_path, shown):
    require_cache_hit([*FLAGS, *prepared(bundle, tmp_path, f"train{len(shown)}.sh", *shown)])


@pytest.mark.parametrize("kind", [[], ["--tokenizer-type", "Llama2Tokenizer"]])
def test_the_commands_own_tokenizer_path_is_kept_and_hashed(bundle, tmp_path, model, kind):
    own = "--tokenizer-model", model
    words = prepared(bundle, tmp_path, "train.py", "--data-path", "x", *FLAGS, *kind, *own)
    assert words.count("--tokenizer-model") == 1 and after(words, "--tokenizer-model") == model
    require_cache_hit(words)


def test_a_tokenizer_that_does_not_fit_the_data_is_refused(bundle, tmp_path):
    small = "--tokenizer-type", "NullTokenizer", "--vocab-size", "10"
    with pytest.raises(UsageError, match="too small for the data's tokenizer"):
        prepared(bundle, tmp_path, "train.py", *FLAGS, *small)


@pytest.mark.parametrize("more", [[], ["--seed", "5"]])
def test_caches_are_named_for_the_path_in_the_container(bundle, tmp_path, more):
    host, inside = tmp_path / "host", tmp_path / "inside"
    words = prepared(bundle, host, "train.py", *FLAGS, *more, seen_as=str(inside))
    assert str(host) not in shlex.join(words)
    shutil.move(host, inside)
    require_cache_hit(words)


def test_existing_prefixes_can_be_wrapped_and_staged(bundle, tmp_path):
    data = "--data-path", bundle / "data/train/a-000", "--split", "80,10,10"
    flags = *FLAGS, "--tokenizer-type", "NullTokenizer", "--vocab-size", "1000"
    wrap = "index", "--trainer", "megatron-core", "--bundle"
    for _ in range(2):  # the second replaces the first
        tokenmill(*wrap, tmp_path / "wrapped", "--", *data, *flags)
    for more in [], ["--seed", "5"]:
        words = prepared(tmp_path / "wrapped", tmp_path / "scratch", "x", *data, *flags, *more)
        assert after(words, "--data-path").is_relative_to(tmp_path / "scratch")
        require_cache_hit(words)
    assert "Name a new folder" in tokenmill(*wrap, tmp_path, "--", *data, *flags, status=2).stderr


def test_a_bundle_without_a_trainer_gives_data_paths_only(tmp_path, model):
    words = prepared(make_bundle(tmp_path, model, trainers={}), tmp_path, "x", "--data-path", "y")
    flags = [word for word in words if word.startswith("--")]
    assert flags == [f"--{split}-data-path" for split in ("train", "valid", "test")]


def test_a_missing_program_is_refused_before_any_copying(bundle, tmp_path):
    done = tokenmill("exec", bundle, "--scratch", tmp_path, "--", "no-such-trainer", status=2)
    assert "no-such-trainer is not a program" in done.stderr and not list(tmp_path.iterdir())


def test_the_manuals_sbatch_script_hits_the_cache_in_each_jobs_own_scratch(tmp_path, model):
    manual = (ROOT / "docs/staging.md").read_text()
    script = re.search(r"```bash\n(#!/bin/bash\n#SBATCH.*?)```", manual, re.DOTALL)[1]
    make_bundle(tmp_path, model, name="my-run", trainers=VERSIONED)
    script = re.sub("--seq-length 4096 .*", "$SMALL", script)
    stubs = {"srun": 'exec "$@"', "scontrol": "echo n1; echo n2", "torchrun": 'printf "%s\\n" "$@"'}
    for name, line in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    for job in "12":
        env = {"PATH": f"{tmp_path}:{BIN}:/usr/bin:/bin", "SMALL": shlex.join(FLAGS)}
        env |= {"SLURM_JOB_ID": job, "SLURM_NNODES": "2", "SLURM_TMPDIR": f"{tmp_path}/job{job}"}
        done = run("bash", "-ec", script, cwd=tmp_path, env=env)
        words = done.stdout.splitlines()
        assert "n1:29500" in words and done.stderr == ""
        assert after(words, "--data-cache-path").is_relative_to(tmp_path / f"job{job}")
        require_cache_hit(words)


def test_the_manuals_python_example_runs(tmp_path, model):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/staging.md").read_text(), re.DOTALL)
    make_bundle(tmp_path, model, name="my-run")
    done = run(sys.executable, "-c", example[1].replace("/local/", "scratch/"), cwd=tmp_path)
    assert "--train-data-path" in done.stdout and (tmp_path / "lengths.npy").exists()


@pytest.mark.parametrize("trainers", [VERSIONED, {}], ids=["a trainer", "none"])
def test_more_epochs_than_the_config_allows_are_refused(tmp_path, model, trainers):
    long = "train.py", *FLAGS, "--train-iters", 1000
    with pytest.raises(UsageError, match="past `max_epochs`") as refusal:
        prepared(make_bundle(tmp_path, model, trainers=trainers), tmp_path, *long)
    most, epochs = re.search(r"most ([\d,]+) .*max_epochs: ([\d.]+)", str(refusal.value)).groups()
    bundle, shorter = tmp_path / "results/t/bundle", int(most.replace(",", "")) // 4
    prepared(bundle, tmp_path, "train.py", *FLAGS, "--train-iters", shorter)
    with pytest.raises(UsageError, match="past `max_epochs`"):
        prepared(bundle, tmp_path, "train.py", *FLAGS, "--train-iters", shorter + 1)
    sample = {"max_epochs": float(epochs), "holdout": {"valid": 0.1, "test": 0.1}}
    prepared(make_bundle(tmp_path, model, trainers=trainers, sample=sample), tmp_path, *long)


def test_exec_says_when_the_command_gets_no_cache(tmp_path, model, capsys):
    write_jsonl(tmp_path / "a.jsonl", ["some text " * 3000])
    prepare(tmp_path, {"tokenizer": {"source": model}, "sources": {"a": {"files": "a.jsonl"}}})
    prepared(tmp_path / "results/t/bundle", tmp_path, "train.py", *FLAGS)
    assert "no index cache is staged" in capsys.readouterr().err
    (script := tmp_path / "train.sh").write_text('python train.py --data old "$@"\n')
    with pytest.raises(UsageError, match=r"train\.sh gets no data flags"):
        prepared(tmp_path / "results/t/bundle", tmp_path, "bash", script)


def test_a_mask_that_a_script_asks_for_needs_the_datas_eod(bundle, tmp_path):
    other = "--tokenizer-type", "NullTokenizer", "--vocab-size", 1000
    (script := tmp_path / "masked.sh").write_text('python train.py --eod-mask-loss "$@"\n')
    with pytest.raises(UsageError, match="--eod-mask-loss would find none of their ends"):
        prepared(bundle, tmp_path, "bash", script, *other)
