"""Put together what `tokenmill find` says of each document."""

import sys
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path

from tokenmill.base.errors import UsageError, notice, require, suggest
from tokenmill.corpus.rounds import selected_fates
from tokenmill.find.readings import Finder, Found
from tokenmill.find.search import Matches, Query
from tokenmill.formats.fate_names import fate_codes
from tokenmill.plan.blocking import columns_for
from tokenmill.report.trace import BundleTracer, Tracer
from tokenmill.report.training import follow_launches
from tokenmill.trainers.interface import backend_of
from tokenmill.trainers.megatron.command.launches import latest_progress, lineage_in

EVERY_SAMPLE = range(sys.maxsize)


def require_column(tracer: Tracer, field: str) -> None:
    stored = {name: set(shards[0].column_paths) for name, shards in tracer.corpus.sources.items()}
    lacking = [name for name, columns in stored.items() if columns.isdisjoint(columns_for(field))]
    remedy = suggest(field, set().union(*stored.values())) if any(stored.values()) else ""
    column = columns_for(field)[0]
    if len(lacking) == len(stored):
        raise UsageError(f"no source stores {column!r}. Add it to `fields`. {remedy}")
    if lacking:
        notice(f"these sources do not store {column!r}, and are not searched: {', '.join(lacking)}")


def _located(tracer: Tracer, query: Query, matches: Matches) -> Finder:
    finder, corpus, texts = Finder(tracer.corpus, query), tracer.corpus, dict[int, list[int]]()
    for place, text in matches.pairs:
        texts.setdefault(place, []).append(text + 1)
    with selected_fates(tracer.plan) as fates:
        for place in sorted(texts):
            document, code = corpus.locate(place), fates.read(place, 1)[0]
            codes = fate_codes(tracer.plan.config.sources[document.source].keep)
            fate = next(name for name, own in codes.items() if own == code)
            found = Found(document.source, document.file, document.unit, document.line, fate)
            found.texts = texts[place]
            text = int(next(corpus.columns_in(range(place, place + 1), "hash"))[1]["hash"][0])
            key = document.source, document.shard.checked.sidecar_checksum, document.number
            finder.by_text.setdefault(text, {})[key] = found
            finder.places[place] = text, found
    return finder


def _iteration_of(
    tracer: Tracer, checkpoint: Path | None, batch_size: int | None
) -> Callable[[int], int] | None:
    if checkpoint:
        lineage = lineage_in(checkpoint)

        def by_launches(sample: int) -> int:
            launch = [each for each in lineage if each.samples <= sample][-1]
            later = range(launch.iteration, launch.iteration + sample - launch.samples + 2)
            return launch.iteration + bisect_right(later, sample, key=launch.consumed_at)

        return by_launches
    if batch_size:
        return lambda sample: sample // batch_size + 1
    if not any(each.caches for each in tracer.manifest.trainers.values()):
        return None
    if not (flags := tracer.prepared.trainer).reads_in_order:
        return None
    return lambda sample: backend_of(flags.kind).iterations_in(flags, range(sample, sample + 1))[0]


def answer(
    tracer: Tracer, query: Query, matches: Matches, checkpoint: Path | None, batch_size: int | None
) -> list[Found]:
    finder = _located(tracer, query, matches)
    progress = latest_progress(checkpoint) if checkpoint else None
    stretches: list[tuple[BundleTracer, range]] = [(tracer, EVERY_SAMPLE)]
    if checkpoint:
        stretches = follow_launches(checkpoint, None, EVERY_SAMPLE, "train")
        require(progress, f"{checkpoint} has no checkpoint yet. Leave out --checkpoint.")
    for each, samples in stretches:
        if each.rows and (query.texts or query.field):
            finder.add_gone(each, samples)
    for each, samples in stretches:
        if each.rows:
            finder.read_in_order(each, samples)
        elif not isinstance(each, Tracer):
            raise UsageError(
                f"{each.bundle} has no order, and is not its run's latest. Use `trace`."
            )
        elif checkpoint or any(trainer.caches for trainer in each.manifest.trainers.values()):
            finder.read_by_megatron(each, samples)
        else:
            notice("the run has no order and no Megatron trainer, so it has no samples")
    iteration_of = _iteration_of(tracer, checkpoint, batch_size)
    documents = [found for own in finder.by_text.values() for found in own.values()]
    for found in documents:
        found.samples = sorted(set(found.samples))
        found.samples_of_copies = sorted(set(found.samples_of_copies))
        found.texts = found.texts if query.texts else []
        if iteration_of:
            found.iterations = sorted(set(map(iteration_of, found.samples)))
        if progress:
            read = found.samples + found.samples_of_copies
            found.seen = any(sample < progress[1] for sample in read)
    return sorted(documents, key=lambda found: (found.source, found.file, found.line))
