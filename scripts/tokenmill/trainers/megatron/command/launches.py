"""tokenmill.json: the record of a training's launches, which `exec` keeps beside its checkpoints.

A checkpoint was saved by the last launch that started before its iteration, unless that launch
found it there already, as after a roll-back. That launch's batch sizes then give its samples.
"""

import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.base.files import DamagedRecord, Record, digest, read_record, write_json
from tokenmill.base.locks import exclusive, is_held, lock_beside
from tokenmill.bundle.manifest import MANIFEST, TrainerFlags, read_manifest
from tokenmill.bundle.order import ORDER
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.bundle.users import User
from tokenmill.trainers.megatron.command.checkpoints import (
    FOLDER,
    Checkpoint,
    checkpoint_times,
    find_checkpoint,
)
from tokenmill.trainers.megatron.command.counts import consumed_after, is_countable
from tokenmill.trainers.megatron.command.flags import FLAGS, Trainer

RECORD = "tokenmill.json"
LOOKS_BEFORE_QUEUEING = 40


class Launch(Struct, kw_only=True, omit_defaults=True):
    bundle: str
    data: str  # A digest of the bundle's training data.
    tokenizer: str  # Likewise.
    trainer: TrainerFlags  # With the batch schedule, the length and the seed.
    iteration: int  # It starts after this many iterations,
    samples: int  # which have consumed this many samples.
    shuffle: dict[str, str] = {}  # Without an order, all else that decides Megatron's samples.
    end: int | None = None  # The sample at which it stops, unless an order ends there.
    earlier: list["Launch"] = []  # Those that led to the checkpoint that it starts from.
    found: dict[int, int] = {}  # The times of that checkpoint and later ones, as it started.
    accepted_new_data: bool = False
    assumed: bool = False  # It stands for launches that were never recorded.
    time: str = ""
    user: User | None = None

    @property
    def is_counted(self) -> bool:
        return is_countable(Trainer.of(self.trainer))

    def consumed_at(self, iteration: int) -> int:
        """The samples read by then, or 0 if the launch's flags did not show its batch size."""
        if not self.is_counted:
            return 0
        return consumed_after(Trainer.of(self.trainer), iteration - self.iteration, self.samples)

    def reads_like(self, other: "Launch") -> bool:
        return (self.data, self.trainer) == (other.data, other.trainer)

    def bare(self) -> "Launch":
        """Without what differs between the ranks of a launch, or between its attempts."""
        return replace(self, found={}, accepted_new_data=False, time="", user=None)

    def lineage(self) -> list["Launch"]:
        """This launch and those before it, but for any that only went on as the last one did."""
        own = replace(self.bare(), earlier=[], accepted_new_data=self.accepted_new_data)
        last = self.earlier[-1] if self.earlier else None
        if last and not last.assumed and last.reads_like(own):
            return [*self.earlier[:-1], replace(last, bundle=self.bundle, end=self.end)]
        return [*self.earlier, own]


class Launches(Record, kw_only=True):
    launches: list[Launch]


def counting_flags(trainer: TrainerFlags) -> TrainerFlags:
    flags = {name: values for name, values in trainer.flags.items() if FLAGS[name].role == "count"}
    return TrainerFlags(trainer.kind, trainer.version, flags)


def training_digest(bundle: Path) -> str:
    """Without an order, another validation set or export leaves this as it is."""
    manifest = read_manifest(bundle)
    files = {file.path: file.checksum for file in manifest.data}
    if ORDER in files:
        return manifest.data_digest
    parts = TrainingSet.open(bundle / "data").splits.get("train", [])
    contents = ([files.get(part.prefix + end) for end in (".bin", ".idx")] for part in parts)
    return digest(list(contents), [(part.start, part.documents, part.weight) for part in parts])


def find_bundle(launch: Launch, hint: Path) -> Path | None:
    """The bundle that a launch read. If the results have moved, it may be beside `hint`."""
    for path in Path(launch.bundle), hint.with_name(Path(launch.bundle).name):
        if (path / MANIFEST).is_file() and training_digest(path) == launch.data:
            return path
    return None


def read_launches(path: Path) -> list[Launch]:
    try:
        return read_record(path, Launches).launches
    except (FileNotFoundError, NotADirectoryError):
        return []
    except DamagedRecord:
        raise TokenmillError(
            f"{path} is damaged, and it is the only record of what the checkpoints have read. "
            "Restore it, or move it away and launch with --consumed-samples."
        ) from None


def add_launch(path: Path, launch: Launch) -> None:
    """Every rank calls this with the same launch. One of them writes it."""

    def is_there(launches: Sequence[Launch]) -> bool:
        last = launches[-1] if launches else None
        if last is None or (last.bare(), last.found) != (launch.bare(), launch.found):
            return False
        return (last.user and last.user.job) == (launch.user and launch.user.job)

    # A thousand nodes should not queue for the lock only to find the work done.
    for _ in range(LOOKS_BEFORE_QUEUEING):
        if not is_held(lock_beside(path)):
            break
        time.sleep(0.05)
    if not is_there(read_launches(path)):
        with exclusive(lock_beside(path)):
            if not is_there(launches := read_launches(path)):
                write_json(path, Launches(launches=[*launches, launch]))


def _is_same_time(then: int, now: int | None) -> bool:
    """A move to another file system, or through tar, may keep only the whole seconds."""
    return now in (then, then - then % 10**9)


def lineage_of(checkpoint: Checkpoint, launches: Sequence[Launch]) -> list[Launch]:
    """The launches that led to a checkpoint, the one that saved it last. Empty if unknown."""
    wanted, rewritten_from = checkpoint.iteration, checkpoint.iteration
    for launch in reversed(launches):
        if launch.iteration < wanted:
            if wanted not in launch.found:
                return launch.lineage()
            times = checkpoint_times(checkpoint.folder, start := launch.iteration)
            if not _is_same_time(launch.found[wanted], times.get(wanted)):
                # If the checkpoint that it started from has a new time too, all were copied.
                can_tell = start in times and start in launch.found and start <= rewritten_from
                was_copied = can_tell and not _is_same_time(launch.found[start], times[start])
                return [] if was_copied else launch.lineage()
        rewritten_from = min(rewritten_from, launch.iteration)
    for launch in launches:  # It is older than the record, or was saved to another folder.
        if launch.earlier and launch.iteration >= wanted:
            is_start = launch.iteration == wanted
            return [each for each in launch.earlier if is_start or each.iteration < wanted]
    return []


def lineage_in(folder: Path) -> list[Launch]:
    """The launches that led to the latest one, or to one iteration's own folder."""
    if FOLDER.fullmatch(folder.name) and (checkpoint := find_checkpoint(folder, {})):
        lineage = lineage_of(checkpoint, read_launches(folder.parent / RECORD))
    else:
        launches = read_launches(folder / RECORD)
        lineage = launches[-1].lineage() if launches else []
    if not lineage:
        raise UsageError(
            f"no {RECORD} knows {folder}. Name the folder of --save of a training that "
            "`tokenmill exec` started, or use --bundle."
        )
    return lineage


def latest_progress(folder: Path) -> tuple[str, int] | None:
    """The name of the bundle that the folder's latest checkpoint read, and its consumed samples."""
    record = (folder.parent if FOLDER.fullmatch(folder.name) else folder) / RECORD
    if (launches := read_launches(record)) and (latest := find_checkpoint(folder, {})):
        for author in lineage_of(latest, launches)[-1:]:
            if author.is_counted:
                return Path(author.bundle).name, author.consumed_at(latest.iteration)
    return None
