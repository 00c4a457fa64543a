"""`find` and decontamination on one core, and five million blocked hosts: answers.py SAMPLES"""

import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from measure import TOKENMILL, alternate, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record, write_json
from tokenmill.curate.lists import Listed, read_entries
from tokenmill.plan.model import Plan
from tokenmill.readers.model import ReadOptions
from tokenmill.readers.reader import read_texts

LAUNCH = [sys.executable, "-P", Path(tokenmill.__file__).with_name("launch.py")]
files = sorted(Path(sys.argv[1], "c4").absolute().iterdir())
texts = [text for path in files for text in read_texts(str(path), ReadOptions())]
lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    words, generator = " ".join(texts).split(), random.Random(0)
    items = ({"text": " ".join(generator.choices(words, k=30))} for _ in range(50_000))
    Path("items.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items))
    commands, sizes = {"find": [], "decontamination, 50,000 items": []}, (10, 110)
    finding, matching = commands.values()
    for copies in sizes:
        Path(f"{copies}.jsonl").write_text(lines * copies)
        config = {"name": f"r{copies}", "tokenizer": {"source": "openai-community/gpt2"}}
        config["sources"] = {"c4": {"files": f"{copies}.jsonl"}}
        config["sample"] = {"decontaminate": {"files": "items.jsonl"}}
        Path(f"{copies}.yaml").write_text(json.dumps(config))
        measure(TOKENMILL, "run", "index", "--configfile", f"{copies}.yaml")
        words = "find", "--text", max(texts, key=len)[:300], "--configfile", f"{copies}.yaml"
        finding.append(["taskset", "-c", 0, TOKENMILL, *words])
        plan = read_record(Path(f"results/r{copies}/plan.json"), Plan)
        plan.forced = set(plan.steps)
        write_json(Path(f"{copies}.json"), plan)
        matching.append([*LAUNCH, f"{copies}.json", "overlap", *plan.batches])
    megabytes = (sizes[1] - sizes[0]) * sum(len(text.encode()) for text in texts) / 1e6
    heading("Searches", "search", "CPU s on the small run", "MB more", "MB/s")
    for name, pair in commands.items():
        small, large = alternate(pair, 3)
        row(name, small.cpu, megabytes, megabytes / (large.cpu - small.cpu))

    Path("hosts.txt").write_text("".join(f"site-{n}.example.org\n" for n in range(5_000_000)))
    began = time.process_time()
    Listed("host", read_entries("hosts.txt", "host"))
    print(f"\nReading 5 million hosts: {time.process_time() - began:.1f} CPU s")
