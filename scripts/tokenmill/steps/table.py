"""The table of steps: the one list of what a run does, and of what each step depends on.

A step is named KIND or KIND/INSTANCE, such as `select` or `export/web-000`. The rules, the jobs,
`status`, `plan` and the test for staleness all go by this table.
"""

from functools import partial
from pathlib import Path

from tokenmill.base.files import digest
from tokenmill.config.constraints import unmasked_exports
from tokenmill.plan.model import Plan
from tokenmill.steps import costs, inspections, instances
from tokenmill.steps.instances import TARGETS
from tokenmill.steps.kinds import StepKind, every, no_shards
from tokenmill.steps.optional import OPTIONAL
from tokenmill.steps.passes import PASSES
from tokenmill.steps.sizes import Cost, Job, Sizes


def split_step(step: str) -> tuple[StepKind, str]:
    name, _, instance = step.partition("/")
    return KINDS[name], instance


def output_of(plan: Plan, step: str) -> Path:
    kind, instance = split_step(step)
    return kind.output(plan, instance) if kind.output else plan.paths.marker(step)


def needs_of(plan: Plan, step: str) -> list[str]:
    kind, instance = split_step(step)
    passed = every(kind.follows)(plan, instance) if kind.follows else []
    return kind.needs(plan, instance) + passed


def steps_through(plan: Plan, target: str) -> list[str]:
    """The steps after tokenizing whose results last, up to the end of `target`."""
    targets = TARGETS[: TARGETS.index(target) + 1]
    return [step for kind in _TABLE if kind.target in targets for step in plan.named(kind.name)]


def cost_of(sizes: Sizes, job: str, threads: int = 1) -> Cost:
    """What a job needs. It is named as its step, unless it is a shared one."""
    plan = sizes.plan
    pairs = list(map(split_step, plan.shared.get(job, [job])))
    kind, instance = pairs[0]
    shards = [shard for _, each in pairs if kind.reads for shard in kind.reads(plan, each)]
    assert kind.cost is not None
    return kind.cost(Job(sizes, instance, shards, threads))


def step_keys(plan: Plan) -> dict[str, str]:
    return {
        kind.step(instance): digest(kind.version, settings)
        for kind in KINDS.values()
        for instance, settings in kind.instances(plan).items()
    }


def _batch(plan: Plan, batch: str) -> list[str]:
    return plan.batches[batch]


def _awaited(plan: Plan) -> dict[str, object]:
    """Each pass has a step that waits for all its jobs, and so has the kind that reads the last."""
    passes = {kind.name: kind.instances(plan) for kind in _TABLE if kind.is_pass}
    readers = (kind for kind in _TABLE if not kind.is_pass and passes.get(kind.follows or ""))
    found = passes | {kind.name: kind.instances(plan) for kind in readers}
    return {name: digest(instances) for name, instances in found.items() if instances}


