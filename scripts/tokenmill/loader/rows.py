"""What tokenmill.rows returns: one split of an ordered bundle, as rows for any trainer.

Nothing here imports torch. A DataLoader needs only a length, items and a way to pickle.
"""

import os
from collections.abc import Iterable, Sequence
from copy import copy
from functools import cached_property, lru_cache
from itertools import pairwise
from operator import index as as_index
from pathlib import Path
from typing import Any, overload

import numpy as np
import xxhash

from tokenmill.base.errors import require
from tokenmill.bundle.manifest import MANIFEST, data_folder
from tokenmill.bundle.order import Order, require_order
from tokenmill.bundle.stored_rows import OpenSegment, StoredRows
from tokenmill.formats.masks import Mask
from tokenmill.formats.shard import Array
from tokenmill.loader.documents import Documents
from tokenmill.loader.stock_trainer import guard_stock_trainer

Row = dict[str, Array]
# A row's inputs and last label, its pieces' lengths, how many tokens are padding, and any mask.
Packed = tuple[Array, list[int], int, Array | None]
INT64 = np.dtype(np.int64)  # Given the bare type, numpy would look this up for every array.
IGNORED = -100  # PyTorch's cross entropy skips this label.
# SLURM counts mapped pages as memory in use, and each map holds a file open. So both are bounded.
MAPPED_TOKENS = 1 << 26
MAPPED_SEGMENTS = 32
RECENT_ROWS = 1 << 14


class _Ordered:
    """The training rows, as the segments store them."""

    def __init__(self, data: Path, order: Order) -> None:
        self.stored, self.count = StoredRows(data, order), order.samples
        self.longest = max(segment.length for segment in order.segments)
        self.length_changes = [
            after.sample
            for before, after in pairwise(self.stored.runs)
            if order.segments[before.segment].length != order.segments[after.segment].length
        ]
        self._mapped, self._tokens_read = set(self.stored.segments), 0
        self._unmap()

    def _unmap(self) -> None:
        mapped, self._mapped, self._tokens_read = self._mapped, set[OpenSegment](), 0
        for segment in mapped:
            segment.unmap()

    def packed(self, sample: int) -> Packed:
        segment, row = self.stored.locate(sample)
        if self._tokens_read > MAPPED_TOKENS or len(self._mapped) > MAPPED_SEGMENTS:
            self._unmap()
        self._mapped.add(segment)
        self._tokens_read += segment.width
        firsts = segment.indexed.first_sequences
        pieces = segment.indexed.lengths[firsts.item(row) : firsts.item(row + 1)]
        return segment.tokens[row], pieces.tolist(), segment.padding.item(row), segment.scored(row)

    def origin(self, sample: int) -> tuple[str, str | None]:
        self._mapped.add(self.stored.locate(sample)[0])
        return self.stored.origin(sample)

    def last_of_each_source(self, stop: int) -> Iterable[int]:
        last: dict[str, int] = {}
        for first, number, row, rows in self.stored.runs:
            low, high = max(first, stop - RECENT_ROWS), min(first + rows, stop)
            if low < high:
                self._mapped.add(segment := self.stored.segments[number])
                backwards = segment.sources[row + low - first : row + high - first][::-1].copy()
                for source, name in enumerate(segment.segment.sources):
                    if (found := backwards == source).any():
                        last[name] = high - 1 - int(found.argmax())
        return last.values()


class _HeldOut:
    """A held-out split, cut into rows. Sources take turns, so the first rows cover them all."""

    def __init__(self, data: Path, split: str, length: int, eos: int) -> None:
        documents = Documents(data, split)
        self.longest, self.eos, self.prefixes = length, eos, documents.prefixes
        self.length_changes: list[int] = []
        self.ends: list[int] = []
        self.parts = documents.parts
        self.masks = [Mask(data / part.prefix) if part.has_mask else None for part in self.parts]
        by_source: dict[str, int] = {}
        table = [np.empty((0, 3), np.int64)]
        for number, (part, prefix) in enumerate(zip(documents.parts, self.prefixes, strict=True)):
            sequences = prefix.first_sequences[[part.start, part.start + part.documents]]
            start, stop = map(prefix.token_start, sequences.tolist())
            self.ends.append(stop)
            starts, before = np.arange(start, stop - 1, length), by_source.get(part.source, 0)
            turns = before + np.arange(len(starts))
            table.append(np.column_stack([turns, np.full_like(turns, number), starts]))
            by_source[part.source] = before + len(starts)
        rows = np.concatenate(table)
        self.places = rows[np.argsort(rows[:, 0], kind="stable"), 1:]
        self.count, self.sources = len(rows), len(by_source)

    def packed(self, sample: int) -> Packed:
        number, start = self.places[sample].tolist()
        prefix, width = self.prefixes[number], self.longest + 1
        stop, size = min(start + width, self.ends[number]), prefix.dtype.itemsize
        tokens = np.full(width, self.eos, prefix.dtype)
        tokens[: stop - start] = np.fromfile(
            prefix.bin, prefix.dtype, stop - start, offset=start * size
        )
        sequences = np.searchsorted(prefix.offsets, [start * size + 1, stop * size])
        low, high = np.searchsorted(prefix.first_sequences, sequences)
        inside = prefix.offsets[prefix.first_sequences[low:high]] // size
        pieces = np.diff([start, *inside, stop, start + width])
        padding, mask = start + width - stop, self.masks[number]
        scored = np.pad(mask.read(start, stop), (0, padding)) if mask else None
        return tokens, pieces.tolist(), padding, scored

    def origin(self, sample: int) -> tuple[str, str | None]:
        return self.parts[self.places[sample, 0]].source, None

    def last_of_each_source(self, stop: int) -> Iterable[int]:
        return range(max(0, stop - self.sources), stop)


