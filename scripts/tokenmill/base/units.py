"""Sizes and counts as people write them: 2GB, 256MiB, 2B."""

import re
from decimal import Decimal

BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + ending: base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for ending, base in (("", 1000), ("b", 1000), ("ib", 1024))
}
COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}


def parse_amount(value: object, units: dict[str, int]) -> int | None:
    number = r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)"
    match = re.fullmatch(rf"{number} *([a-z]*)", str(value).strip().lower())
    if not match or match[2] not in units:
        return None
    return int(Decimal(match[1].replace("_", "")) * units[match[2]])


def format_bytes(size: float) -> str:
    for unit in "B", "kB", "MB", "GB":
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def format_count(count: float) -> str:
    for unit in "", "k", "M", "B":
        if count < 999.95:
            return f"{count:.1f}{unit}" if unit else f"{count:.0f}"
        count /= 1000
    return f"{count:.1f}T"


def format_seconds(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def apportion(total: int, shares: dict[str, float]) -> dict[str, int]:
    """Whole numbers in proportion to `shares` that add up to exactly `total`."""
    exact = {name: total * share / sum(shares.values()) for name, share in shares.items()}
    counts = {name: int(value) for name, value in exact.items()}
    by_remainder = sorted(exact, key=lambda name: counts[name] - exact[name])
    for name in by_remainder[: total - sum(counts.values())]:
        counts[name] += 1
    return counts
