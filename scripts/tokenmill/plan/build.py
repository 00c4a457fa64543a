"""Build the plan. Only the head does this: it alone globs, lists and hashes the tokenizer."""

import math
import os

import msgspec

from tokenmill.config.model import Config, Source, listed
from tokenmill.config.rules import megatron_trainer, mixed_on_disk, trainer_words
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.files import digest
from tokenmill.plan.mix import tokens_read, tokens_wanted, weight_shares
from tokenmill.plan.model import InputFile, Paths, Plan, Shard, SourcePlan, TokenizerPlan
from tokenmill.plan.shards import cut_by_hash, cut_shards
from tokenmill.plan.tokenizer import compare_tokenizers, plan_tokenizer, supplied_tokenizer
from tokenmill.readers.model import MAX_RECORD_SIZE, ReadOptions
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.resolve import Resolved, resolve
from tokenmill.tokenizer.vocabulary import Vocabulary
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.flags import CORE, OLD_BERT, Trainer, pick_flags
from tokenmill.trainers.megatron.tokenizer_object import tokenizer_object
from tokenmill.web import is_url

SHARD_FORMAT = 1  # part of every shard's path; raise it when the same input gives other bytes
MOST_PARTS = 60  # each gives up to three prefixes, and Megatron keeps every prefix open
BATCH_BYTES = 16e9
BATCH_SHARDS = 64


def paths_of(config: Config) -> Paths:
    folders = {"results": "results", "logs": "logs"} | config.pathvars
    return Paths(config.name, folders["results"], folders["logs"])


def _plan_trainers(
    config: Config, tokenizer: TokenizerPlan, vocabulary: Vocabulary | None, notices: list[str]
) -> dict[str, Trainer]:
    trainers = {}
    for name, settings in config.trainers.items():
        if settings.kind == "cepe":
            continue
        trainer = trainers[name] = megatron_trainer(settings)
        found = []
        if replaced := pick_flags(trainer_words(settings), "data"):
            found.append(
                f"{', '.join(replaced)} will be replaced: `sample` owns splits and weights"
            )
        if (phases := len(count_samples(trainer).phases)) > 1:
            found.append(
                f"each of its {phases} phases starts the same shuffle again, so they repeat "
                "samples. For other samples, give `exec` another --seed or bundle in each phase"
            )
        try:
            if trainer.kind in CORE:
                tokenizer_object(trainer.with_flags(supplied_tokenizer(trainer, tokenizer)))
            if vocabulary and (unread := compare_tokenizers(trainer, vocabulary)):
                found.append(unread)
        except UsageError as error:
            raise UsageError(f"trainers.{name}: {error}") from None
        notices += [f"trainers.{name}: {text}" for text in found]
    budget = config.sample.tokens
    for name, read in tokens_read(trainers).items():
        if isinstance(budget, int) and read > budget * config.sample.max_epochs:
            raise UsageError(
                f"trainers.{name} reads {read:,} tokens, {read / budget:.2f} times "
                "`sample.tokens`, "
                f"but `sample.max_epochs` is {config.sample.max_epochs:g}. Raise one of "
                "the two, or "
                "set `tokens: auto`."
            )
    return trainers


def _resolve_all(config: Config, paths: Paths, trainers: dict[str, Trainer]) -> dict[str, Resolved]:
    ours = {os.path.realpath(folder) for folder in (paths.results, paths.logs, config.download.dir)}
    shares = weight_shares(config) or dict.fromkeys(config.sources, 1.0)
    wanted = tokens_wanted(config, trainers, shares) or {}
    trained_share = 1 - sum(msgspec.structs.astuple(config.sample.holdout))
    downloads = os.path.expanduser(config.download.dir)
    lock, resolved = LockFile(), {}
    try:
        for name, source in config.sources.items():
            try:
                needed = wanted.get(name, 0) / trained_share
                resolved[name] = resolve(source, lock, downloads, ours, needed)
            except TokenmillError as error:
                error.args = (f"sources.{name}: {error}",)
                raise
    finally:
        lock.save()
    return resolved


def _evaluation_files(config: Config) -> list[InputFile]:
    if (settings := config.sample.decontaminate) is None:
        return []
    if any(map(is_url, listed(settings.files))):
        raise UsageError("sample.decontaminate.files must be local. Download them first.")
    source = Source(files=settings.files, format=settings.format)
    return resolve(source, LockFile(), "", set(), 0).files


