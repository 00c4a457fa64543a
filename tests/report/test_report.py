"""`plan`, `trace` and report.html."""

import gzip
import html
import json
import os
import re
import shlex
import shutil

import pytest

from curating import scored, write_records
from support import make_texts, oracle, prepare, run, tokenmill, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import read_record
from tokenmill.plan.model import Plan
from tokenmill.plan.paths import Paths
from tokenmill.report import page
from tokenmill.report.trace import Tracer
from tokenmill.steps.records import Checked

HOSTILE = "</pre><script>document.title='ran'</script><img src=x onerror=alert(1)> & more"
TEXTS = {"big": make_texts(600, 1), "small": [*make_texts(60, 2), " "]}
ARGS = "--seq-length 32 --global-batch-size 8 --train-iters 250 --eval-iters 2 --eval-interval 100"


def config_for(model, **more):
    return {
        "name": "t",
        "tokenizer": {"source": model},
        "sources": {
            n: {"files": f"{n}.jsonl", "weight": w} for n, w in (("big", 0.999), ("small", 0.001))
        },
        "shards": {"size": 50_000},
        "sample": {"holdout": {"valid": 0.1}, "max_epochs": 3, "dedup": True, "part_size": 80_000},
        "trainers": {"gpt": {"kind": "megatron-core", "args": ARGS}},
    } | more


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("report")
    write_jsonl(folder / "big.jsonl", [*TEXTS["big"], HOSTILE, HOSTILE])
    write_jsonl(folder / "small.jsonl", TEXTS["small"])
    write_config(folder, config_for(model, publish={"scratch": "scratch"}))
    tokenmill("run", cwd=folder)
    return folder


def trace(folder, *words):
    return json.loads(tokenmill("trace", *words, "--json", "-d", folder).stdout)["samples"]


def assert_origins(folder, samples, encode):
    for document in (document for sample in samples for document in sample["documents"]):
        line = (folder / document["file"]).read_text().splitlines()[document["line"] - 1]
        assert (
            encode(json.loads(line)["text"])[document["start"] : document["stop"]]
            == document["tokens"]
        )


def test_trace_leads_from_an_iteration_to_files_and_lines(folder, encode):
    samples = trace(folder, "--iteration", 200)
    assert [sample["sample"] for sample in samples] == list(range(1592, 1600))
    assert {sum(len(d["tokens"]) for d in sample["documents"]) for sample in samples} == {33}
    assert_origins(folder, [*samples, *trace(folder, "--split", "valid", "--sample", 3)], encode)
    first = samples[0]["documents"][0]
    shown = tokenmill("trace", "--iteration", 200, cwd=folder).stdout
    assert f"big.jsonl, line {first['line']}," in shown and first["text"] in shown
    assert "from 1 to 250" in tokenmill("trace", "--iteration", 251, cwd=folder, status=2).stderr


@pytest.mark.parametrize("kind", ["megatron-core-bert", "megatron-bert-2021"])
def test_trace_follows_bert_samples(tmp_path, model, encode, kind):

    for name, texts in TEXTS.items():
        write_jsonl(tmp_path / f"{name}.jsonl", texts)
    config = config_for(
        str(model),
        tokenizer={"source": str(model), "unit": "sentence"},
        sources={name: {"files": f"{name}.jsonl"} for name in TEXTS},
        trainers={"bert": {"kind": kind, "args": ARGS}},
    )
    write_config(tmp_path, config)
    prepare(tmp_path, config)
    samples = [
        *trace(tmp_path, "--iteration", 3),
        *trace(tmp_path, "--split", "valid", "--sample", 0),
    ]
    assert len(samples) == 9
    assert_origins(tmp_path, samples, encode)


@pytest.mark.oracle
def test_megatron_reads_every_sample_of_a_lopsided_blend_as_trace_says(folder):
    flags = tokenmill("stage", "results/t/bundle", "--scratch", "scratch", cwd=folder).stdout
    real = oracle("read_samples", *shlex.split(flags), *ARGS.split())["train"]
    assert len(real) >= 2000

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        tracer = Tracer(read_record(folder / "results/t/plan.json", Plan), None)
        traced = [tracer.excerpts("train", number) for number in range(len(real))]
    assert [[token for part in parts for token in part.tokens] for parts in traced] == real
    assert 1 <= sum(parts[0].source == "small" for parts in traced) <= 3


