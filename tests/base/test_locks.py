"""Failure E: many processes ask at once, one works, and all succeed."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import tokenmill
from staging import FLAGS, contents, make_bundle, started, wait_for
from tokenmill.base import locks
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import write_bytes
from tokenmill.base.locks import exclusive, is_held

ELSEWHERE = "node9:1:1:00000000+000000"

# Forks 16 ranks, which costs far less than starting them. Each piece of work adds a line to
# work.txt. If `killed` is asked for, the first rank that gets far enough dies in mid-work.
RANKS = """
import errno, fcntl, os, signal, sys, threading, time, traceback
import psutil, tokenmill.api, tokenmill.publish.command
from tokenmill.cli.main import main
from tokenmill.trainers.megatron.caches import portable
from tokenmill.publish.store import Store

flock, fate, *words = sys.argv[1:]
dying = threading.Lock()

def broken(*_):
    if flock == "fails":
        raise OSError(errno.ENOSYS, "Function not implemented")

if flock != "works":
    fcntl.flock = fcntl.lockf = broken

def work(name):
    while len(os.listdir("arrived")) < 16:
        time.sleep(0.01)
    with dying:  # Another thread of the dying rank must not log work that is then lost.
        if fate == "killed" and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
    with open("work.txt", "a") as log:
        log.write(name + "\\n")

def rank():
    open(f"arrived/{os.getpid()}", "w").close()
    if words == ["once"]:
        with tokenmill.once("built") as draft:
            if draft:
                draft.write_text("half")
                work("built")
                draft.write_text("whole")
        return os.write(1, open("built", "rb").read() + b"\\n")
    record, build = Store._record_verified, portable.build_caches
    Store._record_verified = lambda store, file: (work(file.checksum), record(store, file))
    portable.build_caches = lambda *given: (work("index"), build(*given))[1]
    sys.argv[1:] = words
    main()
    sys.stdout.flush()

os.mkdir("arrived")
ranks = []
for _ in range(16):
    ranks.append(os.fork())
    if not ranks[-1]:
        try:
            rank()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
print(*sorted(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks))
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory, model):
    return make_bundle(tmp_path_factory.mktemp("run"), model)


@pytest.mark.parametrize(
    ("flock", "fate"), [("works", "lives"), ("fails", "killed"), ("does nothing", "killed")]
)
@pytest.mark.parametrize("call", ["once", "stage", "exec"])
@pytest.mark.slow
def test_sixteen_processes_do_the_work_once(bundle, tmp_path, call, flock, fate):
    words = {
        "once": [],
        "stage": [bundle, "--scratch", "scratch"],
        "exec": [bundle, "--scratch", "scratch", "--", "echo", *FLAGS, "--seed", "5"],
    }[call]
    done = subprocess.run(
        [sys.executable, "-c", RANKS, flock, fate, call, *words],
        cwd=tmp_path,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    *answers, statuses = done.stdout.splitlines()
    assert statuses.split() == ["-9" if fate == "killed" else "0", *["0"] * 15], done.stderr
    assert len(answers) == statuses.count("0") and len(set(answers)) == 1
    work = (tmp_path / "work.txt").read_text().split()
    assert len(work) == len(set(work)) and ("index" in work) == (call == "exec")
    if call == "once":
        assert answers[0] == "whole"
    else:
        assert contents(next(tmp_path.glob("scratch/*/data-*"))) == contents(bundle / "data")
    assert not [*tmp_path.rglob("*.part"), *tmp_path.rglob("*.lock*")]


def test_a_failed_build_leaves_nothing_and_the_next_caller_builds(tmp_path):
    path = tmp_path / "new/folder"
    with pytest.raises(ZeroDivisionError), tokenmill.once(path) as draft:
        draft.write_text("half")
        raise ZeroDivisionError
    with pytest.raises(TokenmillError, match="was not built"), tokenmill.once(path):
        pass
    assert not list(path.parent.iterdir())
    with tokenmill.once(path) as draft:
        draft.mkdir()
        (draft / "part").write_text("whole")
    with tokenmill.once(path) as draft:
        assert draft is None and contents(path) == {"part": b"whole"}


def test_a_builder_may_change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tokenmill.once("built") as draft:
        os.chdir(draft.parent)
        draft.write_text("whole")
    assert os.listdir(tmp_path) == ["built"]


def dead_owner():
    ask = "from tokenmill.base.locks import this_process; print(this_process())"
    return subprocess.check_output([sys.executable, "-c", ask], text=True).strip()


def test_threads_that_break_one_dead_lock_never_overlap(tmp_path):
    path, dead, inside = tmp_path / "lock", dead_owner(), threading.Lock()

    def enter(together):
        together.wait()
        with exclusive(path):
            assert inside.acquire(blocking=False)
            os.sched_yield()
            inside.release()

    for _ in range(5):
        path.symlink_to(dead)
        (tmp_path / "lock~").symlink_to(dead)  # it was killed while it broke another's lock
        assert not is_held(path)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(enter, [threading.Barrier(8)] * 8))
        assert not list(tmp_path.iterdir())


