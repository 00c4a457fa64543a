"""A blocked document goes with its copies, from every split, and its list stays private."""

import json

import pytest

import tokenmill as package
from curating import Curator, edited, write_records
from ordering import Mill, served
from support import make_texts, snakemake, tokenmill, write_config
from tokenmill.base.errors import TokenmillError
from tokenmill.curate.lists import Listed, read_entries
from tokenmill.formats.attributes import Values

TEXTS = make_texts(40, words=(150, 200))


@pytest.fixture
def curate(tmp_path, model, encode):
    return Curator(tmp_path, model, encode)


def matches(tmp_path, field, listed, values):
    (path := tmp_path / "list.txt").write_bytes(listed.encode())
    return (
        Listed(field, read_entries(str(path), field))
        .matches(Values.of(values))
        .astype(bool)
        .tolist()
    )


@pytest.mark.parametrize(
    "entry",
    [
        "bad.org",
        "BAD.org.",
        "www.bad.org",
        "*.bad.org",
        "https://bad.org:8080/a",
        "0.0.0.0 bad.org # why",
    ],
)
def test_a_host_is_blocked_with_its_subdomains_however_it_is_written(tmp_path, entry):
    blocked = [
        "http://bad.org",
        "HTTPS://WWW.Bad.Org:443/x?y",
        "ftp://me:pw@a.b.bad.org./",
        "bad.org/x",
    ]
    blocked.append("http://xn--bcher-kva.de/")
    spared = [
        "http://notbad.org",
        "http://bad.org.uk/",
        "http://ok.org/bad.org",
        "http://bad.org@ok.org",
        None,
    ]
    listed = f"\ufeff# hosts\r\n\r\n  {entry}\r\nBücher.de"
    assert matches(tmp_path, "host", listed, blocked + spared) == [True] * 5 + [False] * 5


def test_other_fields_match_by_value(tmp_path):
    values = [7, "7", 7.0, ["x", "a#b"], " a#b ", "A#B", 70, None]
    assert matches(tmp_path, "id", "7 # seven\na#b\n", values) == [True] * 5 + [False] * 3
    urls = ["https://www.a.org/Page/#top", "http://a.org/page", "http://a.org/Page?x"]
    assert matches(tmp_path, "url", "A.org/Page", urls) == [True, False, False]
    assert matches(tmp_path, "id", "# nothing yet\n", [1, "x"]) == [False, False]


@pytest.mark.parametrize("dedup", [False, True, "near"])
@pytest.mark.parametrize("shards", [{}, {"job_size": 9000, "size": 20_000}])
def test_copies_go_too_even_of_a_page_that_a_filter_drops(curate, tmp_path, encode, dedup, shards):
    near = [edited(text, 1) for text in TEXTS[:20]]
    mirrors = [{"text": text} for text in [*TEXTS[:10], *near, *TEXTS[20:]]]
    pages = [
        {"text": t, "url": f"http://{n}.bad.org", "q": n % 2} for n, t in enumerate(TEXTS[:20])
    ]
    write_records(tmp_path / "a.jsonl", mirrors)
    write_records(
        tmp_path / "b.jsonl",
        [*pages, *({"text": t, "url": "ok.org", "q": 1} for t in make_texts(9, 4))],
    )
    (tmp_path / "hosts.txt").write_text("bad.org\n")
    sample = {"dedup": dedup, "block": {"host": "hosts.txt"}, "holdout": {"valid": 0.3}}
    web = {"files": "b.jsonl", "fields": "url", "keep": {"q": {"min": 1}}}
    splits = curate(sample, {"shards": shards}, a={"files": "a.jsonl"}, b=web).splits
    left = {ids for split in splits.values() for ids in split.get("a", [])}
    assert left == {tuple(encode(text)) for text in TEXTS[20:] + ([] if dedup == "near" else near)}
    assert curate.summary["sources"]["b"]["sample_dropped"] == {"blocked": 20}
    assert curate.summary["blocked"]["documents"] == (50 if dedup == "near" else 30)


