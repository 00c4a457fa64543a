"""Add up what each threshold did, over blocks of documents and over jobs."""

from operator import add

from tokenmill.plan.model import Plan
from tokenmill.steps.records import Effect, Screened

MOST_VALUES = 400  # A field such as a URL has a value for every document.
MOST_FILES = 40


def add_effect(total: Effect, part: Effect) -> None:
    total.failed += part.failed
    total.removed += part.removed
    total.lacking += part.lacking
    total.files_without = [*total.files_without, *part.files_without][:MOST_FILES]
    total.unmatched = [value for value in total.unmatched if value in part.unmatched]
    for value, counts in part.values.items():
        total.values[value] = list(map(add, counts, total.values.get(value, [0, 0, 0])))
    if len(total.values) > 2 * MOST_VALUES:
        commonest = sorted(total.values.items(), key=lambda item: -sum(item[1]))
        total.values = dict(commonest[:MOST_VALUES])
    for side, witness in part.witnesses.items():
        if side not in total.witnesses or witness.distance < total.witnesses[side].distance:
            total.witnesses[side] = witness


def effects_of(plan: Plan) -> dict[str, list[Effect]]:
    totals: dict[str, list[Effect]] = {}
    for record in plan.read_all("screen", Screened):
        for source, effects in record.sources.items():
            if totals.setdefault(source, effects) is not effects:
                for total, part in zip(totals[source], effects, strict=True):
                    add_effect(total, part)
    return totals
