"""`tokenmill plan`: what a run will take. It uses real counts where shards exist already."""

import math
from collections import Counter
from dataclasses import dataclass

from tokenmill.base.errors import name_some
from tokenmill.base.files import find_record
from tokenmill.base.table import table
from tokenmill.base.units import format_bytes
from tokenmill.config.exports import EXPORTS
from tokenmill.formats.receipt import SIGNATURE_BYTES, Receipt, receipt_path
from tokenmill.plan.mix import tokens_read, tokens_wanted, trained_sources, weight_shares
from tokenmill.plan.model import Plan
from tokenmill.report.groups import foreseen_groups
from tokenmill.report.timeline import estimated_epochs, timeline
from tokenmill.sources import estimates
from tokenmill.steps.records import Selection
from tokenmill.steps.sharing import jobs_left, only_shared, shares_jobs
from tokenmill.steps.sizes import TOKENS_PER_DOCUMENT
from tokenmill.steps.spread import new_segments, tokens_in
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import split_step
from tokenmill.steps.waves import Room, count_waits, goals_of, share_steps, steps_left
from tokenmill.tokenizer.vocabulary import DataTokenizer

# No text has more than a token a byte, but a compressed file may hold any amount of text.
MOST_OVER_ESTIMATE = 20
# For each document, as scripts/benchmarks/scaling.py measures them.
SIDECAR_BYTES, PAIR_BYTES, ORDER_BYTES, NEAR_BYTES = 12, 16, 140, 500


@dataclass
class Size:
    """A source's tokens: counted in the shards that are done, and estimated for the rest."""

    done: int = 0  # Shards.
    counted: int = 0
    estimated: float = 0
    is_exact: bool = True
    is_bounded: bool = True  # Whether every file that is still to be read has a known size.
    train: float = 0  # The tokens that training can draw from.
    before_filters: bool = False  # Whether `train` still holds what curation will drop.

    @property
    def tokens(self) -> float:
        return self.counted + self.estimated

    @property
    def most(self) -> float:
        return self.counted + MOST_OVER_ESTIMATE * self.estimated if self.is_bounded else math.inf

    @property
    def shown(self) -> str:
        return f"{self.counted:,}" if self.is_exact else f"~{int(float(f'{self.tokens:.3g}')):,}"


def _size(plan: Plan, survey: Survey, name: str) -> Size:
    size, text_done, text_left = Size(), 0.0, 0.0
    for shard in plan.sources[name].shards:
        planned, is_done = plan.shards[shard], survey.is_current(f"tokenize/{shard}")
        if is_done and (receipt := find_record(receipt_path(plan.paths.shard(shard)), Receipt)):
            size.done, size.counted = size.done + 1, size.counted + receipt.tokens
            text_done += planned.text_bytes
        else:
            size.is_exact, text_left = False, text_left + planned.text_bytes
            size.is_bounded &= all(file.size is not None for file in planned.files)
    rate = size.counted / text_done if size.counted and text_done else 1 / estimates.BYTES_PER_TOKEN
    size.estimated, holdout = text_left * rate, plan.config.sample.holdout
    left = size.tokens * (1 - sum(holdout.fractions.values())) - sum(holdout.tokens.values())
    if survey.is_current("select"):  # Only this knows what the filters leave.
        fates = plan.read("select", Selection).sources[name].fates
        size.train = max(1, fates["train"].tokens + fates["over_budget"].tokens)
    else:
        source = plan.config.sources[name]
        size.train, size.before_filters = max(1.0, left), bool(source.keep or source.filters)
    return size


