"""Look at what a step made, where a step record alone cannot tell whether it is current."""

from pathlib import Path
from typing import NamedTuple

from tokenmill.base.files import digest, find_record
from tokenmill.formats.receipt import ReceiptHeader, receipt_path, sidecar_path
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import tokenizer_digest
from tokenmill.sources.fetched import is_fetched, refetched, suspect_path
from tokenmill.sources.lockfile import LOCK_FILE, LockFile
from tokenmill.steps.faults import fault_of
from tokenmill.steps.records import Bundled, Selection


class Finding(NamedTuple):
    cause: str | None = None  # Why the step must be done again, if it must.
    result: str = ""  # A digest of what it made, for a step that has no record.


def download(plan: Plan, name: str) -> Finding:
    for file in plan.files_of(name):
        if not is_fetched(Path(file.path), file.stamp):
            return Finding(f"{file.path} is not downloaded in its pinned version")
        if suspect_path(Path(file.path)).exists():
            return Finding(f"{file.path} could not be read last time")
    return Finding()


def shard(plan: Plan, name: str) -> Finding:
    path, planned = plan.paths.shard(name), plan.shards[name]
    receipt = find_record(receipt_path(path), ReceiptHeader)
    if receipt is None or not sidecar_path(path).exists():
        return Finding("its receipt or its sidecar is missing")
    # The inputs' fingerprints count too: a new bad record changes the ledger, but no token.
    result = digest(receipt.checksum, receipt.sidecar_checksum, receipt.inputs)
    if receipt.stamp != planned.stamp:
        which = planned.files[0].path if len(planned.files) == 1 else "one of its files"
        return Finding(f"{which} has another size, time or version than when it was read", result)
    if receipt.tokenizer != tokenizer_digest(plan):
        return Finding("its tokenizer is gone or has changed", result)
    if cause := fault_of(plan, name, receipt):
        return Finding(cause, result)
    if refetched(planned.files) not in ("", receipt.refetched):
        return Finding("its files were downloaded again after it was made", result)
    return Finding(None, result)


def passed(kind: str, plan: Plan, instance: str) -> Finding:
    """A pass does nothing if its result can be reused. That may no longer hold."""
    record = plan.find(f"{kind}/{instance}", Step)
    return Finding("it had nothing to do last time" if record and not record.files else None)


def bundle(plan: Plan, _: str) -> Finding:
    link, record = plan.paths.bundle, plan.find("bundle", Bundled)
    if record and link.resolve() != plan.paths.bundle_of(record.folder).resolve():
        return Finding(f"{link} is missing, or leads to another bundle")
    return Finding()


def selection(plan: Plan, _: str) -> Finding:
    record = plan.find("select", Selection) if plan.config.sample.holdout.tokens else None
    if record and not record.cuts.items() <= LockFile().pins.holdouts.items():
        return Finding(f"the holdouts that {LOCK_FILE} pins have changed")
    return Finding()
