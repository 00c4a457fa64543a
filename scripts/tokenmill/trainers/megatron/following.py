"""Refuse the flags with which Megatron would not read an order as it stands."""

from collections.abc import Container

from tokenmill.bundle.order import Order
from tokenmill.errors import name_some, require
from tokenmill.trainers.megatron.counts import iteration_of, samples_read
from tokenmill.trainers.megatron.flags import MASKED, Trainer

BREAKING = {
    "--phase-transition-iterations": "starts the data again at each transition. Remove it: the "
    "order has its phases in it",
    "--train-data-exact-num-epochs": "would set the epochs. Remove it: the order has them in it",
}


def check_flags(trainer: Trainer, order: Order) -> list[str]:
    require(trainer.kind not in MASKED, f"{trainer.kind} cannot follow an `order`. Use a GPT kind.")
    require(
        not trainer.needs_one_path,
        "megatron-core before 0.8 has no working --train-data-path, so it cannot follow an "
        "`order`. Use a newer release.",
    )
    for name, cause in BREAKING.items():
        require(not trainer.has(name), f"{name} {cause}.")
    require(
        (loader := trainer.text("--dataloader-type")) in (None, "single"),
        f"--dataloader-type {loader} does not read samples in order. Use --dataloader-type single.",
    )
    samples, length = samples_read(trainer), trainer.sequence_length
    lengths = name_some(dict.fromkeys(str(phase.length) for phase in order.phases))
    fitting = [order.samples_in(phase) for phase in order.phases if phase.length == length]
    require(fitting, f"no phase has the length {length}. Use --seq-length {lengths}.")
    require(
        samples <= order.samples,
        f"the trainer would read {samples:,} samples, but the order has {order.samples:,}. Use "
        f"--train-samples {order.samples}, or give the last phase "
        f"{(samples - order.samples) * order.phases[-1].length:,} more tokens.",
    )
    require(
        fitting[0].start < samples,
        f"the samples of length {length} start at {fitting[0].start:,}, but the trainer stops at "
        f"{samples:,}. --train-samples counts from the start of the whole run; raise it.",
    )
    notices = []
    for before, phase in zip(order.phases, order.phases[1:], strict=False):
        edge = order.sample_of(phase.start)
        if before.length == length != phase.length and 0 < edge < samples:
            last, is_whole = iteration_of(trainer, edge)
            notices.append(
                f"the phase {phase.name} has the length {phase.length}, so this command must stop "
                f"at sample {edge:,}, as with --exit-interval {last}, or it fails with an "
                f"IndexError. Then resume with --seq-length {phase.length}"
            )
            notices += [
                f"the length changes at sample {edge:,}, which is inside a batch of this size, and "
                "no batch can have two lengths. Give the phases before it whole batches"
            ] * (not is_whole)
    return notices


def check_words(trainer: Trainer, order: Order, words: Container[str]) -> None:
    """These flags do not decide which cache is asked for, so only the whole command shows them."""
    require(
        "--dataloader-defer-npy-index-mmap" not in words,
        "with --dataloader-defer-npy-index-mmap, Megatron miscounts an order's samples. Remove it.",
    )
    for phase in order.phases:
        is_read = phase.length == trainer.sequence_length
        if (
            phase.packing == "best-fit"
            and is_read
            and order.sample_of(phase.start) < samples_read(trainer)
        ):
            require(
                "--eod-mask-loss" in words,
                f"the phase {phase.name} pads its rows with EOS, which would reach the loss. Add "
                "--eod-mask-loss.",
            )
