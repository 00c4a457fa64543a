"""From the settings under `order` to phases and segments, counted in rows."""

import math
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from tokenmill.base.errors import UsageError, about, require
from tokenmill.base.files import find_record, read_record
from tokenmill.bundle.manifest import CONTENTS, Contents, read_manifest
from tokenmill.bundle.order import (
    NEAR_SETTING,
    Divergence,
    NearSetting,
    Order,
    Phase,
    Segment,
    require_order,
)
from tokenmill.config.curation import NearDuplicates
from tokenmill.config.groups import source_in
from tokenmill.config.model import Config
from tokenmill.config.order import ContinueFrom, OrderSettings
from tokenmill.plan.mix import trained_sources, weight_shares
from tokenmill.plan.model import Continued, last_plan
from tokenmill.plan.paths import Paths
from tokenmill.sources.estimates import BYTES_PER_TOKEN
from tokenmill.tokenizer.vocabulary import DataTokenizer

MOST_SEGMENTS = 2000
SEGMENT_OF_JOB = 0.8  # A segment's job reads and writes its tokens, so it takes on less.
Ranges = list[tuple[int, int]]


def _phases(config: Config, settings: OrderSettings) -> Iterator[Phase]:
    start, usual = 0, weight_shares(config) or dict.fromkeys(trained_sources(config), 1.0)
    for number, phase in enumerate(settings.phases, 1):
        length, weights = phase.length or settings.length or 0, phase.mix or usual
        stop, total = start + -(-phase.tokens // length), math.fsum(weights.values())
        patterns = {key: weight / total for key, weight in sorted(weights.items()) if weight}
        mix = dict.fromkeys(sorted(map(source_in, patterns)), 0.0)
        for pattern, share in patterns.items():
            mix[source_in(pattern)] += share
        name, packing = phase.name or f"phase-{number}", phase.packing or settings.packing
        stated = UNSET if patterns == mix else patterns
        yield Phase(name, start, stop, length, packing, mix, patterns=stated)
        start = stop


def _segments(
    phases: list[Phase], first_row: int, smallest: float, largest: float
) -> Iterator[Segment]:
    """Where a segment ends depends only on the tokens before it, so a longer run moves none.

    The Nth has about N times the first's tokens, up to `largest`.
    """
    tokens = 0
    for phase in phases:
        start = max(phase.start, min(first_row, phase.stop))
        tokens += (start - phase.start) * phase.length
        while start < phase.stop:
            size = min(math.sqrt(smallest * (smallest + 2 * tokens)), max(smallest, largest))
            stop = min(phase.stop, start + math.ceil(size / phase.length))
            yield Segment(f"train/{start:012d}", start, stop, phase.length, list(phase.mix))
            start, tokens = stop, tokens + (stop - start) * phase.length


def _joined(ranges: Ranges) -> Ranges:
    joined: Ranges = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined


def _dropped(settings: OrderSettings, rows: int) -> Ranges:
    ranges = [(entry.samples[0], entry.samples[1]) for entry in settings.drop]
    for start, stop in ranges:
        require(
            start < stop <= rows and stop - start < rows,
            f"order.drop: [{start}, {stop}] is not a part of the {rows:,} samples. Give the first "
            "sample, and one past the last.",
        )
    return ranges


def _refuse_moved_link(paths: Paths, settings: ContinueFrom) -> None:
    """The run's own link may lead to a new order by now, and not to the one that was trained on."""
    divergence = find_record(paths.divergence, Divergence)
    is_link = os.path.abspath(settings.bundle) == os.path.abspath(paths.bundle)
    if is_link and divergence and divergence.sample < settings.samples:
        raise UsageError(
            f"{paths.bundle} has changed from sample {divergence.sample:,} on. Name the bundle "
            f"that you trained on: {paths.bundles / divergence.before} from before that, or "
            f"{paths.bundles / paths.bundle.resolve().name} from now."
        )


def _require_same_lengths(old: list[Phase], new: list[Phase], rows: int) -> None:
    for before, phase in product(old, new):
        overlaps = max(before.start, phase.start) < min(before.stop, phase.stop, rows)
        require(
            not overlaps or before.length == phase.length,
            f"it keeps samples of length {before.length:,} where the phase {phase.name} has "
            f"{phase.length:,}. The phases describe the whole run, so list the earlier ones too.",
        )


def _least_similarity(bundle: Path, now: NearDuplicates | None) -> float | None:
    """A bundle that does not state its threshold is taken to have had the default."""
    stated = find_record(bundle / NEAR_SETTING, NearSetting)
    if now is None:
        return stated.similarity if stated else None
    return min(now.similarity, (stated or NearDuplicates()).similarity)


def _continue(order: Order, settings: ContinueFrom, near: NearDuplicates | None) -> Continued:
    """Put the first samples of an earlier bundle in the place of the order's own."""
    bundle = Path(os.path.expanduser(settings.bundle)).resolve()
    listed = {file.path: file for file in read_manifest(bundle).data}
    old = require_order(bundle / "data", "Only a run that had an order can be continued.")
    require(settings.samples <= old.samples, f"{settings.bundle} has only {old.samples:,} samples.")
    rows, planned = old.rows_for(settings.samples), order.phases[-1].stop
    require(
        rows <= planned,
        f"it keeps {rows:,} samples, but the phases have only {planned:,}. They describe the "
        "whole run, so list the earlier ones too.",
    )
    _require_same_lengths(old.phases, order.phases, rows)
    past = [(start, stop) for start, stop in old.drop if start < rows]
    order.drop = _joined(order.drop + past)
    require(
        order.sample_of(rows) == settings.samples,
        f"`drop` would change the {settings.samples:,} samples that stay. Keep fewer of them.",
    )
    kept = [
        p if p.stop <= rows else replace(p, stop=rows, epochs={}, groups=UNSET) for p in old.phases
    ]
    later = [replace(phase, start=max(phase.start, rows)) for phase in order.phases]
    order.phases = [phase for phase in (*kept, *later) if phase.start < phase.stop]
    order.segments = [replace(s, stop=min(s.stop, rows)) for s in old.segments if s.start < rows]
    order.tokenizer, order.bos, order.eos = old.tokenizer, old.bos, old.eos
    order.held_out, order.groups = old.held_out, old.groups
    splits = read_record(bundle / "data" / CONTENTS, Contents).splits
    del splits["train"]
    paths = [p.prefix + end for some in splits.values() for p in some for end in p.endings]
    paths += [segment.prefix + end for segment in order.segments for end in segment.endings]
    files = {path: listed[path] for path in paths}
    return Continued(str(bundle), rows, splits, files, _least_similarity(bundle, near))


def _refuse_drops_of_the_old_order(paths: Paths, drop: Ranges, continued: Continued) -> None:
    """Past the kept samples, a range counts in the new order. Nobody has seen that one yet."""
    later = [[start, stop] for start, stop in drop if start >= continued.rows]
    last = last_plan(paths) if later else None
    before = last.continued if last else None
    if later and not (before and (before.rows, before.files) == (continued.rows, continued.files)):
        raise UsageError(
            f"order.drop: {later[0]} is past the samples that are kept, where the new order has "
            "other data. To step over those of the old order, drop them without `continue_from`, "
            "and then continue from that bundle, at a sample after them. Otherwise remove the "
            "range until the new order has been built."
        )


def plan_order(config: Config) -> tuple[Order | None, Continued | None]:
    if (settings := config.order) is None:
        return None, None
    phases, continued = list(_phases(config, settings)), None
    order = Order(phases=phases, segments=[], drop=_joined(_dropped(settings, phases[-1].stop)))
    require(order.samples, "order.drop leaves no sample. Drop less.")
    if settings.continue_from:
        with about("order.continue_from"):
            _refuse_moved_link(Paths.of(config), settings.continue_from)
            continued = _continue(order, settings.continue_from, config.sample.near)
        _refuse_drops_of_the_old_order(Paths.of(config), order.drop, continued)
    smallest = config.sample.part_size / BYTES_PER_TOKEN
    largest = SEGMENT_OF_JOB * config.shards.job_size / BYTES_PER_TOKEN
    for segment in _segments(order.phases, continued.rows if continued else 0, smallest, largest):
        segment.has_mask = any(config.sources[name].has_mask for name in segment.sources) or UNSET
        order.segments.append(segment)
        if len(order.segments) > MOST_SEGMENTS:
            raise UsageError(
                f"the order would have over {MOST_SEGMENTS:,} segments, and Megatron keeps them "
                "all open. Raise `sample.part_size` or `shards.job_size`, or use fewer phases."
            )
    return order, continued


def require_same_tokenizer(order: Order, tokenizer: DataTokenizer) -> None:
    """A planned order names a tokenizer only if it continues from a bundle."""
    special = tokenizer.special
    require(
        not order.tokenizer
        or (order.tokenizer, order.bos, order.eos)
        == (tokenizer.vocabulary.digest, special.bos, special.eos),
        "order.continue_from: that bundle has another tokenizer, BOS or EOS. Use the same ones: "
        "its tokenizer is in its data/tokenizer.",
    )
