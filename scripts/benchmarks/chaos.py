#!/usr/bin/env python3
"""Break a real run again and again, and require the same bytes as from an undisturbed one.

Each round starts from nothing and repeats one Snakemake command until it succeeds. Meanwhile jobs
and the head get `kill -9`, and the disk really fills up: the run lives on a small tmpfs in a mount
namespace of its own. The seed fixes which faults are tried; where each lands also depends on
timing. Needs Linux and `unshare`, but no root.
"""

import argparse
import gzip
import hashlib
import http.server
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
STAGES = (
    *("plan", "download", "train_tokenizer", "tokenize", "scan", "check", "select", "export"),
    *("download_shards", "tokenize_shards"),
    *("convert", "index", "bundle", "summary", "report", "stage", "confirm"),
)
ORDER_STAGES = (
    *("annotate", "attributes", "screen", "near", "select", "queue", "segment", "order"),
    *("convert_part", "convert", "index", "bundle", "stage"),
)
SPREAD_STAGES = (
    *("kept", "texts", "served", "history", "recall", "hashes", "repeats", "await"),
    *("buckets", "shared", "candidates", "matches", "near", "select"),
    *("past_seeds", "past_buckets", "past_shared", "past_candidates", "past_matches", "past"),
    *("spans", "ranked", "sorted", "pack", "queue", "requests", "scatter", "segment", "stage"),
)
ROUND_STAGES = "verified", "kept", "judge", "select", "group", "groups"
CONFIGS = {"sample": STAGES, "order": ORDER_STAGES, "spread": SPREAD_STAGES, "rounds": ROUND_STAGES}
KINDS = KILL_JOB, KILL_HEAD, KILL_ALL, FULL_DISK = "kill job", "kill head", "kill all", "full disk"
KIND_WEIGHTS = 4, 1, 1, 4  # a new head takes seconds, a new job much less
FAULTS_PER_ROUND = 34
DISK = "160m"
HUNG_SECONDS = 600


@dataclass
class Fault:
    stage: str
    kind: str
    by_bytes: bool  # whether `share` is of the job's writes, or of its CPU time
    share: float


def draw_faults(stages, count, generator):
    drawn = []
    while len(drawn) < count:
        drawn += generator.sample(stages, len(stages))
    faults = []
    for stage in drawn[:count]:
        kind = generator.choices(KINDS, KIND_WEIGHTS)[0]
        if stage == "plan" and kind != FULL_DISK:  # the head's own work, before any job
            kind = KILL_HEAD
        faults.append(Fault(stage, kind, generator.random() < 0.7, generator.random()))
    return faults


def make_corpus(seed):
    generator = random.Random(seed)
    words = ["".join(generator.choices("etaoinshrdlu", k=2 + n % 7)) for n in range(3000)]
    texts = (" ".join(generator.choices(words, k=generator.randint(20, 300))) for _ in range(2500))
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def serve(files):
    """A loopback server that resumes, and is slow enough to be interrupted."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            data = files[self.path]
            first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
            start, stop = int(first), int(last) + 1 if last else len(data)
            ranged = "Range" in self.headers
            self.send_response(416 if start >= len(data) else 206 if ranged else 200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(stop - start))
            if ranged:
                self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{len(data)}")
            self.end_headers()
            with suppress(ConnectionError):
                for at in range(start, stop if self.command == "GET" else 0, 1 << 16):
                    self.wfile.write(data[at : min(stop, at + (1 << 16))])
                    time.sleep(0.01)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def write_inputs(folder, kind):
    url = serve({f"/{n}.jsonl.gz": gzip.compress(make_corpus(n), 1) for n in (1, 2, 4)})
    (folder / "local.jsonl").write_bytes(make_corpus(3))
    flags = "--seq-length 64 --global-batch-size 16 --train-iters 500"
    config = {
        "name": "chaos",
        "tokenizer": {"train": {"vocab_size": 500, "text_size": 200_000}},
        "sources": {
            "web": {"files": [f"{url}/{n}.jsonl.gz" for n in (1, 2, 4)], "weight": 0.6},
            "local": {"files": [str(folder / "local.jsonl")], "weight": 0.4},
        },
        "shards": {"size": 1_500_000},
        "sample": {"tokens": 1_500_000, "holdout": {"valid": 0.05, "test": 0.05}},
        "export": {"flat": True},
        "trainers": {
            "gpt": {"kind": "megatron-core", "args": f"{flags} --eval-interval 250 --eval-iters 2"}
        },
        "publish": {"scratch": "scratch"},
    }
    if kind != "sample":
        config["sources"]["web"]["filters"] = {"gopher_repetition": {}}
        config["sample"] = {"dedup": "near", "holdout": config["sample"]["holdout"]}
        last = {"tokens": 112_000, "mix": {"web": 0.2, "local": 0.8}}
        config["order"] = {"length": 64, "phases": [{"tokens": 400_000}, last]}
        config["export"]["parquet"] = True
    if kind == "rounds":
        config["sample"]["dedup"] = False
        config["sources"]["web"]["group_by"] = {"tokens": {"quantiles": 2}}
    if kind in ("spread", "rounds"):
        continue_spread(folder, config, kind)
    (folder / "config.yaml").write_text(json.dumps(config))


def continue_spread(folder, config, kind):
    """Have the config go on from another run's bundle, with all its work shared among jobs."""
    del config["export"]
    (folder / "first.yaml").write_text(json.dumps(config))
    first = "--directory", folder / "first", "--configfile", folder / "first.yaml"
    command = [sys.executable, "-m", "snakemake", "index", "--cores", "2", *first]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    bundle = (folder / "first/results/chaos/bundle").resolve()
    config["order"]["continue_from"] = {"bundle": str(bundle), "samples": 5000}
    if kind == "rounds":
        os.utime(bundle / "manifest.json", (0, 0))  # As after a copy, its files must be verified.
    else:
        config["order"]["phases"].append({"tokens": 1_600_000, "mix": {"web": 1}})
    config["shards"]["job_size"] = 800_000 if kind == "rounds" else 2_000_000
    config["sample"] |= {"part_size": 4_000_000, "max_epochs": 2}
    config["publish"]["max_size"] = 4_000_000


