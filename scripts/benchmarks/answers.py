"""`tokenmill find` on one core, and a block list of five million hosts: answers.py SAMPLES"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from measure import TOKENMILL, alternate, heading, measure, row

from tokenmill.curate.lists import Listed, read_entries
from tokenmill.readers.model import ReadOptions
from tokenmill.readers.reader import read_texts

files = sorted(Path(sys.argv[1], "c4").absolute().iterdir())
texts = [text for path in files for text in read_texts(str(path), ReadOptions())]
lines = "".join(json.dumps({"text": text}) + "\n" for text in texts)
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    commands, sizes = [], (10, 110)
    for copies in sizes:
        Path(f"{copies}.jsonl").write_text(lines * copies)
        config = {"name": f"r{copies}", "tokenizer": {"source": "openai-community/gpt2"}}
        config["sources"] = {"c4": {"files": f"{copies}.jsonl"}}
        Path(f"{copies}.yaml").write_text(json.dumps(config))
        measure(TOKENMILL, "run", "index", "--configfile", f"{copies}.yaml")
        words = "find", "--text", max(texts, key=len)[:300], "--configfile", f"{copies}.yaml"
        commands.append(["taskset", "-c", 0, TOKENMILL, *words])
    small, large = alternate(commands, 3)
    megabytes = (sizes[1] - sizes[0]) * sum(len(text.encode()) for text in texts) / 1e6
    heading("find", "CPU s on the small run", "MB more", "MB/s")
    row(small.cpu, megabytes, megabytes / (large.cpu - small.cpu))

    Path("hosts.txt").write_text("".join(f"site-{n}.example.org\n" for n in range(5_000_000)))
    began = time.process_time()
    Listed("host", read_entries("hosts.txt", "host"))
    print(f"\nReading 5 million hosts: {time.process_time() - began:.1f} CPU s")
