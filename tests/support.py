"""Ways to make inputs and run tokenmill, shared by the tests."""

import contextlib
import functools
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from tokenmill.config.load import parse_config
from tokenmill.formats.indexed import Indexed
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.runner.jobs.head import freeze, frozen_path
from tokenmill.runner.jobs.main import run_job
from tokenmill.steps.planning import plan_run
from tokenmill.steps.table import needs_of, split_step, steps_through

ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
SAMPLES = ROOT.parent / "shared/samples"
ORACLE_PYTHON = ROOT / ".venv-oracle/bin/python"
# This is `snakemake` with its unused imports put off, which saves a third of each start.
QUICK_SNAKEMAKE = sys.executable, "-P", "-m", "tokenmill.runner.snakemake.start"
VOCAB_SIZE = 1000  # of the `model` fixture

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="../shared/samples is absent")


@functools.cache
def _words():
    text = Path(random.__file__).read_text() + Path(subprocess.__file__).read_text()
    return sorted({word for word in text.split() if word.isalpha() and word.islower()})


def make_texts(count, seed=0, words=(5, 60)):
    """Distinct documents of made-up sentences."""
    generator = random.Random(seed)

    def text(number):
        chosen = generator.choices(_words(), k=generator.randint(*words))
        sentences = [" ".join(chosen[at : at + 8]) for at in range(0, len(chosen), 8)]
        return " ".join(f"{s.capitalize()}." for s in [*sentences, f"this is {seed} {number} here"])

    return [text(number) for number in range(count)]


def write_jsonl(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def write_config(folder, config):
    (folder / "config").mkdir(parents=True, exist_ok=True)
    plain = json.loads(json.dumps(config, default=str))
    (folder / "config/config.yaml").write_text(yaml.safe_dump(plain, sort_keys=False))


def run(*command, cwd=None, status=0, env=None, timeout=600):
    """Run a program and require its exit status. `.output` is stdout and stderr together."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    done.output = done.stdout + done.stderr
    assert status is None or done.returncode == status, done.output[-6000:]
    return done


def tokenmill(*words, **options):
    done = run(BIN / "tokenmill", *words, **options)
    assert "Traceback" not in done.stderr, done.stderr[-6000:]
    return done


def snakemake(folder, *words, program=QUICK_SNAKEMAKE, **options):
    """Real Snakemake, from the checkout, on the run in `folder`. It costs some seconds a call."""
    return run(*program, *words, "--cores", 2, "--directory", folder, cwd=ROOT, **options)


def prepare(folder, config):
    """The jobs of the target `prepare`, called in order in this process. Returns summary.json.

    For tests of what the jobs compute. Tests of what reruns use `snakemake`.
    """
    with contextlib.chdir(folder):
        settings = parse_config(json.loads(json.dumps({"name": "t", **config}, default=str)))
        plan, tokenizer, _ = plan_run(settings)
        if tokenizer:
            freeze_tokenizer(tokenizer.vocabulary, Path(plan.tokenizer.folder))
        freeze(plan, frozen_path(plan))
        for step in plan.named("download"):
            run_job(plan, *step.split("/"))
        if not tokenizer and not plan.tokenizer.path.exists():
            run_job(plan, "train_tokenizer")
        for shard in plan.shards:
            run_job(plan, "tokenize", shard, "1")

        @functools.cache
        def do(step):
            for need in needs_of(plan, step):
                if need.startswith("await/") or split_step(need)[0].is_pass:
                    do(need)
            run_job(plan, *step.split("/"))

        for step in [*steps_through(plan, "index"), "summary/index"]:
            do(step)
        return json.loads(plan.paths.summary.read_text())


def read_summary(folder, name="t"):
    return json.loads((folder / "results" / name / "summary.json").read_text())


def read_shard(path):
    """A shard's documents as lists of ids, read as its users would."""
    data = np.load(path)
    lengths, tokens = data[1 : data[0] + 1], data[data[0] + 1 :]
    return [ids.tolist() for ids in np.split(tokens, np.cumsum(lengths))[:-1]]


def source_documents(folder, summary, source):
    return [
        ids for path in summary["sources"][source]["shards"] for ids in read_shard(folder / path)
    ]


def oracle(script, *words, prefix=(), **options):
    """Run tests/oracle/SCRIPT.py beside real megatron-core, and parse the JSON that it prints."""
    assert ORACLE_PYTHON.exists(), "the oracle environment is missing: run `make test-all`"
    done = run(*prefix, ORACLE_PYTHON, ROOT / f"tests/oracle/{script}.py", *words, **options)
    return json.loads(done.stdout[done.stdout.index("{") :])


def split_documents(folder, summary):
    """{split: {source: [ids]}}, from the exported prefixes."""

    def documents(prefixes):
        opened = [Indexed(folder / prefix) for prefix in prefixes]
        return [tuple(data.document(n).tolist()) for data in opened for n in range(data.documents)]

    return {
        split: {name: documents(source["prefixes"]) for name, source in sources.items()}
        for split, sources in summary["splits"].items()
    }