class Forecast:
    def __init__(self, plan: Plan, tokenizer: DataTokenizer | None) -> None:
        self.plan, self.tokenizer, self.trainers = plan, tokenizer, plan.configured_trainers()
        self.survey = survey = Survey(plan)
        config = plan.config
        self.sizes = {name: _size(plan, survey, name) for name in plan.sources}
        trained = {name: self.sizes[name].train for name in trained_sources(config)}
        total = sum(trained.values())
        shares = weight_shares(config) or {name: size / total for name, size in trained.items()}
        budget = tokens_wanted(config, self.trainers, shares) or {}
        read = max(tokens_read(self.trainers).values(), default=0)
        # What training takes of each source, with repeats, and what is written for it.
        self.taken = {n: max(read * shares[n], budget.get(n, 0)) or trained[n] for n in trained}
        self.written = sum(min(budget.get(name, math.inf), trained[name]) for name in trained)
        self.asks = bool(read or budget or plan.order)
        if plan.order:
            epochs = estimated_epochs(plan.order, dict.fromkeys(trained, 1.0))
            self.taken = {name: max(phase.get(name, 0) for phase in epochs) for name in trained}
            self.written = sum(self.taken.values())
            shares = {name: tokens / max(1, self.written) for name, tokens in self.taken.items()}
        self.shares = shares

    def shortfalls(self) -> tuple[list[str], list[str]]:
        """The sources that plainly cannot give their part, and those that may not."""
        certain, likely = [], []
        for name, taken in self.taken.items() if self.asks else ():
            size, limit = self.sizes[name], self.plan.config.max_epochs_of(name)
            if size.is_bounded and taken > limit * size.train + 1:
                fact = f"it has {size.shown} tokens, training takes {taken:,.0f}, "
                fact += f"and `max_epochs` is {limit:g}"
                # The rows that `continue_from` keeps may come from files that are gone.
                if taken > limit * size.most + 1 and not self.plan.continued:
                    certain.append(f"sources.{name} is too small: {fact}.")
                else:
                    likely.append(f"notice: {name} may fall short: {fact}")
        return certain, likely

    def _sources(self) -> str:
        rows: list[list[object]] = []
        for name, source in self.plan.sources.items():
            size, shards = self.sizes[name], [self.plan.shards[id] for id in source.shards]
            files = f"{source.files:,}"
            if source.files < source.files_available:
                files += f" of {source.files_available:,}"
            known = all(file.size is not None for shard in shards for file in shard.files)
            raw = format_bytes(sum(shard.size for shard in shards)) if known else "unknown"
            share, epochs = self.shares.get(name, 0), self.taken.get(name, 0) / size.train
            mix = f"{share:.1%}", f"~{epochs:.2f}"
            rows.append([name, files, raw, len(shards), size.shown, *mix])
        return table([["source", "files", "bytes", "shards", "tokens", "share", "epochs"], *rows])

    def _steps(self) -> str:
        kinds = (split_step(step)[0] for step in self.plan.steps)
        steps = Counter(kind.name for kind in kinds if kind.target or kind.disposable)
        steps = Counter(tokenize=len(self.plan.shards)) + steps
        return f"{steps.total():,}: " + ", ".join(f"{n:,} {kind}" for kind, n in steps.items())

    def _waits(self) -> str:
        plan, publish = self.plan, self.plan.config.publish
        graph = steps_left(self.survey, goals_of(plan, "prepare"))
        shared = only_shared(jobs_left(plan, self.survey)) if shares_jobs(plan) else {}
        shared |= {job: steps for job, (steps, _) in share_steps(plan, graph, Room()).items()}
        jobs, waits = count_waits(plan, graph, shared)
        more, waits = (", and one a node", waits + 1) if publish and publish.nodes else ("", waits)
        return f"jobs: {jobs:,}{more}; waits in a row in the queue: {waits}"

    def _bookkeeping(self, width: int) -> tuple[float, float]:
        """The bytes that describe documents and stay, and the most that scratch files take."""
        plan = self.plan
        documents = sum(size.tokens for size in self.sizes.values()) / TOKENS_PER_DOCUMENT
        lasting = SIDECAR_BYTES * documents
        scratch = [PAIR_BYTES * documents if plan.config.sample.dedup else 0]
        if plan.least_similarity:
            lasting += SIGNATURE_BYTES * documents
            scratch.append(NEAR_BYTES * documents)
        if plan.order:
            lasting += ORDER_BYTES * self.written / TOKENS_PER_DOCUMENT
            scratch.append(tokens_in(new_segments(plan)) * width)
        return lasting, max(scratch)

    def _on_node(self, sample: float, caches: float) -> str:
        publish = self.plan.config.publish
        if publish and publish.data == "shared":
            return f"~{format_bytes(caches)}"
        if publish and publish.max_size and publish.max_size < caches + sample:
            share = max(0, publish.max_size - caches) / sample
            return f"~{format_bytes(max(caches, publish.max_size))}, with {share:.0%} of the data"
        return f"~{format_bytes(caches + sample)}, or what fits; the rest is linked"

    def _totals(self) -> str:
        plan, config, sizes = self.plan, self.plan.config, self.sizes.values()
        train = config.tokenizer.train
        vocab_size = train.vocab_size if train else 0
        vocab_size = self.tokenizer.special.vocab_size if self.tokenizer else vocab_size
        remote = {f.path: f.size or 0 for s in plan.shards.values() for f in s.files if f.url}
        unsized = sum(not size for size in remote.values())
        raw, width = sum(remote.values()), 2 if vocab_size < 65500 else 4
        stored = self.written + sum(size.tokens - size.train for size in sizes)
        extra = [trainer.backend.extra_bytes(trainer, stored, width) for trainer in self.trainers]
        sample = stored * width * (1 + sum(EXPORTS[name].copies for name in config.exports))
        sample, caches = sample + sum(pair[0] for pair in extra), sum(pair[1] for pair in extra)
        own = {name.partition("/")[2]: shard.text_bytes for name, shard in plan.shards.items()}
        text = sum(own.values())
        unshared = text / max(1, sum(s.text_bytes for s in plan.shards.values()))
        shard_width = 4 if config.shards.dtype == "int32" else 8
        shards = unshared * sum(size.tokens for size in sizes) * shard_width
        lasting, scratch = self._bookkeeping(width)
        peak = raw + shards + sample + caches + lasting + scratch
        disk = map(format_bytes, (peak, shards, sample, scratch))
        fast = text / estimates.FAST_BYTES_PER_SECOND / 3600
        slow = text / estimates.SLOW_BYTES_PER_SECOND / 3600
        more = f", and {unsized:,} files of unknown size" if unsized else ""
        totals = [
            ["Done", f"{sum(size.done for size in sizes):,} of {len(plan.shards):,} shards"],
            ["Steps", self._steps()],
            ["On a cluster", self._waits()],
            ["Download", format_bytes(raw) + more],
            ["Peak disk", "~{} (shards ~{}, sample ~{}, scratch ~{})".format(*disk)],
            ["CPU hours", f"~{fast:,.2f} with a fast engine, ~{slow:,.2f} with a reference one"],
            ["Per node", self._on_node(sample, caches)],
        ]
        return table(totals, left=2)

    def text(self) -> str:
        parts, order = [self._sources()], self.plan.order
        if order:
            tokens = {name: size.train for name, size in self.sizes.items()}
            parts.append(timeline(self.plan, order, estimated_epochs(order, tokens)))
            parts += filter(None, [foreseen_groups(self.plan, self.survey)])
        described = (trainer.backend.describe(trainer, self.tokenizer) for trainer in self.trainers)
        notices = self.shortfalls()[1]
        if unfiltered := [name for name, size in self.sizes.items() if size.before_filters]:
            notices.append(
                f"notice: the epochs of {name_some(unfiltered)} count what `keep` and `filters` "
                "will drop. The real ones are known once the sample is selected"
            )
        ending = "\n".join([*notices, "~ marks an estimate."])
        return "\n\n".join([*parts, self._totals(), *filter(None, described), ending])
