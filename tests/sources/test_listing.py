"""From a source's settings to its files: presets, the hub, URLs, S3 and the lock file."""

import gzip
import json
import os
import ssl
import sys
from collections import Counter
from pathlib import Path

import pytest

from hosts import S3, V1, V2, Host, Hub, Reply, mirror_redpajama, redpajama_sizes, sha256
from listing import listed, names
from support import ROOT, make_texts, prepare, run, source_documents
from tokenmill import web
from tokenmill.config.model import Source
from tokenmill.download.fetch import fetch
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.sources.fetched import suspect_path
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.resolve import resolve

RECORD = b'{"text": "a"}\n'


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """Always in place, so that no test can reach the real one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(web, "sleep", lambda _: None)
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    with Host() as cdn, Hub(cdn) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        yield hub


@pytest.fixture
def host():
    with Host() as host:
        yield host


def test_c4_is_listed_page_by_page_once_and_pinned(hub):
    files = {f"en/c4-train.{n:05d}-of-01024.json.gz": b"%d" % n for n in range(1024)}
    commit = hub.commit("allenai/c4", files | {"en/c4-validation.00000-of-00008.json.gz": b"v"})
    found = listed(preset="c4/en")
    assert (found.revision, len(hub.gets("/en"))) == (commit, 2)
    assert [(f.name, f.size, f.checksum) for f in found.files] == [
        (name, len(data), f"sha256:{sha256(data)}") for name, data in files.items()
    ]
    assert all(f"/resolve/{commit}/" in file.url for file in found.files)
    hub.commit("allenai/c4", {})
    hub.requests.clear()
    assert (listed(preset="c4/en"), hub.requests) == (found, [])
    assert commit in Path("tokenmill.lock").read_text()


C4_FILES = {
    ("en", "validation"): "en/c4-validation.00000-of-00008.json.gz",
    ("en.noblocklist", "train"): "en.noblocklist/c4-train.00000-of-01024.json.gz",
    ("en.noclean", "train"): "en.noclean/c4-train.00000-of-07168.json.gz",
    ("realnewslike", "train"): "realnewslike/c4-train.00000-of-00512.json.gz",
    ("multilingual/en-multi", "train"): "multilingual/c4-en.tfrecord-00000-of-11264.json.gz",
    ("multilingual/zh", "train"): "multilingual/c4-zh.tfrecord-00000-of-01024.json.gz",
    ("multilingual/zh-Latn", "train"): "multilingual/c4-zh-Latn.tfrecord-00000-of-00008.json.gz",
    ("multilingual/zh", "validation"): "multilingual/c4-zh-validation.tfrecord-00000-of-2.json.gz",
}


def test_each_c4_config_and_split_takes_only_its_own_files(hub):
    hub.commit("allenai/c4", dict.fromkeys(C4_FILES.values(), b"x"))
    for (config, split), name in C4_FILES.items():
        assert names(preset=f"c4/{config}", split=split) == [name]


def test_common_crawl_files_that_share_a_name_stay_apart(host):
    mirror_redpajama(host, {n: size for n, size in redpajama_sizes().items() if "e_000" in n})
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert len({file.path for file in found.files}) == 50
    assert len({os.path.basename(file.path) for file in found.files}) == 10
    assert all(file.checksum == f"sha256:{sha256(file.name.encode())}" for file in found.files)
    host.requests.clear()
    moved = listed(preset="redpajama/common_crawl", mirror=f"{host.url}/elsewhere")
    assert [(f.path, f.stamp) for f in moved.files] == [(f.path, f.stamp) for f in found.files]
    assert moved.files[0].url == f"{host.url}/elsewhere/{found.files[0].name}"
    assert host.requests == []


def test_max_files_is_stable_spread_and_asks_only_about_its_own(host):
    mirror_redpajama(host, redpajama_sizes())
    source = {"preset": "redpajama/common_crawl", "mirror": host.url}
    many = names(**source, max_files=40)
    assert sum(request.method == "HEAD" for request in host.requests) == len(many) == 40
    assert len(Counter(name.split("/")[1] for name in many)) == 5
    Path("tokenmill.lock").unlink()
    mirror_redpajama(host, dict(reversed(redpajama_sizes().items())))
    assert set(names(**source, max_files=8)) < set(many)


def test_each_redpajama_domain_has_a_preset(host):
    sizes = redpajama_sizes()
    mirror_redpajama(host, sizes)
    counts = Counter(name.partition("/")[0] for name in sizes)
    assert (len(counts), counts.total()) == (6, 2083)
    for domain, count in counts.items():
        found = listed(preset=f"redpajama/{domain}", mirror=host.url, max_files=1)
        assert (found.available, found.files[0].size) == (count, sizes[found.files[0].name])


@pytest.mark.parametrize("spell", ["./{}".format, "/data/{}".format, lambda n: n.split("/", 1)[1]])
def test_checksums_are_found_however_their_paths_are_spelled(host, spell):
    files = {"common_crawl/2019/a.jsonl": b"1", "common_crawl/2020/a.jsonl": b"2"}
    mirror_redpajama(host, files, spell)
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert [f.checksum for f in found.files] == [f"sha256:{sha256(d)}" for d in files.values()]


def test_a_checksum_that_fits_two_files_is_given_to_neither(host):
    mirror_redpajama(host, {"common_crawl/2019/a.jsonl": b"1", "common_crawl/2020/a.jsonl": b"2"})
    host.put(f"{V1}/sha256/common_crawl_SHA256SUMS.txt", f"{sha256(b'1')}  a.jsonl".encode())
    found = listed(preset="redpajama/common_crawl", mirror=host.url)
    assert [file.checksum for file in found.files] == [None, None]
    assert "2 files have no published checksum" in found.notices[0]


def test_redpajama_v2_reads_raw_content_and_the_summary_shows_skips(host, tmp_path, model, encode):
    keys, texts = [f"2023-06/{n:04d}/en_head" for n in range(3)], make_texts(2)
    host.put(f"{V2}/listings/en-2023-06-head_middle.txt", "\n".join(keys).encode())
    for key, text in zip(keys[1:], texts, strict=True):
        record = json.dumps({"raw_content": text}).encode()
        host.put(f"{V2}/documents/{key}.json.gz", gzip.compress(record))
    source = {"preset": "redpajama-v2/en/2023-06", "mirror": host.url}
    with pytest.raises(TokenmillError, match=r"404 for .*0000/en_head\.json\.gz.*`skip`"):
        listed(**source)
    source["skip"] = ["0000/en_head.json.gz"]
    summary = prepare(tmp_path, {"tokenizer": {"source": model}, "sources": {"v2": source}})
    assert source_documents(tmp_path, summary, "v2") == list(map(encode, texts))
    assert summary["sources"]["v2"]["skipped_files"] == [f"documents/{keys[0]}.json.gz"]


@pytest.mark.parametrize("listing", [b"", b"<html>Sign in</html>"])
def test_a_page_in_place_of_a_listing_is_not_pinned(host, listing):
    host.put(f"{V2}/listings/en-2023-06-head_middle.txt", listing)
    with pytest.raises(UsageError, match="Check the mirror"):
        listed(preset="redpajama-v2/en/2023-06", mirror=host.url)
    assert not Path("tokenmill.lock").exists()


def test_wrong_presets_say_what_to_do(host):
    with pytest.raises(UsageError, match=r"withdrawn.*Remove this source"):
        listed(preset="redpajama/book", mirror=host.url)
    with pytest.raises(UsageError, match="Did you mean 'redpajama/arxiv'"):
        listed(preset="redpajama/arxive", mirror=host.url)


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
from tokenmill.errors import UsageError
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


def test_url_lists_local_or_remote(host):
    urls = [host.put(f"/set/{folder}/part 0.jsonl", RECORD) for folder in "ab"]
    text = "\r\n".join(["# my files", *urls, "", urls[0]])
    Path("urls.txt").write_text(text, encoding="utf-16")
    host.heads = False
    for place in "urls.txt", host.put("/urls.txt", text.encode("utf-8-sig")):
        found = listed(url_list=place).files
        assert [(f.name, f.url, f.size) for f in found] == [
            (f"{folder}/part 0.jsonl", url, len(RECORD))
            for folder, url in zip("ab", urls, strict=True)
        ]
    with pytest.raises(UsageError, match="not an http"):
        listed(url_list=host.put("/page", b"<html>"))


def test_a_query_tells_files_apart_but_a_signature_does_not(host):
    url = host.put("/get", RECORD)

    def paths(*queries):
        return {file.path for file in listed(files=[f"{url}?{query}" for query in queries]).files}

    assert len(paths("key=a", "key=b", "id=1&token=x", "id=2&token=x", "design=1", "design=2")) == 6
    assert paths("X-Amz-Date=1&X-Amz-Signature=a") == paths("X-Amz-Date=2&X-Amz-Signature=b")
    assert paths("se=1&sig=a") == paths("se=2&sig=b")
    assert "Signature" not in Path("tokenmill.lock").read_text()
    with pytest.raises(UsageError, match="two different URLs"):
        paths("token=a", "token=b")


@pytest.mark.slow
def test_a_listing_waits_out_a_rate_limit(hub):
    hub.commit("org/set", {"a.jsonl": RECORD})
    hub.faults["/api/datasets/org/set/tree/main"] = [Reply(429)] * (web.ATTEMPTS - 1)
    assert names(hub="org/set", files="*") == ["a.jsonl"]


def test_a_listed_name_cannot_leave_the_download_folder(host):
    with pytest.raises(TokenmillError, match="leaves the download folder"):
        listed(url_list=host.put("/urls.txt", f"{host.url}/%2e%2e/../a.jsonl".encode()))


def test_s3_folders_globs_and_files(tmp_path, monkeypatch):
    with S3() as s3:
        for name, value in s3.environment(tmp_path).items():
            monkeypatch.setenv(name, value)
        for name in "a/0.jsonl", "b/0.jsonl", "README.md":
            s3.put(f"/bucket/set/{name}", RECORD)
        found = listed(files="s3://bucket/set")
        assert found.notices == ["passed over, as not data: set/README.md"]
        for url in "s3://bucket/set", "s3://bucket/set/", "s3://bucket/set/**":
            assert names(files=url) == ["a/0.jsonl", "b/0.jsonl"]
        assert names(files="s3://bucket/set/b/0.jsonl") == ["0.jsonl"]
        fetch(found.files[0])
        assert Path("downloads/s3/bucket/set/a/0.jsonl").read_bytes() == RECORD

        s3.put("/bucket/set/a/0.jsonl", RECORD * 2)
        suspect_path(Path(found.files[0].path)).touch()
        fetch(listed(files="s3://bucket/set").files[0])
        assert Path(found.files[0].path).read_bytes() == RECORD * 2
        with pytest.raises(UsageError, match="matches no data file"):
            listed(files="s3://bucket/other/*.jsonl")


def test_a_file_system_with_hosts_keeps_the_host_in_its_urls():
    import fsspec
    from fsspec.implementations.memory import MemoryFileSystem

    class Hosted(MemoryFileSystem):
        """As ftp, sftp and hdfs are: the host is an argument, and no part of a path."""

        protocol, store, pseudo_dirs = "hosted", {}, [""]

        @classmethod
        def _strip_protocol(cls, path):
            return fsspec.utils.infer_storage_options(path)["path"].rstrip("/")

    fsspec.register_implementation("hosted", Hosted, clobber=True)
    Hosted().pipe("/set/a.jsonl", RECORD)
    (file,) = listed(files="hosted://me:secret@store:21/set/*.jsonl").files
    assert file.url == "hosted://me:secret@store:21/set/a.jsonl"
    assert file.path == "downloads/hosted/store_21/set/a.jsonl"
    assert "secret" not in Path("tokenmill.lock").read_text()


def test_skip_takes_a_name_path_pattern_or_url(host):
    urls = [host.put(f"/set/{folder}/0.jsonl", RECORD) for folder in "ab"]
    for spelling in "a/0.jsonl", "a/*", urls[0], listed(files=urls).files[0].path:
        assert listed(files=urls, skip=[spelling]).skipped == ["a/0.jsonl"]
    assert "matches no file" in listed(files=urls, skip=["c"]).notices[0]


def test_a_passing_fault_on_the_checksum_list_pins_nothing_without_checksums(host):
    mirror_redpajama(host, {"c4/a.jsonl": RECORD})
    sums = host.faults[f"{V1}/sha256/c4_SHA256SUMS.txt"]
    for faults in [Reply(522)] * web.ATTEMPTS, [Reply(525)]:
        sums += faults
        with pytest.raises(TokenmillError, match="HTTP 52"):
            listed(preset="redpajama/c4", mirror=host.url)
    sums += [Reply(status) for status in range(520, 525)]
    assert (
        listed(preset="redpajama/c4", mirror=host.url).files[0].checksum
        == f"sha256:{sha256(RECORD)}"
    )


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
