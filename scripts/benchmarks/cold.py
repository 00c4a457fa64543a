"""Writing a segment from a cold and a warm cache, by several installations: cold.py VENV ...

A million documents of each length. Their shards leave the page cache before a cold round.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from measure import heading, measure, row

DOCUMENTS, ROUNDS = 1_000_000, 2
JOB = """
import sys, runpy, tokenmill, atexit
atexit.register(lambda: print(open("/proc/self/io").read().split()[5]))
runpy.run_path(tokenmill.__path__[0] + "/launch.py", run_name="__main__")
"""


def write_ids(tokens: int) -> None:
    Path("data").mkdir()
    for number in range(10):
        ids = np.random.default_rng(number).integers(0, 50_000, (DOCUMENTS // 10, tokens), "<u2")
        ids[:, -1] = 50_256
        ids.tofile(f"data/{number}.bin")


def write_segment(venv: Path, name: str, is_cold: bool) -> tuple[float, float, int]:
    for path in Path("results", name, "sample/train").iterdir():
        path.unlink()
    os.sync()
    for path in Path("results/_shards").rglob("*.npy"):
        with path.open("rb") as file:
            if is_cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while not is_cold and file.read(1 << 24):
                pass
    words = [venv / "bin/python", "-c", JOB, f"results/{name}/plan.json", "segment", "0" * 12]
    before, began = os.times(), time.monotonic()
    reads = int(subprocess.run(words, check=True, capture_output=True).stdout)
    return time.monotonic() - began, sum(os.times()[2:4]) - sum(before[2:4]), reads


venvs = [Path(word).absolute() for word in sys.argv[1:]]
heading("Segments", "tokens a document", "venv", "cache", "seconds", "CPU s", "reads")
for tokens in 20, 500:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_ids(tokens)
        for number, venv in enumerate(venvs):
            config = {"name": f"r{number}", "tokenizer": {"source": "openai-community/gpt2"}}
            config["sources"] = {"s": {"tokenized": "data"}}
            config["order"] = {"length": 4096, "phases": [{"tokens": DOCUMENTS * tokens - 8192}]}
            Path("config.yaml").write_text(json.dumps(config))
            measure(venv / "bin/tokenmill", "run", "sample", "--configfile", "config.yaml")
        for is_cold in True, False:
            rounds = [
                [write_segment(venv, f"r{number}", is_cold) for number, venv in enumerate(venvs)]
                for _ in range(ROUNDS)
            ]
            for venv, costs in zip(venvs, zip(*rounds, strict=True), strict=True):
                row(
                    tokens, venv, "cold" if is_cold else "warm", *map(min, zip(*costs, strict=True))
                )
