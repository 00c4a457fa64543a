"""The rows of the table of steps for `sample.block`, `export.text` and the past's near-copies."""

from functools import partial

from tokenmill.base.files import digest
from tokenmill.plan.model import Plan
from tokenmill.steps import costs, instances
from tokenmill.steps.kinds import StepKind, every


def _if(wanted: object, settings: object = None) -> dict[str, object]:
    return {"all": settings} if wanted else {}


def _text_needs(plan: Plan, batch: str) -> list[str]:
    downloads = dict.fromkeys(plan.shards[shard].download for shard in plan.batches[batch])
    return ["select", "text_columns/all", *(f"download/{name}" for name in downloads if name)]


_KINDS = [
    StepKind(
        "past",
        "find_past_copies",
        "curate.near.past:PastSearch.keep",
        partial(instances.searching, "past"),
        every("screen", "block", "recall", "near"),
        "sample",
        partial(costs.searching_bands, "past"),
        follows="past_matches",
    ),
    StepKind(
        "block",
        "find_blocked",
        "curate.block:find_blocked",
        lambda plan: dict.fromkeys(plan.batches if plan.block_lists else (), plan.block_lists),
        every("check", "attributes"),
        "sample",
        costs.blocking,
    ),
    StepKind(
        "cleared",
        "clear_holdouts",
        "sample.clearing:clear",
        lambda plan: _if(plan.block_lists and plan.continued and plan.continued.splits),
        every("kept", "select"),
        "sample",
        costs.exporting,
    ),
    StepKind(
        "text_columns",
        "type_columns",
        "export.text:type_columns",
        lambda plan: _if(plan.config.export.text),
        every("check", "attributes"),
        "sample",
        costs.reading_sidecars,
    ),
    StepKind(
        "text",
        "export_text",
        "export.text:write",
        lambda plan: {b: n for n, b in enumerate(plan.batches) if plan.config.export.text},
        _text_needs,
        "sample",
        costs.rereading,
    ),
    StepKind(
        "card",
        "write_card",
        "report.card:write_card",
        lambda plan: _if(plan.config.export.text, digest(plan.config.sources, plan.config.sample)),
        every("text", "select", "order", "export", "cleared"),
        "sample",
        costs.finishing_order,
    ),
]
OPTIONAL = {kind.name: kind for kind in _KINDS}