_TABLE = [
    StepKind(
        "download",
        "download_files",
        "download.job:download",
        instances.downloads,
        inspect=inspections.download,
        disposable=True,
        reads=lambda plan, name: [plan.downloads[name]],
        shared_as="download_shards",
        cost=costs.downloading,
        label="download",
        unit="files",
    ),
    # A tokenizer is trained once. No version may retrain it, since every id would change.
    StepKind(
        "train_tokenizer",
        "train_tokenizer",
        "tokenize.train:train",
        lambda plan: {"": None} if plan.config.tokenizer.train else {},
        instances.training_downloads,
        output=lambda plan, _: plan.tokenizer.path,
        recorded=False,
        cost=costs.training,
        label="tokenizer",
    ),
    # The instances are plan.shards.
    StepKind(
        "tokenize",
        "tokenize_shard",
        "tokenize.job:tokenize",
        needs=instances.shard_needs,
        output=lambda plan, shard: plan.paths.shard(shard),
        recorded=False,
        inspect=inspections.shard,
        reads=lambda plan, shard: [shard],
        shared_as="tokenize_shards",
        cost=costs.tokenizing,
        label="tokenize",
        unit="shards",
    ),
    StepKind(
        "scan",
        "scan_shards",
        "check.scan:scan",
        lambda plan: dict.fromkeys(plan.batches, plan.config.check),
        lambda plan, batch: [f"tokenize/{shard}" for shard in plan.batches[batch]],
        "check",
        reads=_batch,
        cost=costs.scanning,
    ),
    StepKind(
        "check",
        "gate_shards",
        "check.gate:gate",
        instances.check,
        every("scan"),
        "check",
        version=2,
    ),
    StepKind(
        "annotate",
        "annotate_shards",
        "annotate.job:annotate",
        instances.annotations,
        instances.annotation_needs,
        "sample",
        reads=lambda plan, batch: plan.annotated[batch],
        cost=costs.annotating,
        label="annotate",
        unit="shards",
    ),
    StepKind(
        "attributes",
        "gate_attributes",
        "annotate.gate:gate",
        lambda plan: {"": None} if plan.annotated else {},
        every("annotate"),
        "sample",
    ),
    StepKind(
        "screen",
        "screen_documents",
        "curate.screen:screen",
        instances.screens,
        every("check", "attributes"),
        "sample",
        version=3,
        reads=_batch,
        cost=costs.screening,
    ),
    *PASSES["kept"],
    StepKind(
        "kept",
        "keep_past",
        "order.past:keep",
        instances.kept,
        every("verified"),
        "sample",
        reads=no_shards,
        cost=costs.keeping,
    ),
    OPTIONAL["block"],
    *PASSES["recall"],
    StepKind(
        "recall",
        "recall_past",
        "annotate.past:recall",
        instances.recall,
        every("check", "attributes", "kept", "history"),
        "sample",
        version=3,
        cost=costs.recalling,
    ),
    *PASSES["exact"],
    *PASSES["near"],
    StepKind(
        "near",
        "find_near_duplicates",
        "curate.near.documents:DocumentSearch.keep",
        partial(instances.searching, "near"),
        every("screen", "block"),
        "sample",
        cost=partial(costs.searching_bands, "near"),
        follows="matches",
    ),
    *PASSES["past"],
    OPTIONAL["past"],
    StepKind(
        "overlap",
        "find_overlap",
        "curate.overlap.job:find_overlap",
        instances.overlaps,
        every("check"),
        "sample",
        version=3,
        reads=_batch,
        cost=costs.searching_overlap,
    ),
    *PASSES["select"],
    StepKind(
        "select",
        "select_documents",
        "sample.select:select",
        instances.select,
        partial(instances.round_needs, "judge"),
        "sample",
        version=3,
        inspect=inspections.selection,
        cost=costs.selecting,
    ),
    *PASSES["groups"],
    StepKind(
        "groups",
        "group_documents",
        "sample.grouping:group",
        instances.groups,
        partial(instances.round_needs, "group"),
        "sample",
        cost=costs.grouping,
    ),
    OPTIONAL["cleared"],
    *PASSES["queue"],
    StepKind(
        "queue",
        "queue_source",
        "order.job:queue",
        instances.queues,
        instances.queue_needs,
        "sample",
        version=3,
        cost=costs.queueing,
    ),
    *PASSES["segment"],
    StepKind(
        "segment",
        "write_segment",
        "order.segments:write_segment",
        instances.segments,
        every("queue"),
        "sample",
        reads=no_shards,
        cost=costs.gathering,
        follows="scatter",
    ),
    StepKind(
        "order",
        "finish_order",
        "order.finish:finish",
        lambda plan: {"": (plan.order, unmasked_exports(plan.config))} if plan.order else {},
        every("groups", "queue", "segment"),
        "sample",
        cost=costs.finishing_order,
    ),
    StepKind(
        "export",
        "export_part",
        "sample.parts:export",
        instances.parts,
        # A queue fails if its source is too small, so nothing is written.
        every("select", "queue"),
        "sample",
        reads=no_shards,
        cost=costs.exporting,
    ),
    StepKind(
        "convert_part",
        "convert_part",
        "export.job:convert_part",
        instances.conversion_parts,
        every("order", "export", "cleared"),
        "sample",
        reads=no_shards,
        cost=costs.converting,
    ),
    StepKind(
        "convert",
        "convert_sample",
        "export.job:convert",
        instances.conversions,
        instances.conversion_needs,
        "sample",
        reads=no_shards,
        cost=costs.converting,
    ),
    StepKind(
        "index",
        "build_index",
        "index.job:index",
        instances.indexes,
        every("order", "export", "cleared", "convert"),
        "index",
        reads=no_shards,
        cost=costs.indexing,
    ),
    StepKind(
        "bundle",
        "link_bundle",
        "publish.bundle:bundle",
        instances.bundle,
        every("order", "export", "cleared", "convert", "index"),
        "index",
        inspect=inspections.bundle,
        reads=no_shards,
    ),
    *(OPTIONAL[name] for name in ("text_columns", "text", "card")),
    StepKind(
        "await",
        "await_pass",
        "corpus.passes:close",
        _awaited,
        lambda plan, kind: plan.named(kind),
        inspect=partial(inspections.passed, "await"),
        disposable=True,
        reads=no_shards,
        label="sample",
    ),
    StepKind(
        "summary",
        "write_summary",
        "report.summary:summarize",
        instances.summaries,
        steps_through,
        label="report",
    ),
    StepKind(
        "report",
        "write_report",
        "report.page:report",
        lambda plan: {"": None},
        lambda plan, _: ["summary/index"],
        output=lambda plan, _: plan.paths.report,
        label="report",
        version=2,
    ),
    # Nothing here can see a node's disk, so these two run every time and have no instances.
    StepKind(
        "stage",
        "stage_on_node",
        "publish.job:stage_node",
        recorded=False,
        reads=no_shards,
        cost=costs.staging,
        label="publish",
    ),
    StepKind("confirm", "confirm_nodes", "report.confirm:confirm", recorded=False, label="publish"),
]
KINDS = {kind.name: kind for kind in _TABLE}
SHARED_KINDS = {kind.shared_as: kind for kind in _TABLE if kind.shared_as}
MIXED = "run_steps"  # The rule whose jobs each do steps of any kinds. See steps/waves.py.
SHARED_RULES = (*SHARED_KINDS, MIXED)
