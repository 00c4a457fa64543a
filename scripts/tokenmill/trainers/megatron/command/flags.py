"""A trainer, and the flags of its command line that decide which cache it asks for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from tokenmill.base.errors import UsageError
from tokenmill.bundle.manifest import SPLITS, TrainerFlags
from tokenmill.trainers import BACKENDS
from tokenmill.trainers.argv import MANY, replace_flags, scan
from tokenmill.trainers.megatron.command.releases import (
    DEFAULT_VERSION,
    NEWEST,
    OLDEST,
    Release,
    parse_version,
)

KINDS = tuple(kind for kind, module in BACKENDS.items() if module == "megatron.backend")
CORE = ("megatron-core", "megatron-core-bert", "megatron-core-t5")
BRIDGE = "megatron-bridge"
DEEPSPEED = ("megatron-deepspeed", "megatron-deepspeed-bert")
OLD_BERT = ("megatron-deepspeed-bert", "megatron-bert-2021")
MASKED = ("megatron-core-bert", "megatron-core-t5", *OLD_BERT)
PER_SPLIT = {split: f"--{split}-data-path" for split in SPLITS}
KEEP_WHITESPACE = tuple(
    f"--{no}-tokenizer-sentencepiece-ignore-extra-whitespaces" for no in ("no", "disable")
)


@dataclass(frozen=True)
class Flag:
    values: int = 1
    role: str = "count"  # The other roles are "data", "tokenizer" and "refused".
    kinds: tuple[str, ...] = KINDS
    since: int = OLDEST  # The first and last releases of megatron-core that have it.
    until: int = NEWEST


FLAGS = {
    "--data-path": Flag(MANY, "data"),
    **dict.fromkeys(PER_SPLIT.values(), Flag(MANY, "data", (*CORE, "megatron-deepspeed"))),
    "--data-args-path": Flag(1, "data", CORE),
    "--per-split-data-args-path": Flag(1, "data", CORE),
    "--per-dataset-sequences-path": Flag(1, "data", CORE, since=16),
    "--data-cache-path": Flag(1, "data"),
    "--split": Flag(1, "data"),
    "--seq-length": Flag(),
    "--encoder-seq-length": Flag(),
    "--decoder-seq-length": Flag(),
    "--seed": Flag(),
    "--global-batch-size": Flag(),
    "--train-iters": Flag(),
    "--train-samples": Flag(),
    "--train-tokens": Flag(),
    "--eval-iters": Flag(),
    "--eval-interval": Flag(),
    "--rampup-batch-size": Flag(MANY),
    "--dataloader-type": Flag(),
    "--mask-prob": Flag(),
    "--short-seq-prob": Flag(),
    "--bert-no-binary-head": Flag(0),
    "--train-data-exact-num-epochs": Flag(kinds=DEEPSPEED),
    "--renormalize-blend-weights": Flag(0, kinds=CORE, since=9, until=10),
    "--mid-level-dataset-surplus": Flag(kinds=CORE, since=13),
    "--full-validation": Flag(0, kinds=CORE, since=14),
    "--multiple-validation-sets": Flag(0, kinds=CORE, since=14),
    "--skip-train": Flag(0),
    "--dataloader-fast-cache-load": Flag(0, kinds=CORE, since=16),
    "--phase-transition-iterations": Flag(kinds=CORE, since=16),
    "--eval-global-batch-size": Flag(kinds=CORE, since=18),
    "--start-eval-at-iter": Flag(kinds=CORE, since=18),
    "--step-batch-size-schedule": Flag(kinds=CORE, since=18),
    "--fim-data": Flag(0, kinds=("megatron-core",), since=16),
    "--tokenizer-type": Flag(1, "tokenizer"),
    "--tokenizer-model": Flag(1, "tokenizer"),
    "--vocab-file": Flag(1, "tokenizer"),
    "--merge-file": Flag(1, "tokenizer"),
    "--vocab-size": Flag(1, "tokenizer"),
    "--vocab-extra-ids": Flag(1, "tokenizer"),
    "--trust-remote-code": Flag(0, "tokenizer"),
    "--tiktoken-pattern": Flag(1, "tokenizer"),
    "--tiktoken-num-special-tokens": Flag(1, "tokenizer"),
    "--tiktoken-special-tokens": Flag(MANY, "tokenizer", until=17),
    "--legacy-tokenizer": Flag(0, "tokenizer", since=15, until=16),
    "--tokenizer-special-tokens": Flag(MANY, "tokenizer", since=16),
    "--tokenizer-sentencepiece-legacy": Flag(0, "tokenizer", since=16),
    "--tokenizer-hf-use-fast": Flag(0, "tokenizer", since=16, until=17),
    "--tokenizer-hf-include-special-tokens": Flag(0, "tokenizer", since=16, until=17),
    "--tokenizer-hf-no-use-fast": Flag(0, "tokenizer", since=17),
    "--tokenizer-hf-no-include-special-tokens": Flag(0, "tokenizer", since=17),
    **dict.fromkeys(KEEP_WHITESPACE, Flag(0, "tokenizer", since=18)),
    "--chat-template": Flag(1, "tokenizer"),
    "--null-tokenizer-eod-id": Flag(1, "tokenizer", since=18),
    "--null-tokenizer-pad-id": Flag(1, "tokenizer", since=18),
    "--use-gigatoken": Flag(0, "tokenizer", since=20),
    "--tokenizer-metadata": Flag(1, "tokenizer"),
    "--use-checkpoint-args": Flag(0, "tokenizer"),
    **dict.fromkeys(
        (
            "--mock-data",
            "--sft",
            "--train-full-dataset",
            "--use-varlen-dataset",
            "--retro-add-retriever",
            "--retro-project-dir",
            "--s3-cache-path",
            "--object-storage-cache-path",
            "--yaml-cfg",
            "--batch-size",
            "--aml-data-download-path",
            "--train-idx-path",
            "--train-desc-path",
            "--train-doc-idx-path",
            "--train-sample-idx-path",
            "--train-shuffle-idx-path",
        ),
        Flag(0, "refused"),
    ),
}
VALUE_COUNTS = {name: flag.values for name, flag in FLAGS.items()}
DATA_FLAGS = {name for name, flag in FLAGS.items() if flag.role == "data"}


def pick_flags(words: Sequence[str], *roles: str) -> dict[str, list[str]]:
    """The flags with these roles. As in argparse, the last of a kind wins."""
    return {
        name: values
        for name, values, _ in scan(words, VALUE_COUNTS)
        if name and FLAGS[name].role in roles
    }


def replace_data_flags(command: Sequence[str], data_flags: list[str]) -> list[str]:
    return replace_flags(command, VALUE_COUNTS, DATA_FLAGS, data_flags)


class Trainer(TrainerFlags, frozen=True):
    """A Megatron trainer's flags, read as Megatron reads them."""

    @classmethod
    def of(cls, stored: TrainerFlags) -> "Trainer":
        kind, *rest = msgspec.structs.astuple(stored)
        return cls(CORE[0] if kind == BRIDGE else kind, *rest)  # Bridge has the same datasets.

    @property
    def minor(self) -> int:
        return parse_version(self.version or DEFAULT_VERSION, self.pasted is not None)

    @property
    def release(self) -> Release:
        return Release(self.minor if self.kind in CORE else OLDEST)

    @property
    def needs_one_path(self) -> bool:
        """Whether it cannot take a path for each split."""
        return self.kind in OLD_BERT or (self.kind in CORE and self.minor < 8)

    def is_core_from(self, minor: int) -> bool:
        return self.kind in CORE and self.minor >= minor

    def with_flags(self, more: dict[str, list[str]]) -> "Trainer":
        return msgspec.structs.replace(self, flags=self.flags | more)

    def has(self, name: str) -> bool:
        return name in self.flags

    def text(self, name: str) -> str | None:
        return self.flags[name][0] if name in self.flags else None

    def integer(self, name: str, default: int | None = None, least: int = 1) -> int:
        if self.has(name):
            return whole_number(name, self.flags[name][0], least)
        if default is None:
            raise UsageError(f"the trainer's flags lack {name}, which decides the cache. Add it.")
        return default

    def real(self, name: str, default: float) -> float:
        try:
            value = float(self.text(name) or default)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise UsageError(f"{name} {self.text(name)} is not a number of 0 or more. Correct it.")
        return value

    @property
    def tokenizer_type(self) -> str | None:
        """Megatron's scripts have a default type, which a vocabulary file shows to be meant."""
        usual = "BertWordPieceLowerCase" if self.kind in MASKED else "GPT2BPETokenizer"
        return self.text("--tokenizer-type") or (usual if self.has("--vocab-file") else None)

    @property
    def sequence_length(self) -> int:
        encoder = self.has("--encoder-seq-length") and not self.has("--seq-length")
        least = 5 if self.kind in MASKED else 1
        return self.integer("--encoder-seq-length" if encoder else "--seq-length", least=least)

    @property
    def seed(self) -> int:
        most = 2**31 - 2 if self.kind in MASKED else 2**32 - 1  # C++ adds 1 to BERT's, in 32 bits
        if (seed := self.integer("--seed", 1234, least=0)) > most:
            raise UsageError(f"--seed {seed} is too large for Megatron. Use {most} or less.")
        return seed