def test_the_report_holds_the_ledger_and_keeps_corpus_text_as_text(folder):
    text = (folder / "results/t/report.html").read_text()
    summary = json.loads((folder / "results/t/summary.json").read_text())
    assert f"<td>{summary['sources']['big']['tokens']:,}<td>" in text
    assert "small.jsonl, line 61" in text and "big.jsonl, line 602" in text
    assert HOSTILE in html.unescape(text) and "<script" not in text
    assert not re.search(r"""(src|href)=["']?(https?:)?//""", text)
    assert ">ready<" in text and "Chunks of" not in text and '"cut"><span>32<' in text
    levels = dict(re.findall(r"<tr><td>([A-Z][a-z ]+)<td>[\d,]*<td>([\d,]*)", text))
    train = sum(source["tokens"] for source in summary["splits"]["train"].values())
    assert (levels["Without holdouts"], levels["Trained on"]) == (f"{train:,}", "64,000")


@pytest.mark.oracle
def test_chromium_shows_the_report_and_runs_none_of_its_text(folder, tmp_path):
    chromium = shutil.which("chromium")
    assert chromium, "Chromium is missing: install Debian's package"
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags = [f"--{flag}" for flag in f"{quiet} disable-component-update disable-sync".split()]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    # Without the page's own content policy, so that escaping alone is tested.
    text = re.sub("<meta http-equiv.*", "", (folder / "results/t/report.html").read_text())
    # A heading or a number is broken if any of its words lies on two lines.
    drawn = """[...document.querySelectorAll('h1,h2,th,td:not(.text)')].flatMap(cell =>
        [...cell.childNodes].filter(node => node.data).flatMap(node =>
            [...node.data.matchAll(/[\\w,.]+/g)].filter(word => {
                const range = new Range();
                range.setStart(node, word.index), range.setEnd(node, word.index + word[0].length);
                return range.getClientRects().length > 1;
            }))).length + ' broken, ' + document.querySelectorAll('.chart').length + ' charts'"""
    probe = f"<script>onload = () => document.body.append('drawn ' + {drawn})</script>"
    (tmp_path / "page.html").write_text(text.replace("</body>", f"{probe}</body>"))
    words = [f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "page.html").as_uri()]
    shown = run(chromium, *flags, *words, timeout=120).stdout
    assert "<title>t · tokenmill</title>" in shown and html.escape(HOSTILE, quote=False) in shown
    assert "drawn 0 broken, 2 charts<" in shown


def test_stragglers_are_marked(folder, monkeypatch):

    monkeypatch.chdir(folder)
    checked = read_record(folder / "results/t/steps/check.json", Checked)
    slow = checked.sources["big"].shards[1].path

    def with_one_slow(path, kind):
        receipt = read_record(path, kind)
        receipt.seconds = 60.0 if slow in str(path) else 0.1
        return receipt

    monkeypatch.setattr(page, "read_record", with_one_slow)
    assert [
        row["shard"]
        for row in page._throughput(Paths("t", str(folder / "results"), "logs"), checked)
        if row["straggler"]
    ] == [os.path.basename(slow)]


@pytest.mark.parametrize(
    ("source", "sample"),
    [
        ({"keep": {"score": {"min": 2}}}, {}),
        ({"filters": {"gopher_repetition": {}}}, {}),
        ({}, {"dedup": "near"}),
    ],
    ids=["keep", "filters", "near"],
)
def test_trace_follows_a_curated_run(tmp_path, model, encode, source, sample):
    write_records(tmp_path / "a.jsonl", scored(200))
    config = config_for(model, sources={"a": {"files": "a.jsonl", **source}}, sample=sample)
    config["trainers"]["gpt"]["args"] = ARGS.replace("250", "5")
    write_config(tmp_path, config)
    warning = "the epochs of a count what `keep` and `filters` will drop"
    assert (warning in tokenmill("plan", cwd=tmp_path).stdout) == bool(source)
    prepare(tmp_path, config)
    assert warning not in tokenmill("plan", cwd=tmp_path).stdout
    (traced,) = trace(tmp_path, "--sample", 0)
    assert traced["documents"]
    assert_origins(tmp_path, [traced], encode)


