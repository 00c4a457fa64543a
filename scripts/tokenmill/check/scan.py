"""The job behind the rule scan_shards: verify a batch of shards, and record what is wrong.

It succeeds even if shards are bad, so that gate.py can report all of them at once.
"""

from tokenmill.base.files import Stored
from tokenmill.check.verify import verify_shard
from tokenmill.formats.receipt import receipt_path, sidecar_path
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Scan


def scan(plan: Plan, batch: str) -> Scan:
    paths = [plan.paths.shard(shard) for shard in plan.batches[batch]]
    watched = [file for path in paths for file in (path, sidecar_path(path), receipt_path(path))]
    files = [Stored.of(path, "") for path in watched if path.exists()]
    shards = [verify_shard(path, plan.config.check.chunk_size, True) for path in paths]
    for found, name in zip(shards, plan.batches[batch], strict=True):
        found.path = f"{name}.npy"
    return Scan(files=files, shards=shards)
