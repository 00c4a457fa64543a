"""The Megatron family as a trainer backend: megatron-core, Megatron-DeepSpeed and the 2021 BERT."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.base.errors import UsageError, notice, require
from tokenmill.base.table import table
from tokenmill.bundle.manifest import CACHE, DATA, SPLITS, File, Prepared, TrainerFlags, fill
from tokenmill.bundle.order import Order
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.trainers.interface import (
    Admission,
    Built,
    Configured,
    DataSettings,
    Demand,
    Request,
    Span,
    TrainerBackend,
)
from tokenmill.trainers.megatron.caches.model import fill_name
from tokenmill.trainers.megatron.command import following, mixes
from tokenmill.trainers.megatron.command.checkpoints import checkpoint_options, number_in
from tokenmill.trainers.megatron.command.counts import (
    count_samples,
    iteration_of,
    part_targets,
    samples_of_iteration,
    samples_read,
)
from tokenmill.trainers.megatron.command.data_paths import per_split_flags
from tokenmill.trainers.megatron.command.ending import Course, check_end
from tokenmill.trainers.megatron.command.flags import (
    CORE,
    MASKED,
    OLD_BERT,
    Trainer,
    parse_trainer,
    pick_flags,
    replace_data_flags,
)
from tokenmill.trainers.megatron.command.installed import UNSET
from tokenmill.trainers.megatron.command.recognition import missing_interval
from tokenmill.trainers.megatron.command.tokenizer_object import read_pasted, tokenizer_object
from tokenmill.trainers.megatron.command.tokenizers import compare_tokenizers, supplied_tokenizer
from tokenmill.trainers.megatron.command.validation import check_validation, refuses_valid_weights
from tokenmill.trainers.settings import TrainerSettings, WindowCounts

DEFAULTS = {"--seed": "1234", "--eval-iters": "100", "--eval-interval": "1000"}
CACHE_BYTES_PER_SAMPLE = 20
CACHE_BYTES_PER_TOKEN = 4 / 500  # Four bytes for each document, at about 500 tokens each.


def _split(args: str) -> list[str]:
    try:
        words = shlex.split(args.replace("\\\n", " ").replace("\xa0", " "))
    except ValueError as error:
        raise UsageError(f"args cannot be split into words ({error}). Close the quote.") from None
    if any(word.strip() == "#" or word.strip().startswith("#-") for word in words):
        raise UsageError("args holds a # comment, but YAML keeps those as text here. Remove it.")
    # Folded YAML turns a launch script's line continuations into escaped spaces.
    return [word.lstrip(" ") for word in words if word.strip(" ")]


def _parse(settings: TrainerSettings, words: list[str]) -> Trainer:
    for name, values in pick_flags(words, "count", "tokenizer").items():
        if any("$" in value for value in values):
            raise UsageError(f"{name} {' '.join(values)} holds an unexpanded $. Write its value.")
    pasted = read_pasted(settings.description, settings.tokenizer_object)
    return parse_trainer(settings.kind, settings.version, words, pasted)


class Megatron(TrainerBackend):
    def args(self, settings: TrainerSettings) -> list[str]:
        """The configured `args`, as words of Megatron-LM's command line."""
        args = settings.args
        return _split(args) if isinstance(args, str) else [str(word) for word in args]

    def validate(self, settings: TrainerSettings, data: DataSettings) -> TrainerFlags:
        data.require_unit(settings.kind, "sentence" if settings.kind in MASKED else "document")
        require(settings.counts == WindowCounts(), "`counts` belongs to `kind: cepe`. Remove it.")
        words = self.args(settings)
        counts = count_samples(trainer := _parse(settings, words))
        if not data.has_order:
            mixes.refuse_phases(trainer)
            if not data.has_weights and (typed := mixes.typed_weights(words)):
                raise mixes.unreplaced_weights(typed[0])
        unread = {split for split in ("valid", "test") if not getattr(counts, split)}
        require(
            settings.kind not in MASKED or not unread & data.holdouts,
            f"{settings.kind} cannot index a holdout with no samples. Set --eval-iters above 0.",
        )
        return trainer

    def demand(self, trainer: Configured) -> Demand:
        flags = Trainer.of(trainer.flags)
        samples, length = samples_read(flags), flags.sequence_length

        def tokens_for(shares: dict[str, float]) -> list[int]:
            targets = part_targets(flags, samples, list(shares.values()))[0]
            # The last sample also reads the token after it, as its last label.
            return [target * length + 1 for target in targets]

        def index_bytes(sequences: float, tokens: float) -> float:
            """A blend takes 10 bytes a sample. A part's own arrays take 16, or BERT's map 24."""
            per_sample = 64 if flags.kind in MASKED else 20  # BERT's samples are often short.
            return 12 * samples + per_sample * tokens / length + 10 * sequences

        joined = flags.needs_one_path  # It reads one prefix that holds every split.
        by_source = flags.has("--multiple-validation-sets") and "valid" in trainer.holdouts
        return Demand(
            tokens_for,
            samples * length,
            length,
            reads_weights=not joined,
            conversion="joined" if joined else "valid-sets" if by_source else None,
            builds_index=True,
            index_bytes=index_bytes,
        )

    def review(self, trainer: Configured, tokenizer: DataTokenizer | None) -> list[str]:
        flags, words, notices = Trainer.of(trainer.flags), self.args(trainer.settings), []
        if replaced := pick_flags(words, "data"):
            names = ", ".join(replaced)
            notices.append(f"{names} will be replaced: `sample` owns splits and weights")
        notices += check_validation(flags, words, trainer.holdouts)
        if flags.kind in CORE and not flags.version and not flags.pasted:
            notices.append(UNSET)
        elif problem := missing_interval(flags):
            notices.append(problem)
        if flags.kind in CORE:
            tokenizer_object(flags.with_flags(supplied_tokenizer(flags, tokenizer)))
        return notices + (compare_tokenizers(flags, tokenizer, words) if tokenizer else [])

    def follow(self, trainer: Configured, order: Order) -> list[str]:
        flags, words = Trainer.of(trainer.flags), self.args(trainer.settings)
        following.check_flags(flags, order)
        following.check_words(flags, order, words)
        interval = number_in(checkpoint_options(words), "--exit-interval")
        return check_end(Course(flags, words, exit_interval=interval), order)[1]

    def iterations_in(self, flags: TrainerFlags, samples: range) -> range:
        before = iteration_of(Trainer.of(flags), samples.start)[0]
        last = iteration_of(Trainer.of(flags), samples.stop - 1)[0]
        return range(before + 1, last + 2)

    def describe(self, trainer: Configured, tokenizer: DataTokenizer | None) -> str:
        flags = Trainer.of(trainer.flags)
        counts = count_samples(flags)
        rows = [[flag, " ".join(values) or "on"] for flag, values in flags.flags.items()]
        rows += [
            [flag, f"{text} (default)"] for flag, text in DEFAULTS.items() if not flags.has(flag)
        ]
        supplied = supplied_tokenizer(flags, tokenizer)
        rows += [[flag, f"{words[0]} (supplied by tokenmill)"] for flag, words in supplied.items()]
        samples = [f"{counts.train:,} train"]
        for split, count in ("valid", counts.valid), ("test", counts.test):
            if split not in trainer.holdouts:
                samples.append(f"no {split} (no holdout)")
            else:
                samples.append(f"{'one epoch' if count is None else f'{count:,}'} {split}")
        rows.append(["samples", ", ".join(samples)])
        version = f" 0.{flags.minor}" if flags.kind in CORE else ""
        heading = f"Trainer {trainer.name} ({trainer.flags.kind}{version})"
        return f"{heading}\n" + table([["", *row] for row in rows], left=3)

    def extra_bytes(self, trainer: Configured, tokens: float, width: int) -> tuple[float, float]:
        samples = count_samples(Trainer.of(trainer.flags)).train
        caches = CACHE_BYTES_PER_SAMPLE * samples + CACHE_BYTES_PER_TOKEN * tokens
        return tokens * width if Trainer.of(trainer.flags).needs_one_path else 0, caches

    def convert(self, trainer: Configured, data: MixedSet, folder: Path) -> Conversion:
        from tokenmill.trainers.megatron.caches import joined

        if Trainer.of(trainer.flags).needs_one_path:
            return joined.write_all_splits(data, folder)
        return joined.write_valid_sets(data, folder)

    def prepare(
        self, trainer: Configured, data: MixedSet, conversion: Conversion | None
    ) -> Prepared:
        flags = Trainer.of(trainer.flags)
        supplied = supplied_tokenizer(flags, data.tokenizer)
        if conversion and flags.needs_one_path:
            # Shares that are the document counts fall exactly on the boundaries of the splits.
            parts = conversion.parts
            split = ",".join(str(parts[s].documents if s in parts else 0) for s in SPLITS)
            if flags.kind in OLD_BERT:
                paths = {"--data-path": [f"{CACHE}/all"], "--split": [split]}
                return Prepared(flags, paths, beside={"all": parts["train"].prefix})
            paths = {"--data-path": [f"{DATA}/{parts['train'].prefix}"], "--split": [split]}
            return Prepared(flags, paths | {"--data-cache-path": [CACHE]}, supplied)
        splits, counts = data.splits, count_samples(flags)
        if flags.kind not in CORE and not counts.test:  # DeepSpeed cannot make an empty blend.
            splits = {"train": splits["train"]}
        if conversion:
            splits = splits | {"valid": list(conversion.parts.values())}
        paths = per_split_flags(splits, unweighted="valid" if refuses_valid_weights(flags) else "")
        if data.order and flags.release.unweighted_blends:
            # Without weights, the segments' caches do not depend on the length of the run.
            paths |= per_split_flags({"train": splits["train"]}, unweighted="train")
        return Prepared(flags, paths | {"--data-cache-path": [CACHE]}, supplied)

    def build(self, prepared: Prepared, data: Path, folder: Path) -> Built:
        from tokenmill.trainers.megatron.caches.portable import build_caches

        return build_caches(prepared, data, folder)

    def cache_files(
        self, prepared: Prepared, data: str, cache: str
    ) -> Iterator[tuple[str, File | bytes]]:
        is_json = Trainer.of(prepared.trainer).kind in CORE
        for entry in prepared.caches:
            text = entry.description and fill(entry.description, data, cache, is_json)
            yield from ((fill_name(name, text), file) for name, file in entry.arrays.items())
            if text and entry.description_name:
                yield fill_name(entry.description_name, text), text.encode(errors="surrogateescape")

    def admit(self, prepared: Prepared | None, request: Request) -> Admission:
        from tokenmill.trainers.megatron.launch.admission import admit

        admission, notices = admit(prepared, request, request.argv)
        for text in notices:
            notice(text)
        return admission

    def adapt(self, prepared: Prepared, commanded: Prepared, data: Path) -> Prepared | None:
        from tokenmill.trainers.megatron.launch.commanded import caches_needed_by

        return caches_needed_by(commanded, prepared, data)

    def command(self, argv: list[str], flags: list[str]) -> list[str]:
        return replace_data_flags(argv, flags)

    def samples_of(self, prepared: Prepared, iteration: int) -> range:
        if not prepared.trainer.reads_in_order:
            raise UsageError("this --dataloader-type reorders samples on each rank. Use --sample.")
        return samples_of_iteration(Trainer.of(prepared.trainer), iteration)

    def spans(self, prepared: Prepared, bundle: Path, split: str, sample: int) -> list[Span]:
        from tokenmill.trainers.megatron.caches.samples import spans_of

        return spans_of(prepared, bundle, split, sample)

    def readers(
        self, prepared: Prepared, bundle: Path, prefix: str, documents: Any
    ) -> list[list[int]]:
        from tokenmill.trainers.megatron.caches.samples import readers_of

        return readers_of(prepared, bundle, prefix, documents)


BACKEND = Megatron()
