"""Matching by words, the items of evaluation files, and the report of hits."""

import contextlib
import csv
import gzip
import json
import random
import re
import shutil
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from support import make_texts, prepare, split_documents, write_jsonl
from tokenmill.base.errors import TokenmillError
from tokenmill.config.load import parse_config
from tokenmill.curate.overlap import job as overlap
from tokenmill.curate.overlap import words
from tokenmill.readers.evaluations import read_evaluations
from tokenmill.readers.model import ReadOptions
from tokenmill.steps.overlaps import evaluation_hits
from tokenmill.steps.planning import plan_run
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.reference import load_reference

# Each case is an item, a document, and whether they match with a window of 6 and at least 4 words.
CASES = [
    ("Which planet is the RED one?", "Quiz: which planet\nis  the red one. Mars", True),
    ("Où est la Straße, élève?", "ou est la STRASSE e\u0301le\u0300ve", True),
    ("It doesn\u2019t re-enter the ﬁeld", "so it doesnt reenter the fi\u00adeld", True),
    ("the moon pulls tides", "the moon pulls tides", True),
    ("cats chase small mice", "bobcats chase small mice", False),
    ("dogs bury old bone", "dogs bury old bones", False),
    ("only three words", "only three words", False),
    ("2, 0, 1, 9", "it was 2019 then", False),
    ("aa bb cc dd ee ff gg hh", "xx bb cc dd ee ff gg yy", True),
    ("ii jj kk ll mm nn oo pp", "ii jj kk ll mm xx nn oo pp", False),
    ("中国的首都是哪里", "请问中国的首都是北京", True),
    ("日本的首都", "日本的首相", False),
    ("ภาษาไทยง่าย", "เรียนภาษาไทยง่ายมาก", True),
    ("Где живёт белый медведь", "ГДЕ ЖИВЕТ БЕЛЫЙ МЕДВЕДЬ?", True),
    ("one half lies here and", "one half lies", False),
    ("?!", "here and the rest", False),
    ("a null\0byte hides nothing", "a null \0 byte hides nothing", True),
]
CORPUS = make_texts(200) + [text for case in CASES for text in case[:2]]


def train(kind, folder, texts=CORPUS):
    if kind == "unigram":
        settings = {"vocab_size": 500, "character_coverage": 1.0, "minloglevel": 2}
        settings |= {"model_prefix": folder / "sp", "hard_vocab_limit": False, "num_threads": 1}
        lines = (text.replace("\0", "") for text in texts)
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=lines, **settings)
        return load_vocabulary(folder / "sp.model")
    settings = {"vocab_size": 600, "special_tokens": ["[UNK]", "</s>"], "show_progress": False}
    if kind == "wordpiece":
        tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer()
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        trainer = trainers.WordPieceTrainer(**settings)
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="[UNK]"))
        tokenizer.pre_tokenizer, more = {
            "bytes": (
                pre_tokenizers.ByteLevel(add_prefix_space=False),
                {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()},
            ),
            "metaspace": (pre_tokenizers.Metaspace(), {}),
            "suffix": (pre_tokenizers.Whitespace(), {"end_of_word_suffix": "</w>"}),
            "unmarked": (pre_tokenizers.Whitespace(), {}),
        }[kind]
        trainer = trainers.BpeTrainer(**settings, **more)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return load_vocabulary(folder / "tokenizer.json")


def matches(vocabulary, items, documents, window=6, fewest=4):
    """The (item, document) pairs that match. No EOS parts the documents."""
    matcher = words.WordMatcher(vocabulary, items, window, fewest)
    ids = load_reference(vocabulary).encode(documents)
    return {
        (item, document)
        for found, entries in matcher.search(np.array(list(map(len, ids))), np.concatenate(ids))
        for document, entry in zip(found.tolist(), entries, strict=True)
        for item in matcher.table.values_of(np.array([entry]))[0].tolist()
    }


@pytest.mark.parametrize("at_once", [1, 7, 1 << 14])
@pytest.mark.parametrize("kind", ["model", "unigram", "bytes", "wordpiece", "metaspace", "suffix"])
def test_words_match_alike_under_every_tokenizer(kind, at_once, model, tmp_path, monkeypatch):
    monkeypatch.setattr(words, "TOKENS_AT_ONCE", at_once)
    vocabulary = load_vocabulary(model) if kind == "model" else train(kind, tmp_path)
    items, documents, expected = zip(*CASES, strict=True)
    found = matches(vocabulary, list(items), list(documents))
    assert found == {(number, number) for number, hit in enumerate(expected) if hit}


