"""Build the run's TrainingSet from its records. Only this knows which steps wrote which files.

A part is one export job's run of a source's documents. It has a prefix in each split.
"""

from collections import Counter
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from tokenmill.base.files import Stored
from tokenmill.base.process import allow_open_files
from tokenmill.bundle.manifest import SPLITS, Part, Prepared
from tokenmill.bundle.order import ORDER, ROWS, Order
from tokenmill.bundle.training_set import MixedSet
from tokenmill.formats.fate_names import SPLIT_FATES
from tokenmill.plan.mix import weight_shares
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Cleared, Converted, Exported, Ordered, Selection
from tokenmill.trainers.interface import Configured


def fresh_parts(plan: Plan) -> dict[str, list[Part]]:
    """What the export jobs wrote."""
    selection = plan.read("select", Selection)
    exports = list(plan.read_all("export", Exported))
    splits = {}
    for split in SPLIT_FATES:
        present = [export for export in exports if split in export.prefixes]
        total_share = sum(selection.sources[name].share for name in {e.source: 0 for e in present})
        parts = []
        for export in present:
            source, tally = selection.sources[export.source], export.tallies[split]
            weight = source.share / total_share * tally.tokens / source.fates[split].tokens
            rounded = float(f"{weight:.9g}")
            part = Part(
                export.source, export.prefixes[split], tally.documents, tally.tokens, rounded
            )
            parts.append(replace(part, has_mask=plan.config.sources[part.source].has_mask or UNSET))
        if parts:
            splits[split] = parts
    return splits


def written_order(plan: Plan) -> Order | None:
    if plan.order is None:
        return None
    allow_open_files(plan.order.open_files)
    return plan.read("order", Ordered).order


def kept_path(path: str) -> str:
    """Where a file of the bundle that is continued goes, so that no export replaces it."""
    return path if path.startswith(("train/", "kept/")) else f"kept/{path}"


def kept_splits(plan: Plan) -> dict[str, list[Part]]:
    """The holdouts of the bundle that is continued, without any blocked documents."""
    for record in plan.read_all("cleared", Cleared):
        return record.splits
    return plan.continued.splits if plan.continued else {}


def _with_kept(fresh: list[Part], old: list[Part]) -> list[Part]:
    """The sets that are kept, then those of new sources. All sources weigh the same."""
    parts = [replace(part, prefix=kept_path(part.prefix)) for part in old] + fresh
    tokens = Counter[str]()
    for part in parts:
        tokens[part.source] += part.tokens
    weights = (part.tokens / tokens[part.source] / len(tokens) for part in parts)
    return [replace(p, weight=float(f"{w:.9g}")) for p, w in zip(parts, weights, strict=True)]


def exported_parts(plan: Plan) -> dict[str, list[Part]]:
    """Prefixes are relative to the run's sample folder, and so to a bundle's data folder."""
    splits = fresh_parts(plan)
    if plan.order is None:
        return splits
    train = [
        Part("", s.prefix, rows, rows * (s.length + 1), float(rows), has_mask=s.has_mask)
        for s in plan.order.segments
        for rows in [s.stop - s.start]
    ]
    old = kept_splits(plan)
    held = {split: _with_kept(splits.get(split, []), old.get(split, [])) for split in SPLITS[1:]}
    return {"train": train} | {split: parts for split, parts in held.items() if parts}


def training_files(plan: Plan) -> dict[str, Stored]:
    """The files of the exported parts, and of any order, by their relative paths."""
    steps = (
        step
        for kind in ("export", "kept", "cleared", "segment")
        for step in plan.read_all(kind, Step)
    )
    files = [file for step in steps for file in step.files]
    files += [record.file(ORDER) for record in plan.read_all("order", Step)]
    used = (part for parts in exported_parts(plan).values() for part in parts)
    wanted = {part.prefix + end for part in used for end in (*part.endings, ROWS)} | {ORDER}
    found = {str(Path(file.path).relative_to(plan.paths.sample)): file for file in files}
    return {path: file for path, file in found.items() if path in wanted}


def training_set(plan: Plan) -> MixedSet:
    selection = plan.read("select", Selection)
    return MixedSet(
        plan.paths.sample,
        exported_parts(plan),
        written_order(plan),
        {name: source.share for name, source in selection.sources.items()},
        weight_shares(plan.config) is not None,
        plan.config.sample.seed,
        selection.vocab_size,
        frozen_tokenizer(plan),
    )


def exported_content(plan: Plan) -> list[tuple[str, str]]:
    """The name and checksum of every exported file."""
    return [(path, file.checksum) for path, file in training_files(plan).items()]


def prepare_trainer(plan: Plan, trainer: Configured) -> Prepared:
    """The trainer's flags for the training set, before any cache is built."""
    folder = trainer.demand.conversion
    conversion = plan.read(f"convert/{folder}", Converted).conversion if folder else None
    return trainer.backend.prepare(trainer, training_set(plan), conversion)
