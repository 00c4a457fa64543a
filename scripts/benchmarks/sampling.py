"""Selection and planning on synthetic sidecars: sampling.py [MILLIONS OF ROWS ...]"""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from measure import heading, measure, row

import tokenmill
from tokenmill.base.files import write_json
from tokenmill.config.load import parse_config
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.sidecar import ROW_GROUP, SidecarWriter
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.steps.planning import plan_run
from tokenmill.steps.records import Checked, CheckedShard, CheckedSource, Selection

ROWS_PER_SHARD = 2_500_000
MEAN_TOKENS = 500


def plan_for(rows: int, sample: dict[str, object], **more: object) -> Plan:
    Path("data").mkdir(exist_ok=True)
    for number in range(rows // ROWS_PER_SHARD):
        Path(f"data/{number:03d}.jsonl").touch()
    config = {
        "name": "bench",
        "tokenizer": {"source": "openai-community/gpt2"},
        "sources": {"text": {"files": "data"}},
        "sample": {"holdout": {"valid": 0.001}, **sample},
    }
    plan, tokenizer, _ = plan_run(parse_config(config | more))
    freeze_tokenizer(tokenizer.vocabulary, Path(plan.tokenizer.folder))
    return plan


def write_sidecars(plan: Plan, rows: int) -> None:
    generator, shards = np.random.default_rng(0), []
    for path in map(plan.paths.shard, plan.shards):
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = SidecarWriter(sidecar_path(path))
        for lines in np.array_split(np.arange(ROWS_PER_SHARD), ROWS_PER_SHARD // ROW_GROUP):
            # Drawing from five times as many texts makes about a tenth of them repeats.
            texts = generator.integers(0, 5 * rows, len(lines), np.uint64)
            tokens = generator.integers(1, 2 * MEAN_TOKENS, len(lines))
            writer.append(
                hash=texts * 0x9E3779B97F4A7C15, tokens=tokens, file=lines * 0, line=lines
            )
        writer.close()
        shards.append(
            CheckedShard(
                str(path.relative_to(plan.paths.shards)), documents=ROWS_PER_SHARD, bases=[0]
            )
        )
    source = CheckedSource(shards, documents=rows)
    write_json(plan.paths.marker("check"), Checked(vocab_size=1000, sources={"text": source}))


heading("Sampling", "million rows", "work", "CPU s", "s per 10M", "MiB", "documents kept")
for millions in map(int, sys.argv[1:] or (10, 100)):
    count = millions * 10**6
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_sidecars(plan_for(count, {}), count)
        cases = {"budget": {"tokens": count * MEAN_TOKENS // 2}, "dedup": {"dedup": True}}
        for work, settings in cases.items():
            write_json(Path("plan.json"), frozen := plan_for(count, settings))
            launcher = Path(tokenmill.__file__).with_name("launch.py")
            cost = measure(sys.executable, "-P", launcher, "plan.json", "select")
            kept = frozen.read("select", Selection).sources["text"].fates["train"].documents
            row(
                millions,
                work,
                cost.cpu,
                10 * cost.cpu / millions,
                round(cost.peak_mib),
                f"{kept:,}",
            )
        for packing in "concat", "best-fit":
            phases = [{"tokens": int(0.85 * count * MEAN_TOKENS)}]
            order = {"length": 4096, "packing": packing, "phases": phases}
            write_json(Path("plan.json"), plan_for(count, settings, order=order))
            cost = measure(sys.executable, "-P", launcher, "plan.json", "queue", "text")
            work = f"an order, {packing}"
            row(millions, work, cost.cpu, 10 * cost.cpu / millions, round(cost.peak_mib), "")
