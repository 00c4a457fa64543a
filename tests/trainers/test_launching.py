"""What `exec` gives to commands that are not a bare Megatron, and what it refuses."""

import json
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from indexing import NULL, SMALL, command, doctor, index, write_documents
from ordering import Mill
from staging import FLAGS, after, make_bundle, require_cache_hit
from support import tokenmill
from tokenmill import stage
from tokenmill.base.errors import UsageError
from tokenmill.publish.command import prepare_command
from tokenmill.publish.stage import staging
from tokenmill.trainers.launchers import require_data_passed, unstaged_nodes

SHOW = "import json, os, sys; print(json.dumps([os.environ['TOKENMILL_DATA'], *sys.argv[1:]]))"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, model):
    windows = {"kind": "cepe", "previous": 8, "decoder": 8, "counts": {"train": 10, "test": 2}}
    gpt = {"kind": "megatron-core", "args": shlex.join(FLAGS)}
    trainers = {"gpt": gpt, "concat": windows, "ab": windows | {"mode": "ab"}}
    return make_bundle(tmp_path_factory.mktemp("run"), model, trainers=trainers)


def completed(bundle, name, *words):
    with staging(bundle, "disk") as stager:
        return prepare_command(stager, name, list(map(str, words)))


def checkout(minor, pre=""):
    Path("megatron/core").mkdir(parents=True, exist_ok=True)
    text = f"MAJOR = 0\nMINOR = {minor}\nPRE_RELEASE = '{pre}'\n"
    Path("megatron/core/package_info.py").write_text(text)


def test_a_plain_script_gets_the_data_folder_as_it_sees_it(bundle, tmp_path):
    words = "exec", bundle, "--scratch", "disk", "--for", "none", "--as", "/data", "--"
    done = tokenmill(*words, sys.executable, "-c", SHOW, "--split", "valid")
    data, *rest = json.loads(done.stdout)
    assert rest == ["--split", "valid"] and "notice" not in done.stderr
    assert (tmp_path / "disk" / Path(data).relative_to("/data") / "splits.json").exists()
    assert stage(bundle, "disk", trainer="none").flags == []


def test_without_a_trainer_only_megatron_gets_flags_and_never_for_an_order(tmp_path, model):
    plain, bare = ["python", "train.py", "--seed", "1"], make_bundle(tmp_path, model, trainers={})
    Path("run.sh").write_text('torchrun pretrain_gpt.py "$@"\n')
    assert completed(bare, None, *plain) == plain
    assert "--train-data-path" in completed(bare, None, *plain, *FLAGS)
    assert "--train-data-path" in completed(bare, None, "bash", "run.sh")
    (tmp_path / "order").mkdir()
    (mill := Mill(tmp_path / "order"))([(40, {"a": 1})])
    assert completed(mill.bundle, None, *plain) == plain
    with pytest.raises(UsageError, match="Add `trainers`"):
        completed(mill.bundle, None, *plain, *FLAGS)


DEAF = {
    "deaf.sh": '#!/bin/bash\npython train.py --data-path old # "$@"\n',
    "logs.sh": 'echo "got $@ and $TOKENMILL_DATA"\npython train.py --data-path old\n',
    "keeps.sh": 'EXTRA="$@"\npython train.py --data-path old\n',
}
HEARING = {
    "good.sh": 'python train.py "${@:2}"\n',
    "stored.sh": 'EXTRA=("$@")\nCMD="python train.py ${EXTRA[*]}"\neval $CMD\n',
    "variable.sh": "python train.py --data ${TOKENMILL_DATA}/train\n",
    "reader.sh": "python reader.py\n",
}


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        *((f"bash {name}", "passes on neither") for name in DEAF),
        ("./deaf.sh", "passes on neither"),
        ("apptainer exec image bash -e deaf.sh", "passes on neither"),
        ("bash -c 'python train.py'", "passes on neither"),
        ("""bash -c 'python train.py "$@"'""", "Put the word `sh` after its script"),
        ("""bash -c 'python train.py "$@"' sh""", None),
        *((f"bash {name}", None) for name in HEARING),
        ("python train.py --hook deaf.sh", None),
        ("sh -c 'echo $TOKENMILL_DATA; sleep 1'", None),
    ],
)
def test_a_script_that_would_not_get_the_staged_data_is_refused(line, refusal):
    for name, text in (DEAF | HEARING | {"reader.py": "os.environ['TOKENMILL_DATA']"}).items():
        Path(name).write_text(text)
    with pytest.raises(UsageError, match=refusal) if refusal else nullcontext():
        require_data_passed(shlex.split(line))


