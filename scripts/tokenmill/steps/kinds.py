"""What the table in steps/table.py says about each kind of step."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.plan.model import Plan
from tokenmill.steps.inspections import Finding
from tokenmill.steps.sizes import Cost, Job

Needs = Callable[[Plan, str], list[str]]


@dataclass(frozen=True)
class StepKind:
    name: str
    rule: str
    job: str  # The function that does the work, as MODULE:FUNCTION in this package.
    # The plan's steps of this kind, each with the settings that it depends on. A kind that has
    # just one step calls it "".
    instances: Callable[[Plan], Mapping[str, object]] = lambda plan: {}
    needs: Needs = lambda plan, instance: []
    target: str | None = None  # The first of TARGETS that includes it.
    cost: Callable[[Job], Cost] | None = None  # A step that runs on the head has none.
    label: str | None = None  # Its line in the progress display, if not its target's.
    unit: str = "jobs"  # What that line counts. Files and shards also give it a size in bytes.
    version: int = 1  # Raise it when the same settings and inputs give another result.
    output: Callable[[Plan, str], Path] | None = None  # What its rule makes, if not its record.
    recorded: bool = True  # Whether its job returns a record. If not, `inspect` judges it alone.
    inspect: Callable[[Plan, str], Finding] = lambda plan, instance: Finding()
    disposable: bool = False  # Whether its files may be deleted once the next step has used them.
    # The shards that its job must find in the plan. With None, the job reads the whole plan.
    reads: Callable[[Plan, str], list[str]] | None = None
    shared_as: str | None = None  # The rule whose jobs each do several steps of this kind.
    is_pass: bool = False  # See steps/spread.py. Its job is also given the kind's name.
    follows: str | None = None  # The pass whose files it reads, in a run that is spread.

    def step(self, instance: str = "") -> str:
        return f"{self.name}/{instance}" if instance else self.name


def every(*kinds: str) -> Needs:
    """All steps of these kinds. Where a kind is spread, one step stands for its many."""

    def needs(plan: Plan, instance: str) -> list[str]:
        awaited = ((kind, f"await/{kind}") for kind in kinds)
        return [
            s for kind, one in awaited for s in ([one] if one in plan.steps else plan.named(kind))
        ]

    return needs


def no_shards(plan: Plan, instance: str) -> list[str]:
    return []
