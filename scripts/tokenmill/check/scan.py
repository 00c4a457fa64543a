"""The job behind the rule scan_shards. It reports bad shards; the gate acts on them."""

from pathlib import Path

from tokenmill.check.verify import verify_shard
from tokenmill.files import Stored, write_json
from tokenmill.formats.receipt import receipt_path, sidecar_path
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Scan


def scan(plan: Plan, batch: str) -> None:
    paths = [plan.paths.shard(shard) for shard in plan.batches[batch]]
    watched: list[Path] = [f for p in paths for f in (p, sidecar_path(p), receipt_path(p))]
    files = [Stored.of(path, "") for path in watched if path.exists()]
    shards = [verify_shard(path, plan.config.check.chunk_size, True) for path in paths]
    step = f"scan/{batch}"
    write_json(plan.paths.marker(step), Scan(settings=plan.steps[step], files=files, shards=shards))
