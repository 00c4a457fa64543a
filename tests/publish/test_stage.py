import errno
import json
import os
import pickle
import re
import shlex
import shutil
import sys
import tempfile
from types import SimpleNamespace

import pytest

import tokenmill as api
from staging import (
    FLAGS,
    after,
    contents,
    flip_a_bit,
    identities,
    in_own_mounts,
    make_bundle,
    require_cache_hit,
)
from support import make_texts, run, tokenmill, write_jsonl
from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.base.files import checksum, draft_of
from tokenmill.bundle.manifest import read_manifest
from tokenmill.publish import store
from tokenmill.publish.gc import unused_on_scratch
from tokenmill.publish.scratch import expand, root_in
from tokenmill.publish.stage import Stager, staging

BIN_FILE = "train/a-000.bin"


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, model):
    return make_bundle(tmp_path_factory.mktemp("run"), model)


def stage(bundle, scratch, **options):
    with staging(bundle, scratch, **options) as stager:
        staged = stager.stage(None)
    return SimpleNamespace(**vars(staged), copied=stager.store.copied)


def test_stage_prints_only_quoted_flags_that_hit_the_cache(bundle, tmp_path):
    scratch = tmp_path / 'it\'s "a" dïsk'
    done = tokenmill("stage", bundle, "--scratch", scratch, env={"PATH": ""})
    assert (done.stdout.count("\n"), done.stderr) == (1, "")
    words = shlex.split(done.stdout)
    assert after(words, "--data-cache-path").is_relative_to(scratch)
    assert contents(after(words, "--tokenizer-model").parents[1]) == contents(bundle / "data")
    require_cache_hit([*FLAGS, *words])


def test_a_sound_copy_is_neither_read_nor_written(bundle, tmp_path, monkeypatch):
    first, before = stage(bundle, tmp_path), identities(tmp_path)
    monkeypatch.setattr(store, "checksum", pytest.fail)
    again = stage(bundle, tmp_path)
    assert (again.flags, again.copied, identities(tmp_path)) == (first.flags, 0, before)


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        flip_a_bit,
        lambda path: os.truncate(path, 10),
        lambda path: (path.unlink(), path.write_text("other")),
        lambda path: (path.unlink(), path.mkdir()),
        lambda path: shutil.rmtree(path.parent),
    ],
    ids=["purged", "altered", "shortened", "replaced", "now a folder", "folder purged"],
)
def test_a_damaged_copy_is_mended_with_at_most_that_file(bundle, tmp_path, damage):
    staged = stage(bundle, tmp_path)
    cache = after(staged.flags, "--data-cache-path")
    sound = contents(staged.data), contents(cache)
    for path in staged.data / BIN_FILE, min(cache.glob("*.npy")), min(cache.glob("*.txt")):
        size = path.stat().st_size
        damage(path)
        assert stage(bundle, tmp_path).copied in (0, size)
        assert (contents(staged.data), contents(cache)) == sound


def test_a_purge_of_every_file_that_leaves_the_folders_is_mended(bundle, tmp_path):
    first = stage(bundle, tmp_path)
    for path in identities(tmp_path):
        path.unlink()
    assert stage(bundle, tmp_path) == first
    assert contents(first.data) == contents(bundle / "data")


@pytest.mark.parametrize("reason", ["verify", "reboot"])
def test_silent_damage_is_found_by_rereading(bundle, tmp_path, monkeypatch, reason):
    path = stage(bundle, tmp_path).data / BIN_FILE
    flip_a_bit(path, keep_time=True)
    opened = path.read_bytes()
    if reason == "reboot":
        monkeypatch.setattr(store, "boot_id", lambda: "another boot")
    with path.open("rb") as trainer:
        assert stage(bundle, tmp_path, verify=reason == "verify").copied == len(opened)
        assert trainer.read() == opened
    assert path.read_bytes() == (bundle / "data" / BIN_FILE).read_bytes()


