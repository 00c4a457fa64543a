"""How a job finds its inputs and any work that it can reuse, and stores its record."""

from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, digest, stamp, to_json, write_bytes, write_json
from tokenmill.plan.model import Plan, PlannedShard, S, Step
from tokenmill.sources.fetched import is_fetched
from tokenmill.sources.tokenized import index_stamp
from tokenmill.steps.logs import read_log
from tokenmill.steps.records import Doubt
from tokenmill.steps.table import split_step


def store_record(plan: Plan, step: str, record: Step, made_from: str) -> None:
    paths = plan.paths
    record = structs.replace(record, settings=plan.steps[step], made_from=made_from, result="")
    files = [paths.as_recorded(file) for file in record.files]
    record.files = [Stored(file.path, 0, 0, file.checksum) for file in files]
    record.result, record.files = digest(record), files
    data = to_json(record)
    if record.content:
        write_bytes(paths.spare_record(step), data)
    write_bytes(paths.marker(step), data)
    paths.doubt(step).unlink(missing_ok=True)


def doubt(plan: Plan, step: str, cause: str) -> None:
    """Have the next run do an earlier step again."""
    write_json(plan.paths.doubt(step), Doubt(cause=cause))


def content_key(step: str, content: object) -> str:
    return digest(split_step(step)[0].version, content)


def reusable(plan: Plan, step: str, kind: type[S], content: object) -> S | None:
    """The step's last record, if its files are whole and were made from the same `content`."""
    record = None if step in plan.forced else plan.find_at(plan.paths.spare_record(step), kind)
    if record and record.content == content_key(step, content):
        files = [found for file in record.files if (found := file.found_again())]
        if len(files) == len(record.files):
            return structs.replace(record, files=files)
    return None


def reuse_or_build(
    plan: Plan, step: str, kind: type[S], content: object, build: Callable[[], S]
) -> S:
    if record := reusable(plan, step, kind, content):
        return record
    plan.paths.spare_record(step).unlink(missing_ok=True)
    return structs.replace(build(), content=content_key(step, content))


def require_inputs(plan: Plan, shard: PlannedShard) -> None:
    for file in shard.files:
        if file.url and not is_fetched(Path(file.path), file.stamp):
            refusal = read_log(plan.paths.log(f"download/{shard.download}")).error
            raise TokenmillError(
                refusal or f"{file.path} is gone or changed. Run again to download it."
            )
        index_changed = file.index_stamp and index_stamp(file.path) != file.index_stamp
        if index_changed or (not file.url and stamp(file.path) != file.stamp):
            raise TokenmillError(f"{file.path} changed after this run began. Run again.")
