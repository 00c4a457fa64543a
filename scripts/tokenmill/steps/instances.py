"""For each kind of step in steps/table.py: which ones a plan has, and what each depends on.

Most functions give each instance with the settings that decide its result.
"""

from pathlib import Path

from tokenmill.base.files import digest
from tokenmill.config.constraints import mixed_on_disk
from tokenmill.config.curation import filter_limits
from tokenmill.config.exports import EXPORTS
from tokenmill.plan.mix import repeatable_sources, tokens_read, trained_sources, weight_shares
from tokenmill.plan.model import Plan
from tokenmill.steps import spread
from tokenmill.steps.attributes import lacks_attributes
from tokenmill.steps.bands import bands_by_job, searches
from tokenmill.steps.kinds import every

TARGETS = ("check", "sample", "index")  # The targets that each end with a summary, in order.
ROUNDS_START_FROM = {
    "judge": every(
        "check", "attributes", "screen", "block", "recall", "repeats", "near", "past", "overlap"
    ),
    "group": every("attributes", "select"),
}


def downloads(plan: Plan) -> dict[str, object]:
    return {name: [(f.path, f.stamp) for f in plan.files_of(name)] for name in plan.downloads}


def training_downloads(plan: Plan, instance: str) -> list[str]:
    if plan.tokenizer.path.exists() and "train_tokenizer" not in plan.forced:
        return []
    train = plan.config.tokenizer.train
    shards = (
        s for name in (train and train.sources) or plan.sources for s in plan.sources[name].shards
    )
    return [f"download/{name}" for shard in shards if (name := plan.shards[shard].download)]


def shard_needs(plan: Plan, shard: str) -> list[str]:
    download = plan.shards[shard].download
    return [*([f"download/{download}"] if download else []), *plan.named("train_tokenizer")]


def check(plan: Plan) -> dict[str, object]:
    limits = [source.max_bad_records for source in plan.config.sources.values()]
    stated = [name for name, source in plan.config.sources.items() if source.special_tokens]
    more = [(stated, plan.config.outside_dedup)] if stated or plan.config.outside_dedup else []
    return {"": (list(plan.sources), limits, bool(plan.config.sample.dedup), *more)}


def annotations(plan: Plan) -> dict[str, object]:
    sources = {name: plan.shards[shards[0]].source for name, shards in plan.annotated.items()}
    return {name: plan.sources[source].attributes for name, source in sources.items()}


def annotation_needs(plan: Plan, batch: str) -> list[str]:
    """Only a shard that lacks an attribute needs its raw files."""
    shards, forced = plan.annotated[batch], f"annotate/{batch}" in plan.forced
    remote = ((shard, name) for shard in shards if (name := plan.shards[shard].download))
    names = [name for shard, name in remote if forced or lacks_attributes(plan, shard)]
    return [*(f"download/{name}" for name in names), *(f"tokenize/{s}" for s in shards)]


def screens(plan: Plan) -> dict[str, object]:
    sample, sources = plan.config.sample, plan.config.sources.items()
    # A digest ignores the order of keys, but the order of thresholds decides a document's reason.
    asked = [(n, filter_limits(s.filters), list(s.keep.items())) for n, s in sources]
    if not (sample.near or any(filters or keep for _, filters, keep in asked)):
        return {}
    return dict.fromkeys(plan.batches, digest(asked, sample.min_tokens, sample.max_tokens))


def searching(kind: str, plan: Plan) -> dict[str, object]:
    settings = searches(plan, kind), plan.config.outside_dedup
    by_band = {job: (bands, settings) for job, bands in bands_by_job(plan, kind).items()}
    return spread.searching(kind, plan) or dict(by_band)


def overlaps(plan: Plan) -> dict[str, object]:
    settings = plan.config.sample.decontaminate
    return dict.fromkeys(plan.batches, digest(settings, plan.evaluation_files)) if settings else {}


def shares_files(plan: Plan) -> bool:
    """Whether several sources read one file."""
    paths = [file.path for shard in plan.shards.values() if not shard.start for file in shard.files]
    return len(set(paths)) < len(paths)


def select(plan: Plan) -> dict[str, object]:
    config, trainers = plan.config, plan.configured_trainers()
    names = [[file.name for file in shard.files] for shard in plan.shards.values()]
    budget_from = (config.trainers, plan.trainers) if config.sample.tokens == "auto" else None
    demands = tokens_read(trainers), mixed_on_disk(config, trainers), budget_from
    mix = weight_shares(config), trained_sources(config), [*map(config.max_epochs_of, plan.sources)]
    # With an order, the phases matter only to sources that could draw the same documents.
    phases = plan.order and shares_files(plan) and plan.order.phases
    return {
        "": (names, config.sample, mix, phases if plan.order else demands, config.outside_dedup)
    }


