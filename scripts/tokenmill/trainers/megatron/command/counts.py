"""How many samples a trainer asks each split for, and which ones an iteration reads."""

import math
import re
from dataclasses import dataclass
from itertools import pairwise

from tokenmill.base.errors import UsageError
from tokenmill.base.units import COUNT_UNITS, parse_amount
from tokenmill.trainers.megatron.command.flags import Trainer, whole_number

SURPLUS = 0.005


@dataclass(frozen=True)
class Counts:
    iterations: int
    phases: list[int]  # The training samples of each phase, which has a cache of its own.
    valid: int | None  # None stands for one whole epoch.
    test: int

    @property
    def train(self) -> int:
        return sum(self.phases)


def _schedule(trainer: Trainer) -> list[tuple[int, int]]:
    """--step-batch-size-schedule as (first sample, batch size)."""
    steps = []
    for entry in re.split(r"[\s,]+", (trainer.text("--step-batch-size-schedule") or "").strip()):
        tokens, _, size = (parse_amount(part, COUNT_UNITS) for part in entry.partition(":"))
        if tokens is None or not size:
            raise UsageError(f"--step-batch-size-schedule: write {entry!r} as TOKENS:BATCH.")
        steps.append((tokens // trainer.sequence_length, size))
    if min(steps)[0] != 0:
        raise UsageError("--step-batch-size-schedule must start at 0 tokens. Correct it.")
    return sorted(steps)


def _batch_size(trainer: Trainer) -> int:
    """The size that training ends with."""
    if trainer.has("--step-batch-size-schedule"):
        return _schedule(trainer)[-1][1]
    return trainer.integer("--global-batch-size")


def _early_steps(trainer: Trainer, samples: int, consumed: int = 0) -> list[tuple[int, int]]:
    """(iterations, batch size) from sample `consumed` on, for as long as the batch size changes."""
    steps: list[tuple[int, int]] = []
    if trainer.has("--step-batch-size-schedule"):
        for (_, size), (end, _) in pairwise([*_schedule(trainer), (samples, 0)]):
            steps.append((max(0, -((consumed - min(end, samples)) // size)), size))
            consumed += steps[-1][0] * size
    elif trainer.has("--rampup-batch-size") and not trainer.release.ignores_rampup:
        name, full = "--rampup-batch-size", _batch_size(trainer)
        values = [whole_number(name, value, 0) for value in trainer.flags[name]]
        is_complete = len(values) == 3 and all(values)
        if not is_complete or values[0] >= full or (full - values[0]) % values[1]:
            raise UsageError(f"{name} takes START STEP SAMPLES; steps must end at {full} exactly.")
        start, step, last = values
        per_step = last / ((full - start) // step)
        end = min(last, samples) if trainer.release.clamps_rampup else last
        while consumed <= end:
            steps.append((1, start + int(consumed / per_step) * step))
            consumed += steps[-1][1]
    return steps


def _iterations(trainer: Trainer, samples: int) -> int:
    steps = _early_steps(trainer, samples)
    left = samples - sum(count * size for count, size in steps)
    if trainer.release.clamps_rampup:
        left = max(0, left)
    return sum(count for count, _ in steps) + left // _batch_size(trainer)


def _nominal_batch_size(trainer: Trainer, purpose: str, remedy: str) -> int:
    """What Megatron counts samples with, even where a schedule sets the real size."""
    if trainer.has("--step-batch-size-schedule") and not trainer.has("--global-batch-size"):
        raise UsageError(
            f"beside --step-batch-size-schedule, Megatron counts {purpose} in batches whose size "
            f"depends on the number of GPUs, so the cache cannot be foreseen. {remedy}"
        )
    return trainer.integer("--global-batch-size")


def _one_evaluation(trainer: Trainer) -> int:
    name, iterations = "--eval-global-batch-size", trainer.integer("--eval-iters", 100, 0)
    if trainer.has(name) or not iterations:
        return iterations * trainer.integer(name, 0)
    return iterations * _nominal_batch_size(trainer, "evaluations", f"Add {name}.")


def count_samples(trainer: Trainer) -> Counts:
    """Count the samples of each split, and refuse a trainer that lacks a flag for that."""
    if trainer.kind == "megatron-core-t5":
        trainer.integer("--decoder-seq-length")
    if trainer.has("--train-samples") == trainer.has("--train-iters"):
        raise UsageError("the trainer's flags need --train-iters or --train-samples, and not both.")
    if trainer.has("--train-samples"):
        train = trainer.integer("--train-samples")
        iterations = _iterations(trainer, train)
    else:
        iterations = trainer.integer("--train-iters")
        train = iterations * _nominal_batch_size(trainer, "iterations", "Use --train-samples.")
    test = _one_evaluation(trainer)
    return Counts(iterations, _phases(trainer, train), _valid(trainer, iterations, test), test)


def _valid(trainer: Trainer, iterations: int, one_evaluation: int) -> int | None:
    if trainer.has("--full-validation"):
        return None
    if trainer.has("--skip-train") and trainer.is_core_from(16):
        return one_evaluation
    if trainer.release.eval_interval_optional and not trainer.has("--eval-interval"):
        return one_evaluation
    # 0.16 to 0.20 have no default and refuse to start without the flag; `exec` sees the real one.
    interval = trainer.integer("--eval-interval", 1000)
    skipped = trainer.integer("--start-eval-at-iter", 0, 0) // interval
    return max(0, iterations // interval + 1 - skipped) * one_evaluation


def _phases(trainer: Trainer, train: int) -> list[int]:
    name = "--phase-transition-iterations"
    typed = (trainer.text(name) or "").replace(",", " ").split()
    if not typed:
        return [train]
    batch = _nominal_batch_size(trainer, "phases", "Remove one of the two.")
    cuts = sorted({whole_number(name, value) * batch for value in typed})
    if cuts[-1] >= train:
        raise UsageError(f"{name} goes past the end of training. Correct it.")
    return [stop - start for start, stop in pairwise([0, *cuts, train])]


def consumed_after(trainer: Trainer, iterations: int, consumed: int = 0) -> int:
    """The trainer's count of samples after some more iterations. The count sets its batch size."""
    for count, size in _early_steps(trainer, count_samples(trainer).train, consumed):
        consumed, iterations = consumed + min(count, iterations) * size, max(0, iterations - count)
    return consumed + iterations * _batch_size(trainer)


def samples_of_iteration(trainer: Trainer, iteration: int) -> range:
    """Iterations count from 1, as in Megatron's log."""
    if not 1 <= iteration <= (last := count_samples(trainer).iterations):
        raise UsageError(f"there is no iteration {iteration}: they run from 1 to {last}.")
    return range(consumed_after(trainer, iteration - 1), consumed_after(trainer, iteration))


def iteration_of(trainer: Trainer, stop: int, consumed: int = 0) -> tuple[int, bool]:
    """How many whole iterations lie between two samples, and whether they fill that span."""
    iterations, samples = 0, stop - consumed
    for count, size in _early_steps(trainer, count_samples(trainer).train, consumed):
        if samples < count * size:
            break
        iterations, samples = iterations + count, samples - count * size
    else:
        size = _batch_size(trainer)
    return iterations + samples // size, samples % size == 0


def is_countable(trainer: Trainer) -> bool:
    """Whether the flags say how many samples of what length are read. A script may hide that."""
    try:
        return bool(count_samples(trainer) and trainer.sequence_length and _batch_size(trainer))
    except UsageError:
        return False


def batch_schedule(trainer: Trainer) -> dict[str, list[str]]:
    names = "--global-batch-size", "--rampup-batch-size", "--step-batch-size-schedule"
    return {name: trainer.flags[name] for name in names if trainer.has(name)}


def part_targets(trainer: Trainer, samples: int, weights: list[float]) -> tuple[list[int], int]:
    """What a weighted blend asks of each part, and the blend's own size."""
    if trainer.release.surplus_in_size:
        targets = [math.ceil(samples * weight * (1 + SURPLUS)) for weight in weights]
        return targets, sum(targets)
    shares = [math.ceil(samples * weight) for weight in weights]
    surplus = trainer.real("--mid-level-dataset-surplus", SURPLUS)
    return [math.ceil(share * (1 + surplus)) for share in shares], sum(shares)


def samples_read(trainer: Trainer) -> int:
    """The training samples that are really read, in all phases."""
    samples = count_samples(trainer).train
    if trainer.has("--train-tokens"):  # DeepSpeed stops there, whatever the iterations say
        batch = _batch_size(trainer)
        tokens = trainer.integer("--train-tokens")
        return min(samples, -(-tokens // (trainer.sequence_length * batch)) * batch)
    return samples
