"""One file's transfer from a host that misbehaves."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from email.utils import formatdate
from pathlib import Path

import pytest

from hosts import Host, Reply, sha256
from support import run
from tokenmill.base import progress, web
from tokenmill.base.errors import TokenmillError
from tokenmill.download.fetch import fetch
from tokenmill.sources.model import InputFile

DATA, OTHER = (random.Random(seed).randbytes(10_000) for seed in (0, 1))
PATH = "/a.jsonl"
OUTAGE = [Reply(503)] * web.ATTEMPTS


@pytest.fixture(autouse=True)
def waits(monkeypatch, tmp_path):
    """The seconds that retries would have slept."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(web, "sleep", (slept := []).append)
    return slept


@pytest.fixture
def host():
    with Host() as host:
        host.put(PATH, DATA)
        yield host


def pinned(host, checksum=False, size=10_000, query=""):
    published = f"sha256:{sha256(DATA)}" if checksum else None
    return InputFile("a.jsonl", "raw/a.jsonl", size, "v1", host.url + PATH + query, published)


def fetched(file):
    fetch(file)
    return Path(file.path).read_bytes()


def ranges(host):
    return [request.headers.get("Range") for request in host.gets()]


def interrupt(host, file):
    """Leave the first 4,000 bytes behind, as a failed run would."""
    host.faults[PATH] = [4000, *OUTAGE]
    with pytest.raises(TokenmillError, match=r"HTTP 503, 6 times.*it resumes"):
        fetch(file)
    assert not Path(file.path).exists()
    host.requests.clear()


@pytest.mark.parametrize("size", [len(DATA), None])
@pytest.mark.parametrize("checksum", [False, True])
def test_a_cut_connection_resumes_by_range(host, checksum, size):
    host.faults[PATH] = [3000, 3000]
    assert fetched(pinned(host, checksum, size)) == DATA
    assert ranges(host) == ["bytes=0-" if checksum and size else None, "bytes=3000-", "bytes=6000-"]


def test_the_next_run_resumes(host):
    interrupt(host, pinned(host))
    assert (fetched(pinned(host)), ranges(host)) == (DATA, ["bytes=4000-"])


def test_progress_renews_the_attempts(host):
    host.faults[PATH] = [500, Reply(503)] * (2 * web.ATTEMPTS)
    assert fetched(pinned(host)) == DATA


def test_a_server_that_ignores_range_starts_over(host):
    host.ranges, host.faults[PATH] = False, [3000]
    assert (fetched(pinned(host)), ranges(host)) == (DATA, [None, "bytes=3000-"])


def test_a_server_that_never_gets_further_is_given_up(host):
    host.ranges, host.faults[PATH] = False, [3000, 2000] * 20
    with pytest.raises(TokenmillError, match="cut off after"):
        fetch(pinned(host))


@pytest.mark.parametrize("lacks", [None, "if_range", "etags"])
def test_two_versions_are_never_joined(host, lacks):
    if lacks:
        setattr(host, lacks, False)
    interrupt(host, pinned(host))
    host.put(PATH, OTHER)
    assert fetched(pinned(host)) == OTHER


def test_a_file_that_shrank_below_the_part_starts_over(host):
    host.if_range = False
    interrupt(host, pinned(host, size=None))
    host.put(PATH, b"short")
    assert fetched(pinned(host, size=None)) == b"short"


def test_a_wrong_size_is_refused_and_spares_the_part(host):
    interrupt(host, pinned(host))
    host.faults[PATH] = [Reply(200, b"<html>Sign in</html>")]
    with pytest.raises(TokenmillError, match=r"has 20 bytes, but tokenmill\.lock pins 10,000"):
        fetch(pinned(host))
    assert (fetched(pinned(host)), ranges(host)[-1]) == (DATA, "bytes=4000-")


def test_a_cut_is_seen_without_a_stated_length(host):
    host.faults[PATH] = [Reply(200, DATA, {"Content-Length": None}, cut=3000)]
    assert fetched(pinned(host)) == DATA


def test_a_wrong_checksum_is_fetched_once_more_then_refused(host):
    host.faults[PATH] = [Reply(200, OTHER)] * 3
    with pytest.raises(TokenmillError, match=r"a\.jsonl does not match its published checksum"):
        fetch(pinned(host, checksum=True))
    assert (len(host.gets()), Path("raw/a.jsonl").exists()) == (2, False)
    assert fetched(pinned(host, checksum=True)) == DATA


def test_a_copy_that_matches_the_checksum_is_adopted(host):
    Path("raw").mkdir()
    Path("raw/a.jsonl").write_bytes(DATA)
    assert (fetched(pinned(host, checksum=True)), host.requests) == (DATA, [])


def test_an_empty_file_is_fetched(host):
    host.put(PATH, b"")
    assert fetched(pinned(host, size=0)) == b""


def test_waits_follow_the_headers(host, waits):
    host.faults[PATH] = [
        Reply(429, headers={"RateLimit": '"api";r=0;t=55', "Retry-After": 1}),
        Reply(503, headers={"Retry-After": 7}),
        Reply(500, headers={"RateLimit": '"api";r=400;t=250'}),
        Reply(502, headers={"Retry-After": "soon"}),
        Reply(429, headers={"Retry-After": formatdate(time.time() - 60, usegmt=True)}),
    ]
    assert (fetched(pinned(host)), waits) == (DATA, [55, 7, 2, 4, 0])


def test_a_missing_file_is_not_retried_and_leaves_nothing(host):
    host.files.clear()
    with pytest.raises(TokenmillError, match=r"a\.jsonl: HTTP 404.*`skip`"):
        fetch(pinned(host))
    assert (len(host.requests), list(Path("raw").iterdir())) == (1, [])


def test_a_resume_follows_redirects(host):
    with Host() as cdn:
        host.faults[PATH] = [Reply(302, headers={"Location": cdn.put("/blob", DATA)})] * 2
        cdn.faults["/blob"] = [3000]
        assert (fetched(pinned(host)), ranges(cdn)) == (DATA, [None, "bytes=3000-"])


def test_messages_hold_no_password_or_signature(host, capsys):
    file = pinned(host, query="?Signature=secret")
    file.url = file.url.replace("://", "://me:secret@")
    host.faults[PATH] = list(OUTAGE)
    with pytest.raises(TokenmillError) as error:
        fetch(file)
    said = capsys.readouterr().err + str(error.value)
    assert said.count(host.url + PATH) == web.ATTEMPTS and "secret" not in said


def test_progress_is_in_bytes_and_counts_a_resumed_part(host, monkeypatch, capsys):
    interrupt(host, pinned(host))
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    capsys.readouterr()
    fetch(pinned(host))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].endswith("B (40%)") and lines[-1].endswith("B (100%)")


FETCH_WITHOUT_FLOCK = """
import fcntl, sys
fcntl.flock = fcntl.lockf = lambda *_: None
from tokenmill.download.fetch import fetch
from tokenmill.sources.model import InputFile
fetch(InputFile("a", "raw/a.jsonl", 10_000, "v1", sys.argv[1]))
"""


def test_runs_that_share_a_folder_fetch_once_where_flock_does_nothing(host, monkeypatch):
    answer = host.answer
    monkeypatch.setattr(host, "answer", lambda request: time.sleep(1) or answer(request))
    command = sys.executable, "-c", FETCH_WITHOUT_FLOCK, host.url + PATH
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run(*command), range(3)))
    assert (len(host.gets()), Path("raw/a.jsonl").read_bytes()) == (1, DATA)
