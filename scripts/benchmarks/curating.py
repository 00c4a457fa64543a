"""Annotating beside the bare loop and datatrove."""

import argparse
import json
import os
import sys
import tempfile
from itertools import islice
from pathlib import Path

from isal import igzip
from measure import TOKENMILL, alternate, heading, measure, row

import tokenmill
from tokenmill.base.files import read_record, write_json
from tokenmill.plan.model import Plan
from tokenmill.tokenizer.load import load_vocabulary

HERE = Path(__file__).resolve().parent
LAUNCH = Path(tokenmill.__file__).with_name("launch.py")
FILTERS = ["gopher_repetition", "gopher_quality", "fineweb_quality"]
PEER_DOCUMENTS = 1500  # datatrove would take an hour on the whole file.


def annotating_job(corpus: Path, tokenizer: Path, **source: object) -> list[object]:
    """Run the target `annotate` here, and return a command that does its job again."""
    sources = {"en": {"files": str(corpus), "filters": FILTERS, **source}}
    config = {"name": "b", "tokenizer": {"source": str(tokenizer)}, "sources": sources}
    Path("config.yaml").write_text(json.dumps(config | {"sample": {"dedup": "near"}}))
    measure(TOKENMILL, "run", "annotate", "--configfile", "config.yaml")
    plan = read_record(Path("results/b/plan.json"), Plan)
    plan.forced = set(plan.named("annotate"))
    write_json(Path("forced.json"), plan)
    return [sys.executable, "-P", LAUNCH, "forced.json", "annotate", *plan.annotated]


def annotating(corpus: Path, peers: Path) -> None:
    sizes = json.loads((corpus / "MANIFEST.json").read_text())["files"]["en"]
    english, megabytes = corpus / "en.jsonl.gz", sizes["text_bytes"] / 1e6
    gpt2 = load_vocabulary("openai-community/gpt2").path
    bare = [sys.executable, HERE / "limit.py", english, Path("limit.npy"), gpt2]
    ours, limit = alternate([annotating_job(english, gpt2), bare], 3)
    with igzip.open(english) as file:
        lines = list(islice(file, 0, PEER_DOCUMENTS * 40, 40))
    costs = []
    for some in lines, lines[:1]:  # The second run measures its start-up, which is left out.
        Path("peer.jsonl").write_bytes(b"".join(some))
        costs.append(measure(peers, HERE / "peers.py", "curate", Path.cwd() / "peer.jsonl", gpt2))
    peer_megabytes = sum(len(json.loads(line)["text"].encode()) for line in lines) / 1e6
    speed, peer_speed = megabytes / ours.cpu, peer_megabytes / (costs[0].cpu - costs[1].cpu)
    columns = "MB", "CPU s", "limit.py", "ratio", "MiB", "MB/s", "datatrove", "times as fast"
    heading("Three filters and signatures", *columns)
    row(
        round(megabytes), ours.cpu, limit.cpu, ours.cpu / limit.cpu, round(ours.peak_mib), speed,
        f"{peer_speed:.3f}", round(speed / peer_speed),
    )  # fmt: skip

    annotating_job(english, gpt2, annotate=["language"])
    (receipt,) = Path("results").rglob("*.receipt.json")
    documents = json.loads(receipt.read_text())["documents"]
    files = Path("results").rglob("*.attribute.parquet")
    stored = {file.name.split(".")[2].partition("-")[0]: file.stat().st_size for file in files}
    heading("Bytes for each document", *stored, "all")
    row(*(size / documents for size in (*stored.values(), sum(stored.values()))))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("corpus", type=lambda text: Path(text).absolute())
parser.add_argument("--peers", type=lambda text: Path(text).absolute(), required=True)
args = parser.parse_args()
with tempfile.TemporaryDirectory() as work:
    os.chdir(work)
    annotating(args.corpus, args.peers)