def test_an_unreaped_owner_and_a_reused_process_id_count_as_dead(tmp_path):
    hold = "from tokenmill.base.locks import *\nwith exclusive(Path('lock')): input()"
    with started(sys.executable, "-c", hold, cwd=tmp_path, stdin=subprocess.PIPE) as owner:
        wait_for(lambda: is_held(tmp_path / "lock"))
        owner.kill()
        os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WNOWAIT)
        assert not is_held(tmp_path / "lock")
    host, pid, began, view = locks.this_process().split(":")
    assert locks.is_running(f"{host}:{pid}:{int(began) - 100}:{view}") is False


class Clock:
    """Stands in for `time`, so that leases run out without any waiting."""

    def __init__(self, each_pause):
        self.now, self.each_pause = 0.0, each_pause

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
        self.each_pause(self.now)


def test_an_owner_on_another_host_keeps_its_lock_until_it_falls_silent(
    tmp_path, monkeypatch, capsys
):
    (path := tmp_path / "lock").symlink_to(ELSEWHERE)

    def beat(now):
        os.utime(path, (0, min(now, 100)), follow_symlinks=False)

    monkeypatch.setattr(locks, "time", clock := Clock(beat))
    with exclusive(path, "the other"):
        assert 0 < clock.now - 100 - locks.LEASE_SECONDS < 2
    assert capsys.readouterr().err.count("waiting for the other (process 1 on node9") == 1


def test_a_silent_owner_that_runs_on_this_host_keeps_its_lock(tmp_path, monkeypatch):
    (path := tmp_path / "lock").symlink_to(locks.this_process())
    monkeypatch.setattr(locks, "time", clock := Clock(lambda now: now > 100 and path.unlink()))
    with exclusive(path):
        assert clock.now > 100


def test_an_owner_beats_and_does_not_release_its_successors_lock(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.1)
    with exclusive(path := tmp_path / "lock"):
        os.utime(path, (0, 0), follow_symlinks=False)
        wait_for(lambda: path.lstat().st_mtime)
        path.unlink()
        path.symlink_to(ELSEWHERE)
    assert os.readlink(path) == ELSEWHERE


def test_a_file_in_the_place_of_a_lock_is_named_and_kept(tmp_path):
    shutil.copy(__file__, path := tmp_path / "lock")
    with pytest.raises(TokenmillError, match="is not one"), exclusive(path):
        pass
    assert path.is_file()


def test_a_lock_that_cannot_be_made_is_named(tmp_path):
    with pytest.raises(OSError) as raised, exclusive(path := tmp_path / ("x" * 300)):
        pass
    assert (raised.value.errno, raised.value.filename) == (errno.ENAMETOOLONG, str(path))


# The builder sits in native code that keeps the GIL, or is frozen whole. It looks like another
# host's process, so a waiter can go only by its heartbeat.
BUILDER = """
import ctypes, os, sys
from tokenmill.base import locks
from tokenmill import once
locks.LEASE_SECONDS, locks._view = 1.0, lambda: "00000000"
with once("built") as draft:
    print("building", flush=True)
    ctypes.PyDLL(None).read(0, ctypes.create_string_buffer(1), 1)
    draft.parent.mkdir(exist_ok=True)
    draft.write_text("first")
"""


@pytest.fixture
def builder(tmp_path):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with started(sys.executable, "-c", BUILDER, cwd=tmp_path, **pipes) as process:
        assert process.stdout.readline() == "building\n"
        yield process


def test_a_builder_that_holds_the_gil_keeps_beating_and_a_killed_one_stops(builder, tmp_path):
    lock, beats = tmp_path / ".built.lock", set()
    wait_for(lambda: beats.add(lock.lstat().st_mtime_ns) or len(beats) > 3)
    (heart,) = psutil.Process(builder.pid).children()
    builder.kill()
    wait_for(lambda: locks._started(heart.pid) is None)


def test_a_builder_that_lost_its_lock_publishes_nothing(builder, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    (heart,) = psutil.Process(builder.pid).children()
    heart.suspend()
    with tokenmill.once(tmp_path / "built") as draft:
        _, errors = builder.communicate("x")
        assert "took over the lock" in errors and not (tmp_path / "built").exists()
        draft.write_text("second")
    assert contents(tmp_path) == {"built": b"second"}


def test_no_file_is_published_under_a_lock_that_was_lost(tmp_path):
    with exclusive(lock := tmp_path / "lock"):
        write_bytes(tmp_path / "early", b"")
        lock.unlink()
        lock.symlink_to(ELSEWHERE)
        with pytest.raises(TokenmillError, match="took over the lock"):
            write_bytes(tmp_path / "late", b"")
    assert sorted(os.listdir(tmp_path)) == ["early", "lock"]
