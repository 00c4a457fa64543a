"""What each phase will take of each group, as `tokenmill plan` foresees it."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokenmill.base.errors import about
from tokenmill.base.files import read_record
from tokenmill.bundle.order import GroupShare
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.rounds import selected_fates
from tokenmill.curate.groups import Grouper, cluster_sizes, read_cuts
from tokenmill.formats.fates import new_fates
from tokenmill.formats.receipt import Receipt, receipt_path
from tokenmill.plan.attributes import uses_clusters
from tokenmill.plan.groups import GroupMix, rows_by_group
from tokenmill.plan.model import Plan
from tokenmill.report.timeline import group_table
from tokenmill.steps.attributes import lacks_attributes
from tokenmill.steps.records import Checked, CheckedShard, CheckedSource, Group, Grouped
from tokenmill.steps.spread import new_phases
from tokenmill.steps.staleness import Survey

MOST_COUNTED = 100_000_000  # The documents that `plan` will group on a login node.


def _by_receipts(plan: Plan) -> Checked:
    sources = {name: CheckedSource([]) for name in plan.sources}
    for name, shard in plan.shards.items():
        receipt = read_record(receipt_path(plan.paths.shard(name)), Receipt)
        found = CheckedShard(f"{name}.npy", documents=receipt.documents, tokens=receipt.tokens)
        sources[shard.source].shards.append(found)
    return Checked(vocab_size=0, sources=sources)


def _counted(
    plan: Plan, names: list[str], is_selected: bool
) -> Iterator[tuple[str, dict[str, Group]]]:
    if (corpus := Corpus(plan, _by_receipts(plan))).documents > MOST_COUNTED:
        return
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tokenmill-")))
        fates = stack.enter_context(selected_fates(plan)) if is_selected else None
        sizes = stack.enter_context(cluster_sizes(corpus, folder))
        for name in names:
            numbers = new_fates(folder / "groups.npy", len(corpus.places(name)), False, "<u2")
            with numbers as opened, about(f"sources.{name}"):
                yield name, Grouper(corpus, name, fates, opened, sizes, read_cuts(plan)).assign()


def foreseen_groups(plan: Plan, survey: Survey) -> str:
    names = [name for name, source in plan.config.sources.items() if source.group_by]
    if not names:
        return ""
    is_selected, sources = survey.is_current("select"), {}
    if survey.is_current("groups"):
        sources = {name: own.groups for name, own in plan.read("groups", Grouped).sources.items()}
    elif (is_selected or not uses_clusters(plan.config)) and all(
        survey.is_current(f"tokenize/{s}") and not lacks_attributes(plan, s) for s in plan.shards
    ):
        sources = dict(_counted(plan, names, is_selected))
    if not sources:
        return "The groups are shown once the target `sample` or `annotate` has counted them."
    phases = [replace(phase, groups={}) for phase in new_phases(plan)]
    for name, groups in sources.items():
        mix = GroupMix(plan.config, name, {group: own.tokens for group, own in groups.items()})
        read = np.zeros(len(groups))
        for phase in (phase for phase in phases if name in phase.mix and groups):
            rows = phase.stop - phase.start
            counts = rows_by_group(mix.shares(phase), round(rows * phase.mix[name]))
            read += counts * phase.length / mix.tokens
            phase.groups = (phase.groups or {}) | {
                group: GroupShare(count * phase.length, count / rows, epochs)
                for group, count, epochs in zip(groups, counts.tolist(), read.tolist(), strict=True)
                if count
            }
    has_filters = any(source.keep or source.filters for source in plan.config.sources.values())
    curates = plan.config.sample.dedup or has_filters
    return group_table(phases, "~" if curates and not is_selected else "", None)
