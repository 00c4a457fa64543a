"""Work out where a command starts in its data, and refuse it if its checkpoint read other data.

A script or a container may hide the checkpoints. Its launches are then recorded beside the bundle,
and each is taken to resume from wherever the one before it could have got to.
"""

import os
import re
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import UsageError, describe_os_error, name_some, notice, require
from tokenmill.base.files import digest
from tokenmill.bundle.manifest import MANIFEST
from tokenmill.bundle.users import is_in_results, this_user
from tokenmill.trainers.interface import Request
from tokenmill.trainers.launchers import program_of, shell_script
from tokenmill.trainers.megatron.command.checkpoints import (
    RESETTING,
    Checkpoint,
    Options,
    checkpoint_times,
    find_checkpoint,
    number_in,
)
from tokenmill.trainers.megatron.command.counts import batch_schedule, samples_read
from tokenmill.trainers.megatron.command.flags import Trainer
from tokenmill.trainers.megatron.command.launches import (
    RECORD,
    Launch,
    add_launch,
    lineage_of,
    read_launches,
)
from tokenmill.trainers.megatron.launch.agreement import (
    disagreement,
    require_agreement,
    rivals_of,
    starts_alike,
)

NAME_THEM = "give `exec` the option --checkpoints DIR, with their folder as this node sees it"


@dataclass(frozen=True)
class Folders:
    """Where a command keeps its checkpoints, as far as that can be seen from here."""

    save: Path | None
    load: Path | None
    is_load_hidden: bool
    is_save_hidden: bool
    fallback: Path  # The record of its launches while a folder is hidden.


def find_folders(request: Request, options: Options, is_whole: bool) -> Folders:
    """`is_whole` says that the command shows all of the trainer's flags."""
    bundle, script = request.bundle, shell_script(request.argv)
    beside = "launches" if is_in_results(bundle) else f".{bundle.name}.launches"
    fallback = bundle.with_name(beside) / f"{digest(program_of(request.argv))}.json"
    changes_folder = script is not None and re.search(r"(?m)(^|[\s;&(])(cd|pushd)\s", script.text)

    def seen(name: str) -> Path | None:
        if not (typed := options.get(name)) or re.search(r"://|\$\{", typed):
            return None
        is_elsewhere = request.in_container or (changes_folder and not os.path.isabs(typed))
        # Checkpoints at that very path show that the trainer means the same folder.
        is_seen = not is_elsewhere or find_checkpoint(Path(typed), {})
        return Path(typed).resolve() if is_seen else None

    save, load = seen("--save"), seen("--load")
    lacks_save = save is None and ("--save" in options or not is_whole)
    lacks_load = load is None and ("--load" in options or not is_whole)
    if request.options.checkpoints:
        named = Path(request.options.checkpoints).expanduser().resolve()
        save, load = named, named if lacks_load else load
        lacks_save = lacks_load = False
    # Such checkpoints are on each node's own disk, and have no tracker.
    is_local = options.get("--non-persistent-ckpt-type") == "local"
    return Folders(save, load, lacks_load or is_local, lacks_save or is_local, fallback)


def _schedule_of(launch: Launch) -> dict[str, list[str]]:
    return batch_schedule(Trainer.of(launch.trainer))


def _require_safe_unseen(now: Launch, before: Launch, request: Request) -> None:
    what = f"{program_of(request.argv)} was last launched on {before.bundle}"
    blind = "Its checkpoints cannot be seen from here, so it is not known whether it resumes"
    most = samples_read(Trainer.of(before.trainer)) if before.is_counted else None
    if disagreement(before, now, most) and (found := disagreement(before, now, None)):
        raise UsageError(
            f"{what}, but {found[0]}. {blind}. To have that checked, {NAME_THEM}.\n{found[1]}\n"
            "For a new training, `exec --accept-new-data` goes on regardless."
        )
    require(
        now.shuffle or _schedule_of(before) == _schedule_of(now),
        f"{what} with another batch size, which moves the end of a resumed training. {blind}. "
        f"To have the right count worked out, {NAME_THEM}.",
    )


def _assume_history(
    checkpoint: Checkpoint, now: Launch, request: Request, unseen: list[Launch]
) -> Launch:
    """What a checkpoint with no record has read, where that is plain. Else the user must say."""
    assumed, options = replace(unseen[-1].bare() if unseen else now, assumed=True), request.options
    assumed = replace(assumed, iteration=0, samples=0, earlier=[])
    consumed = assumed.consumed_at(checkpoint.iteration)
    if options.consumed_samples not in (None, consumed):
        return replace(assumed, iteration=checkpoint.iteration, samples=options.consumed_samples)
    if options.consumed_samples is not None or options.accept_new_data:
        return assumed
    configured = [Trainer.of(p.trainer) for p in request.manifest.trainers.values()]
    schedules = [*map(_schedule_of, unseen)] or [*map(batch_schedule, configured)]
    doubt, is_same = None, [schedule == _schedule_of(assumed) for schedule in schedules]
    if (checkpoint.folder / RECORD).exists():
        doubt = f"no launch in its {RECORD} is known to have saved it"
    elif is_same and not (all(is_same) if unseen else any(is_same)):
        doubt = "its batch size may have changed"
    elif not unseen:
        agreeing, differing = rivals_of(now, consumed or None)
        made = min((bundle / MANIFEST).stat().st_mtime_ns for bundle in agreeing)
        if differing:
            doubt = f"this run has bundles with other data: {name_some(map(str, differing), 4)}"
        elif made > min(checkpoint_times(checkpoint.folder, 0).values(), default=made):
            doubt = "this bundle is newer than its checkpoints"
    if doubt:
        raise UsageError(
            f"there is no record of what {checkpoint} has read, and {doubt}. If it was moved, "
            f"bring its {RECORD} along. Otherwise give `exec` the bundle that it was trained on, "
            "and once, the count from the trainer's log:\n"
            f"  --consumed-samples {consumed or 'N'}\n"
            "For weights from another training, use --finetune."
        )
    notice(f"{checkpoint} has no record, and is taken to have read {assumed.bundle}")
    return assumed


