"""Bar charts as plain HTML, which follows the reader's colours and needs no image or script."""

from dataclasses import dataclass


@dataclass
class Bar:
    label: str
    left: int = 0
    others: int = 0  # What is dropped for a reason that the chart is not about.
    failed: int = 0
    cut: str = ""  # If set, this is no bar, but the mark of a limit.

    @property
    def total(self) -> int:
        return self.left + self.others + self.failed


def _power_of_two(bits: int) -> str:
    size = 1 << bits
    return f"{size >> 20}M" if size >> 20 else f"{size >> 10}k" if size >> 10 else str(size)


def length_bars(counts: list[tuple[int, int]], marks: list[int]) -> list[Bar]:
    """A bar for each doubling of document length. A mark stands before the bar that it falls in."""
    filled = [bits for bits, pair in enumerate(counts) if any(pair)]
    places = [
        (bits, Bar(_power_of_two(max(0, bits - 1)), *counts[bits]))
        for bits in (range(filled[0], filled[-1] + 1) if filled else ())
    ]
    cuts = [(mark.bit_length(), Bar("", cut=f"{mark:,}")) for mark in marks]
    return [bar for _, bar in sorted([*cuts, *places], key=lambda pair: pair[0])]
