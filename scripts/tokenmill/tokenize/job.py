"""The job behind the rule tokenize_shard: make a shard, unless its inputs' bytes are unchanged."""

import sys
from contextlib import nullcontext
from pathlib import Path

from tokenmill.base.errors import InputError
from tokenmill.base.files import checksum, find_record, link, write_json
from tokenmill.base.locks import exclusive, lock_beside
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
    if _preloaded:
        return
    tokenizer = frozen_tokenizer(plan)
    engines = Engines(tokenizer.vocabulary)
    _ = engines.reference
    if plan.config.tokenizer.engine == "auto":
        _ = engines.fast
    _preloaded.append((tokenizer, engines))


def _make(plan: Plan, name: str, job: ShardJob, twins: list[Path]) -> str:
    """Returns a line for the log."""
    shard, path = plan.shards[name], plan.paths.shard(name)
    is_imported = plan.config.sources[shard.source].tokenized
    for made in () if f"tokenize/{name}" in plan.forced else dict.fromkeys([path, *twins]):
        header = find_record(receipt_path(made), ReceiptHeader)
        if header is None or fault_of(plan, name, header):
            continue
        if is_imported and header.stamp != shard.stamp:
            continue
        if receipt := _reusable(plan, job, shard, made):
            if made != path:
                receipt_path(path).unlink(missing_ok=True)
                for file in spare_path, sidecar_path:
                    link(file(made), file(path))
            receipt.stamp, receipt.refetched = shard.stamp, job.refetched or receipt.refetched
            receipt.unseen, receipt.fixes = sorted(unseen_in(receipt)), FIXES
            write_json(receipt_path(path), receipt)
            if made != path:
                return f"linked to {made}"
            return "reused: the input's bytes have not changed"
    require_inputs(plan, shard)
    if is_imported:
        return f"imported: {import_shard(job, path, spare_path(path)).documents:,} documents"
    receipt = write_shard(job, path, spare_path(path))
    return f"tokenized: {receipt.documents:,} documents by {receipt.engine}"


def tokenize(plan: Plan, name: str, threads: str) -> None:
    shard, path, settings = plan.shards[name], plan.paths.shard(name), plan.config.tokenizer
    source = plan.sources[shard.source]
    tokenizer, engines = _preloaded[0] if _preloaded else (frozen_tokenizer(plan), None)
    job = ShardJob(
        shard.pieces,
        source.options,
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
        composition=source.composition,
    )
    # Twins take turns, so that the first tokenizes and the others link to its files.
    twins = [plan.paths.shard(f"{twin}/{name.partition('/')[2]}") for twin in source.twins]
    other_job = "a job that reads the same files"
    try:
        with exclusive(lock_beside(twins[0]), other_job) if twins else nullcontext():
            print(_make(plan, name, job, twins), file=sys.stderr)
    except InputError as error:
        for file in shard.files:
            if file.url and not file.checksum and file.path == error.path:
                suspect_path(Path(file.path)).touch()
        raise
    link(spare_path(path), path)
    set_aside_path(path).unlink(missing_ok=True)
