"""Listing a data set on the hub: patterns, cards, revisions, tokens and certificates."""

import gzip
import json
import os
import ssl
import sys
from pathlib import Path

import pytest

from hosts import Hub, Reply
from listing import RECORD, listed, names
from support import ROOT, run, tokenmill, write_config
from tokenmill.base import web
from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.config.model import Source
from tokenmill.download.fetch import fetch
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.resolve import resolve

pytestmark = pytest.mark.usefixtures("hub")


def test_hub_files_by_pattern_folder_or_url(hub):
    files = ["README.md", "data/README.md", "data/a.parquet", "data/deep/b.jsonl", "data/c.png"]
    old = hub.commit("org/set", {"data/old.jsonl": RECORD})
    hub.commit("org/set", dict.fromkeys(files, RECORD))
    assert names(hub="org/set", files="data/*.parquet") == ["data/a.parquet"]
    assert names(files="hf://datasets/org/set/**/*.jsonl") == ["data/deep/b.jsonl"]
    assert names(hub="org/set", files="data", revision=old) == ["data/old.jsonl"]
    assert "data/README.md" not in names(hub="org/set", files="data/**")
    found = listed(hub="org/set", files="data/")
    assert [file.name for file in found.files] == files[2:4]
    assert found.notices == ["passed over, as not data: data/README.md, data/c.png"]
    for file in found.files:  # one by sha256 through a redirect, one by its git hash
        fetch(file)
        assert Path(file.path).read_bytes() == RECORD


def test_a_renamed_repository_is_still_pinned(hub):
    commit = hub.commit("org/new", {"a.jsonl": RECORD})
    hub.renamed["org/old"] = "org/new"
    assert listed(hub="org/old", files="*.jsonl").revision == commit


def test_two_revisions_of_one_file_are_refused(hub):
    first, second = (hub.commit("org/set", {"a.jsonl": data}) for data in (b"1", b"2"))
    lock = LockFile()
    resolve(Source(hub="org/set", files="a.jsonl", revision=first), lock, "d", set(), 0)
    with pytest.raises(UsageError, match="another source needs a different version"):
        resolve(Source(hub="org/set", files="a.jsonl", revision=second), lock, "d", set(), 0)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ({"hub": "org/typo", "files": "*"}, "no such repository"),
        ({"hub": "org/gated", "files": "*"}, "accept its terms"),
        ({"hub": "org/set", "files": "*", "revision": "v9"}, "no such revision"),
        ({"hub": "org/set", "files": "nowhere/*"}, "no such file or folder"),
        ({"hub": "org/set", "files": "*.csv"}, "has files like a.jsonl"),
    ],
)
def test_hub_refusals_are_told_apart(hub, source, advice):
    for repo in "org/set", "org/gated":
        hub.commit(repo, {"a.jsonl": RECORD})
    hub.tokens["org/gated"] = "another"
    with pytest.raises(TokenmillError, match=advice):
        listed(**source)


def test_the_token_goes_to_the_hub_alone(hub):
    hub.commit("org/set", {"a.json.gz": RECORD})
    hub.tokens["org/set"] = "hf_secret"
    fetch(listed(hub="org/set", files="*").files[0])
    with Hub(hub.cdn) as mirror:
        mirror.commit("org/other", {"a.json.gz": RECORD})
        fetch(listed(hub="org/other", files="*", mirror=mirror.url).files[0])
        with pytest.raises(UsageError, match="HF_ENDPOINT"):
            listed(hub="org/other", mirror=mirror.url)
    assert len(hub.cdn.requests) == 2
    assert not any("Authorization" in r.headers for r in hub.cdn.requests + mirror.requests)
    assert "secret" not in Path("tokenmill.lock").read_text()


