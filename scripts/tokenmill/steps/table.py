"""The table of steps: the one list of what a run does, and of what each step depends on.

A step is named KIND or KIND/INSTANCE, such as `select` or `export/web-000`. The rules, the jobs,
`status`, `plan` and the test for staleness all go by this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from tokenmill.base.files import digest
from tokenmill.config.constraints import unmasked_exports
from tokenmill.plan.model import Plan
from tokenmill.steps import costs, inspections, instances
from tokenmill.steps.costs import Cost, Job, Sizes
from tokenmill.steps.inspections import Finding
from tokenmill.steps.instances import TARGETS


@dataclass(frozen=True)
class StepKind:
    name: str
    rule: str
    job: str  # The function that does the work, as MODULE:FUNCTION in this package.
    # The plan's steps of this kind, each with the settings that it depends on. A kind that has
    # just one step calls it "".
    instances: Callable[[Plan], Mapping[str, object]] = lambda plan: {}
    needs: Callable[[Plan, str], list[str]] = lambda plan, instance: []
    target: str | None = None  # The first of TARGETS that includes it.
    cost: Callable[[Job], Cost] | None = None  # A step that runs on the head has none.
    label: str | None = (
        None  # The line of the progress display that counts it, if not its target's.
    )
    unit: str = "jobs"  # What that line counts. Files and shards also give it a size in bytes.
    version: int = 1  # Raise it when the same settings and inputs give another result.
    output: Callable[[Plan, str], Path] | None = None  # What its rule makes, if not its record.
    recorded: bool = True  # Whether its job returns a record. If not, `inspect` judges it alone.
    inspect: Callable[[Plan, str], Finding] = lambda plan, instance: Finding()
    disposable: bool = False  # Whether its files may be deleted once the next step has used them.
    # The shards that its job must find in the plan. With None, the job reads the whole plan.
    reads: Callable[[Plan, str], list[str]] | None = None
    shared_as: str | None = None  # The rule whose jobs each do several steps of this kind.

    def step(self, instance: str = "") -> str:
        return f"{self.name}/{instance}" if instance else self.name


def split_step(step: str) -> tuple[StepKind, str]:
    name, _, instance = step.partition("/")
    return KINDS[name], instance


def output_of(plan: Plan, step: str) -> Path:
    kind, instance = split_step(step)
    return kind.output(plan, instance) if kind.output else plan.paths.marker(step)


def needs_of(plan: Plan, step: str) -> list[str]:
    kind, instance = split_step(step)
    return kind.needs(plan, instance)


def steps_through(plan: Plan, target: str) -> list[str]:
    """The steps after tokenizing, up to the end of `target`."""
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


def _all(*kinds: str) -> Callable[[Plan, str], list[str]]:
    return lambda plan, instance: [step for kind in kinds for step in plan.named(kind)]


def _batch(plan: Plan, batch: str) -> list[str]:
    return plan.batches[batch]


def no_shards(plan: Plan, instance: str) -> list[str]:
    return []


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
        "check", "gate_shards", "check.gate:gate", instances.check, _all("scan"), "check", version=2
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
        _all("annotate"),
        "sample",
    ),
    StepKind(
        "screen",
        "screen_documents",
        "curate.screen:screen",
        instances.screens,
        _all("check", "attributes"),
        "sample",
        version=2,
        reads=_batch,
        cost=costs.screening,
    ),
    StepKind(
        "kept",
        "keep_past",
        "order.past:keep",
        instances.kept,
        target="sample",
        reads=no_shards,
        cost=costs.keeping,
    ),
    StepKind(
        "recall",
        "recall_past",
        "annotate.past:recall",
        instances.recall,
        _all("check", "attributes", "kept"),
        "sample",
        cost=costs.recalling,
    ),
    StepKind(
        "near",
        "find_near_duplicates",
        "curate.near:find_near",
        instances.near,
        _all("screen", "recall"),
        "sample",
        cost=costs.searching_bands,
    ),
    StepKind(
        "overlap",
        "find_overlap",
        "curate.overlap.job:find_overlap",
        instances.overlaps,
        _all("check"),
        "sample",
        version=3,
        reads=_batch,
        cost=costs.searching_overlap,
    ),
    StepKind(
        "select",
        "select_documents",
        "sample.select:select",
        instances.select,
        _all("check", "attributes", "screen", "recall", "near", "overlap"),
        "sample",
        version=2,
        inspect=inspections.selection,
        cost=costs.selecting,
    ),
    StepKind(
        "queue",
        "queue_source",
        "order.job:queue",
        instances.queues,
        _all("select", "kept"),
        "sample",
        version=2,
        cost=costs.queueing,
    ),
    StepKind(
        "segment",
        "write_segment",
        "order.segments:write_segment",
        instances.segments,
        _all("queue"),
        "sample",
        reads=no_shards,
        cost=costs.gathering,
    ),
    StepKind(
        "order",
        "finish_order",
        "order.finish:finish",
        lambda plan: {"": (plan.order, unmasked_exports(plan.config))} if plan.order else {},
        _all("queue", "segment"),
        "sample",
        cost=costs.finishing_order,
    ),
    StepKind(
        "export",
        "export_part",
        "sample.parts:export",
        instances.parts,
        _all("select", "queue"),  # A queue fails if its source is too small, so nothing is written.
        "sample",
        reads=no_shards,
        cost=costs.exporting,
    ),
    StepKind(
        "convert_part",
        "convert_part",
        "export.job:convert_part",
        instances.conversion_parts,
        _all("order", "export"),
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
        _all("order", "export", "convert"),
        "index",
        reads=no_shards,
        cost=costs.indexing,
    ),
    StepKind(
        "bundle",
        "link_bundle",
        "publish.bundle:bundle",
        instances.bundle,
        _all("order", "export", "convert", "index"),
        "index",
        inspect=inspections.bundle,
        reads=no_shards,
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
