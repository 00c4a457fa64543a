"""What a run of FineWeb's size costs beside tokenizing: its dry run, its head, and a job's start.

The exit status is 1 if a target is missed.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from measure import TOKENMILL, alternate, measure
from scale import ROOT, dry_run, train_tokenizer

SNAKEMAKE = [sys.executable, "-P", "-m", "snakemake", "--snakefile", ROOT / "Snakefile"]
SNAKEMAKE += ["--workflow-profile", ROOT / "profiles/default"]
RECORD = '{"text": "A document."}\n'
WATCHED_JOBS = range(5, 45)


def write_run(folder: Path, tokenizer: str, sparse: int, real: int, **settings: object) -> dict:
    """The `sparse` files claim 2 GB each, and take no space."""
    for name in "data", "config":
        (folder / name).mkdir(parents=True)
    for number in range(sparse):
        with (folder / f"data/large-{number}.jsonl.gz").open("wb") as file:
            file.truncate(2 * 10**9)
    for number in range(real):
        (folder / f"data/small-{number}.jsonl").write_text(RECORD)
    config = {"name": "t", "tokenizer": {"source": tokenizer}, "sources": {"s": {"files": "data"}}}
    (folder / "config/config.yaml").write_text(json.dumps(config | settings))
    return config | settings


def large_dry_run(folder: Path, tokenizer: str) -> bool:
    args = "--seq-length 4096 --global-batch-size 1024 --train-iters 3600000"
    trainers = {"gpt": {"kind": "megatron-core", "args": args}}
    config = write_run(folder, tokenizer, 100_000, 0, trainers=trainers)
    seconds, megabytes, jobs = dry_run("100,000 files of 2 GB", folder, config)
    return jobs <= 5000 and seconds <= 60 and megabytes <= 1000


def head_per_job(folder: Path, tokenizer: str, shards: int) -> bool:
    write_run(folder, tokenizer, 0, shards, shards={"size": len(RECORD)})
    command = [*SNAKEMAKE, "--cores", "2"]
    used: list[float] = []
    with psutil.Popen(
        command,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as head:
        for line in head.stdout:
            used += [sum(head.cpu_times()[:2])] * line.startswith(b"Finished job")
            if len(used) > WATCHED_JOBS.stop:
                os.killpg(head.pid, signal.SIGKILL)
                break
    each = (used[WATCHED_JOBS.stop] - used[WATCHED_JOBS.start]) / len(WATCHED_JOBS)
    print(f"the head, {shards:,} shards: {each:.3f} CPU s for each finished job")
    return each < 0.1


def job_start(folder: Path, tokenizer: str, files: int) -> list[object]:
    """The command of one tiny shard's job, with the Snakemake that a cluster starts around it."""
    write_run(folder, tokenizer, files - 1, 1)
    status = [TOKENMILL, "status", "--json"]
    path = json.loads(subprocess.check_output(status, cwd=folder))["shards"][-1]["name"]
    measure(*SNAKEMAKE, path, "--cores", 1, cwd=folder)
    (plan,) = folder.glob("results/t/plans/*.json")
    shard = path.removeprefix("results/_shards/").removesuffix(".npy")
    remote = ["--mode", "remote", "--force", "--target-jobs", f"tokenize_shard:shard={shard}"]
    return ["env", "-C", folder, f"TOKENMILL_PLAN={plan}", *SNAKEMAKE, *remote, "--cores", 1]


def job_starts(folder: Path, tokenizer: str) -> bool:
    sizes = 1, 200_000
    small, large = costs = alternate([job_start(folder / str(n), tokenizer, n) for n in sizes], 5)
    for files, cost in zip(sizes, costs, strict=True):
        print(f"a job's start, {files:,} files: {cost.cpu:.1f} CPU s, {cost.peak_mib:.0f} MiB")
    return large.cpu < 1.2 * small.cpu and large.peak_mib < 1.2 * small.peak_mib


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        tokenizer = train_tokenizer(folder := Path(name))
        met = [large_dry_run(folder / "dry", tokenizer), job_starts(folder / "start", tokenizer)]
        met += [head_per_job(folder / str(n), tokenizer, n) for n in (500, 27_000)]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
