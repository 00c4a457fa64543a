"""Selection that is shared among jobs gives the fates, files and refusals of one job."""

import json

import numpy as np
import pytest

from curating import edited, write_records
from support import make_texts, prepare, snakemake, write_config, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.steps import spread

TEXTS = make_texts(150, words=(60, 90))
SHARED = {"job_size": 12_000}
HOLDOUTS = {"valid": {"tokens": 900}, "test": {"tokens": 500}}
SAMPLES = {
    "a budget": {"tokens": 9000, "holdout": {"valid": 0.1}, "dedup": True},
    "holdouts in tokens": {"holdout": HOLDOUTS, "decontaminate": {"files": "eval.jsonl"}},
    "everything": {
        "tokens": 5000,
        "holdout": HOLDOUTS,
        "dedup": "near",
        "block": {"url": ["urls.txt"]},
    },
}


@pytest.fixture(autouse=True)
def more_judges(monkeypatch):
    monkeypatch.setattr(spread, "JUDGED_SIZES", spread.SIDECAR_SIZES)


def configured(folder, model, sample, shards, edit=()):
    """Copies and near-copies lie far from their originals, so that other jobs get them."""
    copies = [*TEXTS[:40], *(edited(text, n) for n, text in enumerate(TEXTS[40:110]))]
    copies += [f"{text} a@b.org" for text in TEXTS[110:]]
    originals = TEXTS[:110] + [f"{text} c@d.org" for text in TEXTS[110:]]
    files = {"a": originals, "b": copies + make_texts(90, 1), "c": make_texts(40, 2)}
    sources = {}
    for name, texts in files.items():
        records = [{"text": text, "url": f"{name}.org/{n}"} for n, text in enumerate(texts)]
        write_records(folder / f"{name}.jsonl", records)
        sources[name] = {"files": f"{name}.jsonl", "fields": ["url"], "edit": list(edit)}
        sources[name]["weight"] = {"a": 4, "b": 1, "c": 0}[name]
    write_jsonl(folder / "eval.jsonl", [TEXTS[7], files["b"][-1]])
    (folder / "urls.txt").write_text("b.org/3\nb.org/50\na.org/60\n")
    return {"tokenizer": {"source": model}, "sources": sources, "sample": sample, "shards": shards}


def outcome(folder, config):
    summary, sample = prepare(folder, config), folder / "results/t/sample"
    record = json.loads((folder / "results/t/steps/select.json").read_text())
    arrays = [
        np.concatenate(list(map(np.load, sorted(sample.rglob(name)))) or [[]]).tolist()
        for name in ("fates.npy", "near_duplicates.npy")
    ]
    found = [record.get(key) for key in ("sources", "cuts", "clusters", "takedown", "notices")]
    return arrays, found, summary["splits"], (folder / "results/t/bundle").resolve().name


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("a budget", ["pii"]),
        ("holdouts in tokens", []),
        pytest.param("everything", [], marks=pytest.mark.slow),
    ],
)
def test_no_number_of_jobs_changes_the_selection(tmp_path, model, name, edit):
    whole, shared = tmp_path / "whole", tmp_path / "shared"
    expected = outcome(whole, configured(whole, model, SAMPLES[name], {}, edit))
    config = configured(shared, model, SAMPLES[name], SHARED, edit)
    assert outcome(shared, config) == expected
    assert len(list(shared.glob("results/t/sample/selected/*/fates.npy"))) >= 4
    if name == "holdouts in tokens":  # Now the cuts are pinned, and one job leaves no parts.
        assert outcome(shared, config) == outcome(shared, config | {"shards": {}}) == expected


def test_a_refusal_counts_the_documents_of_all_jobs(tmp_path, model):
    errors, sample = set(), {"holdout": {"valid": {"tokens": 10**6}}}
    for shards in {}, SHARED:
        with pytest.raises(TokenmillError, match="has fewer than") as refusal:
            prepare(tmp_path, configured(tmp_path, model, sample, shards))
        errors.add(str(refusal.value))
    assert len(errors) == 1


@pytest.mark.slow
def test_snakemake_runs_the_rounds_once_and_again_for_another_pin(tmp_path, model):
    sample = {"holdout": {"valid": {"tokens": 900}}}
    write_config(
        tmp_path, {"name": "t"} | configured(tmp_path, model, sample, {"job_size": 10_000})
    )
    snakemake(tmp_path, "sample")
    assert len(list(tmp_path.glob("results/t/sample/selected/*/fates.npy"))) > 1
    assert "Nothing to be done" in snakemake(tmp_path, "sample", "-n").stdout
    lock = json.loads((tmp_path / "tokenmill.lock").read_text())
    lock["holdouts"]["t/a/valid"][1] *= 3
    (tmp_path / "tokenmill.lock").write_text(json.dumps(lock))
    snakemake(tmp_path, "sample")
    summary = json.loads((tmp_path / "results/t/summary.json").read_text())
    assert summary["splits"]["valid"]["a"]["tokens"] > 1500
