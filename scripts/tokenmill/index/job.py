"""Caches for a bundle: arrays built once, and descriptions with stand-ins for a node's paths."""

from pathlib import Path

import msgspec

from tokenmill.bundle.manifest import CACHE, Training, per_split_flags
from tokenmill.files import digest, remove
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import exported_content, exported_parts
from tokenmill.plan.records import Converted, Indexes, run_step
from tokenmill.plan.tokenizer import compare_tokenizers, supplied_tokenizer
from tokenmill.tokenizer.vocabulary import load_vocabulary
from tokenmill.trainers.megatron.build import write_portable
from tokenmill.trainers.megatron.caches import Cache
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.data_paths import parse_data_paths
from tokenmill.trainers.megatron.flags import CORE, OLD_BERT, SPLITS
from tokenmill.trainers.megatron.layout import lay_out


def caches_of(training: Training, data: Path) -> list[Cache]:
    """The caches that `training` needs, for data that is now in the folder `data`."""
    trainer = training.trainer.with_flags(training.tokenizer_flags)
    paths = parse_data_paths(trainer, training.data_flags)
    return lay_out(trainer, paths, lambda prefix: str(data / training.data_prefix(prefix)))


def build_indexes(training: Training, data: Path, folder: Path) -> Indexes:
    """The arrays go into `folder`/caches."""
    caches = caches_of(training, data)
    remove(folder / "caches")
    entries, files = write_portable(caches, folder / "caches")
    return Indexes(training=msgspec.structs.replace(training, caches=entries), files=files)


def _training(plan: Plan, name: str) -> Training:
    trainer = plan.trainers[name]
    if trainer.kind in OLD_BERT:
        parts = plan.read("convert/joined", Converted).parts
        # Shares that are the document counts themselves fall exactly on the holdout's boundaries.
        split = ",".join(str(parts[s].documents if s in parts else 0) for s in SPLITS)
        flags = {"--data-path": [f"{CACHE}/all"], "--split": [split]}
        return Training(trainer, flags, beside={"all": parts["train"].prefix})
    splits, counts = exported_parts(plan), count_samples(trainer)
    if trainer.kind not in CORE and not counts.test:  # DeepSpeed cannot make an empty blend
        splits = {"train": splits["train"]}
    flags = per_split_flags(splits, unweighted="valid" if counts.valid is None else "")
    return Training(
        trainer, flags | {"--data-cache-path": [CACHE]}, supplied_tokenizer(trainer, plan.tokenizer)
    )


def index(plan: Plan, name: str) -> None:
    """The job behind the rule build_index."""
    if plan.tokenizer.digest is None:  # it was not trained yet when the head compared
        compare_tokenizers(plan.trainers[name], load_vocabulary(plan.tokenizer.path))
    step, training = f"index/{name}", _training(plan, name)
    run_step(
        plan.paths.marker(step),
        plan.steps[step],
        digest(training, exported_content(plan)),
        Indexes,
        lambda: build_indexes(training, plan.paths.sample, plan.paths.run / "index" / name),
    )
