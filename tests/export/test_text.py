"""export.text: the exact training documents, as `datasets` opens them, and their card."""

import datasets

from curating import write_records
from support import make_texts, prepare


def test_the_text_is_exact_and_the_card_tells_what_was_done(tmp_path, model):
    texts = [f"{text}  \r\n\x00▁ \U0001fae8 Ask a@b.org" for text in make_texts(60)]
    records = [
        {"text": t, "n": n, "source": f"s{n}", "mixed": n or "none"} for n, t in enumerate(texts)
    ]
    write_records(tmp_path / "a/0.jsonl", records[:30])
    write_records(tmp_path / "a/1.jsonl", [r | {"n": r["n"] + 0.5} for r in records[30:]])
    write_records(tmp_path / "b.jsonl", [{"text": "Another text."}, {"text": " "}])
    (tmp_path / "ids.txt").write_text("s7\n")
    a = {"files": "a", "fields": ["source", "mixed"], "keep": {"n": {"min": 2}}, "edit": "pii"}
    config = {
        "tokenizer": {"source": model},
        "sources": {"a": a | {"license": "<b>MIT</b> | [x](y)"}, "b": {"files": "b.jsonl"}},
        "shards": {"job_size": 5000},
        "sample": {"holdout": {"valid": 0.2}, "block": {"source": "ids.txt"}},
        "export": {"text": True},
    }
    summary, folder = prepare(tmp_path, config), tmp_path / "results/t/text"
    (rows,) = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache")).values()
    assert len(rows) == sum(own["documents"] for own in summary["splits"]["train"].values())
    for row in (row for row in rows if row["source"] == "a"):
        number = int(row["n"])
        assert row["text"] == texts[number].replace("a@b.org", "email@example.com")
        assert (row["field_source"], row["mixed"]) == (
            f"s{number}",
            str(number),
        ) and number not in (1, 7)
    card = (folder / "README.md").read_text()
    assert "| a | changed by the edit pii | 60 |" in card and "keep:n, min: 2 | 2 |" in card
    assert "ids.txt has 1 entries of source, and matched 1 of the 60" in card
    assert "<b>" not in card and "[x]" not in card and str(tmp_path) not in card
    assert not list((tmp_path / "results/t/bundle").rglob("train-*.parquet"))
    prepare(tmp_path, config | {"shards": {}})
    assert len(
        datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "again"))["train"]
    ) == len(rows)
