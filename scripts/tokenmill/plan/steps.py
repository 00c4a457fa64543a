"""The table of steps: the one list of what a run does, and of what each step depends on.

A step is named KIND or KIND/INSTANCE, such as `select` or `export/web-000`. The rules, the jobs,
`status`, `plan` and the test for staleness all go by this table.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from tokenmill.config.curation import filter_limits
from tokenmill.config.rules import mixed_on_disk
from tokenmill.files import digest
from tokenmill.plan import inspections
from tokenmill.plan.attributes import lacks_attributes
from tokenmill.plan.bands import bands_by_job
from tokenmill.plan.inspections import Finding
from tokenmill.plan.mix import tokens_read, trained_sources, weight_shares
from tokenmill.plan.model import Plan

STAGES = ("check", "sample", "index")  # The targets that each end with a summary, in order.


@dataclass(frozen=True)
class StepKind:
    name: str
    rule: str
    job: str  # The function that does the work, as MODULE:FUNCTION in this package.
    # The plan's steps of this kind, each with the settings that it depends on. A kind that has
    # just one step calls it "".
    instances: Callable[[Plan], Mapping[str, object]] = lambda plan: {}
    needs: Callable[[Plan, str], list[str]] = lambda plan, instance: []
    stage: str | None = None
    version: int = 1  # Raise it when the same settings and inputs give another result.
    output: Callable[[Plan, str], Path] | None = None  # What its rule makes, if not its record.
    recorded: bool = True  # Whether its job returns a record. If not, `inspect` judges it alone.
    inspect: Callable[[Plan, str], Finding] = lambda plan, instance: Finding()
    disposable: bool = False  # Whether its files may be deleted once the next step has used them.
    command: str | None = None  # The job's name on the command line, if not `name`.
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


def steps_through(plan: Plan, stage: str) -> list[str]:
    """The steps after tokenizing, up to the end of `stage`."""
    stages = STAGES[: STAGES.index(stage) + 1]
    return [step for kind in _TABLE if kind.stage in stages for step in plan.named(kind.name)]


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


def _downloads(plan: Plan) -> dict[str, object]:
    return {name: [(f.path, f.stamp) for f in plan.files_of(name)] for name in plan.downloads}


def _training_downloads(plan: Plan, instance: str) -> list[str]:
    if plan.tokenizer.path.exists() and "train_tokenizer" not in plan.forced:
        return []
    train = plan.config.tokenizer.train
    shards = (
        s for name in (train and train.sources) or plan.sources for s in plan.sources[name].shards
    )
    return [f"download/{name}" for shard in shards if (name := plan.shards[shard].download)]


def _shard_needs(plan: Plan, shard: str) -> list[str]:
    download, trained = plan.shards[shard].download, plan.config.tokenizer.train is not None
    return [f"download/{download}"] * bool(download) + ["train_tokenizer"] * trained


def _check(plan: Plan) -> dict[str, object]:
    limits = [source.max_bad_records for source in plan.config.sources.values()]
    return {"": (list(plan.sources), limits)}


def _annotations(plan: Plan) -> dict[str, object]:
    sources = {name: plan.shards[shards[0]].source for name, shards in plan.annotated.items()}
    return {name: plan.sources[source].attributes for name, source in sources.items()}


def _annotation_needs(plan: Plan, batch: str) -> list[str]:
    """Only a shard that lacks an attribute needs its raw files."""
    shards, forced = plan.annotated[batch], f"annotate/{batch}" in plan.forced
    remote = ((shard, name) for shard in shards if (name := plan.shards[shard].download))
    downloads = [name for shard, name in remote if forced or lacks_attributes(plan, shard)]
    return [*(f"download/{name}" for name in downloads), *(f"tokenize/{s}" for s in shards)]


def _screens(plan: Plan) -> dict[str, object]:
    sample, sources = plan.config.sample, plan.config.sources.items()
    # A digest ignores the order of keys, but the order of thresholds decides a document's reason.
    asked = [(n, filter_limits(s.filters), list(s.keep.items())) for n, s in sources]
    if not (sample.near or any(filters or keep for _, filters, keep in asked)):
        return {}
    return dict.fromkeys(plan.batches, digest(asked, sample.min_tokens, sample.max_tokens))


def _near(plan: Plan) -> dict[str, object]:
    return {job: (bands, plan.config.sample.near) for job, bands in bands_by_job(plan).items()}


def _overlaps(plan: Plan) -> dict[str, object]:
    settings = plan.config.sample.decontaminate
    return dict.fromkeys(plan.batches, digest(settings, plan.evaluation_files)) if settings else {}


def _select(plan: Plan) -> dict[str, object]:
    config, trainers = plan.config, plan.configured_trainers()
    names = [[file.name for file in shard.files] for shard in plan.shards.values()]
    budget_from = (config.trainers, plan.trainers) if config.sample.tokens == "auto" else None
    demands = tokens_read(trainers), mixed_on_disk(config, trainers), budget_from
    mix = weight_shares(config), trained_sources(config), [*map(config.max_epochs_of, plan.sources)]
    return {"": (names, config.sample, mix, None if plan.order else demands)}


def _parts(plan: Plan) -> dict[str, object]:
    counts = {name: source.parts for name, source in plan.sources.items()}
    return {f"{name}-{n:03d}": count for name, count in counts.items() for n in range(count)}


def _kept(plan: Plan) -> dict[str, object]:
    if not (plan.order and plan.continued):
        return {}
    kept = [segment for segment in plan.order.segments if segment.checksum]
    return {"": (plan.continued.files, plan.continued.splits, kept, plan.order.held_out)}


def _queues(plan: Plan) -> dict[str, object]:
    if plan.order is None:
        return {}
    shared = digest(plan.order.phases, plan.config.sample.seed)
    return {name: (shared, plan.config.max_epochs_of(name)) for name in plan.sources}


def _segments(plan: Plan) -> dict[str, object]:
    segments = plan.order.segments if plan.order else []
    return {Path(segment.prefix).name: segment for segment in segments if not segment.checksum}


def _conversions(plan: Plan) -> dict[str, object]:
    formats = msgspec.structs.asdict(plan.config.export)
    found: dict[str, object] = {name: value for name, value in formats.items() if value}
    for trainer in plan.configured_trainers():
        if folder := trainer.demand.conversion:
            found[folder] = trainer.demand.conversion_settings
    return found


def _conversion_parts(plan: Plan) -> dict[str, object]:
    jobs = len(plan.order.segments) if plan.order else len(_parts(plan))
    settings, tokenizer = plan.config.export, plan.config.tokenizer.source
    shared = {"mds": settings.mds, "parquet": settings.parquet, "nanotron": settings.nanotron}
    keys = {
        name: (value, name == "nanotron" and tokenizer) for name, value in shared.items() if value
    }
    return {f"{name}-{n:03d}": (key, jobs) for name, key in keys.items() for n in range(jobs)}


def _conversion_needs(plan: Plan, name: str) -> list[str]:
    parts = (s for s in plan.named("convert_part") if s.startswith(f"convert_part/{name}-"))
    return [*plan.named("order"), *plan.named("export"), *parts]


def _indexes(plan: Plan) -> dict[str, object]:
    indexed = (trainer for trainer in plan.configured_trainers() if trainer.demand.builds_index)
    return {trainer.name: (trainer.flags, plan.tokenizer.name) for trainer in indexed}


def _bundle(plan: Plan) -> dict[str, object]:
    publish = plan.config.publish
    return {"": (list(plan.trainers), plan.tokenizer.name, publish.data if publish else "copy")}


def _summaries(plan: Plan) -> dict[str, object]:
    return dict.fromkeys(STAGES, digest(plan.paths.results, plan.notices, plan.sources))


_TABLE = [
    StepKind(
        "download",
        "download_files",
        "download.job:download",
        _downloads,
        inspect=inspections.download,
        disposable=True,
        reads=lambda plan, name: [plan.downloads[name]],
        shared_as="download_shards",
    ),
    # A tokenizer is trained once. No version may retrain it, since every id would change.
    StepKind(
        "train_tokenizer",
        "train_tokenizer",
        "tokenize.train:train",
        lambda plan: {"": None} if plan.config.tokenizer.train else {},
        _training_downloads,
        output=lambda plan, _: plan.tokenizer.path,
        recorded=False,
        command="train",
    ),
    # The instances are plan.shards. The version is hashed into every shard's path.
    StepKind(
        "tokenize",
        "tokenize_shard",
        "tokenize.job:tokenize",
        needs=_shard_needs,
        output=lambda plan, shard: plan.paths.shard(shard),
        recorded=False,
        inspect=inspections.shard,
        reads=lambda plan, shard: [shard],
        shared_as="tokenize_shards",
    ),
    StepKind(
        "scan",
        "scan_shards",
        "check.scan:scan",
        lambda plan: dict.fromkeys(plan.batches, plan.config.check),
        lambda plan, batch: [f"tokenize/{shard}" for shard in plan.batches[batch]],
        "check",
        reads=_batch,
    ),
    StepKind("check", "gate_shards", "check.gate:gate", _check, _all("scan"), "check"),
    StepKind(
        "annotate",
        "annotate_shards",
        "annotate.job:annotate",
        _annotations,
        _annotation_needs,
        "sample",
        reads=lambda plan, batch: plan.annotated[batch],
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
        "sample.screen:screen",
        _screens,
        _all("check", "attributes"),
        "sample",
        reads=_batch,
    ),
    StepKind(
        "near", "find_near_duplicates", "sample.near:find_near", _near, _all("screen"), "sample"
    ),
    StepKind(
        "overlap",
        "find_overlap",
        "sample.overlap:find_overlap",
        _overlaps,
        _all("check"),
        "sample",
        version=2,
        reads=_batch,
    ),
    StepKind(
        "select",
        "select_documents",
        "sample.select:select",
        _select,
        _all("check", "attributes", "screen", "near", "overlap"),
        "sample",
        inspect=inspections.selection,
    ),
    StepKind("kept", "keep_past", "sample.order.past:keep", _kept, stage="sample", reads=no_shards),
    StepKind(
        "queue", "queue_source", "sample.order.job:queue", _queues, _all("select", "kept"), "sample"
    ),
    StepKind(
        "segment",
        "write_segment",
        "sample.order.segments:write_segment",
        _segments,
        _all("queue"),
        "sample",
        reads=no_shards,
    ),
    StepKind(
        "order",
        "finish_order",
        "sample.order.finish:finish",
        lambda plan: {"": plan.order} if plan.order else {},
        _all("queue", "segment"),
        "sample",
    ),
    StepKind(
        "export",
        "export_part",
        "sample.export:export",
        _parts,
        _all("select", "queue"),  # A queue fails if its source is too small, so nothing is written.
        "sample",
        reads=no_shards,
    ),
    StepKind(
        "convert_part",
        "convert_part",
        "sample.convert.job:convert_part",
        _conversion_parts,
        _all("order", "export"),
        "sample",
        reads=no_shards,
    ),
    StepKind(
        "convert",
        "convert_sample",
        "sample.convert.job:convert",
        _conversions,
        _conversion_needs,
        "sample",
        reads=no_shards,
    ),
    StepKind(
        "index",
        "build_index",
        "index.job:index",
        _indexes,
        _all("order", "export", "convert"),
        "index",
        reads=no_shards,
    ),
    StepKind(
        "bundle",
        "link_bundle",
        "publish.bundle:bundle",
        _bundle,
        _all("order", "export", "convert", "index"),
        "index",
        inspect=inspections.bundle,
        reads=no_shards,
    ),
    StepKind("summary", "write_summary", "report.summary:summarize", _summaries, steps_through),
    StepKind(
        "report",
        "write_report",
        "report.page:report",
        lambda plan: {"": None},
        lambda plan, _: ["summary/index"],
        output=lambda plan, _: plan.paths.report,
    ),
    # Nothing here can see a node's disk, so these two run every time and have no instances.
    StepKind("stage", "stage_on_node", "publish.job:stage_node", recorded=False, reads=no_shards),
    StepKind("confirm", "confirm_nodes", "report.confirm:confirm", recorded=False),
]
KINDS = {kind.name: kind for kind in _TABLE}
SHARED_KINDS = {kind.shared_as: kind for kind in _TABLE if kind.shared_as}
