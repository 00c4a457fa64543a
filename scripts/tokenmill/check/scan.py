"""The job behind the rule scan_shards: verify a batch of shards, and record what is wrong.

It succeeds even if shards are bad, so that gate.py can report all of them at once.
"""

from pathlib import Path

from tokenmill.base.files import Stored
from tokenmill.check.verify import verify_shard
from tokenmill.formats.receipt import receipt_path, sidecar_path
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Scan


def scan(plan: Plan, batch: str) -> Scan:
    paths = [plan.paths.shard(shard) for shard in plan.batches[batch]]
    watched: list[Path] = [f for p in paths for f in (p, sidecar_path(p), receipt_path(p))]
    files = [Stored.of(path, "") for path in watched if path.exists()]
    shards = [verify_shard(path, plan.config.check.chunk_size, True) for path in paths]
    for found, name in zip(shards, plan.batches[batch], strict=True):
        found.path = f"{name}.npy"
    return Scan(files=files, shards=shards)