@pytest.mark.parametrize(
    ("line", "warns"),
    [
        ("deepspeed --hostfile=hosts train.py", True),
        ("deepspeed --hostfile hosts --no_ssh train.py", False),
        ("deepspeed train.py", False),
        ("srun python train.py", True),
    ],
)
def test_launchers_that_start_nodes_without_the_data(line, warns):
    assert bool(unstaged_nodes(shlex.split(line))) == warns


def test_exec_applies_those_checks(bundle, capsys):
    Path("run.sh").write_text("python train.py\n")
    with pytest.raises(UsageError, match='End its training line with "\\$@"'):
        completed(bundle, "gpt", "bash", "run.sh")
    assert not list(Path("disk").rglob("*.bin"))
    assert completed(bundle, "none", "bash", "run.sh") == ["bash", "run.sh"]
    Path("run.sh").write_text('python train.py "$@"\n')
    completed(bundle, "gpt", "srun", "bash", "run.sh")
    said = capsys.readouterr().err
    assert "only this one" in said and "no version" in said


def test_exec_and_doctor_go_by_the_checkout_beside_the_script(bundle):
    checkout(20)
    words = completed(bundle, "gpt", sys.executable, "pretrain_gpt.py", *FLAGS)
    assert "is megatron-core 0.20" in doctor(shlex.join(words)).err
    doctor(shlex.join(words), options="--trainer-version 0.16", status=1)
    with pytest.raises(UsageError, match="no default for --eval-interval"):
        completed(bundle, "gpt", sys.executable, "pretrain_gpt.py", *FLAGS[:6])
    checkout(7)
    with pytest.raises(UsageError, match="refuses per-split paths"):
        completed(bundle, "gpt", sys.executable, "pretrain_gpt.py", *FLAGS)


@pytest.mark.parametrize("version", ["0.6", "0.7"])
def test_the_oldest_releases_get_one_path_and_a_split(tmp_path, model, version):
    trainers = {"gpt": {"kind": "megatron-core", "version": version, "args": shlex.join(FLAGS)}}
    words = completed(old := make_bundle(tmp_path, model, trainers=trainers), None, "x", *FLAGS)
    splits = json.loads((old / "data/splits.json").read_text())["splits"]
    counts = [sum(part["documents"] for part in splits[s]) for s in ("train", "valid", "test")]
    assert "--train-data-path" not in words
    assert str(after(words, "--split")) == ",".join(map(str, counts))
    doctor(shlex.join(words), options=f"--trainer-version {version}")


def test_cepe_gets_ab_and_concat_together(bundle):
    words = shlex.split(command(["stage", bundle, "--scratch", "disk", "--for", "ab,concat"]).out)
    assert words == stage(bundle, "disk", trainer="ab,concat").flags
    assert completed(bundle, "ab,concat", "x", "--train_file", "old") == ["x", *words]
    folders, domains = words[1].split(","), words[3].split(";")
    assert [Path(folder).parent.name for folder in folders] == ["cepe-ab", "cepe-concat"]
    for folder, names in zip(folders, domains, strict=True):
        assert all(Path(folder, name, "index.json").exists() for name in names.split(","))
    for names in "ab,gpt", "ab,ab", "ab,":
        with pytest.raises(UsageError):
            stage(bundle, "disk", trainer=names)
    with pytest.raises(UsageError, match="at a comma"):
        stage(bundle, "a,b", trainer="ab")


def test_a_bundle_refuses_ids_outside_the_vocabulary(model):
    write_documents("a")
    ids, flags = np.memmap("a.bin", "<u2"), f"{SMALL} --data-path a --split 1,0,0"
    ids[-1] = 1000
    pieces = f"--tokenizer-type Llama2Tokenizer --tokenizer-model {model}"
    for tokenizer, version in (NULL, "0.18"), (pieces, "0.16"):
        options = f"--bundle out --trainer-version {version}"
        assert "such as 1,000" in index(f"{flags} {tokenizer}", status=1, options=options).err
        assert not Path("out").exists()
    index(f"{flags} {NULL}", options="--bundle out")  # Up to 0.17, that id is `eod`.
    require_cache_hit(completed("out", None, "x", *f"{flags} {NULL}".split()))
