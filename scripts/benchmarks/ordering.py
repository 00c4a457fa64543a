"""Writing an order beside exporting the same tokens: ordering.py CORPUS [COPIES ...]"""

import gzip
import json
import os
import sys
import tempfile
from pathlib import Path

from measure import TOKENMILL, alternate, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record, write_json
from tokenmill.plan.model import Plan

LAUNCH = Path(tokenmill.__file__).with_name("launch.py")
LENGTH = 4096


def jobs(name: str, *kinds: str, **settings: object) -> list[list[object]]:
    """Run the target `sample`, and return commands that do its one job of each kind again."""
    config = {
        "name": name,
        "tokenizer": {"source": "openai-community/gpt2"},
        "sources": {"en": {"files": "data"}},
        "shards": {"max_jobs": 2},
    }
    Path("config.yaml").write_text(json.dumps(config | settings))
    measure(TOKENMILL, "run", "sample", "--configfile", "config.yaml")
    plan = read_record(Path(f"results/{name}/plan.json"), Plan)
    plan.forced = set(plan.steps)
    write_json(path := Path(f"{name}.json"), plan)
    steps = (step for kind in kinds for step in plan.named(kind))
    return [[sys.executable, "-P", LAUNCH, path, *step.split("/")] for step in steps]


english = Path(sys.argv[1]).absolute() / "en.jsonl.gz"
columns = "export CPU s", "segment", "ratio", "MiB", "planning", "MiB", "ratio with planning"
heading("Writing an order", "million tokens", *columns)
for copies in map(int, sys.argv[2:] or (3, 25)):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("data").mkdir()
        for number in range(copies):
            last = gzip.compress(b'{"text": "%d"}\n' % number)  # Mere copies would be refused.
            Path(f"data/{number:02d}.jsonl.gz").write_bytes(english.read_bytes() + last)
        commands = jobs("plain", "export")
        tokens = json.loads(Path("results/plain/summary.json").read_text())["sources"]["en"][
            "tokens"
        ]
        order = {"length": LENGTH, "phases": [{"tokens": tokens - LENGTH}]}
        export, segment, queue = alternate(commands + jobs("o", "segment", "queue", order=order), 3)
        row(
            round(tokens / 1e6), export.cpu, segment.cpu, segment.cpu / export.cpu,
            round(segment.peak_mib), queue.cpu, round(queue.peak_mib),
            (segment.cpu + queue.cpu) / export.cpu,
        )  # fmt: skip
