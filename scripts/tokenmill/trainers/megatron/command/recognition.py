"""Judge a whole command line: whether it is Megatron's, and what would go wrong with it."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenmill.base.errors import UsageError, notice
from tokenmill.trainers.launchers import shell_script
from tokenmill.trainers.megatron.command.flags import CORE, DATA_FLAGS, Trainer

# Any training script may have --seed or --split, so those say nothing.
TELLING = DATA_FLAGS - {"--split"} | {
    "--train-iters",
    "--train-samples",
    "--tokenizer-type",
    "--tensor-model-parallel-size",
}
ONE_PATH = "gives --split a default, and so refuses per-split paths"


def is_megatron(command: Sequence[str]) -> bool:
    script = shell_script(command)
    inner = re.findall(r"[\w./-]+", script.text) if script else []
    words = {word.partition("=")[0] for word in (*command, *inner)}
    return (
        not words.isdisjoint(TELLING)
        or words >= {"--seq-length", "--global-batch-size"}
        or any(re.fullmatch(r"pretrain_(gpt|bert|t5)\.py", Path(word).name) for word in words)
    )


def missing_interval(trainer: Trainer) -> str | None:
    excuses = "--eval-interval", "--full-validation", "--skip-train"
    if trainer.kind not in CORE or trainer.pasted or not 16 <= trainer.minor <= 20:
        return None
    if any(map(trainer.has, excuses)):
        return None
    return (
        f"megatron-core 0.{trainer.minor} has no default for --eval-interval, and crashes without "
        "it. Add it"
    )


def require_interval(trainer: Trainer, is_whole: bool = True) -> None:
    """Refuse a missing interval, or only warn if the release is a guess or a script may add it."""
    if problem := missing_interval(trainer):
        if is_whole and trainer.version:
            raise UsageError(f"{problem}.")
        notice(problem)
