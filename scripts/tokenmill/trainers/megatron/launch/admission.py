"""Judge a Megatron command for `exec`, before anything is staged: its start, end and flags."""

from functools import partial

from msgspec.structs import replace

from tokenmill.bundle.manifest import Prepared, TrainerFlags
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.trainers import USUAL_KIND
from tokenmill.trainers.interface import Admission, Request
from tokenmill.trainers.launchers import is_idle, shell_script
from tokenmill.trainers.megatron.command import following, mixes
from tokenmill.trainers.megatron.command.checkpoints import Options, checkpoint_options, number_in
from tokenmill.trainers.megatron.command.counts import count_samples
from tokenmill.trainers.megatron.command.ending import (
    Course,
    check_end,
    check_end_without_order,
    scheduler_flag,
)
from tokenmill.trainers.megatron.command.flags import BRIDGE, Trainer, pick_flags
from tokenmill.trainers.megatron.command.installed import version_to_use
from tokenmill.trainers.megatron.command.launches import Launch
from tokenmill.trainers.megatron.command.tokenizers import EOD_FLAGS
from tokenmill.trainers.megatron.command.validation import check_validation
from tokenmill.trainers.megatron.launch.agreement import describe_launch
from tokenmill.trainers.megatron.launch.commanded import as_commanded, check_tokenizer
from tokenmill.trainers.megatron.launch.resuming import find_folders, record_launch, resume


def _changed_horizon(course: Course, before: Trainer) -> list[str]:
    horizons = {count_samples(trainer).train for trainer in (before, course.trainer)}
    if len(horizons) == 1 or course.sets_scheduler:
        return []
    return [
        "the length of the run has changed, so Megatron's scheduler will refuse the checkpoint. "
        f"Add {scheduler_flag(course.trainer, 'override')} to stretch the schedule, or "
        f"{scheduler_flag(course.trainer, 'use-checkpoint')} to keep it"
    ]


def _check_course(
    launch: Launch, request: Request, data: TrainingSet, words: list[str], options: Options
) -> tuple[int | None, list[str]]:
    """Returns the launch's `end`, and notices."""
    trainer = Trainer.of(launch.trainer)
    interval, is_bridge = number_in(options, "--exit-interval"), launch.trainer.kind == BRIDGE
    course = Course(trainer, words, launch.iteration, launch.samples, interval, is_bridge)
    last = launch.earlier[-1] if launch.earlier and launch.earlier[-1].is_counted else None
    notices = _changed_horizon(course, Trainer.of(last.trainer)) if last else []
    if order := data.order:
        following.check_flags(trainer, order)
        following.check_words(trainer, order, words)
        end, more = check_end(course, order, last.end if last else None)
        return end, notices + more
    count = trainer.flags.get("--train-samples")
    is_same_count = last and count and last.trainer.flags.get("--train-samples") == count
    end = check_end_without_order(course, last.end if last and is_same_count else None)
    train, length = data.splits["train"], trainer.sequence_length
    return end, notices + mixes.check_epochs(end * length, length, request.manifest, train)


def admit(
    planned: Prepared | None, request: Request, words: list[str]
) -> tuple[Admission, list[str]]:
    """`words` are the command's, in Megatron-LM's spelling. Also returns notices."""
    notices, real = list[str](), None
    flags = TrainerFlags(USUAL_KIND, None, pick_flags(words, "count"))
    shows_count = not flags.flags.keys().isdisjoint({"--train-iters", "--train-samples"})
    if planned:
        version = version_to_use(Trainer.of(planned.trainer), request.argv)
        real = as_commanded(planned, words, version)
        flags = replace(real.trainer, kind=planned.trainer.kind)
    trainer, options = Trainer.of(flags), checkpoint_options(words)
    data = TrainingSet.open(request.bundle / "data")
    if request.gets_flags:
        if not data.order:
            mixes.refuse_phases(trainer)
        notices += mixes.check_weights(words, data.splits.get("train", []), bool(data.order))
        notices += check_validation(trainer, words, data.splits)
    admission = Admission(real)
    if not trainer.has("--skip-train"):
        # A recipe of Bridge's has checkpoint folders of its own.
        is_whole = shows_count and flags.kind != BRIDGE and shell_script(request.argv) is None
        folders = find_folders(request, options, is_whole or is_idle(request.argv))
        launch = resume(describe_launch(request.bundle, flags), request, options, folders)
        if request.gets_flags and launch.is_counted:
            launch.end, more = _check_course(launch, request, data, words, options)
            notices += more
        record = partial(record_launch, launch, request, folders)
        admission = Admission(real, folders.save, record, launch.samples)
    if planned and real:
        script = shell_script(request.argv)
        within = [flag for flag in EOD_FLAGS if script and flag in script.text]
        notices += check_tokenizer(real, planned, [*words, *within], data)
    return admission, notices
