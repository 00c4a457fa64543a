"""Sources given as URLs, lists of URLs, S3 and other file systems."""

import json
import shutil
from pathlib import Path

import pytest

from hosts import S3
from listing import RECORD, listed, names
from support import prepare
from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.download.fetch import fetch
from tokenmill.sources.fetched import suspect_path

pytestmark = pytest.mark.usefixtures("hub")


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
        assert found.notices == ["passed over, as not data: README.md"]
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
    with pytest.raises(UsageError, match="matches no file"):
        listed(files=urls, skip=["c"])


def test_no_secret_of_a_url_is_in_the_lock_or_in_a_file_that_others_can_read(host, tmp_path, model):
    def exposed():
        files = (path for path in tmp_path.rglob("*") if path.is_file())
        return [p for p in files if b"SECRET" in p.read_bytes() and p.stat().st_mode & 0o077]

    signed = host.put("/b.jsonl", RECORD) + "?sig=SECRET"
    sources = {
        "listed": {"url_list": host.put("/urls.txt", signed.encode())},
        "typed": {"files": host.put("/a.jsonl", RECORD).replace("//", "//me:SECRET@")},
    }
    prepare(tmp_path, {"tokenizer": {"source": model}, "sources": sources})
    lock = json.loads((path := tmp_path / "tokenmill.lock").read_text())
    assert exposed() == [] and host.gets("b.jsonl")[0].query == {"sig": "SECRET"}
    shutil.rmtree(tmp_path / "downloads")  # As on another machine.
    assert listed(**sources["listed"]).files[0].url == signed
    next(each for key, each in lock["listings"].items() if "list " in key)["files"][0]["url"] = (
        signed
    )
    path.write_text(json.dumps(lock))  # As e90833e wrote it.
    host.requests.clear()
    assert listed(**sources["listed"]).files[0].url == signed
    assert exposed() == host.requests == []
