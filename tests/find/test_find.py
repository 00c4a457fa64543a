"""`find` agrees with `trace` on who read what, and `diff` on how two runs differ."""

import json
import random

import numpy as np
import pytest

from curating import write_records
from ordering import Mill
from staging import FLAGS, make_bundle
from support import make_texts, prepare, tokenmill, write_config
from tokenmill.find.text import TextSearch
from tokenmill.report.trace import BundleTracer
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.reference import load_reference
from training import TRAINERS, Training
from vocabularies import random_texts, write_gpt2_files

SOURCES = {"a": {"files": "a", "fields": "url"}, "b": {"files": "b"}}
MIX = {"a": 1, "b": 1}


def find(folder, *words):
    return json.loads(tokenmill("find", *words, "--json", cwd=folder).stdout)["documents"]


def configured(mill, *arguments, **options):
    write_config(mill.folder, mill.config(*arguments, **options))
    return mill(*arguments, **options)


def phrase(ids):
    return ", ".join(f"W{id}" for id in ids)


def readers(rows, ids):
    return [number for number, row in enumerate(rows) if {*row} & {*ids}]


@pytest.mark.parametrize("kind", ["sentencepiece", "bytes"])
@pytest.mark.slow
def test_the_quick_pass_loses_no_match(tmp_path, model, kind):
    if kind == "bytes":
        write_gpt2_files(tmp_path)
    vocabulary = load_vocabulary(tmp_path if kind == "bytes" else model)
    texts = [*random_texts(random.Random(1), 300), *make_texts(50), "ÉCOLE naïve 日本語 𠮷野家 x"]
    ids = [each.astype(np.int32) for each in load_reference(vocabulary).encode(texts) if len(each)]
    lengths, tokens = np.array(list(map(len, ids))), np.concatenate(ids)
    long = [text.upper() for text in texts[300:350:7]]
    for sought in (
        long,
        ["ecole naive"],
        ["日本語", "𠮷野家"],
        [texts[310][:9].rpartition(" ")[0] or "this"],
    ):
        search = TextSearch(vocabulary, sought, 13)
        wanted = {
            n for documents, _ in search.matcher.search(lengths, tokens) for n in documents.tolist()
        }
        assert {n for n, _ in search.search([(0, lengths, tokens)])} == wanted != set()


