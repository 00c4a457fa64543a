"""A node holds what fits, and every file of its copy is still whole."""

import resource
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import tokenmill as package
from ordering import Mill
from staging import contents, make_bundle, started
from support import tokenmill
from tokenmill.bundle.order import find_order
from tokenmill.publish import store
from tokenmill.publish.stage import staging


@pytest.fixture
def mill(tmp_path):
    (mill := Mill(tmp_path))([(600, {"a": 1, "b": 1})], sample={"holdout": {"valid": 0.05}})
    return mill


def stage(bundle, scratch, max_size=None, from_sample=None):
    """The copy's folder, and the numbers of the segments that are really in it."""
    with staging(bundle, scratch, max_size=max_size, from_sample=from_sample) as stager:
        data = stager.stage(None).data
    assert contents(data) == contents(bundle / "data")
    return data, [n for n, p in enumerate(sorted(data.glob("train/*.bin"))) if not p.is_symlink()]


def stored(scratch):
    return sum(path.stat().st_size for path in scratch.glob("*/files/*") if not path.suffix)


def room_for(bundle, *segments):
    data, order = bundle / "data", find_order(bundle / "data")
    files = [path for path in data.rglob("*.*") if path.parent.name != "train"]
    files += [p for n in segments for p in data.glob(f"{order.segments[n].prefix}.*")]
    return sum(path.stat().st_size for path in files)


def test_the_window_moves_on_and_frees_what_is_behind(mill, tmp_path, capsys):
    scratch, segments = tmp_path / "scratch", find_order(mill.bundle / "data").segments
    size = room_for(mill.bundle, 0, 1)
    data, local = stage(mill.bundle, scratch, size)
    assert local == [0, 1] and stored(scratch) <= size
    assert f"the samples 0 to {segments[1].stop - 1}" in capsys.readouterr().err
    assert not any(path.is_symlink() for path in data.glob("valid/*"))
    assert stage(mill.bundle, scratch, size, segments[2].start) == (data, [2])
    assert stored(scratch) <= room_for(mill.bundle, 2)
    assert stage(mill.bundle, scratch, size, segments[2].start - 1)[1] == [1]
    assert stage(mill.bundle, scratch, 1)[1] == []
    assert stage(mill.bundle, scratch)[1] == list(range(len(segments)))


def test_samples_that_were_read_are_not_copied_to_a_new_node(mill, tmp_path):
    segments = find_order(mill.bundle / "data").segments
    assert stage(mill.bundle, tmp_path / "s", None, segments[-1].start)[1] == [len(segments) - 1]
    words = "stage", mill.bundle, "--scratch", tmp_path / "s", "--for", "none"
    assert "past the order's end" in tokenmill(*words, "--from-sample", "600", status=2).stderr
    assert "is not a size" in tokenmill(*words, "--max-size", "lots", status=2).stderr


def test_a_live_reader_keeps_its_window_and_its_bundle(mill, tmp_path):
    scratch, bundle, size = tmp_path / "scratch", mill.bundle, room_for(mill.bundle, 0, 1)
    data, later = stage(bundle, scratch, size)[0], find_order(bundle / "data").segments[2].start
    script = "import sys, tokenmill; r = tokenmill.rows(sys.argv[1]); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with started(sys.executable, "-c", script, data, **pipes) as reader:
        reader.stdout.readline()
        assert stage(bundle, scratch, size, later)[1] == [0, 1]
        assert list(bundle.parent.glob("users/*.json"))
    assert stage(bundle, scratch, size, later)[1] == [2]


def test_a_new_bundle_takes_the_room_of_the_last_one(mill, tmp_path, monkeypatch):
    scratch, size = tmp_path / "scratch", room_for(mill.bundle, 0, 1) / 0.9 + 500
    monkeypatch.setattr(store, "SMALL_FILES", 0)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=size - stored(scratch))
    )
    old, local = stage(mill.bundle, scratch)
    assert local == [0, 1]
    mill([(600, {"a": 1, "b": 1})], sample={"holdout": {"valid": 0.05}, "seed": 1})
    assert stage(mill.bundle, scratch)[1] == [0, 1] and not old.exists()


def test_without_an_order_what_does_not_fit_stays_shared(tmp_path, model):
    bundle = make_bundle(tmp_path, model, publish={"scratch": "s", "max_size": 1})
    staged = package.stage(bundle, tmp_path / "scratch")
    assert contents(staged.data) == contents(bundle / "data")
    assert all(path.is_symlink() for path in staged.data.glob("train/*"))
    arrays = list(staged.data.parent.glob("cache-*/*.npy"))
    assert arrays and not any(path.is_symlink() for path in arrays)


def test_an_order_of_many_segments_raises_the_limit_on_open_files(mill):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard))
    try:
        needed = find_order(mill.bundle / "data").open_files
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= needed > 100
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