class Rows(Sequence[Row]):
    """Each row is a dict of new int64 arrays, so a caller may change them."""

    def __init__(self, bundle: Path, split: str, length: int | None, shifted: bool = True) -> None:
        self.folder, self.split, self.length = data_folder(bundle), split, length
        self.shifted, self.last_read = shifted, -1
        remedy = "Add `order` to the config, or read its documents with tokenmill.open."
        order = require_order(self.folder, remedy)
        self._source: _Ordered | _HeldOut
        if split == "train":
            require(length is None, "the order sets the length of training rows. Omit `length`.")
            self._source = _Ordered(self.folder, order)
        else:
            length = order.phases[0].length if length is None else length
            require(length > 0, f"a row cannot have the length {length}. Give 1 or more.")
            self._source = _HeldOut(self.folder, split, length, order.eos or 0)
        self.length_changes = self._source.length_changes  # The first row of each new length.
        self._narrow = np.min_scalar_type(self._source.longest)
        counting = np.arange(self._source.longest + 1).astype(self._narrow).data
        self._count_to = lru_cache(1 << 14)(lambda size: counting[:size])
        self._hash = lru_cache(1024)(self._hash_of)

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's workers map the files afresh, and are not sent their contents.
        return Rows, (self.folder, self.split, self.length, self.shifted)

    @cached_property
    def bundle(self) -> Path | None:
        """The bundle that these rows are from. Of a staged copy, only `exec` can tell."""
        if (self.folder.parent / MANIFEST).is_file():
            return self.folder.parent
        data, bundle = os.environ.get("TOKENMILL_DATA"), os.environ.get("TOKENMILL_BUNDLE")
        return Path(bundle) if bundle and data and Path(data).resolve() == self.folder else None

    def for_transformers(self) -> "Rows":
        """The same rows for a model that shifts labels itself, as those of Hugging Face do.

        Each has one more token, its last label, and `labels` are in line with `input_ids`.
        """
        (rows := copy(self)).shifted = False
        return rows

    def __len__(self) -> int:
        guard_stock_trainer(Rows)  # Every Trainer asks for the length before it reads a row.
        return self._source.count

    @overload
    def __getitem__(self, index: int) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...

    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        count = self._source.count
        if isinstance(index, slice):
            return [self[at] for at in range(count)[index]]
        if not -count <= (at := as_index(index)) < count:
            raise IndexError(f"there is no row {at:,}: {self.split} has {count:,}")
        self.last_read = at = at % count
        tokens, pieces, padding, scored = self._source.packed(at)
        # Joining bytes takes a third of the time that numpy needs to join so many small arrays.
        counted = b"".join(map(self._count_to, pieces))
        count = len(tokens) - 1 if self.shifted else len(tokens)
        positions = np.frombuffer(counted, self._narrow, count).astype(INT64)
        # The tokens are widened twice, since on some AMD cores a copy takes several times as long.
        inputs, labels = tokens.astype(INT64), tokens.astype(INT64)
        if scored is not None:
            labels[~scored] = IGNORED
        if self.shifted:
            inputs, labels = inputs[:-1], labels[1:]
        else:
            # Nothing predicts the first token, and the Trainer would count it in its mean. The last
            # token predicts nothing, and its own position could be past the model's last.
            labels[0], positions[-1] = IGNORED, 0
        if padding:
            labels[-padding:] = IGNORED
        return {"input_ids": inputs, "labels": labels, "position_ids": positions}

    def source_of(self, row: int) -> str:
        """All of a row's tokens come from one source, and from one group."""
        return self._source.origin(range(self._source.count)[row])[0]

    def group_of(self, row: int) -> str | None:
        """Such as web/science/2. A held-out row has none, nor has a source without `group_by`."""
        return self._source.origin(range(self._source.count)[row])[1]

    def probes(self, stop: int) -> list[int]:
        """A few of the first `stop` rows, by which to know the data again.

        A change to a source moves all of its later tokens, so each source's latest row is one.
        """
        spread = range(0, stop, 1 << max(0, stop.bit_length() - 5))
        return sorted({*spread, *self._source.last_of_each_source(stop)})

    def _hash_of(self, row: int) -> bytes:
        return xxhash.xxh3_64_digest(self._source.packed(row)[0].astype("<i4").tobytes())

    def digest(self, probes: Iterable[int]) -> str:
        return xxhash.xxh3_64_hexdigest(b"".join(map(self._hash, probes)))
