"""How files become shards, and what real Snakemake redoes when one of them changes."""

import gzip
import json
import re
import shutil
import threading
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hosts import GIB, Host
from support import (
    ROOT,
    make_texts,
    prepare,
    read_shard,
    snakemake,
    source_documents,
    tokenmill,
    write_config,
    write_jsonl,
)
from tokenmill.base.errors import TokenmillError
from tokenmill.config.load import parse_config
from tokenmill.plan import build
from tokenmill.plan.shards import cut_shards
from tokenmill.sources.model import InputFile

SIZE = 2_000_000_000


def shards_of(sizes):
    files = [InputFile(name, name, sizes[name], "1") for name in sorted(sizes)]
    return cut_shards("s", files, SIZE, Path("absent"))


def redone(before, after):
    return [name for name, shard in after.items() if before.get(name) != shard]


def jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def config_of(model, source, **rest):
    return {"name": "t", "tokenizer": {"source": str(model)}, "sources": {"s": source}, **rest}


def shard_times(folder):
    paths = sorted(folder.glob("results/_shards/s/*/[!.]*.npy"))
    return {path: path.stat().st_mtime_ns for path in paths}


def jobs(done, rule):
    return len(re.findall(rf"^(?:local)?rule {rule}:", done.output, re.MULTILINE))


def test_large_plain_files_split_and_compressed_ones_do_not():
    assert len(shards_of({"wiki.jsonl": 111 * GIB})) == 60
    assert len(shards_of({"a.PARQUET": 2 * SIZE})) == 2
    assert len(shards_of({"a.jsonl.zst": 3 * SIZE, "b.csv": 3 * SIZE})) == 2


@pytest.mark.parametrize(("size", "most"), [(1000, 150), (15_000_000, 500)])
def test_sixty_thousand_tiny_files_make_a_few_hundred_shards(size, most):
    sizes = {f"chunk{n % 10}/example_train_{n}.jsonl.zst": size for n in range(60_000)}
    shards = shards_of(sizes)
    assert 50 < len(shards) < most
    assert [file.name for shard in shards.values() for file in shard.files] == sorted(sizes)