@pytest.mark.slow
def test_a_text_or_a_field_leads_to_its_samples_and_iterations(tmp_path):
    mill = Mill(tmp_path)
    line, ids = next((n, ids) for n, ids in enumerate(mill.documents["a"], 1) if len(ids) > 30)
    write_records(tmp_path / "b/copy.jsonl", [{"text": " ".join(f"w{id}" for id in ids)}])
    rows = configured(
        mill, [(900, MIX)], SOURCES, sample={"dedup": True, "max_epochs": 2}, trainers=TRAINERS
    )
    first, copy = find(tmp_path, "--text", phrase(ids[3:9]))
    samples = sorted({*readers(rows, ids), *first["samples"]})
    assert (first["source"], first["line"], first["fate"]) == ("a", line, "train")
    # A row may have only the document's EOS, which is no id of its own.
    assert first["samples"] == samples and len(samples) - len(readers(rows, ids)) <= 4
    assert first["iterations"] == sorted({sample // 4 + 1 for sample in samples})
    assert (copy["fate"], copy["samples"], copy["samples_of_copies"]) == ("duplicate", [], samples)
    assert find(tmp_path, "--field", f"url=u{ids[0]}") == [first | {"texts": []}]
    (tmp_path / "texts.txt").write_text(f"w1 w47999\n\n{phrase(ids[:2])}\n")
    assert [each["texts"] for each in find(tmp_path, "--texts", "texts.txt")] == [[2], [2]]
    (tmp_path / "here").mkdir()
    (tmp_path / "here/profile.yaml").write_text("cores: 2\n")
    assert find(tmp_path, "--text", phrase(ids[3:9]), "--profile", "here") == [first, copy]
    assert (
        "no source stores 'id'"
        in tokenmill("find", "--field", "id=1", cwd=tmp_path, status=2).stderr
    )


@pytest.mark.slow
def test_a_checkpoint_has_seen_a_text_that_no_file_has_any_more(tmp_path):
    mill, training = Mill(tmp_path), Training(tmp_path / "ckpt")
    rows = configured(mill, [(200, MIX)], SOURCES, trainers=TRAINERS)
    training.launch(mill.bundle)
    training.save(25)
    long = [
        ids for ids in mill.documents["a"] if 5 < len(ids) < 12 and len(readers(rows, ids)) == 1
    ]
    early, late = (
        next(ids for ids in long if readers(rows, ids)[0] in span)
        for span in (range(90), range(110, 200))
    )
    for ids, is_seen in (early, True), (late, False):
        (found,) = find(tmp_path, "--text", phrase(ids), "--checkpoint", "ckpt")
        assert found["seen"] is is_seen and readers(rows, ids)[0] // 4 + 1 in found["iterations"]
    lines = (tmp_path / "a/0.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "a/0.jsonl").write_text("".join(x for x in lines if f'"u{early[0]}"' not in x))
    order = {"continue_from": {"bundle": str(mill.bundle), "samples": 100}}
    configured(mill, [(200, MIX)], SOURCES, order, trainers=TRAINERS)
    for words in ("--text", phrase(early)), ("--field", f"url=u{early[0]}", "--checkpoint", "ckpt"):
        (found,) = find(tmp_path, *words)
        assert found["fate"] == "gone" and readers(rows, early)[0] in found["samples"]


def test_without_an_order_the_trainers_caches_tell(tmp_path, model):
    bundle = make_bundle(tmp_path, model)
    write_config(
        tmp_path,
        json.loads((tmp_path / "results/t/plan.json").read_text())["config"] | {"export": {}},
    )
    tracer = BundleTracer(bundle, None)
    pieces = [(n, each) for n in range(80) for each in tracer.excerpts("train", n)]
    text = next(each.text for _, each in pieces[20:] if each.stop - each.start > 20)
    (found,) = find(tmp_path, "--text", " ".join(text.split()[1:-1]), "--words", 50)
    traced = json.loads(tokenmill("trace", "--sample", "0-79", "--json", cwd=tmp_path).stdout)[
        "samples"
    ]
    places = [[(d["file"], d["line"]) for d in each["documents"]] for each in traced]
    assert (
        found["samples"]
        == [n for n in range(80) if (found["file"], found["line"]) in places[n]]
        != []
    )


def test_a_loader_that_shuffles_on_each_rank_has_no_known_iterations(tmp_path, model):
    flags = [*FLAGS, "--dataloader-type", "cyclic"]
    trainers = {"gpt": {"kind": "megatron-core", "version": "0.16", "args": " ".join(flags)}}
    bundle = make_bundle(tmp_path, model, trainers=trainers)
    config = json.loads((tmp_path / "results/t/plan.json").read_text())["config"]
    write_config(tmp_path, config | {"export": {}})
    texts = (
        each.text for n in range(80) for each in BundleTracer(bundle, None).excerpts("train", n)
    )
    text = " ".join(next(text for text in texts if len(text.split()) > 8).split()[1:-1])
    (found,) = find(tmp_path, "--text", text, "--words", 50)
    assert found["samples"] and not found.get("iterations")
    command = "true", *flags, "--save", tmp_path / "saved"
    tokenmill("exec", bundle, "--scratch", tmp_path / "scratch", "--", *command)
    done = tokenmill("trace", "--checkpoint", tmp_path / "saved", "--iteration", 1, status=2)
    assert "reorders samples on each rank" in done.stderr


def test_diff_names_what_differs_and_an_ablation_can_keep_its_validation_set(tmp_path):
    mill, sample = Mill(tmp_path), {"holdout": {"valid": 0.1}}

    def run(name, least, rows=100, order=None):
        sources = {"a": {"files": "a", "keep": {"score": {"min": least}}}}
        prepare(tmp_path, mill.config([(rows, {"a": 1})], sources, order, sample, name=name))
        return json.loads(tokenmill("diff", "base", name, "--json", cwd=tmp_path).stdout)

    assert run("base", 0)["settings"] == {}
    longer = run("longer", 0, 150)
    assert longer["first_different_sample"] is None and longer["valid"]["same"]
    assert longer["documents"]["only_a"] == 0 < longer["documents"]["only_b"]
    strict = run("strict", 4)
    assert strict["settings"] == {"name": ["base", "strict"], "sources.a.keep.score.min": [0, 4]}
    assert strict["tokens"]["a keep:score"][1] > 0 and strict["first_different_sample"] is not None
    assert not strict["valid"]["same"] and strict["documents"]["shared"] > 0
    assert (
        "losses cannot be compared"
        in tokenmill("diff", "base", "results/strict/bundle", cwd=tmp_path).stdout
    )
    kept = run("kept", 4, order={"continue_from": {"bundle": "results/base/bundle", "samples": 0}})
    assert kept["valid"]["same"] and kept["valid"]["shared"] > 0
