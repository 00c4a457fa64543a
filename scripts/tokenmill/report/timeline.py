"""An order's phases as a table, for `plan`, the end of a run and the report."""

from tokenmill.base.table import table
from tokenmill.bundle.order import Order, Phase
from tokenmill.plan.model import Plan

ROWS_PRINTED = 40


def estimated_epochs(order: Order, tokens: dict[str, float]) -> list[dict[str, float]]:
    """For each phase, how often its sources have been read by its end, if they have these sizes."""
    read, epochs = dict.fromkeys(tokens, 0.0), []
    for phase in order.phases:
        names = [name for name in phase.mix if name in tokens]
        for name in names:
            read[name] += phase.mix[name] * (phase.stop - phase.start) * phase.length
        epochs.append({name: read[name] / max(1, tokens[name]) for name in names})
    return epochs


def _iterations(plan: Plan, samples: range) -> str:
    """By the first trainer's batch size, as if it held for the whole run."""
    for trainer in plan.configured_trainers() if samples else ():
        iterations = trainer.backend.iterations_in(trainer.flags, samples)
        return f"{iterations[0]:,}-{iterations[-1]:,}"
    return ""


def timeline_rows(
    plan: Plan, order: Order, estimates: list[dict[str, float]] | None = None
) -> list[list[str]]:
    rows = [["phase", "samples", "iterations", "length", "packing", "source", "share", "epochs"]]
    for number, phase in enumerate(order.phases):
        samples, padded = order.samples_in(phase), f" ({phase.padding:.2%} padding)"
        cells = [
            phase.name,
            f"{samples[0]:,}-{samples[-1]:,}" if samples else "dropped",
            _iterations(plan, samples),
            f"{phase.length:,}",
            phase.packing + (padded if phase.padding else ""),
        ]
        guesses = estimates[number] if estimates else {}
        for name, share in phase.mix.items():
            epochs = f"~{guesses[name]:.2f}" if name in guesses else ""
            epochs = f"{phase.epochs[name]:.2f}" if name in phase.epochs else epochs
            rows.append([*cells, name, f"{share:.1%}", epochs])
            cells = [""] * len(cells)
    return rows


def timeline(plan: Plan, order: Order, estimates: list[dict[str, float]] | None = None) -> str:
    return table(timeline_rows(plan, order, estimates), left=6)


def group_rows(phases: list[Phase], mark: str = "") -> list[list[str]]:
    rows = []
    for phase in phases:
        for name, own in (phase.groups or {}).items():
            figures = f"{own.tokens:,}", f"{own.share:.2%}", f"{own.epochs:.2f}"
            rows.append([phase.name, name, *(mark + figure for figure in figures)])
    return [["phase", "group", "tokens", "share", "epochs"], *rows] if rows else []


def group_table(phases: list[Phase], mark: str = "", most: int | None = ROWS_PRINTED) -> str:
    rows = group_rows(phases, mark)
    more = f"\nand {len(rows) - most:,} more, in the summary" if most and len(rows) > most else ""
    return table(rows[:most], left=2) + more if rows else ""