def test_a_mirror_stays_blocked_when_the_page_is_deleted_until_it_is_unlisted(curate, tmp_path):
    pages = [{"text": text, "url": f"{name}.org"} for text, name in zip(TEXTS, "xyz", strict=False)]
    mirrors = [{"text": text, "url": "m.org"} for text in (TEXTS[0], edited(TEXTS[1], 1))]

    def blocked(records, hosts):
        write_records(tmp_path / "a.jsonl", records)
        (tmp_path / "hosts.txt").write_text(hosts)
        sample = {"dedup": "near", "block": {"host": "hosts.txt"}}
        return curate(sample, a={"files": "a.jsonl", "fields": "url"}).summary["blocked"][
            "documents"
        ]

    assert blocked(pages + mirrors, "x.org\ny.org") == 4
    assert blocked(pages[2:] + mirrors, "x.org\ny.org") == 2
    assert blocked(pages[2:] + mirrors, "y.org") == 1
    assert blocked(pages[2:] + mirrors, "") == 0


def test_a_list_that_cannot_apply_is_an_error(curate, tmp_path):
    for name in "ab":
        write_records(tmp_path / f"{name}.jsonl", [{"text": name, "url": "a.org"}])
    (tmp_path / "hosts.txt").write_bytes("bad.org".encode("utf-16"))
    sample, stores = {"block": {"host": ["hosts.txt"]}}, {"files": "a.jsonl", "fields": "url"}
    with pytest.raises(TokenmillError, match="no source stores 'url'"):
        curate(sample, a={"files": "a.jsonl"})
    with pytest.raises(TokenmillError, match=r"sources\.b: its records have 'url'"):
        curate(sample, a=stores, b={"files": "b.jsonl"})
    with pytest.raises(TokenmillError, match="entry 1 is not a file"):
        curate({"block": {"host": ["bad.org"]}}, a=stores)
    with pytest.raises(TokenmillError, match=r"hosts\.txt is not text in UTF-8"):
        curate(sample, a=stores)


def test_a_continued_run_reads_nothing_blocked_and_clears_its_holdout(tmp_path):
    mill, sources = Mill(tmp_path), {"a": {"files": "a", "fields": "url"}}
    sample = {"holdout": {"valid": 0.2}, "max_epochs": 4}
    before = mill([(150, {"a": 1})], sources, sample=sample)
    held = [ids.tolist() for ids in package.open(mill.bundle, "valid")]
    blocked = mill.documents["a"][::3]
    (tmp_path / "urls.txt").write_text("".join(f"u{ids[0]}\n" for ids in blocked))
    ids, sample = {id for own in blocked for id in own}, sample | {"block": {"url": "urls.txt"}}
    for kept in 150, 200:  # The second time, the holdout has been cleared already.
        order = {"continue_from": {"bundle": str(mill.bundle), "samples": kept}}
        rows = mill([(500, {"a": 1})], sources, order, sample)
        assert rows[:150] == before and not ids & served(rows[150:]).keys()
        left = [each.tolist() for each in package.open(mill.bundle, "valid")]
        assert left == [each for each in held if each[0] not in ids] != held
        read = sum(own[0] in served(before) for own in blocked)
        assert mill.summary["blocked"]["already_read"] == read > 0
    assert any(f"{read} of which were already read" in text for text in mill.summary["notices"])


@pytest.mark.slow
def test_no_entry_and_no_blocked_text_is_shown(tmp_path, model):
    records = [
        {"text": t, "url": "http://secret.org" if n < 20 else "ok.org", "q": n}
        for n, t in enumerate(TEXTS)
    ]
    write_records(tmp_path / "a.jsonl", records + records[:3])
    (tmp_path / "hosts.txt").write_text("secret.org\n")
    source = {"files": "a.jsonl", "fields": "url", "keep": {"q": {"min": 2}}}
    sample = {"dedup": "near", "block": {"host": "hosts.txt"}}
    write_config(
        tmp_path,
        {"name": "t", "tokenizer": {"source": model}, "sources": {"a": source}, "sample": sample},
    )
    said = snakemake(tmp_path, "prepare").output
    files = [
        *tmp_path.glob("results/t/**/*.json"),
        *tmp_path.glob("logs/**/*.log"),
        tmp_path / "results/t/report.html",
    ]
    for text in said, *(path.read_text() for path in files):
        assert "secret.org" not in text and not any(each[:60] in text for each in TEXTS[:20])
    assert "23 documents match" in tokenmill("find", "--blocked", cwd=tmp_path).stdout
    (tmp_path / "hosts.txt").write_text("secret.org\nok.org.uk\n# more\n")
    assert "find_blocked" in snakemake(tmp_path, "prepare", "-n").output
    assert (
        json.loads((tmp_path / "results/t/summary.json").read_text())["blocked"]["documents"] == 23
    )
