"""`tokenmill preview`."""

import gzip
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from curating import scored, write_records
from hosts import Host
from support import tokenmill, write_config

RECORDS = scored(5)


def preview(folder, model, *words, status=0, **sources):
    write_config(
        folder, {"name": "t", "tokenizer": {"source": model, "bos": True}, "sources": sources}
    )
    return tokenmill("preview", *words, cwd=folder, status=status)


def test_it_shows_text_fields_tokens_and_verdicts(tmp_path, model, encode):
    write_records(tmp_path / "a.jsonl", RECORDS)
    source = {
        "files": "a.jsonl",
        "fields": "url",
        "keep": {"score": {"min": 2}},
        "where": {"score": [1, 2]},
    }
    source["filters"] = {"gopher_quality": {"min_words": 1000}, "fineweb_quality": {}}
    first, second = preview(tmp_path, model, a=source).stdout.split("a.jsonl, line ")[1:]
    ids = encode(RECORDS[1]["text"])
    assert first.startswith("2\n") and RECORDS[1]["text"][:50] in first and "url: 'u1'" in first
    assert f"{len(ids) + 1}: <s>(1) " in first and f"({ids[-2]}) </s>(2)\n" in first
    assert "keep score (min: 2): drops it" in first and "keep score (min: 2): passes" in second
    assert (
        "gopher_quality: drops it (min_words is 1000" in first
        and "fineweb_quality: passes" in first
    )
    assert "3 records were dropped as filtered" in second and not (tmp_path / "results").exists()


def test_it_explains_a_wrong_text_field(tmp_path, model):
    write_records(tmp_path / "a.jsonl", RECORDS)
    done = preview(tmp_path, model, status=1, a={"files": "a.jsonl", "text_field": "body"})
    assert "a.jsonl, line 1: there is no field 'body' (keys seen: 'text'" in done.stderr


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_it_fetches_only_a_little(tmp_path, model, name):
    generator = random.Random(0)
    records = [{"text": generator.randbytes(500).hex(" ", 4), "n": n} for n in range(40_000)]
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), tmp_path / name)
    else:
        lines = write_records(tmp_path / "plain", records).read_bytes()
        (tmp_path / name).write_bytes(gzip.compress(lines, 1))
    with Host() as host:
        host.put(f"/{name}", data := (tmp_path / name).read_bytes())
        shown = preview(tmp_path, model, a={"files": f"{host.url}/{name}", "fields": "n"}).stdout
    ranges = [request.headers["Range"].removeprefix("bytes=").split("-") for request in host.gets()]
    assert sum(int(last) - int(first) for first, last in ranges) < len(data) / 2
    assert records[2]["text"][:100] in shown and "n: 2" in shown
    assert not (tmp_path / "downloads").exists()


def test_it_explains_a_value_that_is_no_number_even_on_an_ascii_terminal(tmp_path, model):
    write_records(tmp_path / "a.jsonl", [{"text": "caf\u00e9", "score": "3,25"}, *RECORDS])
    sources = {"a": {"files": "a.jsonl", "keep": {"score": {"min": 3}}}}
    write_config(tmp_path, {"name": "t", "tokenizer": {"source": model}, "sources": sources})
    shown = tokenmill("preview", cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert "caf\\xe9" in shown and shown.count("drops it (it has no value that can be") == 1


def test_an_empty_folder_is_not_called_a_wrong_path(tmp_path, model):
    (tmp_path / "data").mkdir()
    assert "It is empty" in preview(tmp_path, model, status=2, a={"files": "data"}).stderr
