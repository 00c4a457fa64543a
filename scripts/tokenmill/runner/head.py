"""What the head does before Snakemake looks at any file: lock, freeze, and clear what is stale."""

import atexit
import os
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tokenmill import slurm
from tokenmill.config.model import Config
from tokenmill.errors import TokenmillError, notice
from tokenmill.files import (
    DRAFT,
    HOST,
    Record,
    digest,
    find_record,
    link,
    remove,
    write_bytes,
)
from tokenmill.formats.receipt import receipt_path, sidecar_path
from tokenmill.locks import exclusive
from tokenmill.plan.build import build_plan, paths_of
from tokenmill.plan.model import Paths, Plan
from tokenmill.plan.records import Bundled, Step
from tokenmill.plan.tokenizer import freeze_tokenizer
from tokenmill.sources.resolve import clear_suspects
from tokenmill.tokenizer.vocabulary import load_vocabulary


class Vouched(Record, kw_only=True):
    """The part of a receipt that says what its shard was made from."""

    stamp: str
    tokenizer: str
    size: int


def tokenizer_digest(plan: Plan) -> str | None:
    trained = plan.tokenizer.digest is None and plan.tokenizer.path.exists()
    return load_vocabulary(plan.tokenizer.path).digest if trained else plan.tokenizer.digest


def current_receipt(plan: Plan, shard: str, tokenizer: str | None) -> Vouched | None:
    """The receipt of a shard that is there, and made from the inputs as they are now."""
    path = plan.paths.shard(shard)
    found = (
        path.exists() and sidecar_path(path).exists() and find_record(receipt_path(path), Vouched)
    )
    wanted = (plan.shards[shard].stamp, tokenizer)
    return found if found and (found.stamp, found.tokenizer) == wanted else None


def _retire_stale(plan: Plan) -> None:
    """Snakemake's triggers go blind when .snakemake is lost, so stale outputs are unlinked here.

    Nothing is lost by it: a job finds its earlier work under a second name, and reuses it if the
    content is the same.
    """
    paths, tokenizer = plan.paths, tokenizer_digest(plan)
    for shard in plan.shards:
        if not current_receipt(plan, shard, tokenizer):
            paths.shard(shard).unlink(missing_ok=True)
    for name in plan.steps:
        step = plan.find(name, Step)
        if (
            not step
            or not step.intact()
            or (name.startswith("summary/") and not paths.summary.exists())
        ):
            paths.marker(name).unlink(missing_ok=True)
    bundled = plan.find("bundle", Bundled)
    if bundled and paths.bundle.resolve() != Path(bundled.folder).resolve():
        paths.marker("bundle").unlink()
    remove(paths.marker("publish/any").parent)
    remove(paths.log("publish/any").parent)
    remove(paths.outcome)


def _sweep_drafts(paths: Paths) -> None:
    """Remove what killed jobs were writing."""
    import psutil

    for folder, folders, names in os.walk(paths.results):
        for name in [*names, *folders]:
            draft = DRAFT.fullmatch(name)
            if draft and not (draft["host"] == HOST and psutil.pid_exists(int(draft["pid"]))):
                remove(Path(folder, name))


def slurm_run_file(paths: Paths) -> Path:
    """Holds the name of the last run's SLURM jobs, until that run has ended well."""
    return Path(paths.results, ".slurm-run")


def slurm_run(paths: Paths) -> str | None:
    try:
        return slurm_run_file(paths).read_text() if slurm.available() else None
    except FileNotFoundError:
        return None


def _take_over(paths: Paths) -> None:
    """Hold the folder's lock until this process ends. A second run waits here, then reuses."""
    stack = ExitStack()
    atexit.register(stack.close)
    stack.enter_context(exclusive(paths.head_lock, "another run in this folder to finish"))
    if run := slurm_run(paths):
        try:
            slurm.cancel_orphans(run)
        except TokenmillError as error:
            raise TokenmillError(
                f"the last run here may have left SLURM jobs, but {error} If it left none, "
                f"delete {slurm_run_file(paths)}."
            ) from None
        slurm_run_file(paths).unlink()
    _sweep_drafts(paths)


def start_run(config: Config, read_only: bool, profiles: list[str]) -> tuple[Plan, Path]:
    """The plan, and the file from which jobs will read it."""
    if not read_only:
        _take_over(paths_of(config))
    plan, vocabulary = build_plan(config)
    plan.profile_flags = [word for profile in profiles for word in ("--profile", profile)]
    last = find_record(plan.paths.last_plan, Plan)
    if last and config.tokenizer.train and last.tokenizer.folder != plan.tokenizer.folder:
        notice(
            "the tokenizer is not the last run's, so every id changes. To keep that one, set "
            f"`tokenizer: {{source: {last.tokenizer.path}}}`"
        )
    for text in plan.notices:
        notice(text)
    frozen = msgspec.json.encode(plan)
    path = plan.paths.run / "plans" / f"{digest(frozen)}.json"
    if not read_only:
        if vocabulary:
            freeze_tokenizer(vocabulary, Path(plan.tokenizer.folder))
        write_bytes(path, frozen)
        link(path, plan.paths.last_plan)
        clear_suspects(plan)
        _retire_stale(plan)
    return plan, path
