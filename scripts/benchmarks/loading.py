"""Reading an order's rows beside a bare loop over the same file: loading.py CORPUS [COPIES]"""

import gzip
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import TOKENMILL, heading, measure, row

import tokenmill
from tokenmill.bundle.order import find_order

LENGTH = 4096
ROUNDS = 25
LEAST_RATIO = 0.2


def bare(data: Path) -> None:
    for segment in find_order(data).segments:
        # A slice of an np.memmap is slow to make, which would flatter the loader.
        tokens = np.asarray(np.memmap(data / f"{segment.prefix}.bin", "<u2", "r"))
        for start in range(0, len(tokens), LENGTH + 1):
            tokens[start : start + LENGTH + 1].astype(np.int64)


def loader(data: Path) -> None:
    rows = tokenmill.rows(data)
    for batch in tokenmill.Batches(rows, 8):
        for number in batch:
            rows[number]


def seconds(read, data: Path) -> float:
    started = time.process_time()
    read(data)
    return time.process_time() - started


english = Path(sys.argv[1]).absolute() / "en.jsonl.gz"
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("data").mkdir()
    for number in range(int(sys.argv[2]) if sys.argv[2:] else 3):
        last = gzip.compress(b'{"text": "%d"}\n' % number)  # Mere copies would be refused.
        Path(f"data/{number:02d}.jsonl.gz").write_bytes(english.read_bytes() + last)
    config = {
        "name": "t",
        "tokenizer": {"source": "openai-community/gpt2"},
        "sources": {"en": {"files": "data"}},
    }
    Path("config.yaml").write_text(json.dumps(config))
    measure(TOKENMILL, "run", "check", "--configfile", "config.yaml")
    tokens = json.loads(Path("results/t/summary.json").read_text())["sources"]["en"]["tokens"]
    config["order"] = {"length": LENGTH, "phases": [{"tokens": tokens - LENGTH}]}
    Path("config.yaml").write_text(json.dumps(config))
    measure(TOKENMILL, "run", "prepare", "--configfile", "config.yaml")
    data = Path("results/t/bundle/data")
    rounds = [(seconds(bare, data), seconds(loader, data)) for _ in range(ROUNDS)]
    (least, ours), rows = map(min, zip(*rounds, strict=True)), tokenmill.rows(data)
    pieces = np.mean([np.count_nonzero(each["position_ids"] == 0) for each in rows])

columns = "pieces a row", "bare rows/s", "tokenmill rows/s", "ratio"
heading(f"Reading rows of {LENGTH:,} in one process", "rows", *columns)
row(len(rows), float(pieces), round(len(rows) / least), round(len(rows) / ours), least / ours)
if least / ours < LEAST_RATIO:
    sys.exit(f"the loader is under {LEAST_RATIO} of the bare loop's speed")
