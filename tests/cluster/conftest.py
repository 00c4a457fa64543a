"""A new three-node SLURM cluster for each test, and a copy of the workflow to run on it."""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support import BIN, ROOT, make_texts, prepare, run, write_config, write_jsonl

SCRIPT = Path(__file__).with_name("cluster.sh")
SLURM_BIN = Path(os.environ.get("SLURM_ROOT") or "/usr", "bin")
PATIENCE = 900  # seconds; only a test that fails waits this long


class Cluster:
    nodes = ("n1", "n2", "n3")

    def __init__(self, base):
        self.home, self.folder, self.faults = base / "slurm", base / "work", base / "faults"
        self.scratch = self.home / "scratch"
        self.heads = []
        self.faults.mkdir()
        for name in "workflow", "profiles", "config", "envs":
            shutil.copytree(ROOT / name, self.folder / name)
        for name in "Snakefile", "slurm":
            shutil.copy(ROOT / name, self.folder, follow_symlinks=False)
        self.edit_profile("status-checks: 10", "status-checks: 1")
        self.env = {
            "PATH": f"{BIN}:{SLURM_BIN}:{os.environ['PATH']}",
            "PYTHONPATH": str(SCRIPT.with_name("faults")),
            "FAULTS": str(self.faults),
            "TOKENMILL_SCRATCH": str(self.scratch),
        }

    def edit_profile(self, old, new):
        profile = self.folder / "profiles/slurm/profile.yaml"
        assert old in profile.read_text()
        profile.write_text(profile.read_text().replace(old, new))

    def control(self, verb, *words):
        run(SCRIPT, verb, self.home, *words)

    def prefix(self, host):
        return [SCRIPT, "on", self.home, host]

    def run(self, *command, **options):
        options = {"cwd": self.folder, "env": self.env, "timeout": PATIENCE} | options
        return run(*self.prefix("login"), *command, **options)

    def start(self, *command, cwd=None):
        """Run on the login node, in the background. `.inner` is a file with its pid there."""
        log = self.faults / f"head-{len(self.heads)}.log"
        note_pid = ["sh", "-c", 'echo $$ > "$0"; exec "$@"', log.with_suffix(".pid")]
        with log.open("w") as out:
            head = subprocess.Popen(
                [*self.prefix("login"), *note_pid, *command],
                cwd=cwd or self.folder,
                env=os.environ | self.env,
                stdout=out,
                stderr=out,
            )
        head.log, head.inner = log, log.with_suffix(".pid")
        self.heads.append(head)
        return head

    def finish(self, head, status=0):
        assert head.wait(PATIENCE) == status, head.log.read_text()[-6000:]
        return head.log.read_text()

    def until(self, condition, head=None):
        deadline = time.monotonic() + PATIENCE
        while not (found := condition()):
            said = head.log.read_text()[-6000:] if head else ""
            assert time.monotonic() < deadline and (not head or head.poll() is None), said
            time.sleep(0.5)
        return found

    def arm(self, *faults):
        for fault in faults:
            (self.faults / fault).touch()

    def held(self, word, head):
        path = self.faults / f"{word}.held"
        self.until(path.exists, head)
        return json.loads(path.read_text())

    def release(self, word):
        (self.faults / f"{word}.held").unlink()

    def jobs(self, word=""):
        """The jobs with `word` in their comment, oldest first, as scontrol describes them."""
        lines = self.run("scontrol", "--oneliner", "show", "jobs").stdout.splitlines()
        jobs = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines if "JobId=" in line]
        chosen = [job for job in jobs if word in job.get("Comment", "")]
        return sorted(chosen, key=lambda job: int(job["JobId"]))

    def states(self, word):
        return [job["JobState"] for job in self.jobs(word)]

    def set_state(self, node, state):
        self.run("scontrol", "update", f"NodeName={node}", f"State={state}", "Reason=test")

    def batch(self, *words, status=0, **options):
        """Submit a job, wait for it, and return what it printed."""
        out = self.folder / "batch.out"
        job = self.run("sbatch", "--parsable", f"--output={out}", *words, **options).stdout.strip()

        def ended():
            found = next(found for found in self.jobs() if found["JobId"] == job)
            return found["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and found

        assert self.until(ended)["ExitCode"] == f"{status}:0", out.read_text()[-6000:]
        return out.read_text()

    def status(self, section, *words):
        entries = json.loads(self.run("tokenmill", "status", "--json", *words).stdout)[section]
        return {Path(entry["name"]).name.split("-")[0]: entry for entry in entries}

    def open_to_all(self, *paths):
        """Let any user reach `paths`, even in root's home. Only the hosts' own mounts change."""
        closed = {
            next(up for up in reversed(path.parents) if not up.stat().st_mode & 1): None
            for path in paths
            if not all(up.stat().st_mode & 1 for up in path.parents)
        }
        script = [f"mount -m --rbind {path} /run/kept/{n}" for n, path in enumerate(paths)]
        script += [f"mount -t tmpfs -o mode=755 tmpfs {folder}" for folder in closed]
        script += [f"mount -m --rbind /run/kept/{n} {path}" for n, path in enumerate(paths)]
        for host in "login", *self.nodes:
            run(*self.prefix(host), "sh", "-ec", "\n".join(script), cwd="/")

    def disk(self, node):
        return self.home / "hosts" / node / "scratch"

    def staged(self, node):
        """The token files in a node's scratch, each with its bytes."""
        return {f.name: f.read_bytes() for f in self.disk(node).glob("**/data-*/train/*.bin")}


@pytest.fixture
def cluster():
    # SLURM keeps sockets here, so the path must be short. pytest's own are closed to other users.
    (base := Path(tempfile.mkdtemp(prefix="slurm"))).chmod(0o755)
    made = Cluster(base)
    made.control("up")
    yield made
    made.control("down")
    for head in made.heads:
        head.wait(PATIENCE)
    shutil.rmtree(base)


@pytest.fixture
def configure(cluster, model):
    """Writes a run with one shard for each name. With `prepared`, only publishing is left."""

    def write(names=("a",), prepared=False, **publish):
        for seed, name in enumerate(names):
            write_jsonl(cluster.folder / f"data/{name}.jsonl", make_texts(400, seed))
        args = "--seq-length 32 --global-batch-size 4 --train-iters 20 --eval-iters 1"
        config = {
            "name": "t",
            "tokenizer": {"source": model},
            "sources": {"text": {"files": ["data/*.jsonl"]}},
            "sample": {"holdout": {"valid": 0.1, "test": 0.1}},
            "trainers": {"gpt": {"kind": "megatron-core", "version": "0.16", "args": args}},
            "publish": {"scratch": cluster.scratch, "nodes": "all", **publish},
        }
        write_config(cluster.folder, config)
        if prepared:
            prepare(cluster.folder, config)
        return config

    return write
