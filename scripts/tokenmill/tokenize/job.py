"""The job behind the rule tokenize_shard: make a shard, unless its inputs' bytes are unchanged."""

import sys
from pathlib import Path

from tokenmill.base.errors import InputError
from tokenmill.base.files import checksum, find_record, link, write_json
from tokenmill.formats.receipt import (
    FIXES,
    Receipt,
    ReceiptHeader,
    receipt_path,
    set_aside_path,
    sidecar_path,
    spare_path,
)
from tokenmill.plan.model import Plan, PlannedShard
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.readers.reader import fingerprint
from tokenmill.sources.fetched import refetched, suspect_path
from tokenmill.steps.faults import fault_of, unseen_in
from tokenmill.steps.reuse import require_inputs
from tokenmill.tokenize.imports import import_shard
from tokenmill.tokenize.write import Engines, ShardJob, write_shard
from tokenmill.tokenizer.vocabulary import DataTokenizer

_preloaded: list[tuple[DataTokenizer, Engines]] = []


def _reusable(plan: Plan, job: ShardJob, shard: PlannedShard, path: Path) -> Receipt | None:
    receipt = find_record(receipt_path(path), Receipt)
    if receipt is None or receipt.tokenizer != job.vocabulary.digest:
        return None
    if receipt.stamp != shard.stamp or job.refetched not in ("", receipt.refetched):
        require_inputs(plan, shard)
        before = [(found.path, found.fingerprint) for found in receipt.inputs]
        if before != [(piece.path, fingerprint(piece, job.options)) for piece in job.pieces]:
            return None
    stored = {spare_path(path): receipt.checksum, sidecar_path(path): receipt.sidecar_checksum}
    intact = all(file.exists() and checksum(file) == wanted for file, wanted in stored.items())
    return receipt if intact else None


def preload(plan: Plan) -> None:
    """Load the engines once, before a shared job forks its workers."""
    tokenizer = frozen_tokenizer(plan)
    engines = Engines(tokenizer.vocabulary)
    _ = engines.reference, plan.config.tokenizer.engine == "auto" and engines.fast
    _preloaded.append((tokenizer, engines))


def tokenize(plan: Plan, name: str, threads: str) -> None:
    shard, path, settings = plan.shards[name], plan.paths.shard(name), plan.config.tokenizer
    tokenizer, engines = _preloaded[0] if _preloaded else (frozen_tokenizer(plan), None)
    job = ShardJob(
        shard.pieces,
        plan.sources[shard.source].options,
        tokenizer.vocabulary,
        tokenizer.special,
        settings.language if settings.unit == "sentence" else None,
        plan.config.shards.dtype,
        settings.engine == "reference",
        plan.config.sources[shard.source].max_bad_records,
        int(threads),
        shard.stamp,
        refetched(shard.files),
        engines,
        is_whole_source=False,
    )
    header = find_record(receipt_path(path), ReceiptHeader)
    redo = f"tokenize/{name}" in plan.forced or (header and fault_of(plan, name, header))
    try:
        if plan.config.sources[shard.source].tokenized:
            require_inputs(plan, shard)
            documents = import_shard(job, path, spare_path(path)).documents
            print(f"imported: {documents:,} documents", file=sys.stderr)
        elif receipt := None if redo else _reusable(plan, job, shard, path):
            receipt.stamp, receipt.refetched = shard.stamp, job.refetched or receipt.refetched
            receipt.unseen, receipt.fixes = sorted(unseen_in(receipt)), FIXES
            write_json(receipt_path(path), receipt)
            print("reused: the input's bytes have not changed", file=sys.stderr)
        else:
            require_inputs(plan, shard)
            receipt = write_shard(job, path, spare_path(path))
            print(
                f"tokenized: {receipt.documents:,} documents by {receipt.engine}", file=sys.stderr
            )
    except InputError as error:
        for file in shard.files:
            if file.url and not file.checksum and file.path == error.path:
                suspect_path(Path(file.path)).touch()
        raise
    link(spare_path(path), path)
    set_aside_path(path).unlink(missing_ok=True)
