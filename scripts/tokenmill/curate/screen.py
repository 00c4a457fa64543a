"""The job behind the rule screen_documents: apply `filters` and `keep` to stored attributes."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError, printable
from tokenmill.config.model import Sample
from tokenmill.corpus.documents import Corpus
from tokenmill.curate.conditions import Threshold, Verdicts, is_among, only_excludes, thresholds_of
from tokenmill.formats.attributes import Values, read_values
from tokenmill.formats.fate_names import CODE, fate_codes
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import read_column
from tokenmill.formats.tables import save_array
from tokenmill.plan.model import Plan
from tokenmill.readers.where import as_text
from tokenmill.steps.attributes import ShardColumns, attributes_of
from tokenmill.steps.effects import MOST_FILES, MOST_VALUES, add_effect
from tokenmill.steps.records import Effect, Scan, Screened, Witness
from tokenmill.steps.reuse import reuse_or_build

LONGEST_LABEL = 60


def fates_by_length(tokens: Array, settings: Sample) -> Array:
    """Zero for a document whose length is allowed."""
    fates = np.zeros(len(tokens), np.uint8)
    fates[tokens < min(settings.min_tokens, 2**31 - 1)] = CODE["too_short"]
    if settings.max_tokens:
        fates[tokens > min(settings.max_tokens, 2**31 - 1)] = CODE["too_long"]
    return fates


def first_drops(corpus: Corpus, first: int, tokens: Array) -> Array:
    """For some documents of one shard, zero if their lengths and the thresholds let them stay."""
    screened = corpus.screened(first, len(tokens))
    return fates_by_length(tokens, corpus.plan.config.sample) if screened is None else screened


def _rounded(numbers: Array) -> Array:
    """To two digits, or to whole numbers if those are finer, as they are for years."""
    sizes = np.abs(numbers).clip(1e-4, 1e30)
    steps = 10.0 ** (np.floor(np.log10(sizes)) - 1)
    steps[(sizes >= 1900) & (sizes < 2100)] = 1
    rounded: Array = np.floor(numbers.clip(-1e30, 1e30) / steps + 1e-9) * steps
    return rounded


def _labelled(values: Values, verdicts: Verdicts, numeric: bool) -> tuple[list[object], Array]:
    """The values as a chart shows them, and each document's place among those, or -1."""
    stored, places = ([None], np.zeros(len(values.numbers), int)) if numeric else values.distinct
    is_number = np.array([value is None for value in stored])[places] & ~verdicts.lacking
    is_number &= ~np.isnan(values.numbers)
    numbers = values.numbers[is_number]
    distinct, among = np.unique(_rounded(numbers) if numeric else numbers, return_inverse=True)
    places = places.copy()
    places[is_number] = len(stored) + among
    places[verdicts.lacking] = -1
    return [*stored, *(f"{n:.15g}" for n in distinct.round(9))], places.astype(np.int32)


def _distribution(
    labels: list[object], places: Array, outcomes: Array, tokens: Array
) -> dict[str, list[int]]:
    shown = places >= 0
    sums = np.bincount(3 * places[shown] + outcomes[shown], tokens[shown], 3 * len(labels))
    sums = sums.astype(np.int64).reshape(-1, 3)
    return {
        printable(as_text(labels[n]))[:LONGEST_LABEL]: sums[n].tolist()
        for n in np.argsort(-sums.sum(1), kind="stable")[:MOST_VALUES]
        if sums[n].any()
    }


def _witnesses(
    threshold: Threshold, values: Values, sides: dict[str, Array], shard: str, first: int
) -> Iterator[tuple[str, Witness]]:
    gaps = [np.abs(values.numbers - limit) for limit in threshold.limits]
    distances = np.nan_to_num(np.min(gaps or [np.zeros(len(values.numbers))], 0), nan=1e300)
    for side, is_on_it in sides.items():
        if len(rows := np.flatnonzero(is_on_it)):
            row = int(rows[distances[rows].argmin()])
            found = values[row]
            value = f"{found:.6g}" if isinstance(found, float) else printable(as_text(found))
            yield side, Witness(shard, first + row, value[:LONGEST_LABEL], float(distances[row]))


