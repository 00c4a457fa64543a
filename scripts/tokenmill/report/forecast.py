"""What a run will take, before anything is downloaded. A ~ marks an estimate."""

import math
from collections import Counter

from tokenmill.plan.mix import tokens_read, tokens_wanted, weight_shares
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import supplied_tokenizer
from tokenmill.report.table import table
from tokenmill.runner.head import current_receipt, tokenizer_digest
from tokenmill.sources import estimates
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.flags import CORE, Trainer
from tokenmill.units import format_bytes

PASSAGE_BYTES_PER_TOKEN = 10  # as text, and as a number in JSON
DEFAULTS = {"--seed": "1234", "--eval-iters": "100", "--eval-interval": "1000"}


def _about(value: float) -> str:
    return f"~{int(float(f'{value:.3g}')):,}"


def _trainer(plan: Plan, name: str, trainer: Trainer) -> str:
    counts = count_samples(trainer)
    rows = [[flag, " ".join(values) or "on"] for flag, values in trainer.flags.items()]
    rows += [
        [flag, f"{value} (default)"] for flag, value in DEFAULTS.items() if not trainer.has(flag)
    ]
    supplied = supplied_tokenizer(trainer, plan.tokenizer)
    rows += [[flag, f"{values[0]} (supplied by tokenmill)"] for flag, values in supplied.items()]
    valid = "one epoch" if counts.valid is None else f"{counts.valid:,}"
    rows.append(["samples", f"{sum(counts.phases):,} train, {valid} valid, {counts.test:,} test"])
    version = f" 0.{trainer.minor}" if trainer.kind in CORE else ""
    return f"Trainer {name} ({trainer.kind}{version})\n" + table(
        [["", *row] for row in rows], left=3
    )


def forecast(plan: Plan, vocab_size: int) -> str:
    config = plan.config
    shards = {
        name: [plan.shards[id] for id in source.shards] for name, source in plan.sources.items()
    }
    text = {name: sum(map(estimates.shard_text_bytes, some)) for name, some in shards.items()}
    tokens = {name: max(1.0, size / estimates.BYTES_PER_TOKEN) for name, size in text.items()}
    shares = weight_shares(config) or {name: n / sum(tokens.values()) for name, n in tokens.items()}
    wanted = tokens_wanted(config, plan.trainers, shares) or {}
    read = max(tokens_read(plan.trainers).values(), default=0)
    holdout = config.sample.holdout
    held = holdout.valid + holdout.test + holdout.retrieval
    rows: list[list[object]] = [["source", "files", "bytes", "shards", "tokens", "share", "epochs"]]
    kept, warnings = 0.0, []
    for name, source in plan.sources.items():
        train = min(wanted.get(name, math.inf), tokens[name] * (1 - held))
        epochs = (read * shares[name] or wanted.get(name, train)) / train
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
        if known and epochs > config.sample.max_epochs:
            warnings.append(
                f"notice: {name} may fall short: `max_epochs` is {config.sample.max_epochs:g}"
            )

    jobs = Counter(step.partition("/")[0] for step in plan.steps if not step.startswith("summary/"))
    jobs = Counter(tokenize=len(plan.shards)) + jobs
    remote = {
        file.path: file.size or 0 for s in plan.shards.values() for file in s.files if file.url
    }
    unsized = sum(not size for size in remote.values())
    raw, sample = sum(remote.values()), kept * (2 if vocab_size < 65500 else 4)
    sample *= 1 + sum(
        2 if "mds" in step else 1 for step in plan.named("convert") if "cepe" not in step
    )
    for cepe in config.trainers.values():
        sample += 4 * (cepe.counts.train + cepe.counts.test) * (cepe.previous + cepe.decoder)
        sample += 2 * PASSAGE_BYTES_PER_TOKEN * cepe.counts.retrieval * cepe.passage
    caches = sum(20 * sum(count_samples(t).phases) + 4 * kept / 500 for t in plan.trainers.values())
    shard_bytes = sum(tokens.values()) * (4 if config.shards.dtype == "int32" else 8)
    on_node = caches + sample * (config.publish is None or config.publish.data == "copy")
    hours = [
        sum(text.values()) / s / 3600
        for s in (estimates.FAST_BYTES_PER_SECOND, estimates.SLOW_BYTES_PER_SECOND)
    ]
    tokenizer = tokenizer_digest(plan)
    done = sum(current_receipt(plan, shard, tokenizer) is not None for shard in plan.shards)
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
    trainers = [_trainer(plan, name, trainer) for name, trainer in plan.trainers.items()]
    ending = "\n".join([*warnings, "~ marks an estimate from file sizes."])
    return "\n\n".join([table(rows), table(totals, left=2), *trainers, ending])