@pytest.mark.parametrize("sound", [True, False])
def test_an_interrupted_copy_is_resumed_if_its_start_is_sound(bundle, tmp_path, sound):
    whole, source = stage(bundle, tmp_path / "whole").copied, bundle / "data" / BIN_FILE
    for folder in root_in(tmp_path), root_in(tmp_path) / "files":
        folder.mkdir(mode=0o755)
    (folder / f"{checksum(source)}.part").write_bytes(
        source.read_bytes()[:999] if sound else bytes(999)
    )
    staged = stage(bundle, tmp_path)
    assert staged.copied == whole - 999 + (0 if sound else source.stat().st_size)
    assert contents(staged.data) == contents(bundle / "data")


def test_a_copy_appears_whole_or_not_at_all(bundle, tmp_path, monkeypatch):
    fill = Stager._fill

    def fill_then_fail(self, folder, files):
        fill(self, folder, dict([*files.items()][:2]))
        assert not list(root_in(tmp_path).glob("data-*"))
        raise KeyboardInterrupt

    monkeypatch.setattr(Stager, "_fill", fill_then_fail)
    with pytest.raises(KeyboardInterrupt):
        stage(bundle, tmp_path)
    assert [path.name for path in root_in(tmp_path).iterdir()] == ["files"]


def test_drafts_of_a_killed_process_are_swept(bundle, tmp_path):
    data = stage(bundle, tmp_path).data
    draft_of(data).mkdir()
    draft_of(data / BIN_FILE).touch()
    stage(bundle, tmp_path)
    assert not list(tmp_path.rglob("*.part"))


def test_no_room_for_the_caches_is_refused_before_any_copying(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=100))
    with pytest.raises(TokenmillError, match=r"needs .* more, but has .* free.*larger disk"):
        stage(bundle, tmp_path / "tight")
    assert not contents(tmp_path / "tight")


def test_a_disk_that_fills_during_the_copy_is_named_and_the_copy_resumes(bundle, tmp_path):
    whole = stage(bundle, tmp_path / "roomy").copied
    script = """
        mount -t tmpfs -o size=32k none "$1"
        "$2" -c "$4" stage "$3" --scratch "$1" || echo failed
        mount -o remount,size=8m "$1"
        "$2" -c "$5" "$3" "$1"
    """
    # The space was there at the check, and then somebody else took it.
    unchecked = """import shutil, tokenmill.cli.main as cli
shutil.disk_usage = lambda _, usage=shutil.disk_usage: usage(".")._replace(free=1 << 40)
cli.main()"""
    resume = """import sys, tokenmill.publish.stage as stage
with stage.staging(*sys.argv[1:], verify=True) as stager:
    stager.stage(None)
print(stager.store.copied)"""
    done = run(*in_own_mounts(script, tmp_path, sys.executable, bundle, unchecked, resume))
    failed, copied = done.stdout.split()
    assert failed == "failed" and 0 < int(copied) < whole
    assert re.fullmatch(rf"error: {tmp_path}/\S+: No space left on device\. Free .*\n", done.stderr)


def test_a_new_bundle_copies_only_what_changed_and_leaves_the_old_copy(tmp_path, model):
    scratch = tmp_path / "scratch"
    old = stage(make_bundle(tmp_path, model), scratch)
    before = identities(old.data)
    longer = stage(bundle := make_bundle(tmp_path, model, flags=[*FLAGS, "--seed", "7"]), scratch)
    assert longer.data == old.data and longer.flags != old.flags
    assert 0 < longer.copied <= sum(map(len, contents(bundle / "caches").values()))

    write_jsonl(tmp_path / "b.jsonl", make_texts(200, seed=9))
    new = stage(make_bundle(tmp_path, model), scratch)
    assert new.data != old.data and identities(old.data) == before
    assert (new.data / BIN_FILE).samefile(old.data / BIN_FILE)


