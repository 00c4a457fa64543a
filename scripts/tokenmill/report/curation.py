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


def _merged(values: list[tuple[float, list[int]]], step: int) -> Iterator[Bar]:
    for start in range(0, len(values), step):
        some = [counts for _, counts in values[start : start + step]]
        left, others, failed = map(sum, zip(*some, strict=True))
        yield Bar(f"{values[start][0]:,.6g}", left, others, failed)


def _numeric_bars(effect: Effect) -> Iterator[Bar]:
    """Neighbouring values share a bar, but no bar crosses a limit."""
    has_min = effect.setting.startswith("min")
    below, between, above = [], [], []
    for label in sorted(effect.values, key=float):
        value, (left, others, failed) = float(label), effect.values[label]
        if left or others:
            between.append((value, [left, others, 0]))
        if failed and has_min and value < effect.limits[0]:
            below.append((value, [0, 0, failed]))
        elif failed:
            above.append((value, [0, 0, failed]))
    step = math.ceil(len(below + between + above) / MOST_BARS) or 1
    yield from _merged(below, step)
    if has_min:
        yield Bar("", cut=f"min {effect.limits[0]:g}")
    yield from _merged(between, step)
    if len(effect.limits) > 1 or not has_min:
        yield Bar("", cut=f"max {effect.limits[-1]:g}")
    yield from _merged(above, step)


def bars_of(effect: Effect) -> list[Bar]:
    if effect.limits:
        return list(_numeric_bars(effect))
    commonest = sorted(effect.values.items(), key=lambda pair: -sum(pair[1]))[:MOST_CATEGORIES]
    return [Bar(label, left, others, failed) for label, (left, others, failed) in commonest]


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
