import contextlib
import json
import shutil
import subprocess

import msgspec
import pytest

from staging import (
    FLAGS,
    after,
    contents,
    identities,
    in_own_mounts,
    make_bundle,
    small_config,
    started,
)
from support import BIN, make_texts, run, tokenmill, write_config, write_jsonl
from tokenmill.base import slurm
from tokenmill.base.files import write_json
from tokenmill.base.locks import boot_id
from tokenmill.bundle.users import User
from tokenmill.config.load import parse_config
from tokenmill.publish.gc import unused_on_scratch
from tokenmill.publish.scratch import root_in
from tokenmill.publish.stage import staging
from tokenmill.steps.planning import plan_run


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, model):
    """An older and a newer bundle of one run, which share source a."""
    folder = tmp_path_factory.mktemp("run")
    old = make_bundle(folder, model)
    write_jsonl(folder / "b.jsonl", make_texts(200, seed=9))
    return old, make_bundle(folder, model)


def stage(bundle, scratch):
    with staging(bundle, scratch) as stager:
        return stager.stage(None)


@contextlib.contextmanager
def training(bundle, scratch, *options):
    command = BIN / "tokenmill", "exec", bundle, "--scratch", scratch, *options, "--"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(*command, "sh", "-c", 'echo "$@"; read _', "sh", **pipes) as trainer:
        yield trainer.stdout.readline().split()


def test_gc_leaves_just_the_newest_copy_and_a_dry_run_only_says_so(bundles, tmp_path):
    scratch, fresh = tmp_path / "scratch", tmp_path / "fresh"
    old, new = (stage(bundle, scratch) for bundle in bundles)
    (root_in(scratch) / f"files/{'0' * 32}.part").write_text("an interrupted copy")
    before = identities(scratch)
    dry = tokenmill("gc", "--scratch", scratch, "--dry-run").stdout
    assert f"would remove {old.data}\n" in dry and identities(scratch) == before
    real = tokenmill("gc", "--scratch", scratch).stdout
    assert real == dry.replace("would remove", "removing").replace("can be", "was")
    assert not old.data.exists() and not after(old.flags, "--data-cache-path").exists()
    stage(bundles[1], fresh)
    assert len(identities(scratch)) == len(identities(fresh))
    kept = identities(scratch)
    assert stage(bundles[1], scratch) == new and identities(scratch) == kept


def test_gc_spares_a_copy_until_its_trainer_ends(bundles, tmp_path):
    with training(bundles[0], tmp_path) as words:
        stage(bundles[1], tmp_path)
        tokenmill("gc", "--scratch", tmp_path, "--all")
        (data,) = tmp_path.glob("*/data-*")
        assert contents(data) == contents(bundles[0] / "data")
        assert contents(after(words, "--data-cache-path"))
    tokenmill("gc", "--scratch", tmp_path, "--all")
    assert not contents(tmp_path)


def test_gc_spares_every_copy_that_a_python_process_staged(bundles, tmp_path):
    from tokenmill import api

    for bundle in bundles:
        api.stage(bundle, tmp_path)
    assert [path.parent.name for path in unused_on_scratch(root_in(tmp_path), True)] == ["latest"]


@pytest.mark.parametrize(
    ("change", "spared"),
    [({}, True), ({"job": "7"}, True), ({"job": "8"}, False), ({"host": "here"}, False)],
    ids=["unknown", "job runs", "job ended", "before a reboot"],
)
def test_a_user_that_cannot_be_seen_is_spared_unless_it_must_have_ended(
    bundles, tmp_path, monkeypatch, capsys, change, spared
):
    monkeypatch.setattr(slurm, "available", lambda: True)
    monkeypatch.setattr(slurm, "live_jobs", lambda: {"7": None})
    monkeypatch.setattr("tokenmill.bundle.users.HOST", "here")
    data = stage(bundles[0], tmp_path).data
    user = User(
        host="far",
        boot=f"not {boot_id()}",
        process="far:1:1:00000000",
        job=None,
        folders=[data.name],
    )
    record = root_in(tmp_path) / f"users/{'0' * 16}.json"
    write_json(record, msgspec.structs.replace(user, **change))
    assert (data not in unused_on_scratch(root_in(tmp_path), True)) == spared
    assert (f"delete {record}" in capsys.readouterr().err) == (not change)


def test_gc_removes_nothing_that_tokenmill_did_not_make(bundles, tmp_path):
    scratch, elsewhere = tmp_path / "scratch", tmp_path / "elsewhere"
    stage(bundles[0], scratch)
    root = root_in(scratch)
    mine = [scratch / f"data-{'0' * 16}/x", elsewhere / f"{'0' * 16}.json"]
    mine += [root / name for name in ("data-mine/x", "files/notes", "latest/notes.json")]
    for path in mine:
        write_json(path, "mine")
    for name in "users", f"data-{'1' * 16}":
        (root / name).symlink_to(elsewhere)
    tokenmill("gc", "--scratch", scratch, "--all")
    assert set(identities(tmp_path)) == set(mine)

    shutil.rmtree(root)
    root.symlink_to(scratch)
    assert "is a link" in tokenmill("gc", "--scratch", scratch, "--all", status=1).stderr
    assert mine[0].exists()


