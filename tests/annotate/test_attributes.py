"""Fields, computed columns and `keep`, from raw files to the sample."""

import csv
import gzip
import json
import shutil
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from curating import scored, write_records
from hosts import Host
from staging import identities
from support import make_texts, read_summary, snakemake, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.config.curation import Condition
from tokenmill.curate.conditions import judge
from tokenmill.formats.attributes import AttributeWriter, Values, read_values

RECORDS = scored(60)
TEXTS = [record["text"] for record in RECORDS]
GOOD = [n for n in range(60) if n % 5 >= 3]
KEEP = {"score": {"min": 3}}
# Blank texts make no document, so every later row would be off by one if they were counted.
WITH_BLANKS = [r for record in RECORDS for r in (record, {"text": " ", "score": 9, "url": "x"})]


def save_as(folder, name):
    path, lines = folder / name, write_records(folder / "plain", WITH_BLANKS).read_bytes()
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(WITH_BLANKS), path, row_group_size=7)
    elif name.endswith(".csv"):
        with path.open("w", newline="", encoding="utf-8-sig") as file:
            writer = csv.DictWriter(file, ["text", "score", "url"])
            writer.writeheader()
            writer.writerows(WITH_BLANKS)
    elif name.endswith(".zip"):
        with zipfile.ZipFile(path, "w") as archive:
            for number, line in enumerate(lines.splitlines()):
                archive.writestr(f"{number:03d}.jsonl", line)
    elif name.endswith(".json"):
        path.write_text(json.dumps(WITH_BLANKS, indent=1), encoding="utf-16")
    else:
        path.write_bytes(gzip.compress(lines) if name.endswith(".gz") else lines)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "a.json", "a.csv", "a.parquet", "a.zip"])
def test_a_threshold_keeps_the_same_documents_in_every_format(curate, tmp_path, name):
    save_as(tmp_path, name)
    curate(a={"files": name, "keep": KEEP}, more={"shards": {"size": 4000}})
    assert curate.kept(TEXTS) == GOOD
    assert curate.dropped() == {"keep:score": 36}


@pytest.mark.parametrize(
    ("values", "condition", "kept"),
    [
        ([1, 2.5, "3", None, "n/a", float("nan")], {"min": 2, "max": 3}, [1, 2]),
        ([0.699999988079071, 0.69, 0.7], {"min": 0.7}, [0, 2]),
        (["en", "de", "EN", None, ["fr", "en"]], {"in": ["en"]}, [0, 4]),
        (["en", "de", None, ""], {"not_in": "en"}, [1, 2, 3]),
        ([True, False, "true", 1], {"in": [True]}, [0, 2]),
        ([3, 3.0, "3", 4, "03"], {"in": [3]}, [0, 1, 2]),
        ([2**60, 2**60 + 1], {"in": [2**60 + 1]}, [1]),
        (["2023-12-31", "2024-01-01T10:00", "NULL"], {"min": "2024-01-01"}, [1]),
        (["2024-01-01 12:00", "2024-01-02T00:00Z"], {"max": "2024-01-01"}, [0]),
        (["2024-01-01 12:00", "2024-01-01 09:00"], {"min": "2024-01-01T10:00"}, [0]),
        (["CC-MAIN-2023-50", "CC-MAIN-2024-10"], {"min": "CC-MAIN-2024"}, [1]),
        ([999, 1000], {"min": "1k"}, [1]),
        ([" en ", "de"], {"in": "en"}, [0]),
        ([0, -1], {"min": 0}, [0]),
    ],
)
def test_keep_compares_nested_values_of_every_type(curate, tmp_path, values, condition, kept):
    records = [{"text": t, "meta": {"x": v}} for t, v in zip(TEXTS, values, strict=False)]
    write_records(tmp_path / "a.jsonl", records)
    assert curate(a={"files": "a.jsonl", "keep": {"meta.x": condition}}).kept(TEXTS) == kept


JSON_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text().filter(str.strip),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=3,
)


@given(st.lists(st.lists(JSON_VALUES | st.none(), min_size=1, max_size=5), min_size=1, max_size=3))
def test_stored_values_come_back(tmp_path_factory, blocks):
    writer = AttributeWriter(path := tmp_path_factory.mktemp("values") / "a", compress=True)
    for block in blocks:
        writer.append({"a.b": Values.of(block)})
    writer.close()
    (found,), wanted = read_values(path, "a.b"), [value for block in blocks for value in block]
    assert [found[row] for row in range(len(wanted))] == wanted
    assert judge(Condition(among="never"), found).lacking.tolist() == [v is None for v in wanted]


