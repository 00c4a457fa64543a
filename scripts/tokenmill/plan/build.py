"""Build the plan from the config. Only the head does this: it alone lists files and asks hosts."""

import math
import os
from importlib.metadata import version
from typing import NamedTuple

from msgspec.structs import asdict, replace

from tokenmill.base.errors import Problems, UsageError, about
from tokenmill.base.files import digest
from tokenmill.base.sections import listed
from tokenmill.base.web import is_url
from tokenmill.bundle.order import Order
from tokenmill.config.constraints import configure_trainers
from tokenmill.config.curation import comparisons_in
from tokenmill.config.model import Config, Source
from tokenmill.plan.attributes import plan_attributes
from tokenmill.plan.blocking import plan_block_lists
from tokenmill.plan.changes import changes_since_last_run
from tokenmill.plan.composition import plan_composition
from tokenmill.plan.mix import (
    overlap_refusal,
    tokens_read,
    tokens_wanted,
    trained_sources,
    weight_shares,
)
from tokenmill.plan.model import Composition, Plan, PlannedShard, SourcePlan
from tokenmill.plan.paths import Paths
from tokenmill.plan.shards import cut_by_hash, cut_shards, name_downloads
from tokenmill.plan.timeline import plan_order, require_same_tokenizer
from tokenmill.plan.tokenizer import missing_engine, plan_tokenizer
from tokenmill.readers.model import MAX_RECORD_SIZE, ReadOptions, nothing_to_filter
from tokenmill.readers.names import format_by_name
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.model import InputFile
from tokenmill.sources.resolve import Resolved, resolve
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.trainers.interface import Configured

MOST_PARTS = 60  # Each part gives up to three prefixes, and Megatron keeps every prefix open.
SHARD_VERSION = 1  # It is hashed into every shard's path, so raising it tokenizes everything again.
FIRST_SPLITTER = "1.0.32"  # Keys that name no version of sentencex stand for this one.
BATCH_BYTES = 16e9
BATCH_SHARDS = 64


class Planned(NamedTuple):
    plan: Plan
    tokenizer: DataTokenizer | None  # None if it is to be trained.
    changes: list[str]  # Notices about what differs from the last run. They are not stored.


def _review_trainers(
    config: Config, trainers: list[Configured], tokenizer: DataTokenizer | None, order: Order | None
) -> list[str]:
    notices = []
    for trainer in trainers:
        with about(place := f"trainers.{trainer.name}"):
            found = trainer.backend.follow(trainer, order) if order else []
            found += trainer.backend.review(trainer, tokenizer)
            notices += [f"{place}: {text}" for text in found]
    budget, epochs = config.sample.tokens, max(map(config.max_epochs_of, config.sources))
    for name, read in tokens_read(trainers).items():
        if isinstance(budget, int) and read > budget * epochs:
            raise UsageError(
                f"trainers.{name} reads {read:,} tokens, {read / budget:.2f} times "
                f"`sample.tokens`, but `sample.max_epochs` is {epochs:g}. Raise one of the two, "
                "or set `tokens: auto`."
            )
    return notices


def _read_twice(config: Config, resolved: dict[str, Resolved]) -> list[str]:
    """Sources that plainly draw the same documents. Selecting finds those that thresholds hide."""
    problems, first_reader = {}, dict[tuple[str, str], str]()
    for name, found in resolved.items():
        source = config.sources[name]
        takes_all = not (
            source.keep or source.filters or source.edit or config.dedups(name) or config.order
        )
        options = digest(source.read_options())
        for file in found.files if takes_all and source.weight != 0 and len(resolved) > 1 else ():
            other = first_reader.setdefault((options, file.path), name)
            if other != name and max(map(config.max_epochs_of, (other, name))) < 2:
                problems[other, name] = overlap_refusal([other, name], file.path, 2)
    return list(problems.values())


def _resolve_all(
    config: Config, paths: Paths, trainers: list[Configured]
) -> tuple[dict[str, Resolved], list[InputFile]]:
    """Each source's files, and the evaluation files."""
    own_folders = set(map(os.path.realpath, (paths.results, paths.logs, config.download.dir)))
    shares = weight_shares(config) or dict.fromkeys(trained_sources(config), 1.0)
    wanted = tokens_wanted(config, trainers, shares) or {}
    trained_share = 1 - sum(config.sample.holdout.fractions.values())
    held_tokens = sum(config.sample.holdout.tokens.values())
    downloads = os.path.expanduser(config.download.dir)
    lock, resolved, problems = LockFile(), {}, Problems()
    try:
        for name, source in config.sources.items():
            with problems.about(f"sources.{name}"):
                needed = wanted.get(name, 0) / trained_share + held_tokens
                resolved[name] = resolve(source, lock, downloads, own_folders, needed)
    finally:
        lock.save()
    evaluations = []
    if settings := config.sample.decontaminate:
        with problems.about("sample.decontaminate"):
            if any(map(is_url, listed(settings.files))):
                raise UsageError("its `files` must be local. Download them first.")
            source = Source(files=settings.files, skip=settings.skip, format=settings.format)
            evaluations = resolve(source, lock, "", own_folders, 0, is_evaluation=True).files
    problems += _read_twice(config, resolved)
    problems.raise_any()
    return resolved, evaluations