def _require_alone(now: Launch, last: Launch, save: Path) -> None:
    """Refuse to share a folder with a live launch, whose checkpoints would pass for ours."""
    theirs, ours = last.user, this_user([])
    if theirs and not last.reads_like(now) and theirs.process != ours.process:
        is_same_job = theirs.job and theirs.job == ours.job and theirs.host != ours.host
        who = f"SLURM job {theirs.job}" if theirs.job else f"a process on {theirs.host}"
        require(
            is_same_job or not theirs.alive(),
            f"{who} is still saving to {save}, with other data or flags. End it first, or use "
            "another --save.",
        )


def _resume(now: Launch, request: Request, options: Options, folders: Folders) -> Launch:
    checkpoint = find_checkpoint(folders.load, options) if folders.load else None
    resets = next((name for name in RESETTING if name in options), None)
    if checkpoint is None and (weights := options.get("--pretrained-checkpoint")):
        checkpoint, resets = find_checkpoint(Path(weights).resolve(), {}), "--pretrained-checkpoint"
    if checkpoint is None:
        return now
    lineage = lineage_of(checkpoint, read_launches(checkpoint.folder / RECORD))
    if not (lineage or resets):
        unseen = [] if (checkpoint.folder / RECORD).exists() else read_launches(folders.fallback)
        lineage = [_assume_history(checkpoint, now, request, unseen)]
    consumed = lineage[-1].consumed_at(checkpoint.iteration) if lineage else 0
    iteration, samples = (0, 0) if resets else (checkpoint.iteration, consumed)
    if (forced := number_in(options, "--override-ckpt-iteration")) is not None:
        resets, iteration = "--override-ckpt-iteration", forced
        samples = forced * Trainer.of(now.trainer).integer("--global-batch-size")
    now = replace(now, iteration=iteration, samples=samples)
    is_checked = not request.options.accept_new_data
    if resets and (samples != consumed or not samples):
        if lineage and is_checked and starts_alike(lineage[-1], now):
            raise UsageError(
                f"{checkpoint} has read {consumed:,} samples of this data, and {resets} would go "
                f"on at sample {samples:,}. Remove it, and resume with --load {checkpoint.folder}. "
                "For a new learning rate, add --override-opt-param-scheduler. "
                "`exec --accept-new-data` goes on regardless."
            )
        return now
    now = replace(now, earlier=lineage if iteration == checkpoint.iteration else [])
    recorded = read_launches(folders.save / RECORD)[-1:] if folders.save else []
    was_checked = any(replace(last.bare(), end=None) == now for last in recorded)
    if is_checked and not was_checked:
        known = consumed if lineage[-1].is_counted else None
        require_agreement(str(checkpoint), lineage[-1], now, known)
    return now


def resume(now: Launch, request: Request, options: Options, folders: Folders) -> Launch:
    """`now` with the place at which it really starts, if that can be seen."""
    if folders.save:
        for last in read_launches(folders.save / RECORD)[-1:]:
            _require_alone(now, last, folders.save)
    if not folders.is_load_hidden:
        return _resume(now, request, options, folders)
    if not request.options.accept_new_data:
        for before in read_launches(folders.fallback)[-1:]:
            _require_safe_unseen(now, before, request)
    return now


def record_launch(launch: Launch, request: Request, folders: Folders) -> None:
    is_hidden = folders.is_load_hidden or folders.is_save_hidden
    if not (is_hidden or folders.save):
        return
    launch = replace(launch, accepted_new_data=request.options.accept_new_data)
    launch = replace(launch, time=datetime.now(UTC).isoformat(timespec="seconds"))
    try:
        if folders.save and not is_hidden:
            found = checkpoint_times(folders.save, launch.iteration)
            add_launch(folders.save / RECORD, replace(launch, found=found, user=this_user([])))
        else:
            add_launch(folders.fallback, launch)
    except OSError as error:
        raise UsageError(
            f"this launch cannot be recorded, so a restart could not be checked: "
            f"{describe_os_error(error)} If the checkpoints are elsewhere, {NAME_THEM}."
        ) from None