def test_a_document_without_the_field_is_dropped_and_counted(curate, tmp_path, encode):
    write_records(tmp_path / "a/0.jsonl", RECORDS[:50] + [{"text": text} for text in TEXTS[50:]])
    curate(a={"files": "a", "keep": KEEP | {"tokens": {"max": 80}}})
    assert curate.kept(TEXTS) == [n for n in GOOD if n < 50 and len(encode(TEXTS[n])) <= 80]
    first, second = curate.summary["sources"]["a"]["thresholds"]
    assert (first["removed"], first["lacking"]) == (40, 10)
    assert second["removed"] == curate.dropped()["keep:tokens"] > 0
    assert "10 documents have no 'score'" in str(curate.summary["notices"])


@pytest.mark.parametrize("asked", [{"keep": {"quality": {"min": 1}}}, {"fields": "quality"}])
def test_a_field_that_is_nowhere_fails_before_tokenizing(curate, tmp_path, asked):
    write_records(tmp_path / "a.jsonl", [r | {"meta": {"lang": "en"}} for r in RECORDS])
    with pytest.raises(
        TokenmillError, match=r"'quality' .keys seen: .*'score', 'url', 'meta.lang'"
    ):
        curate(a={"files": "a.jsonl", **asked})
    assert not list(tmp_path.rglob("*.npy"))


def test_a_field_that_no_downloaded_record_has_fails_too(curate, tmp_path):
    with Host() as host:
        host.put("/a.jsonl", write_records(tmp_path / "a.jsonl", RECORDS).read_bytes())
        for field in "scoer", "quality":
            with pytest.raises(TokenmillError, match=f"'{field}' .keys seen: .*'score'"):
                curate(a={"files": f"{host.url}/a.jsonl", "keep": {field: {"min": 1}}})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"where": {"score": ">=3"}}, "write `keep: {score: {min: 3}}`"),
        ({"keep": {"url": {"min": 3}}}, "cannot be compared with `min: 3`, such as 'u0'"),
        ({"keep": {"score": {"min": "0,5"}}}, "Write a number as in 0.5"),
        ({"keep": {"url": {"min": "01/06/2024"}}}, "a date as in 2024-06-01"),
        ({"keep": {"url": {"not_in": "hosts.txt"}}}, "would not read hosts.txt as a file"),
        ({"keep": {"url": {"not_in": ["a.jsonl"]}}}, "does not read a.jsonl as a file"),
        ({"keep": {"url": {"not_in": ["U3"]}}}, "some are 'u3'"),
        ({"keep": {"score": {"min": 9}}}, "no document left .* keep:score .60."),
        ({"keep": {"score": 3}}, "keep.score takes settings, such as {min"),
        ({"keep": {"score": {}}}, "needs one of min"),
        ({"keep": {"score": {"min": 4, "max": 3}}}, "min is above max"),
        ({"keep": {"language": {"in": "en"}}}, "add `annotate: .language.`"),
        ({"filters": ["gopher"]}, "no filter 'gopher'"),
        ({"filters": {"gopher_quality": {"min_word": 3}}}, "Did you mean 'min_words'"),
        ({"annotate": ["scores.py"]}, "nor MODULE:FUNCTION"),
        ({"annotate": ["scores.py:f"]}, "nor MODULE:FUNCTION"),
        ({"annotate": ["absent:f"]}, "there is no absent.py"),
    ],
)
def test_mistakes_are_explained(curate, tmp_path, source, message):
    write_records(tmp_path / "a.jsonl", RECORDS)
    with pytest.raises(TokenmillError, match=message):
        curate(a={"files": "a.jsonl", **source})


def test_a_listed_value_that_no_document_has_gets_a_notice(curate, tmp_path):
    write_records(tmp_path / "a.jsonl", RECORDS)
    curate(a={"files": "a.jsonl", "keep": {"url": {"not_in": ["u3", "u4, u8"]}}})
    assert "no 'url' is 'u4, u8'. Its commonest" in curate.summary["notices"][0]


def test_a_changed_score_under_an_unchanged_text_is_read_again(curate, tmp_path):
    write_records(tmp_path / "a.jsonl", RECORDS)
    curate(a={"files": "a.jsonl", "keep": KEEP})
    write_records(tmp_path / "a.jsonl", [r | {"score": 4 - r["score"]} for r in RECORDS])
    assert curate(a={"files": "a.jsonl", "keep": KEEP}).kept(TEXTS) == [
        n for n in range(60) if n % 5 <= 1
    ]


def test_a_damaged_attribute_is_made_again(curate, tmp_path):
    write_records(tmp_path / "a.jsonl", RECORDS)
    curate(a={"files": "a.jsonl", "keep": KEEP})
    (file,) = tmp_path.rglob("*.attribute.parquet")
    file.write_bytes(bytes(file.stat().st_size))
    assert (
        curate(a={"files": "a.jsonl", "keep": {"score": {"min": 4}}}).dropped()["keep:score"] == 48
    )


