"""Find the checkpoint that a Megatron command will load, from its flags and tracker files.

No checkpoint is ever opened, since those are pickles.
"""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.base.errors import UsageError, require
from tokenmill.trainers.argv import scan
from tokenmill.trainers.launchers import read_start
from tokenmill.trainers.megatron.command.flags import whole_number

TRACKER = "latest_checkpointed_iteration.txt"
STATE_TRACKER = "latest_train_state.pt"  # Bridge, and megatron-core from 0.21, go by this pickle.
SAVED_TOGETHER = 60  # Both trackers are written within this many seconds.
FOLDER = re.compile(r"(?:iter_|global_step)(\d+)(?:_universal)?")
RESETTING = ("--finetune", "--reset-iteration")  # These load weights, and start at sample 0.
VALUE_COUNTS = dict.fromkeys([*RESETTING, "--universal-checkpoint"], 0) | dict.fromkeys(
    (
        "--save",
        "--load",
        "--pretrained-checkpoint",
        "--ckpt-step",
        "--load-tag",
        "--override-ckpt-iteration",
        "--non-persistent-ckpt-type",
        "--non-persistent-global-ckpt-dir",
        "--exit-interval",
    ),
    1,
)
Options = dict[str, str]


class Checkpoint(NamedTuple):
    folder: Path  # The one that --save named.
    iteration: int

    def __str__(self) -> str:
        return f"the checkpoint in {self.folder} (iteration {self.iteration:,})"


def checkpoint_options(words: Sequence[str]) -> Options:
    return {name: "".join(values) for name, values, _ in scan(words, VALUE_COUNTS) if name}


def number_in(options: Options, name: str) -> int | None:
    return whole_number(name, options[name], 0) if name in options else None


def _saved(folder: Path) -> Iterator[tuple[int, Path]]:
    for parent in folder, folder / "non_persistent":
        for name in sorted(os.listdir(parent)) if parent.is_dir() else ():
            if match := FOLDER.fullmatch(name):
                yield int(match[1]), parent / name


def _tracked(folder: Path, deepspeed_tracker: str = "latest") -> int:
    """The iteration that the folder's tracker names. It is 0 for none, or for converted weights."""
    # DeepSpeed writes Megatron's tracker too, but reads only its own.
    if match := FOLDER.fullmatch(read_start(folder / deepspeed_tracker, 100).strip()):
        return int(match[1])
    tracker, state = folder / TRACKER, folder / STATE_TRACKER
    newest = max((iteration for iteration, _ in _saved(folder)), default=0)
    if not tracker.exists():
        return newest if state.exists() else 0
    if (text := tracker.read_text(errors="replace").strip()) == "release":
        return 0
    require(
        text.isascii() and text.isdigit(),
        f"{tracker} holds {text[:40]!r}, not an iteration. Write the checkpoint's there.",
    )
    was_edited = state.exists() and tracker.stat().st_mtime > state.stat().st_mtime + SAVED_TOGETHER
    require(
        not (was_edited and newest > int(text)),
        f"{tracker} was set back to {text}, but the trainer goes by {STATE_TRACKER}. To roll back, "
        f"use --ckpt-step {text}, or move that file away.",
    )
    return int(text)


def find_checkpoint(folder: Path, options: Options) -> Checkpoint | None:
    if match := FOLDER.fullmatch(folder.name):  # Bridge also takes one iteration's own folder.
        return Checkpoint(folder.parent, int(match[1])) if folder.is_dir() else None
    if tag := options.get("--load-tag"):
        if not (match := FOLDER.fullmatch(tag)):
            raise UsageError(f"--load-tag {tag} names no iteration. Use a tag like global_step900.")
        return Checkpoint(folder, int(match[1]))
    tracker = "latest_universal" if "--universal-checkpoint" in options else "latest"
    iteration = number_in(options, "--ckpt-step") or _tracked(folder, tracker)
    if options.get("--non-persistent-ckpt-type") == "global":
        recent = options.get("--non-persistent-global-ckpt-dir") or folder / "non_persistent"
        iteration = max(iteration, _tracked(Path(recent)))
    return Checkpoint(folder, iteration) if iteration and folder.is_dir() else None


def _time_of(path: Path) -> int:
    """A checkpoint that is saved again gets new files, though its folder may keep its time."""
    for parent, folders, names in os.walk(path):
        folders.sort()
        if names:
            return os.lstat(os.path.join(parent, min(names))).st_mtime_ns
    return path.lstat().st_mtime_ns


def checkpoint_times(folder: Path, first: int) -> dict[int, int]:
    """When each checkpoint from iteration `first` on was saved, in nanoseconds."""
    times = {}
    if (tracked := read_start(folder / TRACKER, 100).strip()).isdecimal() and int(tracked) >= first:
        times[int(tracked)] = _time_of(folder / TRACKER)
    saved = [(iteration, path) for iteration, path in _saved(folder) if iteration >= first]
    return times | {iteration: _time_of(path) for iteration, path in reversed(saved)}