def judges(plan: Plan) -> dict[str, object]:
    return spread.in_rounds(plan, spread.selection_rounds(plan), lambda: select(plan))


def groupers(plan: Plan) -> dict[str, object]:
    return spread.in_rounds(plan, spread.grouping_rounds(plan), lambda: groups(plan))


def round_needs(kind: str, plan: Plan, instance: str) -> list[str]:
    """A round needs the one before it, and the step that adds them up needs the last."""
    if instance:
        earlier = spread.round_before(plan, kind, instance)
    else:
        earlier = spread.last_round(plan, kind)
    return earlier or ROUNDS_START_FROM[kind](plan, instance)


def parts(plan: Plan) -> dict[str, object]:
    counts = {name: source.parts for name, source in plan.sources.items()}
    return {f"{name}-{n:03d}": count for name, count in counts.items() for n in range(count)}


def kept(plan: Plan) -> dict[str, object]:
    if not (plan.order and plan.continued):
        return {}
    old = spread.kept_segments(plan)
    return {"": (plan.continued.files, plan.continued.splits, old, plan.order.held_out)}


def recall(plan: Plan) -> dict[str, object]:
    return {"": plan.continued.similarity} if plan.continued else {}


def groups(plan: Plan) -> dict[str, object]:
    sources = plan.config.sources.items()
    asked = [(name, list(source.group_by.items())) for name, source in sources if source.group_by]
    return {"": asked} if asked else {}


def queues(plan: Plan) -> dict[str, object]:
    return {name: spread.queue_settings(plan, name) for name in plan.sources if plan.order}


def _awaited(plan: Plan, kind: str, source: str) -> list[str]:
    return [f"await/{kind}"] if spread.jobs_of(plan, kind, source) else []


def queue_needs(plan: Plan, source: str) -> list[str]:
    last_link = spread.jobs_of(plan, "pack", source)[-1:]
    return [
        "select",
        *plan.named("groups"),
        *plan.named("kept"),
        *_awaited(plan, "sorted", source),
        *last_link,
    ]


def link_needs(plan: Plan, link: str) -> list[str]:
    source, _, number = link.rpartition("-")
    earlier = spread.jobs_of(plan, "pack", source)[: int(number)]
    return ["select", *plan.named("groups"), *_awaited(plan, "sorted", source), *earlier[-1:]]


def segments(plan: Plan) -> dict[str, object]:
    return {Path(segment.prefix).name: segment for segment in spread.new_segments(plan)}


def conversions(plan: Plan) -> dict[str, object]:
    found = plan.config.exports
    for trainer in plan.configured_trainers():
        if folder := trainer.demand.conversion:
            found[folder] = trainer.demand.conversion_settings
    return found


def conversion_parts(plan: Plan) -> dict[str, object]:
    jobs = len(plan.order.segments) if plan.order else len(parts(plan))
    exports, is_large = plan.config.exports.items(), spread.is_large_sample(plan)
    shared = {name: value for name, value in exports if is_large or not EXPORTS[name].is_one_file}
    keys = {name: (value, EXPORTS[name].also_from(plan.config)) for name, value in shared.items()}
    return {f"{name}-{n:03d}": (key, jobs) for name, key in keys.items() for n in range(jobs)}


def parts_of_conversion(plan: Plan, name: str) -> list[str]:
    return [step for step in plan.named("convert_part") if step.startswith(f"convert_part/{name}-")]


def conversion_needs(plan: Plan, name: str) -> list[str]:
    steps = (step for kind in ("order", "export", "cleared") for step in plan.named(kind))
    return [*steps, *parts_of_conversion(plan, name)]


def indexes(plan: Plan) -> dict[str, object]:
    indexed = (trainer for trainer in plan.configured_trainers() if trainer.demand.builds_index)
    return {trainer.name: (trainer.flags, plan.tokenizer.name) for trainer in indexed}


def bundle(plan: Plan) -> dict[str, object]:
    publish = plan.config.publish
    settings = list(plan.trainers), plan.tokenizer.name, publish.data if publish else "copy"
    limits = repeatable_sources(plan.config), publish and publish.max_size
    return {"": (*settings, *filter(None, limits))}


def summaries(plan: Plan) -> dict[str, object]:
    return dict.fromkeys(TARGETS, digest(plan.paths.results, plan.notices, plan.sources))