def progress_of(process):
    """CPU seconds and bytes written, or None once the process has ended."""
    try:
        if process.status() != psutil.STATUS_ZOMBIE:
            return sum(process.cpu_times()[:2]), process.io_counters().write_chars
    except psutil.Error:
        pass
    return None


def jobs_of(head):
    with suppress(psutil.NoSuchProcess):
        for child in head.children(recursive=True):
            with suppress(psutil.Error):
                words = child.cmdline()
                if len(words) > 4 and words[2].endswith("launch.py"):
                    yield child, words[4]


class Chaos:
    def __init__(self, folder):
        self.folder, self.disk = folder, folder / "disk"
        self.run, self.output = self.disk / "run", folder / "output.txt"
        self.usual = {}  # for each stage, the progress of a whole job
        self.landed = Counter()
        self.heads = []
        self.starts = self.rounds = 0

    def start(self):
        command = [sys.executable, "-m", "snakemake", "--cores", "2", "--retries", "3"]
        command += ["--directory", self.run, "--configfile", self.folder / "config.yaml"]
        command += ["--config", "shards={max_jobs: 1}"] * (self.rounds % 2)
        with self.output.open("a") as output:  # orphans of an earlier head still write here
            head = psutil.Popen(
                command, cwd=ROOT, stdout=output, stderr=output, start_new_session=True
            )
        self.heads.append(head)
        self.starts += 1
        return head

    def end_heads(self):
        """Heads are reaped only here, so that no stranger can have been given their ids."""
        while self.heads:
            with suppress(ProcessLookupError):
                os.killpg((head := self.heads.pop()).pid, signal.SIGKILL)
            head.wait()

    def fill_disk_for(self, process, stage, room):
        """Leave `room` bytes free until `process` ends. Returns whether it met a full disk."""
        said = self.output.stat().st_size
        with tempfile.TemporaryFile(dir=self.disk, buffering=0) as ballast:

            def fill():
                with suppress(OSError):
                    ballast.write(bytes(max(0, shutil.disk_usage(self.disk).free - room)))

            with suppress(psutil.NoSuchProcess):
                process.suspend()  # or a short job would be done before the disk is full
                fill()
                process.resume()
            while progress_of(process) and (stage != "plan" or not any(jobs_of(process))):
                fill()
                time.sleep(0.01)
            logs = [log.read_bytes() for log in (self.folder / "logs").rglob("*.log")]
        if stage == "plan":
            return b"No space left" in self.output.read_bytes()[said:]
        log = b"".join(log for log in logs if b"process %d\n" % process.pid in log)
        if b"Traceback" in log:
            self.fail(f"a full disk gave a traceback, not a message:\n{log.decode()}")
        return b"No space left" in log

    def strike(self, fault, head, process):
        """Wait for the fault's moment in `process`. Returns whether it landed."""
        if fault.kind == FULL_DISK:
            writes = 0 if fault.stage == "plan" else self.usual[fault.stage][1]
            return self.fill_disk_for(process, fault.stage, int(fault.share * 0.9 * writes))
        if fault.stage == "plan":
            lock = self.run / "results/.lock"  # its text names its owner
            while progress_of(head) and f":{head.pid}:" not in str(lock.resolve()):
                time.sleep(0.002)
            time.sleep(fault.share * 0.2)
        else:
            moment = fault.share * 0.9 * self.usual[fault.stage][fault.by_bytes]
            while (now := progress_of(process)) and now[fault.by_bytes] < moment:
                time.sleep(0.002)
        if not progress_of(process):
            return False
        try:
            if fault.kind == KILL_ALL:
                os.killpg(head.pid, signal.SIGKILL)
            else:
                (process if fault.kind == KILL_JOB else head).kill()
        except (psutil.NoSuchProcess, ProcessLookupError):
            return False
        return True

    def attempt(self, faults):
        """Run the command once, taking from `faults` those that land. Returns its success."""
        head, seen, disturbed = self.start(), {}, False
        deadline = time.monotonic() + HUNG_SECONDS
        while progress_of(head):
            if time.monotonic() > deadline:
                self.fail("the run hangs")
            for process, stage in [(head, "plan"), *jobs_of(head)]:
                fault = next((fault for fault in faults if fault.stage == stage), None)
                # Every other start is spared, so that faults in planning meet half-done runs too.
                spared = stage == "plan" and self.starts % 2 and len(faults) > 10
                if fault and process not in seen and not spared:
                    disturbed = True
                    if self.strike(fault, head, process):
                        faults.remove(fault)
                        self.landed[stage, fault.kind] += 1
                        print(f"  {self.landed.total()}: {fault.kind} in {stage}", flush=True)
                    else:
                        fault.share /= 4  # it came too late
                seen[process] = stage, progress_of(process) or seen.get(process, (0, (0, 0)))[1]
            time.sleep(0.02)
        if not self.landed and not faults:
            self.usual |= dict(seen.values())
        ended = os.waitid(os.P_PID, head.pid, os.WEXITED | os.WNOWAIT)
        if ended.si_status and not disturbed:
            self.fail("the command failed with no fault to explain it")
        return not ended.si_status

    def round(self, faults):
        """Run from nothing to the end. Returns the checksums of the bundle and the staged copy."""
        for folder in self.run, self.folder / "logs":
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
        # Logs stay off the small disk, since they are the evidence that it was full.
        (self.run / "logs").symlink_to(self.folder / "logs")
        self.output.write_text("")
        self.rounds += 1  # In every other round, shards share their jobs.
        while not self.attempt(faults):
            pass
        self.end_heads()
        folders = [self.run / "results/chaos/bundle", *self.run.glob("scratch/*/[dc]a*-*")]
        if len(folders) != 3:
            self.fail(f"expected a bundle, a staged copy and its cache, but found {folders}")
        return {
            str(path.relative_to(self.run)): hashlib.sha256(path.read_bytes()).hexdigest()
            for folder in folders
            for path in folder.rglob("*")
            if path.is_file()
        }

    def fail(self, cause):
        sys.exit(f"{self.output.read_text()[-8000:]}\nchaos FAILED: {cause}")


