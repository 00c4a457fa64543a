"""Edits beside datatrove's, and 500 groups beside one: recipes.py SAMPLES PEERS_PYTHON"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import TOKENMILL, alternate, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record, write_json
from tokenmill.edit.c4_lines import c4_lines
from tokenmill.edit.pii import pii
from tokenmill.plan.model import Plan
from tokenmill.readers.model import ReadOptions
from tokenmill.readers.reader import read_texts

LAUNCH = [sys.executable, "-P", Path(tokenmill.__file__).with_name("launch.py")]
DOCUMENTS = 1_000_000
PEER = """
import json, sys
from datatrove.data import Document
from datatrove.pipeline.filters import C4QualityFilter

rules, documents = C4QualityFilter(), [Document(text, "") for text in json.load(sys.stdin)]
print(json.dumps([each.text if rules.filter(each) is True else None for each in documents]))
"""


def speed(edit, texts: list[str]) -> float:
    seconds = []
    for _ in range(7):
        began = time.process_time()
        list(map(edit, texts))
        seconds.append(time.process_time() - began)
    return sum(len(text.encode()) for text in texts) / 1e6 / min(seconds)


def editing(samples: Path, python: str) -> None:
    heading("Edits", "samples", "documents", "equal to datatrove's c4_lines", "MB/s of both")
    for name in "c4", "dolma", "fineweb", "redpajama":
        files = sorted(path for path in (samples / name).rglob("*.*") if path.is_file())
        texts = [text for path in files for text in read_texts(str(path), ReadOptions(), True)]
        done = subprocess.run(
            [python, "-c", PEER],
            input=json.dumps(texts),
            capture_output=True,
            text=True,
            check=True,
        )
        equal = sum(c4_lines(a) == b for a, b in zip(texts, json.loads(done.stdout), strict=True))
        row(name, len(texts), equal, speed(lambda text: c4_lines(pii(text)), texts))
    heading("pii on hostile text", "repeated", "MB/s on 0.1 MB", "on 1 MB")
    for unit in "a-", "a@", "a@a.", "1.", "1.2.3.4 ", "2001:":
        row(unit, *(speed(pii, [unit * (size // len(unit))]) for size in (10**5, 10**6)))


def grouping() -> None:
    generator = np.random.default_rng(0)
    with open("a.jsonl", "w") as file:
        for number, words in enumerate(generator.integers(5, 100, DOCUMENTS).tolist()):
            record = {"text": f"{number}" + " the" * words, "one": 0, "many": number % 500}
            print(json.dumps(record), file=file)
    heading("Groups", "packing", "CPU s of 1 group", "of 500", "ratio")
    for packing in "concat", "best-fit":
        costs = []
        for field in "one", "many":
            source = {"files": "a.jsonl", "fields": ["one", "many"], "group_by": {field: {}}}
            config = {"name": field, "tokenizer": {"source": "openai-community/gpt2"}}
            order = {"length": 512, "packing": packing, "phases": [{"tokens": 45 * DOCUMENTS}]}
            Path("c.yaml").write_text(
                json.dumps(config | {"sources": {"a": source}, "order": order})
            )
            measure(TOKENMILL, "run", "sample", "--configfile", "c.yaml")
            plan = read_record(Path(f"results/{field}/plan.json"), Plan)
            plan.forced = set(plan.steps)
            write_json(Path("forced.json"), plan)
            steps = (
                s for kind in ("groups", "queue", "segment", "order") for s in plan.named(kind)
            )
            jobs = [[*LAUNCH, "forced.json", *step.split("/")] for step in steps]
            costs.append(sum(cost.cpu for cost in alternate(jobs, 2)))
        row(packing, *costs, costs[1] / costs[0])


editing(Path(sys.argv[1]), sys.argv[2])
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    grouping()
