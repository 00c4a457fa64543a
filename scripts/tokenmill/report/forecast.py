"""`tokenmill plan`: estimate what a run will take, before anything is downloaded."""

import math
from collections import Counter

from tokenmill.plan.mix import tokens_read, tokens_wanted, trained_sources, weight_shares
from tokenmill.plan.model import Plan
from tokenmill.plan.staleness import Survey
from tokenmill.plan.steps import SHARED_KINDS, split_step
from tokenmill.sources import estimates
from tokenmill.table import table
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.units import format_bytes


def _about(value: float) -> str:
    return f"~{int(float(f'{value:.3g}')):,}"


def forecast(plan: Plan, tokenizer: DataTokenizer | None) -> str:
    trainers, train_settings = plan.configured_trainers(), plan.config.tokenizer.train
    vocab_size = (
        tokenizer.special.vocab_size
        if tokenizer
        else train_settings.vocab_size
        if train_settings
        else 0
    )
    config = plan.config
    shards = {
        name: [plan.shards[id] for id in source.shards] for name, source in plan.sources.items()
    }
    text = {name: sum(shard.text_bytes for shard in some) for name, some in shards.items()}
    tokens = {name: max(1.0, size / estimates.BYTES_PER_TOKEN) for name, size in text.items()}
    trained = {name: tokens[name] for name in trained_sources(config)}
    shares = weight_shares(config) or {
        name: n / sum(trained.values()) for name, n in trained.items()
    }
    wanted = tokens_wanted(config, trainers, shares) or {}
    read = max(tokens_read(trainers).values(), default=0)
    holdout = config.sample.holdout
    shares = dict.fromkeys(tokens, 0.0) | shares
    rows: list[list[object]] = [["source", "files", "bytes", "shards", "tokens", "share", "epochs"]]
    kept, warnings = 0.0, []
    for name, source in plan.sources.items():
        held = min(
            0.99, sum(holdout.fractions.values()) + sum(holdout.tokens.values()) / tokens[name]
        )
        train = min(wanted.get(name, math.inf), tokens[name] * (1 - held))
        epochs = (read * shares[name] or wanted.get(name, train)) / train
        train, epochs = (train, epochs) if name in trained else (0, 0)
        kept += train + tokens[name] * held
        known = all(file.size is not None for shard in shards[name] for file in shard.files)
        size = format_bytes(sum(shard.size for shard in shards[name])) if known else "unknown"
        files = f"{source.files:,}" + f" of {source.files_available:,}" * (
            source.files < source.files_available
        )
        rows.append(
            [
                name,
                files,
                size,
                len(source.shards),
                _about(tokens[name]),
                f"{shares[name]:.1%}",
                f"~{epochs:.2f}",
            ]
        )
        if known and epochs > config.max_epochs_of(name):
            warnings.append(
                f"notice: {name} may fall short: `max_epochs` is {config.max_epochs_of(name):g}"
            )

    kinds = (split_step(step)[0] for step in plan.steps)
    jobs = Counter(kind.name for kind in kinds if kind.stage or kind.disposable)
    jobs = Counter(tokenize=len(plan.shards)) + jobs
    for kind in jobs.keys() & {kind.name for kind in SHARED_KINDS.values()}:
        jobs[kind] = min(jobs[kind], config.shards.max_jobs)
    remote = {
        file.path: file.size or 0 for s in plan.shards.values() for file in s.files if file.url
    }
    unsized = sum(not size for size in remote.values())
    raw, width = sum(remote.values()), 2 if vocab_size < 65500 else 4
    export = config.export
    sample = kept * width * (1 + export.flat + export.parquet + 2 * bool(export.mds))
    extra = [trainer.backend.extra_bytes(trainer, kept, width) for trainer in trainers]
    sample, caches = sample + sum(pair[0] for pair in extra), sum(pair[1] for pair in extra)
    shard_bytes = sum(tokens.values()) * (4 if config.shards.dtype == "int32" else 8)
    on_node = caches + sample * (config.publish is None or config.publish.data == "copy")
    hours = [
        sum(text.values()) / s / 3600
        for s in (estimates.FAST_BYTES_PER_SECOND, estimates.SLOW_BYTES_PER_SECOND)
    ]
    survey = Survey(plan)
    done = sum(survey.is_current(f"tokenize/{shard}") for shard in plan.shards)
    totals = [
        ["Done", f"{done:,} of {len(plan.shards):,} shards"],
        [
            "Jobs",
            f"{jobs.total():,}: "
            + ", ".join(f"{n:,} {kind}" for kind, n in jobs.items())
            + "; and one per node",
        ],
        [
            "Download",
            format_bytes(raw) + f", and {unsized:,} files of unknown size" * bool(unsized),
        ],
        [
            "Peak disk",
            f"~{format_bytes(raw + shard_bytes + sample + caches)} (shards "
            f"~{format_bytes(shard_bytes)}, sample ~{format_bytes(sample)})",
        ],
        [
            "CPU hours",
            f"~{hours[0]:,.2f} with a fast engine, ~{hours[1]:,.2f} with a reference one",
        ],
        ["Per node", f"~{format_bytes(on_node)}"],
    ]
    described = filter(None, (trainer.backend.describe(trainer, tokenizer) for trainer in trainers))
    ending = "\n".join([*warnings, "~ marks an estimate from file sizes."])
    return "\n\n".join([table(rows), table(totals, left=2), *described, ending])
