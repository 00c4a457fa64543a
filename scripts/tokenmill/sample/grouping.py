"""The job behind the rule group_documents: apply `group_by`, and pin its quantiles."""

from tokenmill.base.errors import about
from tokenmill.base.files import Stored, checksum, temporary_folder
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.rounds import selected_fates
from tokenmill.curate.continuing import first_epochs_of
from tokenmill.curate.groups import Cuts, Grouper, cluster_sizes, read_cuts, store_cuts
from tokenmill.formats.fates import new_fates
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Grouped, GroupedSource
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.staleness import Survey


def _assign(plan: Plan, cuts: Cuts) -> Grouped:
    corpus, record = Corpus(plan), Grouped(cuts=cuts)
    with (
        temporary_folder(plan.paths.sample / "groups") as folder,
        selected_fates(plan) as fates,
        cluster_sizes(corpus, folder) as sizes,
    ):
        for name in (name for name, source in plan.config.sources.items() if source.group_by):
            path = plan.paths.sample / f"queues/{name}.grouped.npy"
            with (
                new_fates(path, len(corpus.places(name)), dtype="<u2") as numbers,
                about(f"sources.{name}"),
            ):
                grouper = Grouper(corpus, name, fates, numbers, sizes, cuts)
                groups = grouper.assign()
                grouped = record.sources[name] = GroupedSource(grouper.key, groups)
                epochs = (
                    first_epochs_of(fates, corpus, name, grouped, numbers) if plan.continued else []
                )
                for group, epoch in zip(groups.values(), epochs, strict=False):
                    group.first_epoch = epoch
            record.files.append(Stored.of(path, checksum(path)))
    return record


def group(plan: Plan) -> Grouped:
    cuts = read_cuts(plan)
    content = plan.steps["groups"], Survey(plan).made_from("groups")
    record = reuse_or_build(plan, "groups", Grouped, content, lambda: _assign(plan, cuts))
    store_cuts(plan, record.cuts)
    return record