def test_offline_mode_forbids_listing(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(TokenmillError, match="HF_HUB_OFFLINE"):
        listed(preset="c4/en")
    assert hub.requests == []


CARD = b"""---
configs:
- config_name: news
  data_files:
  - {split: train, path: news/train-*}
  - {split: test, path: news/test-*}
- config_name: web
  data_files: web/*
---
"""
# `datasets` reads HF_ENDPOINT as it is imported, so it gets a process of its own.
WITH_DATASETS = """
import datasets, json
from tokenmill.config.model import Source
from tokenmill.base.errors import UsageError
from tokenmill.readers.model import ReadOptions
from tokenmill.readers.reader import read_texts
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.resolve import resolve

def files(**settings):
    return resolve(Source(**settings), LockFile(), "downloads", set(), 0).files

def names(**settings):
    try:
        return [file.name for file in files(**settings)]
    except UsageError as error:
        return str(error)

def texts(**settings):
    return [text for file in files(**settings) for text in read_texts(file.path, ReadOptions())]

splits = [("train", ["a", "b", "c"]), ("test", ["d"])]
saved = datasets.DatasetDict((k, datasets.Dataset.from_dict({"text": v})) for k, v in splits)
saved.save_to_disk("saved", num_shards={"train": 2, "test": 1})
open("saved/train/cache-123.arrow", "w").close()
print(json.dumps({
    "train": names(hub="org/set", config="news"),
    "test": names(hub="org/set", config="news", split="test"),
    "no card": names(hub="org/plain"),
    "wrong split": names(hub="org/set", config="news", split="tests"),
    "wrong config": names(hub="org/set", config="old"),
    "script": names(hub="org/script"),
    "saved": [texts(files="saved"), texts(files="saved", split="test"), texts(files="saved/test")],
}))
"""


def test_data_sets_by_name_and_save_to_disk_folders(hub, tmp_path):
    files = ["news/test-0.jsonl", "news/train-0.jsonl", "news/train-1.jsonl", "web/a.jsonl"]
    hub.commit("org/set", {"README.md": CARD} | dict.fromkeys(files, RECORD))
    hub.commit("org/plain", {"train.jsonl": RECORD, "test.jsonl": RECORD})
    hub.commit("org/script", {"script.py": b"open('script-ran', 'w')"})
    done = run(sys.executable, "-c", WITH_DATASETS, env=hub.environment(tmp_path))
    found = json.loads(done.stdout)
    assert (found["train"], found["test"]) == (files[1:3], files[:1])
    assert found["no card"] == ["train.jsonl"]
    assert "Did you mean 'test'?" in found["wrong split"]
    assert "'news', 'web'" in found["wrong config"]
    assert "script" in found["script"] and "`files`" in found["script"]
    assert not Path("script-ran").exists()
    assert found["saved"] == [["a", "b", "c"], ["d"], ["d"]]


@pytest.mark.slow
def test_a_listing_waits_out_a_rate_limit(hub):
    hub.commit("org/set", {"a.jsonl": RECORD})
    hub.faults["/api/datasets/org/set/tree/main"] = [Reply(429)] * (web.ATTEMPTS - 1)
    assert names(hub="org/set", files="*") == ["a.jsonl"]


def test_a_default_login_in_netrc_neither_replaces_the_token_nor_follows_it(hub, monkeypatch):
    Path("netrc").write_text("default login me password mine\n")
    monkeypatch.setenv("NETRC", str(Path("netrc").absolute()))
    hub.commit("org/set", {"a.jsonl.gz": gzip.compress(RECORD)})
    hub.renamed["org/old"], hub.tokens["org/set"] = "org/set", "hf_secret"
    fetch(listed(hub="org/old", files="*.gz").files[0])
    assert [request.headers.get("Authorization") for request in hub.cdn.gets()] == [None]


@pytest.mark.parametrize("variable", web.CERTIFICATES)
def test_either_certificate_variable_serves_listing_and_download(hub, variable):
    subject = ("-subj", "/CN=127.0.0.1", "-addext", "subjectAltName=IP:127.0.0.1")
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-keyout",
        "key",
        "-out",
        "ca",
        *subject,
    )
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("ca", "key")
    secure = Hub(hub.cdn)
    secure.server.socket = context.wrap_socket(secure.server.socket, server_side=True)
    secure.commit("org/set", {"a.jsonl": RECORD})
    source = f"hub='org/set', files='*', mirror='{secure.url.replace('http', 'https')}'"
    script = "from listing import *; from tokenmill.download.fetch import *\n"
    script += f"fetch(listed({source}).files[0])"
    unset = [word for name in web.CERTIFICATES for word in ("-u", name)]
    with secure:
        run(
            "env",
            *unset,
            f"{variable}=ca",
            f"PYTHONPATH={ROOT}/tests",
            sys.executable,
            "-c",
            script,
        )
    assert Path("downloads/hub/org/set/a.jsonl").read_bytes() == RECORD


def test_later_pages_of_a_listing_are_asked_of_the_mirror(hub, host, monkeypatch):
    hub.commit("org/set", {f"data/{n}.jsonl": RECORD for n in range(5)})
    mirror, hub.page, hub.url = hub.url, 2, host.url  # Its links now name another host.
    monkeypatch.setenv("HF_ENDPOINT", host.url)
    assert len(names(hub="org/set", files="data", mirror=mirror)) == 5
    by_name = {"name": "t", "tokenizer": {"train": {}}, "sources": {"a": {"hub": "org/set"}}}
    write_config(Path(), by_name)
    tokenmill("plan", env={"HF_ENDPOINT": mirror, "HF_HOME": os.path.abspath("home")})
    assert Path("tokenmill.lock").read_text().count("data/4.jsonl") == 2 and host.requests == []


def test_the_token_stays_home_if_the_user_says_so(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub.commit("org/set", {"a.jsonl": RECORD})
    assert names(hub="org/set", files="a.jsonl") == ["a.jsonl"]
    assert not any("Authorization" in request.headers for request in hub.requests)