def whole_number(name: str, value: str, least: int = 1) -> int:
    try:
        if int(value) >= least:
            return int(value)
    except ValueError:
        pass
    raise UsageError(f"{name} {value} is not a whole number of {least} or more. Correct it.")


def parse_trainer(
    kind: str, version: str | None, words: Sequence[str], pasted: str | None = None
) -> Trainer:
    """Everything in `words` but the flags that say where data is."""
    flags = pick_flags(words, "count", "tokenizer", "refused")
    trainer = Trainer.of(TrainerFlags(kind, version, flags, pasted))
    if trainer.kind in CORE:
        parse_version(version or DEFAULT_VERSION, pasted is not None)
    check_flags(trainer, trainer.flags)
    _check_values(trainer)
    return trainer


def _check_values(trainer: Trainer) -> None:
    """Check now the values that only the index needs, since that is built hours later."""
    _ = trainer.seed
    if trainer.has("--phase-transition-iterations") and trainer.has("--train-iters"):
        raise UsageError(
            "Megatron crashes on --phase-transition-iterations beside --train-iters. Use "
            "--train-samples, which is the iterations times the batch size."
        )
    for name in "--decoder-seq-length", "--train-data-exact-num-epochs":
        trainer.integer(name, 1)
    trainer.real("--mid-level-dataset-surplus", 0)
    for name in "--mask-prob", "--short-seq-prob":
        if trainer.real(name, 0) > 1:
            raise UsageError(f"{name} {trainer.text(name)} is not a probability. Correct it.")


def check_flags(trainer: Trainer, flags: dict[str, list[str]]) -> None:
    core = trainer.kind in CORE
    for name, values in flags.items():
        flag = FLAGS[name]
        if flag.role == "tokenizer" and (not core or trainer.pasted):
            if flag.values and not values:
                raise UsageError(f"{name} has no value. Give it one.")
            continue
        if flag.role == "refused":
            raise UsageError(
                f"{name} changes the data that the trainer asks for, and tokenmill does not "
                "support it. Remove it, or let the trainer build its own cache."
            )
        if trainer.kind not in flag.kinds:
            raise UsageError(f"{trainer.kind} has no {name}. Remove it, or change the kind.")
        if core and not flag.since <= trainer.minor <= flag.until:
            raise UsageError(
                f"megatron-core 0.{trainer.minor} has no {name} (0.{flag.since} to 0.{flag.until} "
                "do). Remove it, or correct the version."
            )
        if bool(flag.values) != bool(values):
            raise UsageError(f"{name} takes {'a' if flag.values else 'no'} value. Correct it.")
