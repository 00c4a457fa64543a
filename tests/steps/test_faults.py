"""Of the shards that e90833e made, just those that it got wrong are tokenized again."""

import contextlib
import json

import numpy as np
import pytest

from curating import write_records
from support import prepare
from tokenmill.config.load import parse_config
from tokenmill.steps.planning import plan_run
from tokenmill.steps.staleness import Survey

TURNS = [{"role": "user", "content": "Where?"}, {"role": "bot", "content": "Here."}]


def faults(folder, model, source, **receipt):
    """What is found once the source's receipts are as that release wrote them."""
    config = {"name": "t", "tokenizer": {"source": str(model)}, "sources": {"a": source}}
    prepare(folder, config)
    for path in folder.rglob("*.receipt.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"rules": 1} | receipt))
    with contextlib.chdir(folder):
        return " ".join(Survey(plan_run(parse_config(config)).plan).mended_faults())


@pytest.mark.parametrize(
    ("record", "path", "was_wrong"),
    [
        ({"m": TURNS}, "m", False),
        ({"m": TURNS[0]}, "m", False),
        ({"body": {"m": TURNS}}, "body.m", True),
        ({"m": {"role": ["user", "bot"], "content": ["Where?", "Here."]}}, "m", True),
    ],
)
def test_chats(tmp_path, model, record, path, was_wrong):
    write_records(tmp_path / "a.jsonl", [record])
    source = {"files": "a.jsonl", "text_field": [f"{path}.role", f"{path}.content"]}
    assert ("out of order" in faults(tmp_path, model, source)) == was_wrong


@pytest.mark.parametrize(
    ("notice", "was_wrong"),
    [
        ("a quote in line 2 makes one row of lines 2 to 4", True),
        ("it holds </s>, which is tokenized as plain text, not as a special token", True),
        ("passed over, as not data: README.md, part-1", True),
        ("passed over, as not data: README.md, a.png and 3 more", False),
        ("named like test or validation data, but read with the rest: test.txt. To keep", True),
        (
            "named like test or validation data, but read with the rest: test_plan.md. To keep",
            False,
        ),
    ],
)
def test_notices_that_are_now_refusals(tmp_path, model, notice, was_wrong):
    write_records(tmp_path / "a.jsonl", [{"text": "a"}])
    assert (
        bool(faults(tmp_path, model, {"files": "a.jsonl"}, notices=[f"a: {notice}"])) == was_wrong
    )


@pytest.mark.parametrize(("ids", "was_wrong"), [([1, 5, 6, 2], False), ([5, 1, 6, 2], True)])
def test_imports(tmp_path, model, ids, was_wrong):
    np.save(tmp_path / "a.npy", [1, len(ids), *ids])
    assert bool(faults(tmp_path, model, {"tokenized": "a.npy"})) == was_wrong