def _shard_key(
    config: Config,
    source: Source,
    tokenizer_key: str,
    options: ReadOptions,
    composition: Composition,
) -> str:
    language = config.tokenizer.language if config.tokenizer.unit == "sentence" else None
    # With no bad record allowed, the size limit can fail a shard but never change one.
    if not source.max_bad_records:
        options = replace(options, max_record_size=MAX_RECORD_SIZE)
    # Nearly every file reads the same either way. The receipt of one that does not says so.
    if options.encoding == "utf-8":
        options = replace(options, encoding=None)
    options = replace(options, trusts_quotes=False, trusts_marks=False)
    # Defaults are left out, so that a release with a new option keeps every key.
    usual = asdict(ReadOptions())
    changed = {name: value for name, value in asdict(options).items() if value != usual[name]}
    settings = language, config.tokenizer.engine, config.shards.dtype
    changed |= {"tokenized": True} if source.tokenized else {}
    changed |= {"composition": composition} if composition != Composition() else {}
    if language and (splitter := version("sentencex")) != FIRST_SPLITTER:
        changed["sentencex"] = splitter
    return digest(SHARD_VERSION, tokenizer_key, *settings, changed, length=10)


def _plain_text_among(files: list[InputFile], options: ReadOptions) -> str | None:
    named = (file.path for file in files if format_by_name(file.path) == "text")
    return next(named, None) if options.format in (None, "text") else None


def _batches(shares: dict[str, float], most: int) -> dict[str, list[str]]:
    """Halving each shard's chance to end a batch only joins batches, so most stay as they were."""
    while len(batches := list(cut_by_hash(list(shares), str, shares.__getitem__))) > most:
        shares = {id: share / 2 for id, share in shares.items()}
    return {digest(batch): batch for batch in batches}


def _scanned(shards: dict[str, PlannedShard], config: Config) -> dict[str, list[str]]:
    """Decontamination is the slowest job that reads a batch, so it gets smaller ones."""
    most = config.shards.job_size / (3 if config.sample.decontaminate else 1)
    shares = {id: max(s.size / BATCH_BYTES, 1 / BATCH_SHARDS) for id, s in shards.items()}
    batches: list[list[str]] = []
    for batch in _batches(shares, config.shards.max_jobs).values():
        text = math.inf
        for id in batch:
            if (text := text + shards[id].text_bytes) > most:
                batches.append([])
                text = shards[id].text_bytes
            batches[-1].append(id)
    return {digest(batch): batch for batch in batches}


def _annotated(sources: dict[str, SourcePlan], most: int) -> dict[str, list[str]]:
    """Annotating takes about as long as tokenizing, so it gets about as many jobs."""
    lists = [source.shards for source in sources.values() if source.attributes]
    total, found = sum(map(len, lists)), dict[str, list[str]]()
    for shards in lists:
        found |= _batches(dict.fromkeys(shards, 1.0), max(1, most * len(shards) // total))
    return found


def _name_twins(sources: dict[str, SourcePlan]) -> None:
    readers: dict[str, list[str]] = {}
    for name, source in sources.items() if len(sources) > 1 else ():
        for shard in source.shards:
            readers.setdefault(shard.partition("/")[2], []).append(name)
    for names in {tuple(names) for names in readers.values() if len(names) > 1}:
        for name in names:
            sources[name].twins = sorted({*sources[name].twins, *names})


def build_plan(config: Config) -> Planned:
    paths, trainers = Paths.of(config), configure_trainers(config)
    tokenizer_plan, tokenizer, tokenizer_key = plan_tokenizer(config, paths)
    notices = [*(tokenizer.vocabulary.notices if tokenizer else ())]
    order, continued = plan_order(config)
    notices += _review_trainers(config, trainers, tokenizer, order)
    if order and tokenizer:
        require_same_tokenizer(order, tokenizer)
    compositions, attributes, guards_holdouts = {}, {}, bool(continued and continued.similarity)
    for name in config.sources:
        with about(f"sources.{name}"):
            attributes[name] = plan_attributes(config, name, guards_holdouts)
            compositions[name] = plan_composition(config, name, tokenizer)
    with about("sample.block"):
        block_lists = plan_block_lists(config, attributes)
    resolved, evaluations = _resolve_all(config, paths, trainers)

    sizes = {name: sum(f.size or 0 for f in found.files) for name, found in resolved.items()}
    part_size = max(config.sample.part_size, sum(sizes.values()) / MOST_PARTS)
    sources: dict[str, SourcePlan] = {}
    shards: dict[str, PlannedShard] = {}
    for name, found in resolved.items():
        options = config.sources[name].read_options(found.text_field)
        if options.where and (text := _plain_text_among(found.files, options)):
            raise UsageError(f"sources.{name}: {nothing_to_filter(text)}")
        key = _shard_key(config, config.sources[name], tokenizer_key, options, compositions[name])
        folder = f"{name}/{key}"
        named = cut_shards(name, found.files, config.shards.size, paths.shards / folder)
        cut = {f"{folder}/{label}": shard for label, shard in named.items()}
        sources[name] = SourcePlan(
            options,
            list(cut),
            max(1, math.ceil(sizes[name] / part_size)),
            len(found.files),
            found.available,
            found.skipped,
            found.revision,
            found.root,
            attributes[name],
            compositions[name],
        )
        shards |= cut
        advice = comparisons_in(config.sources[name].where)
        notices += [f"sources.{name}: {text}" for text in (*found.notices, *advice)]
    name_downloads(shards.values())
    _name_twins(sources)
    plan = Plan(
        config=config,
        paths=paths,
        tokenizer=tokenizer_plan,
        sources=sources,
        shards=shards,
        batches=_scanned(shards, config),
        annotated=_annotated(sources, config.shards.max_jobs),
        downloads={shard.download: id for id, shard in shards.items() if shard.download},
        trainers={trainer.name: trainer.flags for trainer in trainers},
        evaluation_files=evaluations,
        block_lists=block_lists,
        order=order,
        continued=continued,
        notices=notices,
    )
    changes = changes_since_last_run(plan, resolved, tokenizer)
    changes += missing_engine(config.tokenizer, tokenizer)
    return Planned(plan, tokenizer, changes)
