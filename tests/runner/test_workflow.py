"""The workflow as users drive it, with real Snakemake."""

import gzip
import json
import re
import shlex
import shutil

import numpy as np
import pytest
import sentencepiece
from hypothesis import given, settings

from support import (
    BIN,
    ROOT,
    SAMPLES,
    make_texts,
    needs_samples,
    oracle,
    read_summary,
    run,
    snakemake,
    source_documents,
    tokenmill,
    write_config,
    write_jsonl,
)
from texts import awkward_text
from tokenmill.tokenizer.engines import fastest_engine
from tokenmill.tokenizer.load import load_vocabulary

SAMPLE_MODEL = SAMPLES / "tokenizer/tokenizer.model.v1"
DEMO_ARGS = (
    "--seq-length 256 --global-batch-size 16 --train-iters 100 --eval-interval 50 --eval-iters 2"
)


def small_run(folder, model, names=("a", "b", "c")):
    for seed, name in enumerate(names):
        write_jsonl(folder / f"data/{name}.jsonl", make_texts(30, seed))
    config = {"name": "t", "tokenizer": {"source": model}, "sources": {"s": {"files": "data"}}}
    write_config(folder, config)
    return config


def tokenized(output):
    return sorted(re.findall(r"wildcards: shard=\S+/(\w+)-", output))


def test_the_demo_runs_every_stage_and_says_how_to_train(tmp_path):
    done = snakemake(tmp_path, program=[BIN / "snakemake"])
    summary = read_summary(tmp_path, "demo")
    for name, source in summary["sources"].items():
        assert re.search(rf"(?m)^{name} .* {source['tokens']:,} ", done.stdout)
    flags = tokenmill("stage", "results/demo/bundle", "--scratch", "scratch", cwd=tmp_path).stdout
    assert done.stdout.endswith(flags)
    assert f"Data     {tmp_path}/scratch/" in done.stdout
    assert "Nothing to be done" in snakemake(tmp_path, "prepare").output

    run(BIN / "snakemake", "prepare", "--report", "r.html", "--directory", tmp_path, cwd=ROOT)
    assert "report.html" in (tmp_path / "r.html").read_text()


def test_dry_runs_show_every_shard_and_write_no_result(tmp_path, model):
    small_run(tmp_path, model)
    assert tokenized(snakemake(tmp_path, "-n").output) == ["a", "b", "c"]
    assert snakemake(tmp_path, "--dag").stdout.count("tokenize_shard") == 3
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
def test_a_corrupt_input_fails_alone_and_is_redone_alone(tmp_path, model):
    small_run(tmp_path, model, ["a", "c $(touch x); 'y' {z}"])
    whole = gzip.compress(write_jsonl(tmp_path / "b", make_texts(30, 9)).read_bytes())
    (tmp_path / "data/b.jsonl.gz").write_bytes(whole[:-20])
    failed = snakemake(tmp_path, "prepare", status=1)
    assert "error: data/b.jsonl.gz: the gzip data is truncated" in failed.output
    assert sorted(path.name[0] for path in tmp_path.glob("results/_shards/*/*/*.npy")) == ["a", "c"]

    (tmp_path / "data/b.jsonl.gz").write_bytes(whole)
    assert tokenized(snakemake(tmp_path, "prepare").output) == ["b"]
    assert read_summary(tmp_path)["sources"]["s"]["documents"] == 90
    assert not (tmp_path / "x").exists()


@pytest.mark.slow
def test_only_the_named_config_is_used_and_config_overlays_it(tmp_path, model):
    config = small_run(tmp_path, model)
    (tmp_path / "other.json").write_text(json.dumps(config | {"name": "other"}, default=str))
    write_config(tmp_path, {"unknown": 1})
    refused = snakemake(tmp_path, "-n", status=2)
    assert "config/config.yaml: unknown is not a setting" in refused.stderr
    assert "Traceback" not in refused.stderr
    words = ["--configfile", tmp_path / "other.json", "--config", "check={chunk_size: 7}"]
    snakemake(tmp_path, "check", *words)
    assert read_summary(tmp_path, "other")["chunk_size"] == 7


def test_jobs_parse_the_workflow_without_numpy_or_pyarrow():
    code = "import sys, tokenmill.runner.snakemake.needs\n"
    code += "print({'numpy', 'pyarrow'} & set(sys.modules))"
    assert run(BIN / "python", "-c", code).stdout == "set()\n"


def imported_by(*command, **options):
    listing = run(*command, env={"PYTHONPROFILEIMPORTTIME": "1"}, **options).stderr
    return set(re.findall(r"(?m)^import time:.*\| +(\S+)$", listing))


def test_the_head_plans_a_run_without_loading_what_only_jobs_use(tmp_path, model):
    small_run(tmp_path, model)
    imported = imported_by(BIN / "tokenmill", "run", "-n", cwd=tmp_path)
    assert "tokenmill.plan.build" in imported
    assert imported.isdisjoint({"numpy", "pyarrow", "pandas", "requests"})


