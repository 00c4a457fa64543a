"""The Python interface: stage a bundle, read its documents or rows, and do some work only once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from tokenmill.base import locks
from tokenmill.bundle.manifest import data_folder
from tokenmill.bundle.users import hold_data
from tokenmill.formats.shard import Array
from tokenmill.loader.batches import Batches as Batches
from tokenmill.loader.documents import Documents
from tokenmill.loader.rows import Rows
from tokenmill.publish.stage import AnyPath, Staged, staging


def stage(
    bundle: AnyPath,
    scratch: AnyPath,
    *,
    trainer: str | None = None,
    seen_as: str | None = None,
    shared: bool | None = None,
    verify: bool = False,
    max_size: int | None = None,
    from_sample: int | None = None,
) -> Staged:
    """Make this node's verified copy of `bundle`. Any number of processes may call this at once.

    The result has `flags`, the trainer's data flags, and `data`, the folder that holds the copy.
    What does not fit on the disk or in `max_size` bytes is linked to the bundle, and so are an
    order's samples before `from_sample`. `tokenmill gc` spares the copy while this process lives.
    """
    with staging(bundle, scratch, seen_as, shared, verify, max_size, from_sample) as stager:
        staged = stager.stage(trainer)
        stager.hold()
    return staged


def open(bundle: AnyPath, split: str = "train") -> Sequence[Array]:
    """A split's documents, in order, as read-only arrays of ids.

    `bundle` may also be the `data` folder of a staged copy. `tokenmill gc` spares either for as
    long as this process lives.
    """
    hold_data(folder := data_folder(Path(bundle)))
    return Documents(folder, split)


def rows(bundle: AnyPath, split: str = "train", *, length: int | None = None) -> Rows:
    """An order's rows, in training order, as dicts of `input_ids`, `labels` and `position_ids`.

    `labels` are the next tokens, and -100 on padding. Hugging Face models shift labels themselves,
    so give them `rows(...).for_transformers()`. A held-out split is cut into rows of `length`,
    which is the first phase's unless given. `bundle` may also be a staged copy. `tokenmill gc`
    spares either for as long as this process lives.
    """
    hold_data(folder := data_folder(Path(bundle)))
    return Rows(folder, split, length)


def once(path: AnyPath) -> AbstractContextManager[Path | None]:
    """Let one of many processes build the file or folder `path`, while the others wait for it.

        with tokenmill.once("vocab.npy") as draft:
            if draft:
                np.save(draft, build())

    The draft becomes `path` when the block ends well. If the builder fails or is killed, a
    waiting process takes over.
    """
    return locks.once(Path(path))
