"""What the head changes when a run really starts. A dry run or a listing never gets here."""

import atexit
import os
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import msgspec
import xxhash

from tokenmill.base import slurm
from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import DRAFT, HOST, link, remove, write_bytes
from tokenmill.base.locks import exclusive
from tokenmill.base.web import has_secret
from tokenmill.plan.model import Plan
from tokenmill.plan.paths import Paths
from tokenmill.steps.slices import write_slices
from tokenmill.steps.table import KINDS, SHARED_RULES


def _sweep_drafts(paths: Paths) -> None:
    """Remove the files that killed jobs were writing."""
    import psutil

    for folder, folders, names in os.walk(paths.results):
        for name in [*names, *folders]:
            draft = DRAFT.fullmatch(name)
            if draft and not (draft["host"] == HOST and psutil.pid_exists(int(draft["pid"]))):
                remove(Path(folder, name))


def slurm_run(paths: Paths) -> str | None:
    """The name of the last run's SLURM jobs, unless that run ended well."""
    try:
        return paths.slurm_run.read_text() if slurm.available() else None
    except FileNotFoundError:
        return None


def take_over(paths: Paths) -> None:
    """Hold the folder's lock until this process ends, and clear up after an interrupted run."""
    stack = ExitStack()
    atexit.register(stack.close)
    stack.enter_context(exclusive(paths.head_lock, "another run in this folder to finish"))
    if run := slurm_run(paths):
        try:
            slurm.cancel_orphans(run)
        except TokenmillError as error:
            raise TokenmillError(
                f"the last run here may have left SLURM jobs, but {error} If it left none, "
                f"delete {paths.slurm_run}."
            ) from None
        paths.slurm_run.unlink()
    _sweep_drafts(paths)


def frozen_path(plan: Plan) -> Path:
    # `digest` would sort the plan's keys, which takes minutes for some orders of 100,000 shards.
    name = xxhash.xxh3_64_hexdigest(msgspec.json.encode(plan))
    return plan.paths.run / "plans" / f"{name}.json"


def freeze(plan: Plan, path: Path, jobs: Iterable[str] | None = None) -> None:
    """Store the plan, so that the config may change while jobs run.

    `jobs` are those that download and tokenize, if they are not one for each such step.
    """
    paths = plan.paths
    is_secret = has_secret((data := msgspec.json.encode(plan)).decode())
    for earlier in path.parent.glob("*.json"):  # Up to e90833e, anyone could read these.
        if earlier.stat().st_mode & 0o077 and has_secret(earlier.read_text(errors="replace")):
            earlier.chmod(0o600)
    write_bytes(path, data, private=is_secret)
    link(path, paths.last_plan)
    if jobs is None:
        jobs = [*plan.named("download"), *(f"tokenize/{shard}" for shard in plan.shards)]
    batched = (kind for kind in KINDS.values() if kind.reads and not kind.shared_as)
    write_slices(plan, path, {*jobs, *(step for kind in batched for step in plan.named(kind.name))})
    remove(paths.outcome)
    for kind in "publish", *SHARED_RULES:  # These jobs' names mean nothing in another start.
        remove(paths.marker(f"{kind}/any").parent)
        remove(paths.log(f"{kind}/any").parent)
