"""Judge a whole command line: whether it is Megatron's, and what would go wrong with it."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokenmill.errors import UsageError, notice
from tokenmill.trainers.launchers import shell_script
from tokenmill.trainers.megatron.data_paths import is_weighted
from tokenmill.trainers.megatron.flags import CORE, FLAGS, Trainer, pick_flags

# Any training script may have --seed or --split, so those say nothing.
TELLING = {name for name, flag in FLAGS.items() if flag.role == "data"} - {"--split"} | {
    "--train-iters",
    "--train-samples",
    "--tokenizer-type",
    "--tensor-model-parallel-size",
}
BLEND_FILES = ("--data-args-path", "--per-split-data-args-path")
ONE_PATH = "gives --split a default, and so refuses per-split paths"


def is_megatron(command: Sequence[str]) -> bool:
    script = shell_script(command)
    inner = re.findall(r"[\w./-]+", script.text) if script and script.passes_arguments else []
    words = {word.partition("=")[0] for word in (*command, *inner)}
    return (
        not words.isdisjoint(TELLING)
        or words >= {"--seq-length", "--global-batch-size"}
        or any(re.fullmatch(r"pretrain_(gpt|bert|t5)\.py", Path(word).name) for word in words)
    )


def _blend(words: list[str]) -> list[float | str]:
    """`index --bundle` keeps the weights, and puts a number before the name of each prefix."""
    return [
        re.sub(r"^(\d{3}-)+", "", Path(word).name) if at % 2 else float(word)
        for at, word in enumerate(words)
    ]


def discarded_weights(command: Sequence[str], staged: Sequence[str]) -> list[str]:
    """A notice if the command has a mix of its own, which the `staged` flags replace."""
    ours, lost = pick_flags(staged, "data"), []
    for name, words in pick_flags(command, "data").items():
        mixes = len(words) > 2 and is_weighted(words)
        kept = mixes and is_weighted(ours.get(name, [])) and _blend(ours[name]) == _blend(words)
        if name in BLEND_FILES or (mixes and not kept):
            lost.append(name)
    return [
        f"the weights in the command's {', '.join(lost)} are discarded, and the bundle's mix is "
        "used. To change the mix, change it where the bundle is made"
    ] * bool(lost)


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
    """It is only a notice if the release is a guess, or if a script may add the flag."""
    if problem := missing_interval(trainer):
        if is_whole and trainer.version:
            raise UsageError(f"{problem}.")
        notice(problem)