def print_table(stages, landed):
    print(f"\n{'':16}" + "".join(f"{kind:>11}" for kind in KINDS))
    for stage in stages:
        print(f"{stage:16}" + "".join(f"{landed[stage, kind]:11}" for kind in KINDS))
    totals = (sum(landed[stage, kind] for stage in stages) for kind in KINDS)
    print(f"{'all':16}" + "".join(f"{total:11}" for total in totals))


def run_chaos(chaos, stages, count, seed):
    started, rounds = time.monotonic(), 0
    expected = chaos.round([])
    if chaos.round([]) != expected:
        chaos.fail("shared jobs give other bytes than single ones")
    print(f"undisturbed: {len(expected)} files, {time.monotonic() - started:.0f} s", flush=True)
    waiting = draw_faults(stages, count, random.Random(seed))
    while waiting:
        faults, waiting = waiting[:FAULTS_PER_ROUND], waiting[FAULTS_PER_ROUND:]
        found, rounds = chaos.round(faults), rounds + 1
        if differing := sorted({name for name, _ in found.items() ^ expected.items()}):
            chaos.fail(f"these differ from the undisturbed run's: {differing}")
        print(f"round {rounds}: identical", flush=True)
        waiting = faults + waiting  # those that missed their job
        if waiting and rounds > count + 5:
            chaos.fail(f"these faults never land: {waiting}")
    print_table(stages, chaos.landed)
    print(
        f"\n{chaos.landed.total()} faults, {rounds} rounds, {chaos.starts - 2} starts of the "
        f"command, {time.monotonic() - started:.0f} s. Every round ended with identical bytes."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100, metavar="N")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--config", choices=CONFIGS, default="sample")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside is None:
        with tempfile.TemporaryDirectory(prefix="tokenmill-chaos-") as folder:
            again = [sys.executable, __file__, *sys.argv[1:], "--inside", folder]
            sys.exit(subprocess.call(["unshare", "--map-root-user", "--mount", *again]))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    chaos = Chaos(args.inside)
    chaos.disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK}", "chaos", chaos.disk], check=True)
    write_inputs(args.inside, args.config)
    try:
        run_chaos(chaos, CONFIGS[args.config], args.faults, args.seed)
    finally:
        chaos.end_heads()


if __name__ == "__main__":
    main()