def test_filters_apply_to_their_source_with_thresholds_as_settings(curate, tmp_path):
    prose = "The mill takes text and turns it to tokens, with care that nothing be lost. "
    texts = [f"{prose}{text}" for text in make_texts(3, words=(80, 90))]
    texts += [prose, prose * 30, "\n".join(texts[0].replace(".", "").split(" the "))]
    write_jsonl(tmp_path / "a.jsonl", texts)
    filters = ["gopher_quality", "gopher_repetition", "fineweb_quality"]
    curate(a={"files": "a.jsonl", "filters": filters}, b={"files": "a.jsonl", "max_epochs": 2})
    assert curate.dropped() == dict.fromkeys(filters, 1)
    assert (curate.kept(texts), curate.dropped("b")) == ([0, 1, 2], {})
    for loosened in {"min_words": 10}, {"min_words": None}:
        assert not curate(a={"files": "a.jsonl", "filters": {"gopher_quality": loosened}}).dropped()


def test_language_is_computed_and_hides_a_field_of_that_name(curate, tmp_path):
    texts = [
        "The river runs past the old mill, where the children like to play in summer.",
        "Der Fluss fließt an der alten Mühle vorbei, wo die Kinder im Sommer gern spielen.",
        "川は古い水車小屋のそばを流れ、夏には子供たちがそこで遊びます。",
    ]
    write_records(tmp_path / "a.jsonl", [{"text": text, "language": "en"} for text in texts])
    keep = {"language": {"in": ["de", "ja"]}, "language_score": {"min": 0.65}}
    assert curate(a={"files": "a.jsonl", "annotate": "language", "keep": keep}).kept(texts) == [
        1,
        2,
    ]


@pytest.mark.slow
def test_a_users_function_is_keyed_by_its_code_or_its_version(tmp_path, model):
    write_records(tmp_path / "a.jsonl", RECORDS)

    def dropped(body, name="mine:f", status=0):
        (tmp_path / "mine.py").write_text(f"import numpy\ndef f(texts):\n    return {body}\n")
        source = {"files": "a.jsonl", "annotate": [name], "keep": {"n": {"min": 10}}}
        write_config(
            tmp_path, {"name": "t", "tokenizer": {"source": model}, "sources": {"a": source}}
        )
        done = snakemake(tmp_path, "sample", status=status)
        return done.output if status else read_summary(tmp_path)["sources"]["a"]["sample_dropped"]

    counting = "{'n': numpy.arange(len(texts))}"
    assert dropped(counting) == {"keep:n": 10}
    assert "did not give 'n' a list of 60 values" in dropped("{'n': [1]}", status=1)
    assert dropped(counting.replace("))", ")) + 5"), "mine:f@1") == {"keep:n": 5}
    assert dropped("1 / 0", "mine:f@1") == {"keep:n": 5}
    assert "mine:f@2 raised ZeroDivisionError" in dropped("1 / 0", "mine:f@2", status=1)


@pytest.mark.slow
@pytest.mark.parametrize("max_jobs", [200, 1])
def test_thresholds_change_with_the_downloads_deleted(tmp_path, model, max_jobs):
    def run(*words, sample=None, **source):
        source = {"files": [f"{host.url}/{n}.jsonl" for n in range(2)], **source}
        config = {"name": "t", "tokenizer": {"source": model}, "sources": {"a": source}}
        write_config(tmp_path, config | {"sample": sample, "shards": {"max_jobs": max_jobs}})
        return snakemake(tmp_path, *words).output

    def shards():
        found = identities(tmp_path / "results/_shards").items()
        return {path: identity for path, identity in found if path.suffix == ".npy"}

    with Host() as host:
        for n in range(2):
            host.put(f"/{n}.jsonl", write_records(tmp_path / "raw", RECORDS[n::2]).read_bytes())
        assert "annotate" not in run("check")
        before = shards()
        shutil.rmtree(tmp_path / "downloads")
        filters = {"gopher_quality": {"min_words": 5}}
        run("annotate", keep=KEEP, filters=filters, sample={"dedup": "near"})
        assert shards() == before and len(before) == 2
    shutil.rmtree(tmp_path / "downloads")
    sample = {"dedup": {"similarity": 0.9}}
    said = run(keep={"score": {"min": 4}}, filters=["fineweb_quality"], sample=sample)
    assert "annotate_shards" not in said and not (tmp_path / "downloads").exists()
    assert read_summary(tmp_path)["sources"]["a"]["sample_dropped"] == {"keep:score": 48}
    page = (tmp_path / "results/t/report.html").read_text()
    assert all(text in page for text in ("min 4", "passed with 4", "failed with 3"))

    run("annotate", keep={"score": {"min": 4}})
    tokenmill("gc", cwd=tmp_path)
    assert [p.name.split(".")[2][:5] for p in tmp_path.rglob("*.attribute.parquet")] == [
        "field"
    ] * 2
