"""Input past a limit is refused by a message, within a cap on memory."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from indexing import NULL, SMALL, write_prefix
from staging import make_bundle
from support import BIN, make_texts, run, write_config, write_jsonl
from tokenmill.tokenize import encode


def capped(folder, *words, status=None):
    """What the command says under a cap of 3 GB. It must not succeed, unless `status` says so."""
    done = run("prlimit", "--as=3000000000", BIN / "tokenmill", *words, cwd=folder, status=status)
    assert "Traceback" not in done.stderr and (status == 0 or done.returncode in (1, 2)), (
        done.output
    )
    return done.output


def configure(folder, model, **more):
    write_jsonl(folder / "a.jsonl", make_texts(100))
    write_config(
        folder,
        {"name": "t", "tokenizer": {"source": model}, "sources": {"s": {"files": "a.jsonl"}}}
        | more,
    )


@pytest.mark.parametrize("character", "a ")
def test_a_huge_run(tmp_path, model, character):
    (tmp_path / "a.txt").write_text(f"x{character * 64_000_000}x")
    said = capped(tmp_path, "tokenize", "a.txt", "a.npy", "--tokenizer", model)
    assert "a.txt, line 1: over 4,194,304 characters in a row" in said


@given(st.text("ab \n", max_size=30))
def test_a_run_is_measured_exactly(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encode, "LONGEST_RUN", 4)
        assert encode.has_long_run(text) == any(len(run) > 4 for run in encode.RUN.findall(text))


@pytest.mark.parametrize("form", ["parquet", "typed parquet", "arrow"])
@pytest.mark.parametrize("rows", [3, 1024, 100_000])
@pytest.mark.slow
def test_one_large_value_that_many_rows_share(tmp_path, model, form, rows):
    column = pa.DictionaryArray.from_arrays(np.zeros(rows, "i4"), ["some words " * 190_000])
    if form == "arrow":
        feather.write_feather(pa.table({"text": column}), tmp_path / "a")
    else:
        pq.write_table(
            pa.table({"text": column}),
            tmp_path / "a",
            store_schema=form != "parquet",
            write_statistics=False,
        )
    words = ("tokenize", "a", "a.npy", "--tokenizer", model)
    if rows == 3:
        assert "3 documents" in capped(tmp_path, *words, status=0)
    else:
        assert "over 50 times what is stored" in capped(tmp_path, *words)


def test_an_index_that_claims_more_tokens_than_there_are(tmp_path):
    write_prefix(tmp_path / "a", np.full(200, 50))
    with (tmp_path / "a.idx").open("r+b") as file:
        file.seek(34 + 4 * 7)
        file.write((2**31 - 1).to_bytes(4, "little"))
    flags = [*f"{SMALL} {NULL}".split(), "--data-path", "a", "--split", "90,5,5"]
    for command in "index", "doctor":
        assert "but its .idx describes" in capped(
            tmp_path, command, "--trainer", "megatron-core", "--", *flags
        )


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"shards": {"size": 2}}, "the limit is 1,000. Write it with a unit"),
        ({"publish": {"scratch": "s", "nodes": "n[1-1000000000]"}}, "over 100,000 nodes"),
        ({"publish": {"scratch": "s", "nodes": "a,r[1-999]c[1-999]n[1-999]"}}, "over 100,000"),
    ],
)
def test_settings_that_would_plan_for_ever(tmp_path, model, settings, said):
    configure(tmp_path, model, **settings)
    assert said in capped(tmp_path, "plan")


def bomb(form):
    levels = (f"k{n}: &k{n} " + form.format(", ".join([f"*k{n - 1}"] * 9)) for n in range(1, 12))
    return "{k0: &k0 {a: b}, " + ", ".join(levels) + "}"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (bomb("[{}]"), "aliases expand to over"),
        (bomb("{{<<: [{}]}}"), "aliases expand to over"),
        ("&a {b: *a}", "aliases expand to over"),
        ("[" * 5000 + "]" * 5000, "nested more than 32 deep"),
        ("[&k0 [], " + ", ".join(f"&k{n + 1} [*k{n}]" for n in range(2000)) + "]", "32 deep"),
    ],
    ids=["lists", "merges", "a loop", "brackets", "a chain"],
)
def test_yaml_that_grows_without_bound(tmp_path, text, said):
    (tmp_path / "a.yaml").write_text(f"sample: {text}")
    assert said in capped(tmp_path, "run", "--configfile", "a.yaml")
    assert said in capped(tmp_path, "plan", "--config", f"sample={text}")


@pytest.mark.parametrize(
    "text", ["name:\u00a0t\nsample: {}", "a: 1\n\u00a0\u00a0b: 2", "name: t\u00a0"]
)
def test_a_no_break_space_is_named(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    line = 1 + text[: text.index("\u00a0")].count("\n")
    assert f"line {line}: there is a no-break space" in capped(
        tmp_path, "plan", "--configfile", "a.yaml"
    )


def test_a_manifest_that_is_nested_too_deeply_or_names_a_missing_prefix(tmp_path, model):
    shutil.copytree(make_bundle(tmp_path, model), tmp_path / "b")
    text = (path := tmp_path / "b/manifest.json").read_text()
    altered = json.loads(text)
    altered["trainers"]["gpt"]["data_flags"]["--train-data-path"][-1] += "x"
    deep = '{"more": ' + "[" * 200_000 + "]" * 200_000 + "," + text[1:]
    for content, said in (json.dumps(altered), "not among its files"), (deep, "is damaged"):
        path.write_text(content)
        assert said in capped(tmp_path, "stage", "b", "--scratch", "scratch")


def test_control_characters_in_a_name_reach_the_terminal_escaped(tmp_path, model):
    configure(tmp_path, model, sources={"s": {"files": "data"}})
    write_jsonl(tmp_path / "data/a\x1b[2J\r.jsonl", ["One.", 2])
    (tmp_path / "data/b\x1b]0;\a.png").touch()
    for command, status in ("plan", 0), ("run", 1), ("status", 0):
        said = capped(tmp_path, command, status=status)
        assert "\\x1b" in said and not {"\x1b", "\a"} & set(said)