@pytest.mark.parametrize(("window", "fewest"), [(5, 3), (3, 4), (13, 1)])
def test_matches_are_those_of_a_plain_search(model, monkeypatch, window, fewest):
    monkeypatch.setattr(words, "TOKENS_AT_ONCE", 50)
    monkeypatch.setattr(words, "ITEMS_AT_ONCE", 7)
    draw = random.Random(window)

    def text(most):
        chosen = draw.choices(["a", "The", "cow", "INDISTINGUISHABLY"], k=draw.randint(0, most))
        return "".join(word + draw.choice([" ", ", ", "\n"]) for word in chosen)

    def phrases(item):
        found = re.findall(r"\w+", item.lower())
        starts = range(max(1, len(found) - window + 1)) if len(found) >= min(window, fewest) else []
        return [f" {' '.join(found[at : at + window])} " for at in starts]

    items, documents = [text(16) for _ in range(60)], [text(60) for _ in range(60)]
    plain = [" " + re.sub(r"\W+", " ", document.lower()) for document in documents]
    assert matches(load_vocabulary(model), items, documents, window, fewest) == {
        (i, d)
        for i, item in enumerate(items)
        for d, document in enumerate(plain)
        if any(phrase in document for phrase in phrases(item))
    }


def test_unknown_words_neither_hide_an_item_nor_match_everything(tmp_path):
    vocabulary = train("wordpiece", tmp_path, make_texts(200))
    items = ["the angle θ is small here", "Где живёт белый медведь зимой и летом it is a b"]
    documents = ["So the angle θ is small here.", "Совсем другой текст о другом деле it is a b"]
    assert matches(vocabulary, items, documents) == {(0, 0)}
    assert words.WordMatcher(vocabulary, items, 6, 4).usable.tolist() == [True, False]


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path):
    with pytest.raises(TokenmillError, match="where words end"):
        words.WordMatcher(train("unmarked", tmp_path), ["a b c d"], 6, 4)


RECORDS = [
    {"q": "One\n\ntwo", "choices": {"text": ["a", "", None, "b"]}, "set": "test"},
    {"q": "Left out", "choices": {"text": ["c"]}, "set": "train"},
    {"q": "Three", "choices": {"text": []}, "set": "test"},
]


def write_records(path, records=RECORDS):
    table, lines = pa.Table.from_pylist(records), "".join(json.dumps(r) + "\n" for r in records)
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(write_records(path.with_suffix("")).read_bytes()))
    elif path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.write(write_records(path.with_suffix(".parquet")), "in/e.parquet")
            archive.writestr("README.md", "No item")
    elif path.suffix == ".tar":
        with tarfile.open(path, "w") as archive:
            archive.add(write_records(path.with_suffix(".jsonl"), records), "e.jsonl")
    elif path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix in (".arrow", ".feather"):
        opened = pa.ipc.new_stream if path.suffix == ".arrow" else pa.ipc.new_file
        with opened(str(path), table.schema) as writer:
            writer.write(table)
    elif path.stem == "utf16":
        path.write_bytes(lines.replace("\n", "\r\n").encode("utf-16"))
    else:
        objects = "".join(json.dumps(record, indent=1) + "\n" for record in records)
        path.write_text({"array": json.dumps(records), "objects": objects}.get(path.stem, lines))
    return path


@pytest.mark.parametrize(
    ("name", "unit"),
    [
        *((name, "line") for name in ("e.jsonl", "e.jsonl.gz", "utf16.jsonl")),
        *((name, "item") for name in ("array.json", "objects.json")),
        *((name, "row") for name in ("e.parquet", "e.parquet.gz", "e.arrow", "e.feather")),
        ("e.zip", "record"),
        ("e.tar.gz", "record"),
    ],
)
def test_each_record_has_its_strings_in_every_format(tmp_path, name, unit):
    options = ReadOptions("q", more_fields=("choices.text",), where={"set": ["test"]})
    (found,) = read_evaluations({"e": str(write_records(tmp_path / name))}, options).values()
    assert found == [(f"{unit} 1", ["One\n\ntwo", "a", "b"]), (f"{unit} 3", ["Three"])]


def test_tables_plain_text_and_lists_of_objects_give_items(tmp_path):
    def texts(name, *fields):
        options = ReadOptions(fields[0], more_fields=fields[1:])
        (records,) = read_evaluations({name: str(tmp_path / name)}, options).values()
        return [text for record in records for text in record.strings]

    (tmp_path / "bare.csv").write_text('"One, two",b\nq,c,d\n')
    assert texts("bare.csv", "q") == ["One, two", "b", "q", "c", "d"]
    with (tmp_path / "e.csv").open("w") as file:
        csv.writer(file).writerows([["q", "a"], ["One\n\ntwo", "b"]])
    assert texts("e.csv", "q", "a") == ["One\n\ntwo", "b"]
    (tmp_path / "e.txt").write_text("a\nb\n")
    assert texts("e.txt", "q", "a") == ["a\nb", "a", "b"]
    record = {"question": {"stem": "q", "choices": [{"text": "a"}, {"text": "b"}]}}
    write_records(tmp_path / "arc.jsonl", [record])
    assert texts("arc.jsonl", "question.stem", "question.choices.text") == ["q", "a", "b"]
    with pytest.raises(TokenmillError, match="no record has 'answers'"):
        texts("arc.jsonl", "question.stem", "answers")