def test_shared_data_stages_caches_only(tmp_path, model):
    bundle = make_bundle(tmp_path, model, publish={"scratch": "s", "data": "shared"})
    staged = stage(bundle, tmp_path / "scratch")
    assert staged.data == bundle / "data"
    assert staged.copied == sum(map(len, contents(bundle / "caches").values()))
    require_cache_hit([*FLAGS, *staged.flags])
    flip_a_bit(bundle / "data" / BIN_FILE)
    with pytest.raises(TokenmillError, match=r"a-000\.bin does not match"):
        stage(bundle, tmp_path / "scratch", verify=True)


@pytest.mark.parametrize("shared", [False, True])
def test_old_bert_finds_its_data_beside_its_maps(tmp_path, model, shared):
    trainers = {"bert": {"kind": "megatron-bert-2021", "args": FLAGS}}
    tokenizer = {"source": model, "unit": "sentence"}
    bundle = make_bundle(tmp_path, model, trainers=trainers, tokenizer=tokenizer)
    staged = stage(bundle, tmp_path / "scratch", shared=shared)
    require_cache_hit([*FLAGS, *staged.flags], "megatron-bert-2021")
    assert not list(staged.data.rglob("*.npy"))


def test_a_damaged_bundle_is_refused_and_the_remedy_works(tmp_path, model):
    path, scratch = make_bundle(tmp_path, model) / "data" / BIN_FILE, tmp_path / "scratch"
    sound = path.read_bytes()
    flip_a_bit(path, keep_time=True)
    with pytest.raises(TokenmillError, match=r"a-000\.bin does not match.*`touch`"):
        stage(path.parents[2], scratch)
    assert not list(scratch.glob("*/data-*"))
    path.touch()
    assert (stage(make_bundle(tmp_path, model), scratch).data / BIN_FILE).read_bytes() == sound
    path.unlink()
    with pytest.raises(TokenmillError, match=r"a-000\.bin is missing from the bundle"):
        stage(path.parents[2], tmp_path / "other")


def test_several_trainers_need_a_choice(tmp_path, model):
    kinds = {"core": "megatron-core", "old": "megatron-deepspeed"}
    trainers = {name: {"kind": kind, "args": FLAGS} for name, kind in kinds.items()}
    bundle = make_bundle(tmp_path, model, trainers=trainers)
    with pytest.raises(UsageError, match=r"core, old\. Pick one with --for"):
        api.stage(bundle, tmp_path)
    with pytest.raises(UsageError, match="Did you mean 'core'"):
        api.stage(bundle, tmp_path, trainer="cor")
    require_cache_hit([*FLAGS, *api.stage(bundle, tmp_path, trainer="old").flags], kinds["old"])


@pytest.mark.parametrize("place", [".", "files", "latest", "data-*", "data-*/train", "cache-*"])
def test_a_folder_replaced_with_a_link_is_refused(bundle, tmp_path, place):
    stage(bundle, scratch := tmp_path / "scratch")
    folder = root_in(scratch) if place == "." else next(root_in(scratch).glob(place))
    shutil.rmtree(folder)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    folder.symlink_to(elsewhere)
    with pytest.raises(TokenmillError, match=f"{folder} is a link"):
        stage(bundle, scratch)
    assert not list(elsewhere.iterdir())


def test_a_file_replaced_with_a_link_is_not_written_through(bundle, tmp_path):
    path = stage(bundle, tmp_path).data / BIN_FILE
    (outside := tmp_path / "outside").write_text("mine")
    for replaced in root_in(tmp_path) / "files" / checksum(path), path:
        replaced.unlink()
        replaced.symlink_to(outside)
    stage(bundle, tmp_path)
    assert outside.read_text() == "mine"
    assert path.read_bytes() == (bundle / "data" / BIN_FILE).read_bytes()


def test_a_folder_of_another_user_is_refused(bundle, tmp_path, monkeypatch):
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    root_in(tmp_path).mkdir()
    with pytest.raises(TokenmillError, match="belongs to another user"):
        stage(bundle, tmp_path)
    assert not list(root_in(tmp_path).iterdir())