def test_a_job_starts_without_loading_what_only_the_head_uses():
    imported = imported_by(BIN / "python", "-c", "import tokenmill.runner.jobs.main")
    assert "tokenmill.steps.table" in imported
    assert imported.isdisjoint({"numpy", "yaml", "email.utils", "concurrent.futures"})


@pytest.mark.slow
def test_the_workflow_works_as_a_module_with_its_paths_remapped(tmp_path, model):
    config = json.loads(json.dumps(small_run(tmp_path, model), default=str))
    shutil.rmtree(tmp_path / "config")
    (tmp_path / "Snakefile").write_text(
        f"module mill:\n    snakefile: {str(ROOT / 'workflow/Snakefile')!r}\n"
        f"    config: {config!r}\n    pathvars:\n        results='out'\n\n"
        "use rule * from mill as mill_*\n"
    )
    run(BIN / "snakemake", "mill_prepare", "--cores", 2, cwd=tmp_path)
    assert (
        json.loads((tmp_path / "out/t/summary.json").read_text())["sources"]["s"]["documents"] == 90
    )
    assert not (tmp_path / "results").exists()


@pytest.mark.slow
@needs_samples
def test_real_corpus_files_give_sentencepieces_ids_and_a_ledger_that_adds_up(tmp_path):
    folders = {path.name: path for path in (*sorted(SAMPLES.glob("redpajama/*")), SAMPLES / "c4")}
    config = {
        "name": "t",
        "tokenizer": {"source": SAMPLE_MODEL, "bos": True},
        "sources": {name: {"files": [folder]} for name, folder in folders.items()},
        "check": {"chunk_size": 512},
        "sample": {"holdout": {"valid": 0.05}, "dedup": True},
    }
    write_config(tmp_path, config)
    snakemake(tmp_path, "sample")
    summary = read_summary(tmp_path)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(SAMPLE_MODEL))
    assert len(summary["sources"]) == 8
    for name, source in summary["sources"].items():
        files = sorted(folders[name].iterdir())
        raw = b"".join(
            gzip.decompress(f.read_bytes()) if f.suffix == ".gz" else f.read_bytes() for f in files
        )
        texts = [json.loads(line)["text"] for line in raw.splitlines()]
        wanted = reference.encode(
            [text for text in texts if text.strip()], add_bos=True, add_eos=True
        )
        assert source_documents(tmp_path, summary, name) == wanted
        num_chunks = 0
        for file in source["shards"]:
            data = np.load(tmp_path / file)
            for x in data[1 : data[0] + 1]:
                num_chunks += x // 512
        assert num_chunks == source["chunks"]
        assert (
            len(texts) == source["records"] == source["documents"] + sum(source["dropped"].values())
        )
        written = sum(
            split[name]["tokens"] for split in summary["splits"].values() if name in split
        )
        assert written + sum(source["sample_dropped_tokens"].values()) == sum(map(len, wanted))
    assert summary["sources"]["arxiv"]["dropped"] == {"blank": 1}
    assert summary["sources"]["github"]["sample_dropped"]["duplicate"] >= 1


@needs_samples
def test_awkward_text_gets_sentencepieces_ids_under_the_sample_model():
    vocabulary = load_vocabulary(SAMPLE_MODEL)
    engine = fastest_engine(vocabulary, None)

    @settings(max_examples=500)
    @given(awkward_text)
    def compare(text):
        assert engine.encode([text])[0].tolist() == vocabulary.processor.encode(text)

    compare()


@pytest.mark.oracle
def test_megatron_reads_the_staged_demo_as_a_rank_that_never_builds(tmp_path):
    snakemake(tmp_path, "prepare")
    staged = tokenmill(
        "stage", tmp_path / "results/demo/bundle", "--scratch", tmp_path / "node's disk"
    )
    shutil.rmtree(tmp_path / "results")
    found = oracle("mcore", *shlex.split(staged.stdout), *DEMO_ARGS.split(), "--as-rank", 1)
    assert found["cache_hit"] and found["written"] == []
    assert all(found["splits"][split]["len"] for split in ("train", "valid", "test"))


@pytest.mark.slow
def test_a_trained_tokenizer_is_compared_with_the_trainers(tmp_path):
    write_jsonl(tmp_path / "a.jsonl", make_texts(200))
    args = "--seq-length 8 --global-batch-size 2 --train-iters 5 --tokenizer-type NullTokenizer"
    config = {
        "name": "t",
        "tokenizer": {"train": {"vocab_size": 400}},
        "sources": {"a": {"files": "a.jsonl"}},
        "trainers": {"gpt": {"kind": "megatron-core", "args": f"{args} --vocab-size 100"}},
    }
    write_config(tmp_path, config)
    assert "--vocab-size 100 is too small" in snakemake(tmp_path, "index", status=1).output
