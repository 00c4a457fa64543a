"""Each step after tokenizing, at two sizes and in two ways: scaling.py FOLDER [MILLIONS ...]

The documents go through near-duplicates, an order and staging. `usual` has the default settings.
`spread` divides `shards.job_size` and every buffer by one factor, so that 100 million documents are
partitioned as 10 billion of 1,500 tokens would be. Both must give the same rows and fates. Then the
order is extended by 0.25%, and continued from its middle: with the same files, and with 1% more.
FOLDER needs 700 bytes a document.
"""

import json
import os
import shutil
import sys
import time
from collections import defaultdict
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import xxhash
from measure import TOKENMILL, heading, measure, row

from tokenmill.bundle.order import find_order
from tokenmill.config.load import parse_config
from tokenmill.plan.model import Step
from tokenmill.runner.jobs.head import freeze, frozen_path
from tokenmill.runner.jobs.main import run_job
from tokenmill.steps.planning import plan_run
from tokenmill.steps.sizes import Sizes
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import KINDS, cost_of, needs_of, split_step, steps_through

WORDS, LINE, PER_FILE, LENGTH = 15, 60, 1_000_000, 512
FACTOR = 100
# The default is 300 GB of the 60 TB that 10 billion documents have.
JOB_SIZE = int(0.9 * LINE * 100e6 / 200)
BUFFERS = {
    "formats.spills": ["ROWS_IN_MEMORY"],
    "steps.spread": ["LEAST_BYTES", "MOST_BYTES"],
    "order.cursor": ["ROWS_AT_ONCE"],
}
COUNTERS = ("syscr", "syscw", "rchar", "wchar")


