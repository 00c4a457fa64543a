"""Each job's memory and time at two sizes, ten times apart, beside what its rule asks for.

Documents and samples are short, so that their counts show in memory at a size that fits here. A
rule passes if it asks for enough at both sizes, and if its request grows as fast as its use does.
The exit status is 1 if one does not.
"""

import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
from measure import TOKENMILL, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record
from tokenmill.plan.model import Plan
from tokenmill.steps.sizes import Sizes
from tokenmill.steps.table import cost_of, steps_through

LAUNCH = [sys.executable, "-P", Path(tokenmill.__file__).with_name("launch.py")]
SIZES = 1_000_000, 10_000_000  # In documents.
# Use may grow by this much more than the request, in buffers and caches that then stop growing.
BOUNDED_MB = 300
NOISE_SECONDS = 1
LOCAL = ("check", "bundle")  # These run on the head's machine, so they ask for nothing.


def write_run(folder: Path, documents: int) -> None:
    generator = np.random.default_rng(0)
    words = np.array(
        [list(b" " + bytes(generator.integers(97, 123, 3, np.uint8))) for _ in range(999)], np.uint8
    )
    (folder / "data").mkdir()
    for number in range(10):
        lines = words[generator.integers(0, len(words), (documents // 10, 8))].reshape(-1, 32)
        lines[:, -1] = ord("\n")
        lines.tofile(folder / f"data/{number}.txt")
    (folder / "test.txt").write_bytes(lines[:100].tobytes())
    args = f"--seq-length 4 --global-batch-size 100 --train-iters {documents // 30}"
    config = {
        "name": "t",
        "tokenizer": {"source": "openai-community/gpt2"},
        "sources": {"s": {"files": "data", "document": "line"}},
        "shards": {"max_jobs": 1},
        "sample": {
            "dedup": True,
            "decontaminate": {"files": "test.txt"},
            "part_size": 16 * documents,
        },
        "export": {"flat": True, "parquet": True, "mds": {}},
        "trainers": {"gpt": {"kind": "megatron-core", "args": args}},
        "publish": {"scratch": "scratch"},
    }
    (folder / "config").mkdir()
    (folder / "config/config.yaml").write_text(json.dumps(config))


def run_jobs(documents: int) -> dict[str, tuple[float, ...]]:
    """For each job: the megabytes that it used and asked for, then the seconds likewise."""
    found = {}
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_run(Path(folder), documents)
        measure(TOKENMILL, "run", "download")  # This freezes the plan.
        plan = read_record(frozen := Path("results/t/plan.json"), Plan)
        for job in *plan.shared, *steps_through(plan, "index"), "stage":
            words = ["stage", "staged.json"] if job == "stage" else job.split("/")
            asked = None if job in LOCAL else cost_of(Sizes(plan), job)
            used = measure(*LAUNCH, frozen, *words)
            if asked:
                label = job if job.startswith("convert") else words[0]
                found[label] = used.peak_mib * 1.049, asked.memory / 1e6, used.wall, asked.seconds
    return found


def main() -> None:
    small, large = map(run_jobs, SIZES)
    heading(
        "Resources", "job", "MB used", "MB asked", "s used", "s asked, besides 10 minutes", "holds"
    )
    verdicts = []
    for job, before in small.items():
        used, asked, took, allowed = zip(before, large[job], strict=True)
        enough = used[0] < asked[0] and used[1] < asked[1]
        grows = used[1] - used[0] < asked[1] - asked[0] + BOUNDED_MB
        in_time = took[1] - took[0] < allowed[1] - allowed[0] + NOISE_SECONDS
        verdicts.append(enough and grows and in_time)
        row(job, *(f"{a:,.0f}, {b:,.0f}" for a, b in (used, asked, took, allowed)), verdicts[-1])
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
