"""What tokenmill.open returns: one split of a bundle, as a sequence of documents."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, overload

from tokenmill.base.errors import UsageError, suggest
from tokenmill.bundle.manifest import data_folder
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array


class Documents(Sequence[Array]):
    def __init__(self, bundle: Path, split: str) -> None:
        self.folder, self.split = data_folder(bundle), split
        data = TrainingSet.open(self.folder)
        if split not in data.splits:
            raise UsageError(f"{bundle} has no {split!r} split. {suggest(split, data.splits)}")
        self.parts = data.prefixes(split)  # A segment's .idx has each row as one document.
        opened = {name: Indexed(self.folder / name) for name in {p.prefix for p in self.parts}}
        self.prefixes = [opened[part.prefix] for part in self.parts]
        for prefix in opened.values():
            prefix.verify_bin()
        self.firsts = list(accumulate((part.documents for part in self.parts), initial=0))

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's workers map the files afresh, and are not sent their contents.
        return Documents, (self.folder, self.split)

    def __len__(self) -> int:
        return self.firsts[-1]

    @overload
    def __getitem__(self, index: int) -> Array: ...

    @overload
    def __getitem__(self, index: slice) -> list[Array]: ...

    def __getitem__(self, index: int | slice) -> Array | list[Array]:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        at = range(len(self))[index]
        number = bisect_right(self.firsts, at) - 1
        part, data = self.parts[number], self.prefixes[number]
        at += part.start - self.firsts[number]
        if part.by_sequence:
            return data.tokens[data.token_start(at) : data.token_start(at + 1)]
        return data.document(at)
