"""Plan a run: build its plan, give each step its key, and look ahead for what would fail one."""

from tokenmill.base.errors import Problems
from tokenmill.config.model import Config
from tokenmill.plan.build import Planned, build_plan
from tokenmill.steps.probe import (
    probe_blocked_fields,
    probe_evaluations,
    probe_fields,
    probe_groups,
)
from tokenmill.steps.table import step_keys


def plan_run(config: Config) -> Planned:
    planned, problems = build_plan(config), Problems()
    planned.plan.steps = step_keys(planned.plan)
    for name in config.sources:
        with problems.about(f"sources.{name}"):
            planned.changes.extend(probe_fields(planned.plan, name))
            probe_groups(planned.plan, name)
            probe_blocked_fields(planned.plan, name)
    with problems.about("sample.decontaminate"):
        probe_evaluations(planned.plan)
    problems.raise_any()
    return planned
