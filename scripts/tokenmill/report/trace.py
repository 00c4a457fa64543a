"""From a training iteration or sample to its documents, read through the bundle's own caches."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import CacheFiles, read_manifest
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.formats.fates import open_fates
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import sampled_content
from tokenmill.plan.records import Bundled, Checked, Converted, Exported, Step
from tokenmill.report.origins import Origin, find_origin
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import load_vocabulary
from tokenmill.trainers.megatron.counts import count_samples, samples_of_iteration
from tokenmill.trainers.megatron.flags import MASKED


@dataclass(frozen=True)
class Excerpt:
    """The part of one document that a sample holds."""

    source: str
    file: str
    unit: str
    line: int
    start: int  # in tokens, within the document
    stop: int
    length: int
    text: str
    tokens: list[int]


class Tracer:
    def __init__(self, plan: Plan, trainer: str | None) -> None:
        bundled = plan.find("bundle", Bundled)
        sampled = all(plan.find(step, Step) for step in ("check", "select", *plan.named("export")))
        if bundled is None or not sampled or bundled.content != sampled_content(plan):
            raise TokenmillError(f"{plan.paths.run} has no current bundle. Run `prepare` first.")
        self.plan, self.bundle = plan, Path(bundled.folder)
        training = read_manifest(self.bundle).pick(trainer)
        if training is None or not training.caches:
            raise UsageError("trace follows a Megatron trainer's caches, and there is none here.")
        self.training = training
        self.checked = plan.read("check", Checked)
        self.exports = list(plan.read_all("export", Exported))
        self.tokenizer = load_reference(load_vocabulary(self.bundle / "data/tokenizer"))

    def samples_of(self, iteration: int) -> range:
        if self.training.trainer.text("--dataloader-type") not in (None, "single"):
            raise UsageError("this --dataloader-type reorders samples on each rank. Use --sample.")
        return samples_of_iteration(self.training.trainer, iteration)

    def _arrays(self, cache: CacheFiles) -> list[Array]:
        paths = [self.bundle / file.path for file in cache.arrays.values()]
        return [np.load(path, mmap_mode="r", allow_pickle=False) for path in paths]

    def excerpts(self, split: str, sample: int) -> list[Excerpt]:
        wanted, phase = sample, 0
        for size in count_samples(self.training.trainer).phases[:-1] if split == "train" else []:
            if sample < size:
                break
            sample, phase = sample - size, phase + 1
        caches = [c for c in self.training.caches if (c.split, c.phase) == (split, phase)]
        if not caches:
            raise UsageError(f"this trainer has no {split} split. Pick another with --split.")
        cache = caches[0] if caches[-1].prefix else caches[-1]
        if not 0 <= sample < (count := len(self._arrays(cache)[-1])):
            raise UsageError(f"there is no {split} sample {wanted}: the index holds {count:,}.")
        if not cache.prefix:
            part, sample = (int(array[sample]) for array in self._arrays(cache))
            cache = caches[part]
        prefix = self.training.data_prefix(cache.prefix)
        data = Indexed(self.bundle / "data" / prefix)
        excerpts = []
        for document, start, stop in self._spans(cache, data, sample):
            whole, found = data.document(document), self._origin(split, prefix, document)
            tokens = whole[start:stop]
            place = found.source, found.file, found.unit, found.line
            text = self.tokenizer.decode(tokens)
            excerpts.append(
                Excerpt(*place, start, start + len(tokens), len(whole), text, tokens.tolist())
            )
        return excerpts

    def _spans(
        self, cache: CacheFiles, data: Indexed, sample: int
    ) -> Iterator[tuple[int, int, int | None]]:
        if self.training.trainer.kind in MASKED:
            first, end = map(int, self._arrays(cache)[0][sample][:2])
            document = bisect_right(data.first_sequences, first) - 1
            base = data.token_start(int(data.first_sequences[document]))
            yield document, data.token_start(first) - base, data.token_start(end) - base
            return
        documents, rows, order = self._arrays(cache)
        (first, start), (last, stop) = rows[int(order[sample]) :][:2].tolist()
        for at in range(first, last + 1):
            yield int(documents[at]), start if at == first else 0, stop + 1 if at == last else None

    def _origin(self, split: str, prefix: str, document: int) -> Origin:
        exports = [export for export in self.exports if export.prefixes.get(split) == prefix]
        if not exports:  # the joined prefix: this split's exports in a row
            document -= self.plan.read("convert/joined", Converted).parts[split].start
            exports = [export for export in self.exports if split in export.prefixes]
        for export in exports:
            if document < export.tallies[split].documents:
                break
            document -= export.tallies[split].documents
        with open_fates(self.plan.paths.fates) as fates:
            return find_origin(self.checked, fates.find(split, document, export.start, export.stop))
