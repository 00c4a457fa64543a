"""Read the exported sample from its records, for the steps that come after the export.

A part is one export job's run of a source's documents. It has a prefix in each split.
"""

from tokenmill.bundle.manifest import Part, Prepared
from tokenmill.bundle.sample import ExportedSample
from tokenmill.formats.fate_names import SPLIT_FATES
from tokenmill.plan.mix import weight_shares
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Converted, Exported, Selection
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.trainers.interface import Configured


def exported_parts(plan: Plan) -> dict[str, list[Part]]:
    """Prefixes are relative to the run's sample folder, and so to a bundle's data folder."""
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
            parts.append(
                Part(export.source, export.prefixes[split], tally.documents, tally.tokens, rounded)
            )
        if parts:
            splits[split] = parts
    return splits


def exported_sample(plan: Plan) -> ExportedSample:
    selection = plan.read("select", Selection)
    return ExportedSample(
        plan.paths.sample,
        exported_parts(plan),
        {name: source.share for name, source in selection.sources.items()},
        weight_shares(plan.config) is not None,
        plan.config.sample.seed,
        selection.vocab_size,
        frozen_tokenizer(plan),
    )


def exported_content(plan: Plan) -> list[tuple[str, str]]:
    """The name and checksum of every exported file."""
    files = (file for export in plan.read_all("export", Exported) for file in export.files)
    return [(plan.paths.as_recorded(file).path, file.checksum) for file in files]


def prepare_trainer(plan: Plan, trainer: Configured) -> Prepared:
    """The trainer's flags for the exported sample, before any cache is built."""
    folder = trainer.demand.conversion
    conversion = plan.read(f"convert/{folder}", Converted).conversion if folder else None
    return trainer.backend.prepare(trainer, exported_sample(plan), conversion)
