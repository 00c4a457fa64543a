"""Read what the kept rows of `continue_from` have served, from the files that keep_past links."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tokenmill.bundle.stored_rows import OpenSegment
from tokenmill.corpus.documents import Corpus, overlap
from tokenmill.formats.matches import SortedFiles
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, Tables
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Recalled
from tokenmill.steps.spread import kept_segments

# A text's mark says what the past did with it. It is 0 for a text that it never used, HELD for one
# that it holds out, and otherwise one more than the last epoch in which the text was read.
HELD = 255
USE = np.dtype(
    [
        ("place", "<u8"),
        ("tokens", "<u8"),  # What the text's last epoch has served of it.
        # One more than the last epoch in which a source read it, or 0. A source that is gone from
        # the config may be one of today's by its former name, so those are counted apart.
        ("living", "<u2"),
        ("gone", "<u2"),
        ("mark", "<u2"),
        ("is_copy", "<u2"),  # Whether an earlier document has the same text.
    ]
)
USED = ".used.npy"  # A USE for each document whose text has a mark, as three uint64.
GONE = ".gone.npy"  # A mark and a signature for each used text that is in no file any more.


class KeptPieces:
    """The pieces of all kept rows, numbered in the order that they are served."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.segments = [OpenSegment(plan.paths.sample, s) for s in kept_segments(plan)]
        self.starts = [0]
        for opened in self.segments:
            rows = opened.segment.stop - opened.segment.start
            self.starts.append(self.starts[-1] + int(opened.indexed.first_sequences[rows]))
            opened.unmap()

    def __len__(self) -> int:
        return self.starts[-1]

    def _table(self, opened: OpenSegment) -> Table:
        assert opened.segment.pieces is not None
        return Table(self.plan.paths.sample / opened.segment.pieces.path)

    def blocks(self, numbers: range) -> Iterator[tuple[Array, list[str], Array]]:
        """Yield pieces, their segment's sources, and each piece's index into those."""
        for opened, (first, stop) in zip(self.segments, pairwise(self.starts), strict=True):
            if own := overlap(numbers, first, stop - first):
                at = own.start
                for pieces in self._table(opened).blocks(own.stop, own.start):
                    within = np.arange(at, at := at + len(pieces))
                    rows = np.searchsorted(opened.indexed.first_sequences, within, "right") - 1
                    yield pieces, opened.segment.sources, opened.sources[rows]
                    opened.unmap()

    def with_tokens(self, numbers: Array) -> Iterator[tuple[np.void, Array]]:
        """Each of these pieces, with its tokens but for the one that an earlier row has served."""
        holders, maps = np.searchsorted(self.starts, numbers, "right") - 1, {}
        for number, holder in zip(numbers.tolist(), holders.tolist(), strict=True):
            data, at = self.segments[holder].indexed, number - self.starts[holder]
            if holder not in maps:
                path = self._table(self.segments[holder]).path
                maps[holder] = np.load(path, mmap_mode="r", allow_pickle=False)
            piece, first = maps[holder][at].copy(), data.token_start(at)
            yield piece, data.tokens[first : first + int(piece["size"])][piece["context"] :].copy()
        for holder in maps:
            self.segments[holder].unmap()

    def has_read(self, source: str) -> bool:
        return any(len(self._rows_of(opened, source)) for opened in reversed(self.segments))

    def _rows_of(self, opened: OpenSegment, source: str) -> Array:
        segment = opened.segment
        if source not in segment.sources:
            return np.empty(0, int)
        own = opened.sources[: segment.stop - segment.start] == segment.sources.index(source)
        opened.unmap()
        return np.flatnonzero(own)

    def last_epochs(self, source: str, key: str, wanted: set[str]) -> dict[str, int]:
        """The epoch that each of these groups has reached since the source was last regrouped.

        A queue's epochs never fall, so its last row tells. A source without groups has the key "".
        """
        assert self.plan.order is not None
        found: dict[str, int] = {}
        for opened in reversed(self.segments):
            groups = self.plan.order.groups_in(opened.segment, source)
            rows = self._rows_of(opened, source)[::-1]
            if wanted <= found.keys() or (len(rows) and (groups.key if groups else "") != key):
                break
            numbers, lasts = np.unique(
                opened.groups[rows] if groups else 0 * rows, return_index=True
            )
            for number, row in zip(numbers.tolist(), rows[lasts].tolist(), strict=True):
                start, stop = opened.indexed.first_sequences[row : row + 2].tolist()
                epoch = int(self._table(opened).read(start, stop)["epoch"].max())
                found.setdefault(groups.names[number] if groups else source, epoch)
            opened.unmap()
        return found


class History:
    """What the past did with each document's text, as recall_past has stored it."""

    def __init__(self, corpus: Corpus) -> None:
        self.recalled = corpus.plan.read("recall", Recalled)
        paths = [file.path for file in self.recalled.files]
        self._used = SortedFiles(path for path in paths if path.endswith(USED))
        self.gone = Tables(path for path in paths if path.endswith(GONE))
        self.texts = corpus.documents + len(self.gone)

    def read(self, first: int, count: int) -> Array:
        """A USE for each of these documents."""
        uses = np.zeros(count, USE)
        for rows in self._used.between(first, first + count):
            uses.view("V24")[rows[:, 0] - first] = rows.view("V24")[:, 0]
        return uses

    def marks(self, first: int, count: int) -> Array:
        marks = np.zeros(count, np.uint8)
        for rows in self._used.between(first, first + count):
            marks[rows[:, 0] - first] = rows.view(USE)["mark"][:, 0]
        return marks
