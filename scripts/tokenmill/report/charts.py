"""Bar charts as plain HTML, which follows the reader's colours and needs no image or script."""

from dataclasses import dataclass
from itertools import zip_longest

from tokenmill.steps.records import CheckedSource


@dataclass
class Bar:
    label: str
    passed: int = 0
    failed: int = 0
    cut: str = ""  # If set, this is no bar, but the mark of a limit.


def _power_of_two(bits: int) -> str:
    size = 1 << bits
    return f"{size >> 20}M" if size >> 20 else f"{size >> 10}k" if size >> 10 else str(size)


def length_bars(source: CheckedSource, column: str, marks: list[int]) -> list[Bar]:
    """A bar for each doubling of document length. A mark stands before the bar that it falls in."""
    lengths, counts = (
        [sum(some) for some in zip_longest(*(getattr(s, name) for s in source.shards), fillvalue=0)]
        for name in ("lengths", column)
    )
    first = next(bits for bits, count in enumerate(lengths) if count)
    places = [
        (bits, Bar(_power_of_two(max(0, bits - 1)), counts[bits]))
        for bits in range(first, len(counts))
    ]
    cuts = [(mark.bit_length(), Bar("", cut=f"{mark:,}")) for mark in marks]
    return [bar for _, bar in sorted([*cuts, *places], key=lambda pair: pair[0])]