def test_a_folder_that_others_can_write_is_refused(bundle, tmp_path):
    tmp_path.chmod(0o1777)  # as /tmp is, which is fine
    stage(bundle, tmp_path)
    root_in(tmp_path).chmod(0o777)
    with pytest.raises(TokenmillError, match="can be written by other users"):
        stage(bundle, tmp_path)


def test_a_generous_umask_does_not_lock_its_user_out(bundle, tmp_path):
    usual = os.umask(0)
    try:
        assert api.stage(bundle, tmp_path) == api.stage(bundle, tmp_path)
    finally:
        os.umask(usual)


@pytest.mark.parametrize(
    "alter",
    [
        lambda top, gpt: top["data"][0].update(path="../../outside"),
        lambda top, gpt: top["data"][0].update(path="/outside"),
        lambda top, gpt: top["data"][0].update(checksum="../../outside"),
        lambda top, gpt: top["data"][0].update(checksum=top["data"][1]["checksum"]),
        lambda top, gpt: top.update(data_digest="0/../../outside"),
        lambda top, gpt: gpt["caches"][0].update(description_name="../../outside"),
        lambda top, gpt: gpt["caches"][0]["arrays"].update({"../../outside": top["data"][0]}),
        lambda top, gpt: gpt.update(beside={"../../outside": "train/a-000"}),
        lambda top, gpt: gpt.update(beside={"all": "absent"}),
    ],
)
def test_an_altered_manifest_is_refused(bundle, tmp_path, alter):
    manifest = json.loads((bundle / "manifest.json").read_text())
    alter(manifest, manifest["trainers"]["gpt"])
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(TokenmillError, match="altered"):
        read_manifest(tmp_path)


def test_variables_in_scratch_expand_on_the_node(tmp_path, monkeypatch):
    monkeypatch.setenv("DISK", str(tmp_path))
    monkeypatch.delenv("UNSET", raising=False)
    assert expand("$DISK/${UNSET:-job}/$(id)") == tmp_path / "job/$(id)"


def test_mistakes_are_named(bundle, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNSET", raising=False)
    for scratch, message in [
        ("", "empty text"),
        ("${UNSET:-}", "empty text"),
        ("$UNSET/x", r"uses \$UNSET"),
        (bundle / "manifest.json", "is not a folder"),
    ]:
        with pytest.raises(UsageError, match=message):
            api.stage(bundle, scratch)
    with pytest.raises(UsageError, match="not absolute"):
        api.stage(bundle, tmp_path, seen_as="data")
    with pytest.raises(UsageError, match="is not a bundle"):
        api.stage(tmp_path, tmp_path)
    assert not list(tmp_path.iterdir())


def test_open_gives_every_document_of_a_staged_copy(bundle, tmp_path, encode):
    data = api.stage(bundle, tmp_path).data
    splits = [pickle.loads(pickle.dumps(api.open(data, s))) for s in ("train", "valid", "test")]
    found = [document.tolist() for split in splits for document in split]
    assert sorted(found) == sorted(map(encode, make_texts(200, 0) + make_texts(200, 1)))
    assert api.open(bundle, "test")[-1].tolist() == found[-1]


def test_without_hard_links_a_copy_takes_its_space_once(bundle, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "as BeeGFS answers for a link across folders")

    monkeypatch.setattr(os, "link", refuse)
    for _ in range(2):
        with staging(bundle, tmp_path) as stager:
            data = stager.stage(None).data
    assert contents(data) == contents(bundle / "data")
    assert all(path.is_symlink() for path in data.rglob("*") if path.is_file())
    assert unused_on_scratch(stager.root, everything=False) == []


def test_a_copy_is_private_unless_its_scratch_is_shut_in(tmp_path, model):
    bundle = make_bundle(tmp_path, model)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        modes = []
        for mode in 0o700, 0o755:
            os.chmod(folder, mode)
            modes.append(api.stage(bundle, f"{folder}/box").data.parent.stat().st_mode & 0o777)
    assert modes == [0o755, 0o700]
