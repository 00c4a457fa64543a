"""Full size: dry runs of RedPajama-1T, of 60,000 tiny files and of 15T tokens, and `status`.

Real Snakemake plans config/redpajama.yaml against a listing on loopback that has the real counts
and sizes. The exit status is 1 if a target is missed.
"""

import io
import os
import re
import runpy
import subprocess
import sys
import tempfile
from contextlib import chdir, redirect_stderr
from pathlib import Path

import sentencepiece
import yaml
from measure import TOKENMILL, heading, measure, row

from tokenmill.config.load import parse_config
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.runner.jobs.main import run_job
from tokenmill.steps.planning import plan_run

ROOT = Path(__file__).resolve().parents[2]
CPU_SECONDS, PEAK_MB, MOST_JOBS = 30, 400, 400
TINY_FILES = 60_000
STATUS_SHARDS = 5_000


def train_tokenizer(folder: Path) -> str:
    sentencepiece.SentencePieceTrainer.train(
        input=os.__file__, model_prefix=str(folder / "tokenizer"), vocab_size=500, minloglevel=2
    )
    return str(folder / "tokenizer.model")


def dry_run(label: str, folder: Path, config: dict) -> tuple[float, float, int]:
    """Print and return the CPU seconds, peak megabytes and jobs of `snakemake -n`."""
    (path := folder / "scale.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    command = [sys.executable, "-m", "snakemake", "-n", "--cores", "1"]
    with (log := folder / "dry-run.log").open("w") as output:
        process = subprocess.Popen(
            [*command, "--configfile", path, "--directory", folder],
            cwd=ROOT,
            stdout=output,
            stderr=output,
        )
        _, status, usage = os.wait4(process.pid, 0)
    text = log.read_text()
    if status:
        sys.exit(text[-3000:])
    seconds = usage.ru_utime + usage.ru_stime
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    jobs = int(re.findall(r"^total +(\d+)", text, re.MULTILINE)[-1])
    print(f"{label}: {jobs:,} jobs, {seconds:.1f} CPU s, {megabytes:.0f} MB")
    return seconds, megabytes, jobs


def redpajama(folder: Path, tokenizer: str) -> bool:
    hosts = runpy.run_path(str(ROOT / "tests/hosts.py"))
    config = yaml.safe_load((ROOT / "config/redpajama.yaml").read_text())
    config["tokenizer"] = {"source": tokenizer}
    config["publish"]["nodes"] = "gpu[01-16]"  # `all` would ask SLURM
    with hosts["Host"]() as mirror:
        hosts["mirror_redpajama"](mirror, hosts["redpajama_sizes"]())
        for source in config["sources"].values():
            source["mirror"] = mirror.url
        runs = [dry_run(f"RedPajama, {how}", folder, config) for how in ("listed", "pinned")]
    return all(seconds < CPU_SECONDS and megabytes < PEAK_MB for seconds, megabytes, _ in runs)


def tiny_files(folder: Path, tokenizer: str) -> bool:
    for chunk in range(10):
        (inside := folder / f"tiny/chunk{chunk}").mkdir(parents=True)
        for number in range(TINY_FILES // 10):
            (inside / f"example_train_{number}.jsonl").write_text('{"text": "A document."}\n')
    config = {"name": "tiny", "tokenizer": {"source": tokenizer}}
    config["sources"] = {"tiny": {"files": "tiny"}}
    return dry_run(f"{TINY_FILES:,} tiny files", folder, config)[2] <= MOST_JOBS


def trillions(folder: Path, tokenizer: str) -> bool:
    """15 trillion tokens in sparse files: what jobs ask for, but for tokenizing and annotating."""
    for name, files in ("web", 24_000), ("code", 9_300):
        (folder / name).mkdir()
        for number in range(files):
            with (folder / f"{name}/{number}.jsonl").open("w") as file:
                file.write('{"text": "A document."}\n' * 200)
                file.truncate(2_000_000_000)
    (folder / "test.jsonl").write_text('{"text": "One of the questions that a model is asked."}\n')
    args = "--seq-length 4096 --global-batch-size 4096 --train-iters 800000 --eval-interval 1000"
    config = {"name": "large", "tokenizer": {"source": tokenizer}, "export": {"flat": True}}
    config["sources"] = {
        "web": {"files": "web", "weight": 0.72},
        "code": {"files": "code", "weight": 0.28},
    }
    config["sample"] = {"dedup": "near", "holdout": {"valid": 1e-4}, "max_epochs": 2}
    config["sample"]["decontaminate"] = {"files": "test.jsonl"}
    config["order"] = {"length": 4096, "phases": [{"tokens": "15T"}]}
    config["trainers"] = {"gpt": {"kind": "megatron-core", "args": f"{args} --eval-iters 1"}}
    jobs, most = dry_run("15T tokens", folder, config)[2], {}
    rules = r"^rule (\w+):$(?:\n .*)*?\n +resources: (?=.*\bmem_mb=(\d+))(?=.*\bruntime=(\d+))"
    for rule, *asked in re.findall(rules, (folder / "dry-run.log").read_text(), re.MULTILINE):
        count, *before = most.get(rule, (0, 0, 0))
        most[rule] = count + 1, *map(max, before, map(int, asked))
    heading("15T tokens", "rule", "jobs", "most MB", "most minutes")
    for rule, figures in most.items():
        row(rule, *figures)
    bounded = [
        figures for rule, figures in most.items() if not rule.startswith(("tokenize", "annotate"))
    ]
    return (
        jobs <= 5000 and max(f[1] for f in bounded) <= 16_000 and max(f[2] for f in bounded) <= 240
    )


def status(folder: Path, tokenizer: str) -> None:
    (folder / "many").mkdir()
    for number in range(STATUS_SHARDS):
        (folder / f"many/{number}.jsonl").write_text('{"text": "A document."}\n')
    config = {"name": "many", "tokenizer": {"source": tokenizer, "engine": "reference"}}
    config |= {"sources": {"many": {"files": "many"}}, "shards": {"size": 30}}
    (folder / "many.yaml").write_text(yaml.safe_dump(config))
    with chdir(folder), redirect_stderr(io.StringIO()):
        plan, loaded, _ = plan_run(parse_config(config))
        freeze_tokenizer(loaded.vocabulary, Path(plan.tokenizer.folder))
        for shard in plan.shards:
            run_job(plan, "tokenize", shard, "1")
    cost = measure(TOKENMILL, "status", "--configfile", "many.yaml", cwd=folder)
    print(f"status of {len(plan.shards):,} finished shards: {cost.cpu:.1f} CPU s")


def main() -> None:
    print(
        f"Targets: under {CPU_SECONDS} CPU s and {PEAK_MB} MB; at most {MOST_JOBS} tiny-file jobs"
    )
    with tempfile.TemporaryDirectory() as name:
        tokenizer = train_tokenizer(folder := Path(name))
        met = [case(folder, tokenizer) for case in (redpajama, tiny_files, trillions)]
        status(folder, tokenizer)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
