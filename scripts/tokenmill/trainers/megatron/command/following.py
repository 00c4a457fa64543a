"""Refuse the flags with which Megatron would not read an order as it stands."""

from collections.abc import Container

from tokenmill.base.errors import name_some, require
from tokenmill.bundle.order import Order
from tokenmill.trainers.megatron.command.counts import samples_read
from tokenmill.trainers.megatron.command.flags import MASKED, Trainer

BREAKING = {
    "--phase-transition-iterations": "starts the data again at each transition. Remove it: the "
    "order has its phases in it",
    "--train-data-exact-num-epochs": "would set the epochs. Remove it: the order has them in it",
}


def check_flags(trainer: Trainer, order: Order) -> None:
    require(trainer.kind not in MASKED, f"{trainer.kind} cannot follow an `order`. Use a GPT kind.")
    require(
        not trainer.needs_one_path,
        "megatron-core before 0.8 has no working --train-data-path, so it cannot follow an "
        "`order`. Use a newer release.",
    )
    for name, cause in BREAKING.items():
        require(not trainer.has(name), f"{name} {cause}.")
    loader = trainer.text("--dataloader-type")
    require(
        trainer.reads_in_order,
        f"--dataloader-type {loader} does not read samples in order. Use --dataloader-type single.",
    )
    lengths = dict.fromkeys(phase.length for phase in order.phases)
    require(
        trainer.sequence_length in lengths,
        f"no phase has the length {trainer.sequence_length}. Use --seq-length "
        f"{name_some(map(str, lengths))}.",
    )


def check_words(trainer: Trainer, order: Order, words: Container[str]) -> None:
    """Check the flags that change the order but no cache, which only the whole command shows."""
    require(
        "--dataloader-defer-npy-index-mmap" not in words,
        "with --dataloader-defer-npy-index-mmap, Megatron miscounts an order's samples. Remove it.",
    )
    require(
        "--decrease-batch-size-if-needed" not in words,
        "with --decrease-batch-size-if-needed, the samples of an iteration depend on the GPUs, so "
        "Megatron would stop before the order ends. Remove it, and set a batch size that fits.",
    )
    for phase in order.phases:
        may_pad = phase.packing == "best-fit" and phase.length == trainer.sequence_length
        if may_pad and order.sample_of(phase.start) < samples_read(trainer):
            require(
                "--eod-mask-loss" in words,
                f"the phase {phase.name} pads its rows with EOS, which would reach the loss. Add "
                "--eod-mask-loss.",
            )
            require(
                not trainer.has("--fim-data"),
                f"the phase {phase.name} pads its rows with EOS, and --fim-data would rewrite that "
                "padding and train on it. Remove it, or use `packing: concat`.",
            )
