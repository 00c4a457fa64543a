"""No name serves two inputs, and a file's name within its source changes only with a notice."""

import json
from pathlib import Path

import pytest

from hosts import Host
from support import make_texts, prepare, split_documents, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import digest
from tokenmill.plan import build
from tokenmill.plan.shards import cut_shards, name_downloads
from tokenmill.sources.model import InputFile

# The first 32 bits of these two paths' digests are equal.
FIRST, SECOND = "data/2015-22/2893/en_head.json.gz", "data/2016-30/2608/en_head.json.gz"


def run(folder, model, source, **more):
    config = {"name": "t", "tokenizer": {"source": model}, "sources": {"s": source}, **more}
    write_config(folder, config)
    return prepare(folder, config)


@pytest.fixture
def twins(tmp_path):
    write_jsonl(tmp_path / FIRST, make_texts(100))
    write_jsonl(tmp_path / SECOND, make_texts(7, 1))
    return tmp_path


def test_two_files_whose_short_names_collide_are_both_read(twins, model):
    assert run(twins, model, {"files": "data"})["sources"]["s"]["documents"] == 107


def test_a_short_name_stays_with_the_file_that_has_it_in_any_run(twins, model):
    def shards(name, files):
        source = run(twins, model, {"files": files}, name=name)["sources"]["s"]
        return source["shards"], source["documents"]

    (short,), _ = shards("one", FIRST)
    (long,), documents = shards("two", SECOND)
    assert len(long) == len(short) + 24 and documents == 7
    assert shards("both", "data") == ([short, long], 107)
    tokenmill("gc", cwd=twins)
    for path in (twins / short).parent.glob(f"*{Path(short).name}*"):
        path.unlink()
    assert shards("two", SECOND) == ([long], 7)


@pytest.mark.slow
def test_every_one_of_200_000_names_gets_a_shard_and_a_download_of_its_own():
    paths = [f"data/{2014 + n // 5000}-22/{n % 5000:04d}/en_head.json.gz" for n in range(200_000)]
    files = [InputFile(path, path, 10**9, "1", f"http://host/{path}") for path in paths]
    shards = cut_shards("s", files, 2 * 10**9, Path("absent"))
    name_downloads(shards.values())
    assert len(shards) == len({shard.download for shard in shards.values()}) == len(files)
    assert 0 < sum(len(name) > len("en_head-12345678") for name in shards) < 30


def test_the_check_notices_a_listed_file_that_is_in_no_shard(twins, model, monkeypatch):
    monkeypatch.setattr(
        build, "cut_shards", lambda name, files, *rest: cut_shards(name, files[1:], *rest)
    )
    with pytest.raises(TokenmillError, match="lists 2 files, but its shards' receipts cover 1"):
        run(twins, model, {"files": "data"})


def test_urls_whose_queries_collide_are_both_fetched(tmp_path, model):
    seen = {}
    first, second = next(
        (seen[short], n)
        for n in range(10**6)
        if seen.setdefault(short := digest(f"id={n}", length=8), n) != n
    )

    class ByQuery(Host):
        def answer(self, request):
            self.put("/get.jsonl", json.dumps({"text": f"for {len(fetched)}"}).encode())
            fetched.extend([request] * (request.method == "GET"))
            return super().answer(request)

    with ByQuery() as host:
        fetched, host.etags = [], False
        for name, number in ("one", first), ("two", second):
            run(tmp_path, model, {"files": f"{host.url}/get.jsonl?id={number}"}, name=name)
    assert len(fetched) == len(list(tmp_path.glob("downloads/**/get.jsonl"))) == 2


def test_a_second_folder_renames_files_with_a_notice_and_root_keeps_their_documents(
    tmp_path, model
):
    for seed, name in enumerate(["2023/a", "2023/b", "2024/a"]):
        write_jsonl(tmp_path / f"web/{name}.jsonl", make_texts(150, seed))
    both = {"files": ["web/2023", "web/2024"]}

    def trained(source):
        summary = run(tmp_path, model, source, sample={"tokens": 8000})
        return set(split_documents(tmp_path, summary)["train"]["s"])

    def notices(source):
        write_config(
            tmp_path, {"name": "t", "tokenizer": {"source": model}, "sources": {"s": source}}
        )
        return tokenmill("plan", cwd=tmp_path).stderr

    before = trained({"files": "web/2023"})
    assert "a.jsonl is now 2023/a.jsonl" in notices(both) and "`root: web/2023`" in notices(both)
    assert notices(both | {"root": "web/2023"}) == ""
    summary = run(tmp_path, model, {"files": "web/2023"})
    old_files = set(split_documents(tmp_path, summary)["train"]["s"])
    assert set() < trained(both | {"root": "web/2023"}) & old_files <= before
    assert not trained(both) & old_files <= before
