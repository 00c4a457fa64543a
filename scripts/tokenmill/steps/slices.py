"""Give each job of a large run only its own part of the plan, so that its start stays quick.

The slices are in a folder beside the plan's file. A small plan has none.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tokenmill.base.files import atomic, digest, read_record, remove
from tokenmill.base.sections import listed
from tokenmill.plan.model import Plan
from tokenmill.steps.table import split_step

SLICED_FROM = 200_000  # A plan of fewer bytes is read in a few milliseconds.
CORE = "core"  # The slice that has no shard.


def _slice_path(plan_path: Path, job: str) -> Path:
    return plan_path.with_suffix(".slices") / f"{digest(job, length=32)}.json"


def _core(plan: Plan) -> Plan:
    downloads = set(plan.named("download"))
    steps = {step: key for step, key in plan.steps.items() if step not in downloads}
    given = {
        name: replace(s, files=[], skip=[], tokenized=listed(s.tokenized)[:1])
        for name, s in plan.config.sources.items()
    }
    return replace(
        plan,
        config=replace(plan.config, sources=given),
        sources={name: replace(s, shards=[], skipped=[]) for name, s in plan.sources.items()},
        shards={},
        batches={},
        annotated={},
        downloads={},
        shared={},
        steps=steps,
        forced=plan.forced & {*steps, "stage"},
        is_slice=True,
    )


def _slice(plan: Plan, core: Plan, job: str, steps: list[str]) -> Plan | None:
    pairs = list(map(split_step, steps))
    names = [name for kind, each in pairs if kind.reads for name in kind.reads(plan, each)]
    if not names:
        return None
    instances = [instance for _, instance in pairs]
    return replace(
        core,
        shards={name: plan.shards[name] for name in names},
        batches={name: plan.batches[name] for name in instances if name in plan.batches},
        annotated={name: plan.annotated[name] for name in instances if name in plan.annotated},
        downloads={name: plan.downloads[name] for name in instances if name in plan.downloads},
        shared={job: steps} if job in plan.shared else {},
        steps=core.steps | {step: plan.steps[step] for step in steps if step in plan.steps},
        forced=core.forced | plan.forced.intersection(steps),
    )


def write_slices(plan: Plan, path: Path, jobs: Iterable[str]) -> None:
    """Slice the plan that is stored at `path`. A job that is not in `jobs` will read all of it."""
    for earlier in path.parent.glob("*.slices"):
        remove(earlier)
    if path.stat().st_size < SLICED_FROM:
        return
    core, is_private = _core(plan), not path.stat().st_mode & 0o077
    slices = ((job, _slice(plan, core, job, plan.shared.get(job, [job]))) for job in jobs)
    for job, part in (CORE, core), *slices:
        if part:
            with atomic(_slice_path(path, job), sync=False, private=is_private) as out:
                out.write(msgspec.json.encode(part))


def read_slice(path: Path, job: str = CORE) -> Plan:
    """The job's slice of the plan at `path`, or all of that plan if the job has no slice."""
    with suppress(FileNotFoundError):
        return read_record(_slice_path(path, job), Plan)
    return read_record(path, Plan)