def test_trace_escapes_what_an_ascii_terminal_cannot_show(tmp_path, model):
    write_jsonl(tmp_path / "a.jsonl", [f"caf\u00e9 {text}" for text in make_texts(200)])
    config = config_for(model, sources={"a": {"files": "a.jsonl"}}, sample={})
    config["trainers"]["gpt"]["args"] = ARGS.replace("250", "5")
    prepare(tmp_path, config)
    write_config(tmp_path, config)
    shown = tokenmill("trace", "--iteration", 1, cwd=tmp_path, env={"PYTHONIOENCODING": "ascii"})
    assert "caf\\xe9" in shown.stdout


def test_plan_tells_what_a_run_will_take_and_writes_nothing(tmp_path, model):
    for name in TEXTS:
        (tmp_path / f"{name}.jsonl").write_bytes(b" " * 120_000)
    write_config(tmp_path, config_for(model))
    shown = tokenmill("plan", cwd=tmp_path).stdout
    assert re.search(r"big +1 +120.0 kB +3 +~27,000 +99.9% +~2.63", shown)
    assert "6 tokenize" in shown and "2,000 train, 48 valid, no test (no holdout)" in shown
    assert re.search(r"--seed +1234 \(default\)", shown)
    assert all(word in shown for word in ("Peak disk", "CPU hours", "Per node"))
    assert not (tmp_path / "results").exists()


def test_plan_and_status_use_real_counts_and_plan_fails_a_hopeless_budget(folder):
    sources = json.loads((folder / "results/t/summary.json").read_text())["sources"]
    assert re.search(rf"big .* {sources['big']['tokens']:,} ", tokenmill("plan", cwd=folder).stdout)
    total = sum(source["tokens"] for source in sources.values())
    assert f"Tokens: {total:,}\n" in tokenmill("status", cwd=folder).stdout
    done = tokenmill("plan", "--config", "sample={tokens: 1M}", cwd=folder, status=1)
    assert f"sources.big is too small: it has {sources['big']['tokens']:,} tokens" in done.stderr


def test_max_files_auto_takes_about_what_the_budget_needs(tmp_path, model):

    for number in range(20):
        write_jsonl(tmp_path / f"data/{number}.jsonl", make_texts(40, number))
    config = {
        "tokenizer": {"source": model},
        "sources": {"a": {"files": "data", "max_files": "auto"}},
    }
    assert prepare(tmp_path, config | {"sample": {"tokens": 10_000}})["sources"]["a"]["files"] in (
        4,
        5,
        6,
    )
    for file in tmp_path.glob("data/*"):  # stored, not deflated, so the estimate is far too high
        file.with_suffix(".gz").write_bytes(gzip.compress(file.read_bytes(), 0))
    config["sources"]["a"]["files"] = "data/*.gz"
    with pytest.raises(TokenmillError, match=r"raise its `max_files` \(it reads \d of 20"):
        prepare(tmp_path, config | {"sample": {"tokens": 30_000}})


@pytest.mark.slow
def test_trace_and_status_know_a_bundle_that_is_behind_its_sample(tmp_path, folder):
    copy = shutil.copytree(folder, tmp_path / "copy", symlinks=True)
    write_jsonl(copy / "big.jsonl", TEXTS["big"][::-1])
    tokenmill("run", "sample", cwd=copy)
    assert "Run `prepare`" in tokenmill("trace", "--iteration", 1, cwd=copy, status=1).stderr
    steps = json.loads(tokenmill("status", "--json", cwd=copy).stdout)["steps"]
    assert [step["name"] for step in steps if step["state"] != "done"] == ["index/gpt", "bundle"]