def test_a_full_disk_stops_neither_a_sound_copy_nor_gc(bundles, tmp_path):
    script = """
        mount -t tmpfs -o size=8m none "$1"
        "$2" stage "$3" --scratch "$1" > /dev/null
        cat /dev/zero > "$1/ballast" || true
        "$2" exec "$3" --scratch "$1" -- echo trained
        "$2" stage "$4" --scratch "$1" > /dev/null && echo "staged in the old one's room"
        "$2" gc --scratch "$1" --all > /dev/null
        find "$1" -type f
    """
    done = run(*in_own_mounts(script, tmp_path, BIN / "tokenmill", *bundles))
    trained, *rest = done.stdout.splitlines()
    assert trained.startswith("trained --")
    assert rest == ["staged in the old one's room", f"{tmp_path}/ballast"]


def test_gc_in_results_keeps_all_that_any_run_or_trainer_needs(tmp_path, model):
    def prepare(**changes):
        bundle = make_bundle(tmp_path, model, **changes)
        write_config(tmp_path, config := small_config(str(model), **changes))
        with contextlib.chdir(tmp_path):
            plan = plan_run(parse_config(config))[0]
        return bundle, {tmp_path / plan.paths.shard(shard) for shard in plan.shards}

    results = tmp_path / "results"
    _, other_shards = prepare(name="other", shards={"dtype": "int64"})
    old, old_shards = prepare(tokenizer={"source": str(model), "bos": True})
    with training(old, tmp_path / "scratch", "--data", "shared"):
        new, shards = prepare(sources={"a": {"files": ["a.jsonl"]}}, flags=[*FLAGS, "--seed", "5"])
        mine = [min(old_shards).with_name("mine.npy"), results / "t/sample/train/notes.txt"]
        mine += [results / "t/bundles/mine/x", results / "t/plans/mine.json"]
        for path in mine:
            write_json(path, "mine")
        before, in_use = identities(results), contents(old)
        assert "would remove" in tokenmill("gc", "-n", cwd=tmp_path).stdout
        assert identities(results) == before
        tokenmill("gc", "--directory", tmp_path)
        tokenmill("gc", "--release", old, cwd=tmp_path)
        assert contents(old) == in_use
    tokenmill("gc", cwd=tmp_path)

    gone = {str(path.relative_to(results)) for path in before if not path.exists()}
    assert not old.exists() and "t/sample/train/b-000.bin" in gone
    assert not [name for name in gone if name.startswith(("other/", "_tokenizers/", "t/steps/"))]
    assert all(path.exists() for path in [*mine, *shards, *other_shards])
    assert list(min(old_shards).parent.iterdir()) == [mine[0]]
    kept = identities(new), identities(results / "_shards").keys()
    prepare(sources={"a": {"files": ["a.jsonl"]}}, flags=[*FLAGS, "--seed", "5"])
    assert (identities(new), identities(results / "_shards").keys()) == kept


def test_gc_spares_another_runs_shards_however_the_folder_is_spelled(tmp_path, model):
    make_bundle(tmp_path, model, name="other", shards={"dtype": "int64"})
    make_bundle(tmp_path, model)
    before = identities(tmp_path / "results")
    (tmp_path / "link").symlink_to("results")
    for spelling in tmp_path / "results", "./link/":
        write_config(tmp_path, small_config(model, pathvars={"results": spelling}))
        tokenmill("gc", cwd=tmp_path)
        assert identities(tmp_path / "results") == before


def test_gc_spares_shards_that_are_linked_in_from_another_folder(tmp_path, model):
    make_bundle(tmp_path / "theirs", model, shards={"dtype": "int64"})
    (tmp_path / "results").mkdir()
    (tmp_path / "results/_shards").symlink_to(tmp_path / "theirs/results/_shards")
    make_bundle(tmp_path, model)
    write_config(tmp_path, small_config(model))
    before = identities(tmp_path / "theirs")
    assert "it is a link" in tokenmill("gc", cwd=tmp_path).stderr
    assert identities(tmp_path / "theirs") == before


def test_a_plan_with_keys_of_a_later_release_is_read(tmp_path, model):
    make_bundle(tmp_path, model)
    write_config(tmp_path, small_config(model))
    plan = json.loads((path := tmp_path / "results/t/plan.json").read_text())
    for section in plan, plan["config"], plan["config"]["sample"], plan["config"]["sources"]["a"]:
        section["later"] = 1
    write_json(path, plan)
    assert "train sample 0" in tokenmill("trace", "--sample", 0, cwd=tmp_path).stdout
    tokenmill("gc", cwd=tmp_path)