def _shard_key(config: Config, source: Source, tokenizer_key: str, options: ReadOptions) -> str:
    language = config.tokenizer.language if config.tokenizer.unit == "sentence" else None
    if not source.max_bad_records:  # the limit can then fail a shard, but never change one
        options = msgspec.structs.replace(options, max_record_size=MAX_RECORD_SIZE)
    # Defaults are left out, so that a release with a new option keeps every key.
    usual, given = map(msgspec.structs.asdict, (ReadOptions(), options))
    changed = {name: value for name, value in given.items() if value != usual[name]}
    settings = language, config.tokenizer.engine, config.shards.dtype
    return digest(SHARD_FORMAT, tokenizer_key, *settings, changed, length=10)


def build_plan(config: Config) -> tuple[Plan, Vocabulary | None]:
    paths = paths_of(config)
    notices: list[str] = []
    tokenizer, vocabulary, tokenizer_key = plan_tokenizer(config, paths)
    trainers = _plan_trainers(config, tokenizer, vocabulary, notices)
    resolved = _resolve_all(config, paths, trainers)

    sizes = {name: sum(f.size or 0 for f in found.files) for name, found in resolved.items()}
    part_size = max(config.sample.part_size, sum(sizes.values()) / MOST_PARTS)
    sources: dict[str, SourcePlan] = {}
    shards: dict[str, Shard] = {}
    for name, found in resolved.items():
        options = config.sources[name].read_options(found.text_field)
        folder = f"{name}/{_shard_key(config, config.sources[name], tokenizer_key, options)}"
        cut = {f"{folder}/{id}": s for id, s in cut_shards(name, found.files, config.shards.size)}
        parts = max(1, math.ceil(sizes[name] / part_size))
        sources[name] = SourcePlan(
            options,
            list(cut),
            parts,
            len(found.files),
            found.available,
            found.skipped,
            found.revision,
        )
        shards |= cut
        notices += [f"sources.{name}: {text}" for text in found.notices]
    runs = cut_by_hash(
        list(shards), str, lambda id: max(shards[id].size / BATCH_BYTES, 1 / BATCH_SHARDS)
    )
    plan = Plan(
        config=config,
        paths=paths,
        tokenizer=tokenizer,
        sources=sources,
        shards=shards,
        batches={digest(run, length=10): run for run in runs},
        trainers=trainers,
        evaluation_files=_evaluation_files(config),
        notices=notices,
    )
    plan.steps = _steps(plan)
    return plan, vocabulary


def _steps(plan: Plan) -> dict[str, str]:
    """Keys cover settings. Changes of content travel through Snakemake's own dependencies."""
    config, steps = plan.config, {}
    for shard in plan.shards.values():
        if shard.download:
            files = [(file.path, file.stamp) for file in shard.files if file.url]
            steps[f"download/{shard.download}"] = digest(files)
    steps |= {f"scan/{batch}": digest(config.check) for batch in plan.batches}
    limits = [(name, source.max_bad_records) for name, source in config.sources.items()]
    names = [[file.name for file in shard.files] for shard in plan.shards.values()]
    steps["check"] = digest(list(plan.shards), config.check, limits)
    overlap = digest(config.sample.decontaminate, plan.evaluation_files)
    if config.sample.decontaminate:
        steps |= {f"overlap/{batch}": overlap for batch in plan.batches}
    cepe = {name: trainer for name, trainer in config.trainers.items() if trainer.kind == "cepe"}
    demands = tokens_read(plan.trainers), mixed_on_disk(config), cepe
    shares = weight_shares(config)
    wanted = tokens_wanted(config, plan.trainers, shares or {"all": 1.0})
    select = steps["select"] = digest(
        steps["check"], names, config.sample, shares, overlap, demands, wanted
    )
    for name, source in plan.sources.items():
        steps |= {
            f"export/{name}-{n:03d}": digest(select, source.parts) for n in range(source.parts)
        }
    exported = digest(select, [source.parts for source in plan.sources.values()])
    conversions: dict[str, object] = {f"cepe-{name}": settings for name, settings in cepe.items()}
    conversions |= {k: v for k, v in msgspec.structs.asdict(config.export).items() if v}
    if any(trainer.kind in OLD_BERT for trainer in plan.trainers.values()):
        conversions["joined"] = True
    steps |= {f"convert/{name}": digest(exported, value) for name, value in conversions.items()}
    steps |= {
        f"index/{name}": digest(exported, t, plan.tokenizer) for name, t in plan.trainers.items()
    }
    steps["bundle"] = digest(steps, plan.tokenizer, config.publish and config.publish.data)
    summary = digest(steps, plan.notices, plan.sources)
    return steps | {f"summary/{stage}": summary for stage in ("check", "sample", "index")}
