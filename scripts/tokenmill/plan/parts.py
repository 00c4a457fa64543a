"""The exported prefixes of each split, with the weights that keep the mix."""

from tokenmill.bundle.manifest import Part
from tokenmill.files import digest
from tokenmill.plan.model import Plan
from tokenmill.plan.records import SPLIT_FATES, Exported, Selection, Step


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


def exported_content(plan: Plan) -> list[tuple[str, str]]:
    return [
        (f.path, f.checksum) for export in plan.read_all("export", Exported) for f in export.files
    ]


def sampled_content(plan: Plan) -> str:
    """A digest of the shards as last checked, and of their documents' fates."""
    return digest(plan.read("check", Step).content, plan.read("select", Step).content)
