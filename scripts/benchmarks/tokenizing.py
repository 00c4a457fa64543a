"""Tokenizing beside the bare loop and the peers, and the later stages beside tokenizing."""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from isal import igzip
from measure import TOKENMILL, alternate, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record
from tokenmill.plan.model import Plan
from tokenmill.tokenizer.load import load_vocabulary

HERE = Path(__file__).parent
OTHERS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
)
PEER_DOCUMENTS = 9000  # 19 MB: they would take minutes on the whole file


def run_config(tokenizer: object, files: Path) -> dict:
    args = "--seq-length 4096 --global-batch-size 64 --train-iters 700"
    return {
        "name": "bench",
        "tokenizer": {"source": str(tokenizer)},
        "sources": {"en": {"files": str(files)}},
        "sample": {"holdout": {"valid": 0.001, "test": 0.001}},
        "trainers": {"gpt": {"kind": "megatron-core", "args": args}},
    }


class Bench:
    def __init__(self, args: argparse.Namespace, work: Path) -> None:
        self.args, self.work = args, work
        self.english = args.corpus / "en.jsonl.gz"
        self.sizes = json.loads((args.corpus / "MANIFEST.json").read_text())["files"]
        self.megabytes = self.sizes["en"]["text_bytes"] / 1e6
        self.gpt2 = load_vocabulary("openai-community/gpt2").path
        self.tokenizers = {"GPT-2": self.gpt2}
        if args.sentencepiece.exists():
            self.tokenizers["SentencePiece"] = shutil.copy(args.sentencepiece, work / "sp.model")

    def ours(self, path: Path, tokenizer: object, threads: int = 1) -> list[object]:
        out = self.work / f"{threads}.npy"
        return [TOKENMILL, "tokenize", path, out, "--tokenizer", tokenizer, "--threads", threads]

    def texts(self) -> Iterator[str]:
        with igzip.open(self.english) as lines:
            yield from (json.loads(line)["text"] for line in lines)

    def write(self, name: str, texts: Iterator[str] | list[str]) -> tuple[Path, float]:
        size = 0
        with open(self.work / name, "w") as out:
            for text in texts:
                out.write(json.dumps({"text": text}) + "\n")
                size += len(text.encode())
        return self.work / name, size / 1e6

    def repeated(self, times: int) -> Path:
        path = self.work / f"en-{times}.jsonl.gz"
        path.write_bytes(self.english.read_bytes() * times)
        return path

    def limit(self) -> None:
        heading(
            "One thread", "tokenizer", "text", "MB", "CPU s", "limit.py", "ratio", "MB/s", "MiB"
        )
        inputs = [
            (kind, self.args.corpus / f"{kind}.jsonl.gz", self.sizes[kind]["text_bytes"] / 1e6)
            for kind in ("en", "code", "multi", "cjk")
        ]
        for name, tokenizer in self.tokenizers.items():
            for kind, path, size in inputs:
                bare = [sys.executable, HERE / "limit.py", path, self.work / "limit.npy", tokenizer]
                ours, limit = alternate([self.ours(path, tokenizer), bare], self.args.rounds)
                assert np.array_equal(*(np.load(self.work / f) for f in ("1.npy", "limit.npy")))
                ratio, speed = ours.cpu / limit.cpu, round(size / ours.cpu)
                row(
                    name, kind, round(size), ours.cpu, limit.cpu, ratio, speed, round(ours.peak_mib)
                )

    def whole(self) -> None:
        """From six files to the staged cache in one job, beside the bare loop on the six joined."""
        heading(
            "A whole run",
            "tokenizer",
            "CPU s",
            "limit.py",
            "ratio",
            "again, CPU s",
            "`prepare` again",
        )
        (data := self.work / "six").mkdir()
        for number in range(6):
            last = igzip.compress(b'{"text": "%d"}\n' % number)  # Mere copies would be refused.
            (data / f"{number}.jsonl.gz").write_bytes(self.english.read_bytes() + last)
        config = run_config(self.gpt2, data) | {
            "shards": {"max_jobs": 1},
            "publish": {"scratch": "scratch"},
        }
        (self.work / "whole.yaml").write_text(json.dumps(config))
        bare = [
            sys.executable,
            HERE / "limit.py",
            self.repeated(6),
            self.work / "limit.npy",
            self.gpt2,
        ]
        rounds = []
        for _ in range(3):
            with tempfile.TemporaryDirectory(dir=self.work) as folder:
                flags = "--cores", 1, "--configfile", self.work / "whole.yaml"
                runs = (
                    measure(TOKENMILL, "run", target, *flags, cwd=Path(folder)).cpu
                    for target in ("publish", "publish", "prepare")
                )
                rounds.append((*runs, measure(*bare).cpu))
        ours, again, prepared, limit = map(min, zip(*rounds, strict=True))
        row("GPT-2", ours, limit, ours / limit, again, prepared)

    def peers(self) -> None:
        heading("Peers and other tokenizers", "tool", "MB", "CPU s", "start-up s", "MB/s", "MiB")
        part, size = self.write("part.jsonl", islice(self.texts(), PEER_DOCUMENTS))
        tiny, _ = self.write("tiny.jsonl", ["A tiny shard."])

        tools = {
            "tokenmill, GPT-2": (
                self.megabytes,
                self.english,
                partial(self.ours, tokenizer=self.gpt2),
            )
        }
        for peer in "datatrove", "datasets":
            script = [self.args.peers, HERE / "peers.py", peer]
            tools[f"{peer}, GPT-2"] = size, part, lambda path, s=script: [*s, path, self.gpt2]
        for repo in OTHERS:
            ours = partial(self.ours, tokenizer=load_vocabulary(repo).path)
            tools[f"tokenmill, {repo}"] = size, part, ours
        costs = alternate([command(path) for _, path, command in tools.values()], 3)
        for (name, (megabytes, _, command)), cost in zip(tools.items(), costs, strict=True):
            start, speed = measure(*command(tiny)).cpu, megabytes / cost.cpu
            row(name, round(megabytes), cost.cpu, start, speed, round(cost.peak_mib))

    def threads(self) -> None:
        heading("Two threads", "tokenizer", "MB", "1 thread, s", "2 threads, s", "ratio")
        for name, tokenizer in self.tokenizers.items():
            for times in 1, 5:  # five times is about one C4 file
                commands = [self.ours(self.repeated(times), tokenizer, n) for n in (1, 2)]
                one, two = alternate(commands, self.args.rounds if times == 1 else 3)
                assert (self.work / "1.npy").read_bytes() == (self.work / "2.npy").read_bytes()
                row(name, round(times * self.megabytes), one.wall, two.wall, one.wall / two.wall)

    def memory(self) -> None:
        heading("Memory", "tokenizer", "input", "CPU s", "wall s", "MiB")
        generator = np.random.default_rng(0)

        def new_words(megabytes: int) -> Iterator[str]:
            for _ in range(megabytes * 500):
                letters = generator.integers(97, 123, 2000, np.uint8)
                letters[::9] = 32
                yield letters.tobytes().decode()

        book = "\n".join(islice(self.texts(), 6000))
        inputs = {
            "one line": self.write("tiny.jsonl", ["A tiny shard."])[0],
            "16 MB": self.write("tenth.jsonl", islice(self.texts(), 7576))[0],
            "157 MB": self.english,
            "new words, 30 MB": self.write("new-30.jsonl", new_words(30))[0],
            "new words, 100 MB": self.write("new-100.jsonl", new_words(100))[0],
            "one document, 2.5 MB": self.write("short.jsonl", [book[:2_500_000]])[0],
            "one document, 10 MB": self.write("long.jsonl", [book[:10_000_000]])[0],
        }
        for name, tokenizer in (self.tokenizers | {repo: repo for repo in OTHERS}).items():
            for label, path in inputs.items():
                if name in self.tokenizers or label == "one document, 10 MB":
                    cost = measure(*self.ours(path, tokenizer))
                    row(name, label, cost.cpu, cost.wall, round(cost.peak_mib))
        cost = measure(TOKENMILL, "--help")
        row("", "`tokenmill --help`", cost.cpu, cost.wall, round(cost.peak_mib))

    def stages(self) -> None:
        heading("Later stages, on 1 GB of text", "tokenizer", "job", "CPU s", "share of tokenizing")
        for name, tokenizer in self.tokenizers.items():
            folder = self.work / name
            (folder / "config").mkdir(parents=True)
            config = run_config(tokenizer, self.repeated(7))
            (folder / "config/config.yaml").write_text(json.dumps(config))
            measure(TOKENMILL, "run", "download", cwd=folder)  # freezes the plan
            plan = read_record(frozen := folder / "results/bench/plan.json", Plan)
            job = [sys.executable, "-P", Path(tokenmill.__file__).with_name("launch.py"), frozen]
            base = measure(*job, "tokenize", *plan.shards, 1, cwd=folder).cpu
            steps = [step.split("/") for step in plan.steps if not step.startswith("summary/")]
            costs = {step[0]: measure(*job, *step, cwd=folder).cpu for step in steps}
            staging = [TOKENMILL, "stage", plan.paths.bundle, "--scratch", "scratch"]
            costs["stage"] = measure(*staging, cwd=folder).cpu
            for label, cpu in {
                "tokenize": base,
                **costs,
                "after tokenizing": sum(costs.values()),
            }.items():
                row(name, label, cpu, f"{cpu / base:.0%}")
            shutil.rmtree(folder)


if __name__ == "__main__":
    parts = ("limit", "whole", "peers", "threads", "memory", "stages")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "corpus", type=lambda text: Path(text).resolve(), help="from make_corpus.py"
    )
    parser.add_argument("--sentencepiece", type=Path, required=True, help="a Llama-like .model")
    parser.add_argument("--peers", required=True, help="a Python that has datatrove")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        bench = Bench(arguments, Path(temporary))
        for part in arguments.only:
            getattr(bench, part)()
