"""Refuse a command that would not stop where its data does, and name the flags that would.

Megatron resumes at its checkpoint's iteration, but works out its last one as if the command's batch
size had held from the start. So after a change of batch size it stops too early or too late.
"""

from collections.abc import Container
from dataclasses import dataclass
from itertools import groupby, product

from tokenmill.base.errors import UsageError, require
from tokenmill.bundle.order import Order
from tokenmill.trainers.megatron.command.counts import (
    consumed_after,
    count_samples,
    iteration_of,
    samples_read,
)
from tokenmill.trainers.megatron.command.flags import Trainer


@dataclass(frozen=True)
class Course:
    """A command, and the place that it starts from."""

    trainer: Trainer
    words: Container[str]
    iteration: int = 0
    samples: int = 0
    exit_interval: int | None = None
    is_bridge: bool = False

    @property
    def is_skewed(self) -> bool:
        """Whether earlier iterations had another batch size than this command gives them."""
        return self.samples != consumed_after(self.trainer, self.iteration)

    @property
    def last_iteration(self) -> int:
        trainer, last = self.trainer, count_samples(self.trainer).iterations
        by_samples = trainer.release.stops_by_samples and trainer.has("--train-samples")
        if (by_samples and not self.is_bridge) or trainer.has("--train-tokens"):
            stop = max(self.samples, samples_read(trainer))
            steps, is_whole = iteration_of(trainer, stop, self.samples)
            last = min(last, self.iteration + steps + (0 if is_whole else 1))
        return max(last, self.iteration)

    def consumed_at(self, iteration: int) -> int:
        return consumed_after(self.trainer, iteration - self.iteration, self.samples)

    def last_within(self, samples: int) -> int:
        return self.iteration + iteration_of(self.trainer, samples, self.samples)[0]

    def reaches(self, iteration: int) -> bool:
        """Megatron's dataset has only as many samples as the command counts."""
        held = count_samples(self.trainer).train
        return iteration <= self.last_iteration and self.consumed_at(iteration) <= held

    def stops_at(self, iteration: int) -> bool:
        exits = self.exit_interval and iteration % self.exit_interval == 0
        return self.reaches(iteration) and (exits or iteration == self.last_iteration)

    @property
    def sets_scheduler(self) -> bool:
        spellings = product(("override", "use-checkpoint"), "-_")
        return any(f"--{verb}-opt{joint}param-scheduler" in self.words for verb, joint in spellings)


def scheduler_flag(trainer: Trainer, verb: str) -> str:
    """Megatron-DeepSpeed and older releases know only the spelling with an underscore."""
    joint = "-" if trainer.is_core_from(16) else "_"
    return f"--{verb}-opt{joint}param-scheduler"


def _flags_to_stop_at(course: Course, last: int) -> str:
    trainer, flags = course.trainer, []
    runs_on = last < course.last_iteration
    if not course.reaches(last):
        needed = max(consumed_after(trainer, last), course.consumed_at(last))
        runs_on = needed > consumed_after(trainer, last)
        if trainer.has("--train-samples"):
            flags.append(f"--train-samples {needed}")
        else:
            flags.append(f"--train-iters {-(-needed // trainer.integer('--global-batch-size'))}")
    # The checkpoint's schedule counts samples, so it stays right whatever the new count is.
    if (flags or trainer.has("--train-iters")) and not course.sets_scheduler:
        flags.append(scheduler_flag(trainer, "use-checkpoint"))
    return " ".join([*flags, *([f"--exit-interval {last}"] if runs_on else [])])


def _wrong_end(course: Course, goal: int, name: str) -> UsageError:
    end, last = course.consumed_at(course.last_iteration), course.last_within(goal)
    end = min(end, count_samples(course.trainer).train) if end < goal else end
    return UsageError(
        f"the checkpoint has consumed {course.samples:,} samples in {course.iteration:,} "
        "iterations, but Megatron counts as if the batch size had never changed. It would train up "
        f"to sample {max(end, course.samples):,}, while {name} at sample {goal:,}, after iteration "
        f"{last:,}. To stop there, use:\n  {_flags_to_stop_at(course, last)}"
    )


def check_end_without_order(course: Course, planned_end: int | None) -> int:
    """`planned_end` is where the launch before would have stopped, if its count was the same.

    Returns the sample at which this one stops.
    """
    if planned_end and planned_end > course.samples and course.is_skewed:
        if not course.stops_at(last := course.last_within(planned_end)):
            raise _wrong_end(course, planned_end, "the training was to end")
        return course.consumed_at(last)
    return course.consumed_at(course.last_iteration)


