"""Chats: what the template writes is special, what a message spells is not, and masks follow."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

import tokenmill as package
from chatting import TEMPLATES, make_chats, write_tokenizer
from curating import write_records
from support import ROOT, make_texts, prepare, tokenmill
from tokenmill.base.errors import TokenmillError

CHATS = make_chats(60)
MASKED = {"loss": "assistant"}


class Lab:
    def __init__(self, folder):
        self.folder, self.tokenizer = folder, write_tokenizer(folder / "tok")
        self.eos, self.end = map(self.tokenizer.token_to_id, ["</s>", "<|end|>"])

    def __call__(self, chats=CHATS, chat=True, source=None, **more):
        if chats:
            write_records(self.folder / "c.jsonl", [{"messages": each} for each in chats])
        sources = {"c": {"files": "c.jsonl", "chat": chat} | (source or {})} | more.pop(
            "sources", {}
        )
        self.summary = prepare(
            self.folder, {"tokenizer": {"source": "tok"}, "sources": sources} | more
        )
        self.bundle = (self.folder / "results/t/bundle").resolve()
        return [ids.tolist() for ids in package.open(self.bundle)]

    def text(self, ids):
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def flat(self, name="train"):
        path = self.bundle / "data/flat" / name
        return np.fromfile(f"{path}.bin", "<u2"), np.fromfile(f"{path}.mask", bool)


@pytest.fixture
def lab(tmp_path):
    return Lab(tmp_path)


def answers(chats):
    return [f"{m['content']}<|end|>" for chat in chats for m in chat if m["role"] == "assistant"]


def test_a_marker_in_a_message_stays_text(lab):
    content = "Say <|end|> or <|<|start|>start|> \ufdd0 </s>"
    (ids,) = lab([[{"role": "user", "content": content}, {"role": "assistant", "content": "No."}]])
    assert lab.text(ids) == f"<|start|>user\n{content}<|end|>\n<|start|>assistant\nNo.<|end|>\n</s>"
    assert (ids.count(lab.end), ids.count(lab.eos)) == (2, 1)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("bos", [False, True])
def test_only_answers_and_their_end_markers_are_scored(lab, tmp_path, name, bos):
    (tmp_path / "t.jinja").write_text(TEMPLATES[name])
    chats = [*CHATS[:12], [{"role": "user", "content": "Anyone?"}]]
    chats.append([{"role": role, "content": "Yes."} for role in ("user", "assistant") * 2])
    tokenizer = {"source": "tok", "bos": bos}
    documents = lab(
        chats, MASKED | {"template": "t.jinja"}, export={"flat": True}, tokenizer=tokenizer
    )
    ids, mask = lab.flat()
    assert lab.text(ids[mask]).replace("(thought)", "") == "".join(answers(chats))
    assert lab.summary["sources"]["c"]["dropped"] == {"nothing_to_score": 1}
    assert all(lab.text(each).count("<s>") <= 1 == each.count(lab.eos) for each in documents)


def test_every_way_to_store_a_chat_gives_the_same_ids(lab, tmp_path):
    wanted, roles = lab(), {"user": "human", "assistant": "gpt", "system": "system"}
    turns = [[{"from": roles[m["role"]], "value": m["content"]} for m in chat] for chat in CHATS]
    write_records(tmp_path / "s.jsonl", [{"conversations": each} for each in turns])
    columns = [{key: [m[key] for m in chat] for key in ("role", "content")} for chat in CHATS]
    pq.write_table(pa.table({"messages": columns}), tmp_path / "columns.parquet")
    named = [[m | {"name": None} for m in chat] for chat in CHATS]
    pq.write_table(pa.table({"id": range(60), "messages": named}), tmp_path / "rows.parquet")
    cells = ['"' + json.dumps(chat).replace('"', '""') + '"' for chat in CHATS]
    (tmp_path / "c.csv").write_text(
        "".join(f"{n},{cell}\n" for n, cell in enumerate(["messages", *cells]))
    )
    for file in "s.jsonl", "columns.parquet", "rows.parquet", "c.csv":
        assert lab(None, source={"files": file}) == wanted


@pytest.mark.parametrize("packing", ["concat", "best-fit"])
@pytest.mark.parametrize("shards", [{}, {"job_size": 9000}])
def test_rows_exports_and_trace_agree_on_what_is_scored(lab, tmp_path, packing, shards):
    write_records(tmp_path / "w.jsonl", [{"text": text} for text in make_texts(80, 5)])
    phases = [{"tokens": 24 * 150, "mix": {"c": 2, "w": 1}}]
    order = {"length": 24, "packing": packing, "phases": phases}
    export = {"parquet": True, "flat": packing == "concat"}
    more = {"sources": {"w": {"files": "w.jsonl"}}, "sample": {"holdout": {"valid": 0.2}}}
    lab(chat=MASKED, order=order, export=export, shards=shards, **more)
    rows, known = package.rows(lab.bundle), "\0".join(answers(CHATS))
    table = pq.read_table(lab.bundle / "data/parquet/train-00000.parquet").to_pylist()
    for split in rows, package.rows(lab.bundle, "valid"):
        for number, row in enumerate(split):
            scored = row["labels"] != -100
            runs = np.split(row["labels"], np.flatnonzero(np.diff(scored)) + 1)
            if split.source_of(number) == "c":
                assert all(lab.text(run) in known for run in runs if run[0] >= 0)
                assert lab.end not in row["labels"] or scored.any()
            else:
                assert scored[0] and len(runs) <= 2
    for row, shifted, stored in zip(rows, rows.for_transformers(), table, strict=True):
        assert (row["labels"] != -100).tolist() == stored["loss_mask"][1:]
        assert (shifted["labels"][1:] == row["labels"]).all()
    if export["flat"]:
        assert lab.flat()[1].tolist() == [bit for row in table for bit in row["loss_mask"]]
    sample = next(
        n for n in range(150) if rows.source_of(n) == "c" and lab.end in rows[n]["labels"]
    )
    words = "trace", "--bundle", lab.bundle, "--sample", sample
    pieces = json.loads(tokenmill(*words, "--json").stdout)["samples"][0]["documents"]
    assert any(
        answer.endswith("<|end|>") for piece in pieces for answer in piece.get("answers", ())
    )


def test_what_cannot_take_a_mask_refuses_it(lab, tmp_path):
    flags = "--seq-length 32 --global-batch-size 4 --train-iters 2"
    for more in (
        {"trainers": {"g": {"kind": "megatron-core", "args": flags}}},
        {"export": {"mds": {}}},
    ):
        with pytest.raises(TokenmillError, match="cannot take a mask"):
            lab(chat=MASKED, **more)
    lab(chat=MASKED)
    words = "exec", lab.bundle, "--scratch", tmp_path / "s", "--", "echo", *flags.split()
    assert "cannot take a mask" in tokenmill(*words, status=2).stderr


def test_megatron_must_not_cut_attention_at_each_turn(lab):
    args = "--seq-length 32 --global-batch-size 4 --train-iters 2 --reset-attention-mask"
    tokenizer = {"source": "tok", "eos_token": "<|end|>"}
    with pytest.raises(TokenmillError, match="no answer would see its question"):
        lab(tokenizer=tokenizer, trainers={"g": {"kind": "megatron-core", "args": args}})


@pytest.mark.parametrize(
    ("template", "chat", "message"),
    [
        ("{% for %}", CHATS[0], "its template, line 1"),
        ("{{ messages.__class__.__mro__ }}", CHATS[0], "line 1: the template refuses it .*unsafe"),
        (
            "{{ raise_exception('No system') }}",
            CHATS[0],
            r"line 1: the template refuses it \(No system",
        ),
        ("x", [{"speaker": "a", "text": "b"}], "needs `role` and `content`"),
        ("x", "Some text.", "is a text, not a list"),
    ],
)
def test_a_bad_chat_or_template_is_named(lab, tmp_path, template, chat, message):
    (tmp_path / "t.jinja").write_text(template)
    with pytest.raises(TokenmillError, match=message):
        lab([chat], {"template": "t.jinja"})


def test_rendered_text_needs_to_say_what_its_markers_are(lab, tmp_path):
    texts = [
        f"<|start|>{text}<|end|></s>" if n % 3 else text for n, text in enumerate(make_texts(30))
    ]
    write_records(tmp_path / "c.jsonl", [{"text": text} for text in texts])
    with pytest.raises(TokenmillError, match="Set `special_tokens: ids`"):
        lab(None, False)
    shards = lab(None, False, {"special_tokens": "text"}), lab.summary["sources"]["c"]["shards"]
    assert (
        not any(lab.end in ids for ids in shards[0])
        and len(list(tmp_path.glob("results/_shards/c/*"))) == 1
    )
    wanted = [[*lab.tokenizer.encode(text.removesuffix("</s>")).ids, lab.eos] for text in texts]
    assert lab(None, False, {"special_tokens": "ids"}) == wanted


def test_edits_and_filters_see_the_messages(lab):
    chats = [[{"role": "user", "content": f"Ask {n}@b.com"}, CHATS[0][2]] for n in "xy"]
    (ids,) = lab(
        chats, source={"edit": "pii", "annotate": "gopher_quality"}, sample={"dedup": True}
    )
    assert "Ask email@example.com<|end|>" in lab.text(ids)


@pytest.mark.slow
def test_the_recipe_runs(lab, tmp_path):
    tokenmill("init", tmp_path, "--recipe", "midtrain")
    config = yaml.safe_load((ROOT / "config/midtrain.yaml").read_text())
    config["tokenizer"] = {"source": "tok"}
    config["order"]["length"] = 64
    for phase, tokens in zip(config["order"]["phases"], (18_000, 2_000), strict=True):
        phase["tokens"] = tokens
    (tmp_path / "config/config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    pages = [{"text": t, "topic": "xy"[n % 2], "score": n} for n, t in enumerate(make_texts(600))]
    write_records(tmp_path / "data/web/0.jsonl", pages)
    write_records(tmp_path / "data/chat/0.jsonl", [{"messages": chat} for chat in CHATS])
    assert "web/y/3" in tokenmill("run", cwd=tmp_path).output
    rows = package.rows(tmp_path / "results/midtrain/bundle")
    assert {rows.group_of(n) for n in range(-30, 0)} == {"web/x/3", "web/y/3", None}
    assert "<|start|>" in tokenmill("preview", "chat", cwd=tmp_path).stdout
