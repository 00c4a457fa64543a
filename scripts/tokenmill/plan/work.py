"""How a job stores its record, and finds earlier work that it can reuse."""

from collections.abc import Callable
from pathlib import Path

from msgspec import structs

from tokenmill.files import Stored, checksum, digest, stamp, to_json, write_bytes, write_json
from tokenmill.plan.model import Plan, S
from tokenmill.plan.records import Doubt, Step
from tokenmill.plan.steps import split_step


def store_record(plan: Plan, step: str, record: Step, made_from: str) -> None:
    paths = plan.paths
    record = structs.replace(record, settings=plan.steps[step], made_from=made_from, result="")
    files = [paths.as_recorded(file) for file in record.files]
    record.files = [Stored(file.path, 0, 0, file.checksum) for file in files]
    record.result, record.files = digest(record), files
    data = to_json(record)
    if record.content:
        write_bytes(paths.kept_record(step), data)
    write_bytes(paths.marker(step), data)
    paths.doubt(step).unlink(missing_ok=True)


def doubt(plan: Plan, step: str, cause: str) -> None:
    """Have the next run do an earlier step again."""
    write_json(plan.paths.doubt(step), Doubt(cause=cause))


def _still_there(file: Stored) -> Stored | None:
    """A file whose time has changed, as by a copy to another disk, may still hold its bytes."""
    if file.untouched():
        return file
    same = stamp(file.path) and checksum(file.path) == file.checksum
    return Stored.of(Path(file.path), file.checksum) if same else None


def reuse_or_build(
    plan: Plan, step: str, kind: type[S], content: object, build: Callable[[], S]
) -> S:
    """Call `build`, unless the step's last files were made from the same `content`."""
    key, kept = digest(split_step(step)[0].version, content), plan.paths.kept_record(step)
    record = None if step in plan.forced else plan.find_at(kept, kind)
    if record and record.content == key:
        files = [found for file in record.files if (found := _still_there(file))]
        if len(files) == len(record.files):
            return structs.replace(record, files=files)
    kept.unlink(missing_ok=True)
    return structs.replace(build(), content=key)
