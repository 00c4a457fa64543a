"""A chat's ids are those of transformers' apply_chat_template, in releases 4 and 5."""

import json

import numpy as np
import pytest

import tokenmill as package
from chatting import TEMPLATES, make_chats, write_tokenizer
from curating import write_records
from support import ROOT, oracle, prepare
from tokenmill.tokenizer.load import fetch_from_hub

pytestmark = pytest.mark.oracle
AWKWARD = [" spaced \n\n", "naïve 日本語 👩‍👩‍👧\r\n", "\n1234 <b>"]
CHATS = [
    *make_chats(9),
    [{"role": r, "content": t} for t in AWKWARD for r in ("user", "assistant")],
]


def test_ids_and_masks_equal_transformers(tmp_path):
    write_records(tmp_path / "c.jsonl", [{"messages": chat} for chat in CHATS])
    jobs = {"smol": (str(fetch_from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")), None, CHATS)}
    for metaspace in False, True:
        write_tokenizer(folder := tmp_path / f"tok{metaspace:d}", metaspace)
        jobs |= {
            f"{folder.name}-{n}": (str(folder), t, CHATS) for n, t in enumerate(TEMPLATES.values())
        }
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    releases = {}, {"PYTHONPATH": str(ROOT / ".venv-transformers5")}
    found = [oracle("render_chats", tmp_path / "jobs.json", env=env) for env in releases]
    for name, (source, template, _) in jobs.items():
        chat = {"loss": "assistant"}
        if template:
            (tmp_path / "t.jinja").write_text(template)
            chat["template"] = "t.jinja"
        sources, tokenizer = (
            {"c": {"files": "c.jsonl", "chat": chat}},
            {"source": source, "eos": False},
        )
        config = {
            "name": name,
            "tokenizer": tokenizer,
            "sources": sources,
            "export": {"flat": True},
        }
        prepare(tmp_path, config)
        bundle = tmp_path / "results" / name / "bundle"
        mask = np.fromfile(bundle / "data/flat/train.mask", bool)
        # Release 5 leaves out the step of SmolLM2's tokenizer.json that splits at digits.
        for ids, masks in (zip(*each[name], strict=True) for each in found[: 2 if template else 1]):
            assert [each.tolist() for each in package.open(bundle)] == list(ids), name
            assert masks[0] is None or mask.tolist() == np.concatenate(masks).tolist(), name
        assert 0.1 < mask.mean() < 0.6