def write_corpus(documents: int) -> None:
    """Of each file's lines, a twentieth are copies, and a twentieth differ in their last word."""
    generator = np.random.default_rng(0)
    common = "the and for you not are was but all can has one out who had new how its may our two"
    common += " her his she him any now get use way day man old see did own say too off per set"
    words = np.array([list(f" {word}".encode()) for word in common.split()], np.uint8)
    if Path("data").exists():  # An earlier start was interrupted.
        return
    Path("data").mkdir()
    earlier = None
    for number in range(documents // PER_FILE):
        lines = words[generator.integers(0, len(words), (PER_FILE, WORDS))].reshape(-1, LINE)
        if earlier is not None:
            lines[::20], lines[1::20, :-4] = earlier[2::20], earlier[3::20, :-4]
        lines[:, 0], earlier = ord("\n"), lines
        lines.tofile(f"data/{number:03d}.txt")


def config_of(name: str, documents: int, more: float = 1, **order: object) -> dict:
    phases = [{"tokens": int(0.8 * (WORDS + 1) * documents * more)}]
    args = f"--seq-length {LENGTH} --global-batch-size 8 --eval-interval 1000 --eval-iters 1"
    args += f" --train-iters {phases[0]['tokens'] // LENGTH // 8} --reset-position-ids"
    spread = {"job_size": JOB_SIZE} if name == "spread" else {}
    part_size = {"part_size": 16_000_000_000 // 10_000} if name == "spread" else {}
    return {
        "name": name,
        "tokenizer": {"source": "openai-community/gpt2"},
        "sources": {"s": {"files": "data", "document": "line"}},
        "shards": {"max_jobs": 4} | spread,
        "sample": {"dedup": "near", "holdout": {"valid": 0.001}} | part_size,
        "order": {"length": LENGTH, "phases": phases, **order},
        "trainers": {"gpt": {"kind": "megatron-core", "args": args}},
        "publish": {"scratch": "scratch", "max_size": 10 * documents},
    }


def start(plan, step: str) -> int:
    """Do a step in a process of its own, which leaves its counts of calls and bytes in a file."""
    if child := os.fork():
        return child
    os.dup2(os.open("jobs.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    for module, names in BUFFERS.items() if plan.config.name == "spread" else ():
        loaded = import_module(f"tokenmill.{module}")
        vars(loaded).update({name: getattr(loaded, name) // FACTOR for name in names})
    run_job(plan, *(["stage", "staged.json"] if step == "stage" else step.split("/")))
    Path(f"io-{os.getpid()}").write_text(Path("/proc/self/io").read_text())
    os._exit(0)


def disk_use(folder: Path) -> tuple[int, int]:
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                status = os.lstat(f"{parent}/{name}")
                sizes[status.st_ino] = status.st_blocks * 512
    return len(sizes), sum(sizes.values())


def run(config: dict, title: str, documents: int) -> None:
    Path("config.yaml").write_text(json.dumps(config))
    measure(TOKENMILL, "run", "annotate", "--configfile", "config.yaml")
    plan = plan_run(parse_config(config)).plan
    freeze(plan, frozen_path(plan))
    survey, left, peak = Survey(plan), defaultdict(list), 0

    @cache
    def add(step: str) -> None:
        if survey.will_run(step):
            for need in needs_of(plan, step):
                if survey.waits_for(step, need):
                    add(need)
            # Steps that are listed together run side by side.
            kind = split_step(step)[0].name
            together = {"await": step, "pack": step, "judge": step.partition("-")[0]}
            left[together.get(kind, kind)].append(step)

    for step in steps_through(plan, "index"):
        add(step)
    totals = defaultdict(lambda: defaultdict(float))
    for steps in *left.values(), ["stage"]:
        running, total = {}, totals[kind := split_step(steps[0])[0].name]
        asked = cost_of(Sizes(plan), steps[0]) if KINDS[kind].cost else None
        while steps or running:
            if steps and len(running) < os.cpu_count():
                step, began = steps.pop(0), time.monotonic()
                running[start(plan, step)] = step, began
                continue
            child, status, usage = os.wait4(-1, 0)
            step, began = running.pop(child)
            assert not status, f"{step} failed: see jobs.log"
            counts = dict(line.split(": ") for line in Path(f"io-{child}").read_text().splitlines())
            Path(f"io-{child}").unlink()
            record = plan.find(step, Step) if KINDS[kind].recorded else None
            amounts = {name: int(counts[name]) for name in COUNTERS}
            amounts |= {"jobs": 1, "cpu": usage.ru_utime + usage.ru_stime}
            amounts["files"] = len(record.files) if record and kind != "await" else 0
            for name, amount in amounts.items():
                total[name] += amount
            total["mib"] = max(total["mib"], usage.ru_maxrss / 1024)
            total["longest"] = max(total["longest"], time.monotonic() - began)
        total["asked"] = asked.memory / 2**20 if asked else 0
        if kind not in ("await", "pack"):
            peak = max(peak, disk_use(plan.paths.run)[1])
    columns = (
        "jobs",
        "CPU s",
        "longest s",
        "MiB",
        "MiB asked",
        "reads",
        "writes",
        "GB read",
        "GB written",
    )
    heading(f"{title}, {documents:,} documents", "step", *columns, "files")
    for kind, t in totals.items():
        calls = (f"{int(t[name]):,}" for name in ("mib", "asked", "syscr", "syscw"))
        row(
            kind,
            int(t["jobs"]),
            t["cpu"],
            t["longest"],
            *calls,
            t["rchar"] / 1e9,
            t["wchar"] / 1e9,
            int(t["files"]),
        )
    print(f"\nThe run's folder held at most {peak / 1e9:.1f} GB between steps.", flush=True)


def outcome(name: str) -> str:
    sample, rows = Path("results", name, "sample"), xxhash.xxh3_128()
    for segment in find_order(sample).segments:
        rows.update(np.load(sample / f"{segment.prefix}.hashes.npy").data)
    for name in "fates.npy", "near_duplicates.npy":
        for part in sorted(sample.rglob(name)):
            rows.update(np.load(part).data)
    return rows.hexdigest()


def continue_run(name: str, documents: int) -> None:
    bundle = Path("results", name, "bundle").resolve()
    past = {"bundle": str(bundle), "samples": find_order(bundle / "data").samples // 2}
    run(config := config_of(name, documents, continue_from=past), f"{name}, continued", documents)
    # Read backwards, these lines are new texts.
    lines = Path("data/000.txt").read_text().split("\n")[: documents // 100]
    Path("data/new.txt").write_text("\n".join(" ".join(line.split()[::-1]) for line in lines))
    run(config, f"{name}, continued with a new file", documents)
    Path("data/new.txt").unlink()


def main() -> None:
    for kind in KINDS.values():  # A job's imports are not part of what grows.
        import_module(f"tokenmill.{kind.job.partition(':')[0]}")
    root = Path(sys.argv[1]).absolute()
    for documents in (int(millions) * 1_000_000 for millions in sys.argv[2:] or (10, 100)):
        (folder := root / str(documents)).mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        write_corpus(documents)
        outcomes = set()
        for name in "usual", "spread":
            run(config_of(name, documents), name, documents)
            outcomes.add(outcome(name))
            if name == "spread":
                run(config_of(name, documents, 1.0025), "spread, extended by 0.25%", documents)
            if name == "spread":
                continue_run(name, documents)
            shutil.rmtree(f"results/{name}"), shutil.rmtree("scratch")
        assert len(outcomes) == 1, "the rows or the fates depend on the partitions"
        os.chdir(root)
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