def test_a_new_file_touches_only_the_group_that_it_falls_in():
    sizes = {f"{n:04d}.jsonl": SIZE // 200 for n in range(1000)}
    before = shards_of(sizes)
    counts = [len(redone(before, shards_of(sizes | {f"{n:04d}a.jsonl": 9}))) for n in range(200)]
    assert set(counts) <= {1, 2} and counts.count(1) >= 197  # one in 512 ends a group
    for shard in before.values():  # a large file between two groups touches neither
        large = {shard.files[-1].name + "-large.jsonl": SIZE}
        assert len(redone(before, shards_of(sizes | large))) == 1


@given(st.lists(st.sampled_from([0, 10, SIZE // 40, SIZE, 3 * SIZE + 1]), min_size=60, max_size=99))
def test_shards_cover_every_byte_once_and_in_order(chosen):
    sizes = {f"{number:03d}/same.jsonl": size for number, size in enumerate(chosen)}
    covered = {}
    for shard in shards_of(sizes).values():
        for piece in shard.pieces:
            assert covered.get(piece.path, 0) == piece.start
            covered[piece.path] = piece.stop or sizes[piece.path]
    assert list(covered.items()) == list(sizes.items())


@settings(max_examples=4)
@given(st.sampled_from([3500, 4001, 50_000, SIZE]))
def test_documents_are_the_same_whatever_the_shard_size(tmp_path_factory, model, encode, size):
    folder, texts = tmp_path_factory.mktemp("run"), make_texts(130, words=(3, 6))
    for number, text in enumerate(texts[:66]):
        write_jsonl(folder / f"data/{number:02d}.jsonl", [text])
    write_jsonl(folder / "data/large.jsonl", texts[66:])
    summary = prepare(folder, config_of(model, {"files": "data"}, shards={"size": size}))
    assert source_documents(folder, summary, "s") == list(map(encode, texts))


def test_bad_records_are_limited_for_the_whole_source_and_listed(tmp_path, model):
    lines = jsonl(make_texts(40)).splitlines(keepends=True)
    lines[4] = lines[34] = b"{broken\n"
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines))

    def prepared(limit):
        source = {"files": "a.jsonl", "max_bad_records": limit}
        return prepare(tmp_path, config_of(model, source, shards={"size": 5000}))["sources"]["s"]

    with pytest.raises(TokenmillError, match=r"a\.jsonl, line 5: invalid JSON.*max_bad_records"):
        prepared(0)
    with pytest.raises(TokenmillError, match=r"2 bad records.*a\.jsonl, line 5"):
        prepared(1)
    found = prepared(2)
    assert (found["records"], found["documents"], found["dropped"]) == (40, 38, {"bad_record": 2})
    listing = (tmp_path / "results/t/bad_records.tsv").read_text()
    assert re.findall(r"a\.jsonl\t(\d+)", listing) == ["5", "35"]


@pytest.mark.parametrize(
    "data", [gzip.compress(jsonl(make_texts(9)))[:-9], b"<html>", b'{"body": "a"}\n' * 2]
)
def test_a_broken_file_leaves_no_output_whatever_the_limit(tmp_path, model, data):
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(TokenmillError, match=r"a\.jsonl"):
        prepare(tmp_path, config_of(model, {"files": "a.jsonl", "max_bad_records": 99}))
    assert [path for path in tmp_path.glob("results/_shards/**/*") if path.is_file()] == []


def test_a_file_mended_on_a_host_without_validators_is_fetched_again(tmp_path, model, encode):
    with Host() as host:
        host.etags = False
        config = config_of(model, {"files": host.put("/a.jsonl", b'{"text": ?a"}\n')})
        with pytest.raises(TokenmillError, match="line 1"):
            prepare(tmp_path, config)
        host.put("/a.jsonl", jsonl(["a"]))
        assert source_documents(tmp_path, prepare(tmp_path, config), "s") == [encode("a")]


@pytest.mark.parametrize("download", [{}, {"run_on": "compute"}])
def test_downloads_run_on_the_login_node_unless_moved(tmp_path, model, download):
    write_jsonl(tmp_path / "a.jsonl", ["a"])
    write_config(tmp_path, config_of(model, {"files": "a.jsonl"}, download=download))
    # Off a cluster Snakemake calls every rule local, so an including Snakefile asks.
    (tmp_path / "Snakefile").write_text(
        f"include: {str(ROOT / 'workflow/Snakefile')!r}\n"
        "print('local:', 'download_files' in workflow._localrules)\n"
    )
    done = snakemake(tmp_path, "--list-rules", "-s", tmp_path / "Snakefile")
    assert f"local: {not download}" in done.output


@pytest.mark.slow
def test_adding_one_file_tokenizes_one_shard(tmp_path, model):
    for number, text in enumerate(make_texts(70)):
        write_jsonl(tmp_path / f"data/{number:02d}.jsonl", [text])
    write_jsonl(tmp_path / "data/50-large.jsonl", make_texts(200, seed=1))
    write_config(tmp_path, config_of(model, {"files": "data"}, shards={"size": "1MB"}))
    snakemake(tmp_path, "tokenize")
    before = shard_times(tmp_path)
    write_jsonl(tmp_path / "data/20-new.jsonl", ["A new document."])
    assert jobs(snakemake(tmp_path, "tokenize"), "tokenize_shard") == 1
    after = shard_times(tmp_path)
    assert len(before) >= 3 and len(after.items() - before.items()) == 1
    tokenmill("gc", cwd=tmp_path)  # the group as it was
    assert sum(len(read_shard(path)) for path in shard_times(tmp_path)) == 271


@pytest.mark.slow
def test_raw_files_can_go_and_a_byte_range_is_rebuilt_alone(tmp_path, model, encode):
    texts = make_texts(30)
    with Host() as host:
        url = host.put("/wiki.jsonl", data := jsonl(texts))
        write_config(tmp_path, config_of(model, {"files": url}, shards={"size": len(data) - 999}))
        snakemake(tmp_path, "tokenize")
        first, second = before = shard_times(tmp_path)
        shutil.rmtree(tmp_path / "downloads")
        host.requests.clear()
        assert "Nothing to be done" in snakemake(tmp_path, "tokenize").output
        assert host.requests == []

        for path in second.parent.glob(f"*{second.stem}*"):
            path.unlink()
        done = snakemake(tmp_path, "tokenize")
    assert (jobs(done, "download_files"), jobs(done, "tokenize_shard")) == (1, 1)
    assert shard_times(tmp_path)[first] == before[first]
    assert read_shard(first) + read_shard(second) == list(map(encode, texts))


@pytest.mark.slow
def test_downloads_are_capped_and_a_mended_file_redoes_only_its_shard(tmp_path, model, encode):
    texts, busy, overlaps = make_texts(2), threading.Lock(), []

    class Slow(Host):
        def answer(self, request):
            if request.method == "GET":
                overlaps.append(busy.locked())
                with busy:
                    time.sleep(1)
            return super().answer(request)

    with Slow() as host:
        good, mended = (gzip.compress(jsonl([text])) for text in texts)
        urls = [host.put("/a.json.gz", good), host.put("/b.json.gz", mended[:-20])]
        write_config(tmp_path, config_of(model, {"files": urls}, download={"parallel": 1}))
        done = snakemake(tmp_path, "tokenize", status=1)
        assert "b.json.gz: the gzip data is truncated" in done.output
        assert overlaps == [False, False]
        before = shard_times(tmp_path)
        assert "truncated" in tokenmill("status", cwd=tmp_path, status=None).output
        host.put("/b.json.gz", mended)
        host.requests.clear()
        done = snakemake(tmp_path, "tokenize")
    assert (jobs(done, "download_files"), jobs(done, "tokenize_shard")) == (1, 1)
    assert {request.path for request in host.requests} == {"/b.json.gz"}
    assert len(before) == 1 and before.items() < shard_times(tmp_path).items()
    assert [read_shard(path) for path in shard_times(tmp_path)] == [[encode(t)] for t in texts]


def test_runs_that_cut_files_differently_share_no_shard(tmp_path, model):
    write_jsonl(tmp_path / "data/large.jsonl", make_texts(300))
    for number in range(70):
        write_jsonl(tmp_path / f"data/{number}.jsonl", [f"tiny {number}"])
    config = {"tokenizer": {"source": model}, "sources": {"a": {"files": "data"}}}
    first = prepare(tmp_path, config | {"shards": {"size": 30_000}})
    documents = source_documents(tmp_path, first, "a")
    config["sources"]["a"]["skip"] = ["9.jsonl"]
    prepare(tmp_path, config | {"name": "u", "shards": {"size": 20_000}})
    assert source_documents(tmp_path, first, "a") == documents


def test_a_range_of_only_bad_records_is_within_the_sources_limit(tmp_path, model):
    path = write_jsonl(tmp_path / "a.jsonl", make_texts(20))
    size = path.stat().st_size
    path.write_text(path.read_text() + "bad\n" * 3)
    sources = {"a": {"files": "a.jsonl", "max_bad_records": 3}}
    config = {"tokenizer": {"source": model}, "sources": sources, "shards": {"size": size}}
    assert prepare(tmp_path, config)["sources"]["a"]["dropped"] == {"bad_record": 3}


def test_asking_for_the_reference_tokenizes_again(tmp_path, model):
    write_jsonl(tmp_path / "a.jsonl", make_texts(20))
    for engine, used in ("auto", "gigatoken"), ("reference", "sentencepiece"):
        tokenizer = {"source": model, "engine": engine}
        summary = prepare(
            tmp_path, {"tokenizer": tokenizer, "sources": {"a": {"files": "a.jsonl"}}}
        )
        assert summary["sources"]["a"]["engines"][0].startswith(used)


def test_spelling_out_a_default_keeps_every_shard(tmp_path, model):
    source = {"files": write_jsonl(tmp_path / "a.jsonl", ["text"])}
    defaults = {"text_field": "text", "document": "file", "encoding": "UTF8", "where": {}}
    defaults["max_record_size"] = "256MiB"
    plain, spelled = (prepare(tmp_path, config_of(model, source | more)) for more in ({}, defaults))
    assert plain["sources"]["s"]["shards"] == spelled["sources"]["s"]["shards"]


@pytest.mark.parametrize("unit", ["document", "sentence"])
def test_another_sentence_splitter_changes_only_the_keys_of_shards_that_use_it(
    tmp_path, model, monkeypatch, unit
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "a.jsonl", ["One. Two."])
    tokenizer, sources = {"source": str(model), "unit": unit}, {"a": {"files": "a.jsonl"}}
    config = parse_config({"name": "t", "tokenizer": tokenizer, "sources": sources})
    assert build.version("sentencex") == build.FIRST_SPLITTER
    before = list(build.build_plan(config).plan.shards)
    monkeypatch.setattr(build, "version", lambda package: "2.0")
    assert (list(build.build_plan(config).plan.shards) == before) == (unit == "document")