QUESTION = "Which gas do green plants take in from the air around them? " * 4
CHOICE = "Mostly carbon dioxide gas"
CLEAN = make_texts(150, 3)
DIRTY = [f"See: {QUESTION}", f"{QUESTION.lower()} {CHOICE}", f"Or {CHOICE.upper()}!"]
# This one is decoded in several slices, and must still count once.
DIRTY.append(" ".join([CHOICE, *make_texts(400, 4), CHOICE]))


@pytest.fixture
def run(tmp_path, model):
    for number, text in enumerate(DIRTY):
        write_jsonl(tmp_path / f"data/{number}.jsonl", [*CLEAN[number::4], text])
    (tmp_path / "eval").mkdir()
    miss = {"q": "Nothing that the corpus could ever hold anywhere at all", "choices": ["no"]}
    write_records(tmp_path / "eval/hit.jsonl", [miss, {"q": QUESTION, "choices": [CHOICE, "Air"]}])
    write_records(tmp_path / "eval/none.jsonl", [miss])

    def run(max_jobs=200, **settings):
        config = {
            "name": "t",
            "tokenizer": {"source": str(model), "bos": True},
            "sources": {"a": {"files": "data"}},
            "shards": {"max_jobs": max_jobs},
            "sample": {"decontaminate": {"files": "eval", "text_field": ["q", "choices"]}},
        }
        config["sample"]["decontaminate"] |= {"min_words": 4} | settings
        summary = prepare(tmp_path, config)
        with contextlib.chdir(tmp_path):
            plan = plan_run(parse_config(config)).plan
            return summary, json.loads(json.dumps(evaluation_hits(plan))), plan

    return run


@pytest.mark.parametrize("max_jobs", [1, 200])
def test_words_drop_documents_and_report_each_file(run, tmp_path, encode, max_jobs):
    summary, hits, _ = run(max_jobs, words=8)
    kept = {ids[1:] for ids in split_documents(tmp_path, summary)["train"]["a"]}
    assert kept == {tuple(encode(text)) for text in CLEAN}
    examples = [
        {"place": "line 2", "item": CHOICE, "documents": 3},
        {"place": "line 2", "item": QUESTION[:200], "documents": 2},
    ]
    counts = {"records": 2, "records_unprotected": 0, "items": 3, "items_matched": 2}
    assert hits["hit.jsonl"] == counts | {"documents": 4, "examples": examples}
    assert hits["none.jsonl"]["documents"] == 0 and summary["notices"] == []


def test_tokens_report_whole_records(run):
    summary, hits, _ = run(tokens=30, skip=["none.jsonl"])
    assert summary["sources"]["a"]["sample_dropped"]["contaminated"] == 1
    assert hits["hit.jsonl"]["examples"] == [
        {"place": "line 2", "item": QUESTION[:200], "documents": 1}
    ]


def test_by_default_short_records_match_whole_and_benchmarks_may_differ(curate, tmp_path):
    choice = {
        "q": "What heats Earth?",
        "choices": {"text": ["the sun", "ice"], "label": ["A", "B"]},
    }
    (tmp_path / "eval").mkdir()
    write_records(tmp_path / "eval/choice.jsonl", [choice, choice, {"q": "Why?"}])
    write_records(tmp_path / "eval/code.tar", [{"prompt": "f(x)" + "?!;:" * 5}])
    write_records(tmp_path / "eval/sums.parquet", [{"prompt": "How many legs do three cats have?"}])
    pages = [
        "Quiz: What heats Earth?\nthe sun\nice",
        "What heats Earth? (A) the sun (B) ice",
        "WHAT HEATS EARTH\n1. The sun\n2. Ice",
        "So: f(x)" + "?!;:" * 5,
        "how many legs do three cats have",
        "What heats Earth? Why? Nobody knows.",
    ]
    write_jsonl(tmp_path / "a.jsonl", pages)
    settings = {"files": "eval", "text_field": ["q", "choices", "prompt"]}
    assert curate({"decontaminate": settings}, a={"files": "a.jsonl"}).kept(pages) == [5]
    (said,) = curate.summary["notices"]
    assert "nothing protects 1 of the 3 records of choice.jsonl (line 3)" in said


def test_a_common_phrase_that_drops_many_documents_gets_a_notice(run, tmp_path):
    assert not any("common phrases" in text for text in run(1, words=8)[0]["notices"])
    write_jsonl(tmp_path / "data/more.jsonl", [f"{text} {CHOICE}" for text in CLEAN])
    assert any("common phrases" in text for text in run(1, words=8)[0]["notices"])


def test_the_search_needs_no_corpus_file(run, tmp_path, monkeypatch):
    *_, plan = run(1, words=8)
    shutil.rmtree(tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    plan.forced = set(plan.steps)
    records = [overlap.find_overlap(plan, batch) for batch in plan.batches]
    assert sum(len(np.load(record.files[0].path)) for record in records) == len(DIRTY)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"min_words": 99}, "Lower `min_words`"),
        ({"where": {"q": "none"}}, "check `where`"),
        ({"text_field": "question"}, "keys seen: 'q', 'choices'"),
    ],
)
def test_it_is_an_error_if_a_file_protects_little(run, settings, message):
    with pytest.raises(TokenmillError, match=message):
        run(words=99, **settings)
