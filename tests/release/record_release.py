"""Record what a released commit stores, for test_release.py: record_release.py COMMIT

The commit's own code runs on made-up text, and all that a user would keep goes into COMMIT.tar.gz
beside this file. Run it once for each release. An archive that exists must never be made again.
"""

import http.server
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
from contextlib import chdir
from functools import partial
from pathlib import Path

import sentencepiece

HERE = Path(__file__).resolve().parent
WORDS = """the a mill wheel grain river stone flour sack miller turns grinds carries fills slowly
under over beside morning evening cold wet heavy fine coarse barley oats bridge cart horse"""
FLAGS = "--seq-length 32 --global-batch-size 4 --train-iters 20 --eval-interval 10 --eval-iters 1"


def texts(count, seed):
    generator = random.Random(seed)

    def sentence():
        return " ".join(generator.choices(WORDS.split(), k=generator.randint(3, 9))).capitalize()

    return [". ".join(sentence() for _ in range(generator.randint(2, 5))) for _ in range(count)]


def write_jsonl(path, documents):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def write_inputs(url):
    write_jsonl("data/local/large.jsonl", [*texts(150, 0), "", *texts(3, 0)])
    for number, text in enumerate(texts(70, 1)):
        write_jsonl(f"data/local/tiny/{number:02d}.jsonl", [text])
    write_jsonl("served/remote.jsonl", texts(150, 2))
    write_jsonl("benchmark.jsonl", texts(2, 2))
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts(300, 3)),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    Path("tokenizer.model").write_bytes(model.getvalue())
    windows = {"previous": 8, "decoder": 8, "counts": {"train": 10, "test": 2}}
    gpt = {
        "name": "gpt",
        "tokenizer": {"source": "tokenizer.model", "bos": True},
        "sources": {
            "local": {"files": "data/local", "weight": 0.6},
            "remote": {"files": f"{url}/remote.jsonl", "weight": 0.4},
        },
        "shards": {"size": 12_000},
        "sample": {
            "tokens": 5000,
            "holdout": {"valid": 0.1, "test": 0.1},
            "dedup": True,
            "decontaminate": {"files": "benchmark.jsonl"},
        },
        "trainers": {
            "core": {"kind": "megatron-core", "version": "0.16", "args": FLAGS},
            "deepspeed": {"kind": "megatron-deepspeed", "args": FLAGS},
            "cepe": {"kind": "cepe", **windows},
        },
        "export": {"flat": True, "mds": {"length": 16}},
    }
    bert = {
        "name": "bert",
        "tokenizer": {"source": "tokenizer.model", "unit": "sentence"},
        "sources": {"local": {"files": "data/local/large.jsonl"}},
        "sample": {"holdout": {"valid": 0.1, "test": 0.1}},
        "trainers": {"old": {"kind": "megatron-deepspeed-bert", "args": FLAGS}},
    }
    for config in gpt, bert:
        Path(f"{config['name']}.yaml").write_text(json.dumps(config, indent=1))


def record_order(tokenmill):
    """A curated order, then one that continues it after a file was added."""
    documents = texts(300, 4)
    copies = [f"{text} again" for text in documents[:40]]
    Path("data/web").mkdir()
    with open("data/web/a.jsonl", "w") as file:
        for number, text in enumerate(documents + copies):
            print(json.dumps({"text": text, "url": f"u{number}", "score": number % 5}), file=file)
    quality = {"gopher_quality": {"min_words": 8, "min_stop_words": None}}
    web = {"files": "data/web", "fields": ["url"], "keep": {"score": {"min": 1}}}
    phases = [
        {"name": "main", "tokens": 64 * 32, "mix": {"web": 3, "local": 1}},
        {"name": "anneal", "tokens": 24 * 32, "packing": "best-fit", "mix": {"web": 1}},
    ]
    args = f"{FLAGS} --eod-mask-loss"
    config = {
        "name": "order",
        "tokenizer": {"source": "tokenizer.model", "bos": True},
        "sources": {"web": web | {"filters": quality}, "local": {"files": "data/local"}},
        "sample": {"holdout": {"valid": 0.1}, "dedup": "near", "part_size": 4000},
        "order": {"length": 32, "phases": phases, "drop": [{"samples": [4, 8]}]},
        "trainers": {"core": {"kind": "megatron-core", "version": "0.16", "args": args}},
    }
    Path("first.yaml").write_text(json.dumps(config, indent=1))
    tokenmill("run", "prepare", "--configfile", "first.yaml")
    records = ({"text": text, "url": "new", "score": 3} for text in texts(50, 5))
    Path("data/web/b.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    bundle = f"results/order/{os.readlink('results/order/bundle')}"
    config["order"]["continue_from"] = {"bundle": bundle, "samples": 40}
    Path("order.yaml").write_text(json.dumps(config, indent=1))
    tokenmill("run", "prepare", "--configfile", "order.yaml")
    trace = tokenmill("trace", "--iteration=9-12", "--json", "--configfile=order.yaml")
    Path("order-trace.json").write_text(trace)
    tokenmill("stage", "results/order/bundle", "--scratch=scratch", "--as=/data")


def record(commit, code):
    def tokenmill(*words):
        environment = os.environ | {"PYTHONPATH": str(code / "scripts")}
        command = [sys.executable, "-m", "tokenmill", *words]
        return subprocess.check_output(command, env=environment, text=True)

    handler = partial(http.server.SimpleHTTPRequestHandler, directory="served")
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    write_inputs(f"http://127.0.0.1:{server.server_port}")
    for name in "gpt", "bert":
        tokenmill("run", "prepare", "--configfile", f"{name}.yaml")
        which = ["--for", "core"] if name == "gpt" else []
        trace = tokenmill("trace", "--iteration=3", "--json", f"--configfile={name}.yaml", *which)
        Path(f"{name}-trace.json").write_text(trace)
    # With --as, no path of this machine enters the staged descriptions.
    tokenmill("stage", "results/gpt/bundle", "--scratch=scratch", "--as=/data", "--for=core")
    if (code / "docs/order.md").exists():
        record_order(tokenmill)
    kept = sorted(set(os.listdir()) - {"served", "logs", ".snakemake"})
    # The POSIX format keeps times to the nanosecond, and the records compare them.
    tar = ["tar", "--format=posix", "--numeric-owner", "-czf", HERE / f"{commit}.tar.gz"]
    subprocess.run([*tar, *kept], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as run, chdir(run):
        archive = subprocess.check_output(["git", "archive", sys.argv[1]], cwd=HERE.parents[1])
        subprocess.run(["tar", "-xC", code], input=archive, check=True)
        record(sys.argv[1], Path(code))