def _screen_shard(plan: Plan, name: str, columns: ShardColumns, effects: list[Effect]) -> Array:
    source = plan.config.sources[plan.shards[name].source]
    tokens, codes = read_column(sidecar_path(columns.path), "tokens"), fate_codes(source.keep)
    fates, judged = fates_by_length(tokens, plan.config.sample), []
    for threshold, total in zip(thresholds_of(source), effects, strict=True):
        first = 0
        for values in threshold.read(columns) if len(fates) else ():
            verdicts, some = threshold.judge(values), fates[first : first + len(values.numbers)]
            removed = ~verdicts.passed & (some == 0)
            some[removed] = codes[threshold.fate]
            part = Effect(total.fate, total.setting, total.limits, removed=int(removed.sum()))
            part.failed, part.lacking = int((~verdicts.passed).sum()), int(verdicts.lacking.sum())
            sides = {"passed": verdicts.passed, "failed": ~verdicts.passed & ~verdicts.lacking}
            sides["not comparable"] = verdicts.odd
            part.unmatched = [one for one in total.unmatched if not is_among(values, one).any()]
            part.witnesses = dict(_witnesses(threshold, values, sides, name, first))
            labels, places = _labelled(values, verdicts, bool(threshold.limits))
            block = slice(first, first + len(some))
            judged.append((total, part, block, labels, places, verdicts.passed))
            first += len(some)
        if first != len(fates):
            raise TokenmillError(
                f"{columns.path} has {len(fates):,} documents, but {first:,} have attributes. "
                "Run again with `--forcerun annotate_shards`."
            )
    # Only now is it known which of the documents that a threshold has passed are left.
    for total, part, block, labels, places, passed in judged:
        outcomes = np.where(passed, fates[block].clip(max=1), 2)
        part.values = _distribution(labels, places, outcomes, tokens[block])
        add_effect(total, part)
    return fates


def _files_without(plan: Plan, name: str, columns: ShardColumns) -> Iterator[tuple[str, str]]:
    """Each field of `keep`, with each file of several documents that has no value for it."""
    keep, shard = plan.config.sources[plan.shards[name].source].keep, plan.shards[name]
    if not keep or not len(files := read_column(sidecar_path(columns.path), "file")):
        return
    for attribute, stored in attributes_of(plan, name).items():
        field = attribute.name
        if attribute.kind != "field" or not stored or field not in keep:
            continue
        # A list of flags is null for most documents, and perhaps for all of a file.
        if only_excludes(keep[field]) and field in stored.keys_seen:
            continue
        present = np.concatenate([v.present() for v in read_values(Path(stored.file.path), field)])
        is_without = (np.bincount(files, present) == 0) & (np.bincount(files) > 1)
        yield from ((field, shard.files[number].path) for number in np.flatnonzero(is_without))


def screen(plan: Plan, batch: str) -> Screened:
    step, shards = f"screen/{batch}", {s: ShardColumns(plan, s) for s in plan.batches[batch]}

    def build() -> Screened:
        sources: dict[str, list[Effect]] = {}
        fates = []
        for name, columns in shards.items():
            if (source := plan.shards[name].source) not in sources:
                thresholds = thresholds_of(plan.config.sources[source])
                sources[source] = [
                    Effect(t.fate, t.setting, t.limits, unmatched=t.choices) for t in thresholds
                ]
            fates.append(_screen_shard(plan, name, columns, sources[source]))
            for field, path in _files_without(plan, name, columns):
                effect = next(each for each in sources[source] if each.fate == f"keep:{field}")
                effect.files_without = [*effect.files_without, path][:MOST_FILES]
        stored = save_array(plan.paths.sample / "screen" / f"{batch}.npy", np.concatenate(fates))
        return Screened(files=[stored], sources=sources)

    sidecars = [shard.sidecar_checksum for shard in plan.read(f"scan/{batch}", Scan).shards]
    attributes = [file.checksum for each in shards.values() for file in each.files.values()]
    return reuse_or_build(plan, step, Screened, (plan.steps[step], sidecars, attributes), build)
