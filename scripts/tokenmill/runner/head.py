"""What the head changes when a run really starts. A dry run or a listing never gets here."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tokenmill import slurm
from tokenmill.errors import TokenmillError
from tokenmill.files import DRAFT, HOST, digest, link, remove, write_bytes
from tokenmill.locks import exclusive
from tokenmill.plan.model import Plan
from tokenmill.plan.paths import Paths
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.tokenizer.vocabulary import DataTokenizer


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
    return plan.paths.run / "plans" / f"{digest(plan)}.json"


def freeze(plan: Plan, tokenizer: DataTokenizer | None, path: Path) -> None:
    """Store what the jobs read, so that the config and the tokenizer may change while they run."""
    paths = plan.paths
    if tokenizer:
        freeze_tokenizer(tokenizer.vocabulary, Path(plan.tokenizer.folder))
    write_bytes(path, msgspec.json.encode(plan))
    link(path, paths.last_plan)
    for earlier in (
        paths.marker("publish/any").parent,
        paths.log("publish/any").parent,
        paths.outcome,
    ):
        remove(earlier)
