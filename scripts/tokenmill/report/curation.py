"""What the report shows of each threshold: the values' distribution, the cut, and two examples."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tokenmill.report.charts import Bar
from tokenmill.report.excerpts import Shown, Viewer
from tokenmill.steps.effects import effects_of
from tokenmill.steps.records import Effect

MOST_BARS = 24
MOST_CATEGORIES = 12


@dataclass(frozen=True)
class Chart:
    effect: Effect
    bars: list[Bar]
    examples: dict[str, tuple[str, Shown]]  # For each side, a value and its document.


def _side(effect: Effect, value: float, passed: bool) -> int:
    """0 below the lower limit, 1 between the limits, and 2 above the upper one."""
    if passed:
        return 1
    if len(effect.limits) > 1:
        return 0 if value < effect.limits[0] else 2
    return 0 if effect.setting.startswith("min") and value < effect.limits[0] else 2


def _numeric_bars(effect: Effect) -> list[Bar]:
    """Neighbouring values share a bar, but no bar crosses a limit."""
    sides: list[list[tuple[float, list[int]]]] = [[], [], []]
    for label, (left, others, failed) in sorted(
        effect.values.items(), key=lambda pair: float(pair[0])
    ):
        for counts, has_passed in ([left, others, 0], True), ([0, 0, failed], False):
            if any(counts):
                sides[_side(effect, float(label), has_passed)].append((float(label), counts))
    step, bars = math.ceil(sum(map(len, sides)) / MOST_BARS) or 1, []
    for side, values in enumerate(sides):
        if side == 2 and (len(effect.limits) > 1 or not effect.setting.startswith("min")):
            bars.append(Bar("", cut=f"max {effect.limits[-1]:g}"))
        for start in range(0, len(values), step):
            sums = map(
                sum, zip(*(counts for _, counts in values[start : start + step]), strict=True)
            )
            left, others, failed = sums
            bars.append(Bar(f"{values[start][0]:,.6g}", left, others, failed))
        if side == 0 and effect.setting.startswith("min"):
            bars.append(Bar("", cut=f"min {effect.limits[0]:g}"))
    return bars


def bars_of(effect: Effect) -> list[Bar]:
    if effect.limits:
        return _numeric_bars(effect)
    commonest = sorted(effect.values.items(), key=lambda pair: -sum(pair[1]))
    return [
        Bar(label, left, others, failed)
        for label, (left, others, failed) in commonest[:MOST_CATEGORIES]
    ]


def charts_by_source(viewer: Viewer) -> Iterator[tuple[str, list[Chart]]]:
    for source, effects in effects_of(viewer.plan).items():
        charts = []
        for effect in effects:
            # A threshold that no document failed has no other side to compare with.
            witnesses = effect.witnesses.items() if effect.failed else ()
            examples = {s: (w.value, viewer.in_shard(w.shard, w.document)) for s, w in witnesses}
            charts.append(Chart(effect, bars_of(effect), examples))
        if charts:
            yield source, charts