def _stretches(order: Order) -> list[tuple[int, range]]:
    """Each run of samples that have one length, with that length."""
    phases = (phase for phase in order.phases if order.samples_in(phase))
    groups = ((length, list(some)) for length, some in groupby(phases, lambda p: p.length))
    return [
        (length, range(order.sample_of(some[0].start), order.sample_of(some[-1].stop)))
        for length, some in groups
    ]


def _check_count(trainer: Trainer, order: Order, first: int) -> None:
    samples = samples_read(trainer)
    require(
        samples <= order.samples,
        f"the trainer would read {samples:,} samples, but the order has {order.samples:,}. Use "
        f"--train-samples {order.samples}, or give the last phase "
        f"{(samples - order.samples) * order.phases[-1].length:,} more tokens.",
    )
    require(
        first < samples,
        f"the samples of length {trainer.sequence_length} start at {first:,}, but the trainer "
        f"stops at {samples:,}. --train-samples counts from the start of the whole run; raise it.",
    )


def _check_edge(course: Course, stretch: range, length: int) -> list[str]:
    """The samples after `stretch` have this other length."""
    first = max(course.samples, stretch.start)
    steps, is_whole = iteration_of(course.trainer, stretch.stop, first)
    if not is_whole:
        short = consumed_after(course.trainer, steps + 1, first) - stretch.stop
        raise UsageError(
            f"the length changes at sample {stretch.stop:,}, which is inside a batch, and no batch "
            f"can have two lengths. Give the phase before it "
            f"{short * course.trainer.sequence_length:,} more tokens, or use a batch size that "
            f"divides {stretch.stop - first:,}."
        )
    how = "with an --exit-interval that `exec` gives once it sees the checkpoint"
    if course.samples in stretch:
        if course.stops_at(last := course.iteration + steps):
            return []
        how = f"as with --exit-interval {last}"
    return [
        f"the length changes, so this command must stop at sample {stretch.stop:,}, {how}, or it "
        f"fails with an IndexError. Then resume with --seq-length {length}"
    ]


def check_end(
    course: Course, order: Order, planned_end: int | None = None
) -> tuple[int | None, list[str]]:
    """Returns the sample at which the command stops, if the order does not end there, and notices.

    `planned_end` is that sample of the launch before.
    """
    trainer, stretches, notices = course.trainer, _stretches(order), []
    if (
        course.samples
        and course.last_within(max(course.samples, order.samples)) == course.iteration
    ):
        require(
            course.last_iteration == course.iteration,
            f"the checkpoint has read {course.samples:,} of the order's {order.samples:,} samples, "
            "so no batch is left. To train on, lengthen the last phase and run tokenmill again.",
        )
        return None, ["the checkpoint has read the whole order, so nothing is left to train"]
    own = [n for n, (length, _) in enumerate(stretches) if length == trainer.sequence_length]
    if course.samples:
        own = [n for n, (_, stretch) in enumerate(stretches) if course.samples in stretch]
        length = stretches[own[0]][0]
        require(
            length == trainer.sequence_length,
            f"the checkpoint is at sample {course.samples:,}, where the order has the length "
            f"{length}. Use --seq-length {length}.",
        )
    require(own, f"every sample of length {trainer.sequence_length} is dropped. Use another.")
    stretch, end = stretches[own[0]][1], course.consumed_at(course.last_iteration)
    if not course.is_skewed:
        _check_count(trainer, order, stretch.start)
    elif (
        planned_end
        and planned_end < stretch.stop
        and course.stops_at(course.last_within(planned_end))
    ):
        return planned_end, []
    else:
        last, is_final = course.last_within(stretch.stop), stretch.stop == order.samples
        if not (course.stops_at(last) if is_final else course.reaches(last)):
            what_ends = "the order ends" if is_final else "its length ends"
            raise _wrong_end(course, stretch.stop, what_ends)
        end = order.samples
    for number in own:
        if (stretch := stretches[number][1]).stop < min(end, order.samples):
            notices += _check_edge(course, stretch, stretches[number + 1][0])
    if end == course.samples:
        notices.append(
            f"the command ends at the checkpoint's own sample, {end:,}, so it trains nothing. The "
            f"order has {order.samples:,}"
        )
    is_short = course.last_iteration < course.last_within(order.samples)
    return (end if is_short and end < order.samples else None), notices
