"""The jobs of the rules group_documents and group_share: apply `group_by`, and pin quantiles."""

from tokenmill.base.errors import about
from tokenmill.base.files import Stored, checksum, temporary_folder
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.rounds import do_round, selected_fates
from tokenmill.curate.continuing import first_epochs_of
from tokenmill.curate.groups import Cuts, Grouper, cluster_sizes, read_cuts, store_cuts
from tokenmill.formats.fates import new_fates
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Grouped, GroupedSource
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.spread import last_round
from tokenmill.steps.staleness import Survey


def _assign(corpus: Corpus, cuts: Cuts) -> Grouped:
    plan, record = corpus.plan, Grouped(cuts=cuts)
    with (
        temporary_folder(corpus.own_path(plan.paths.sample / "groups")) as folder,
        selected_fates(plan) as fates,
        cluster_sizes(corpus, folder) as sizes,
    ):
        for name in (name for name, source in plan.config.sources.items() if source.group_by):
            path = corpus.own_path(plan.paths.sample / f"queues/{name}.grouped.npy")
            own = corpus.own_places(name)
            first = own.start - corpus.places(name).start
            with (
                new_fates(path, len(own), dtype="<u2", first=first) as numbers,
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


def group_share(plan: Plan, instance: str) -> Grouped:
    step = f"group/{instance}"
    return do_round(plan, step, lambda corpus: _assign(corpus, read_cuts(plan)), Grouped())


def group(plan: Plan) -> Grouped:
    if parts := [plan.read(step, Grouped) for step in last_round(plan, "group")]:
        files = [file for part in parts for file in part.files]
        record = Grouped(sources=parts[0].sources, cuts=parts[0].cuts, files=files)
    else:
        content = plan.steps["groups"], Survey(plan).made_from("groups")
        record = reuse_or_build(
            plan, "groups", Grouped, content, lambda: _assign(Corpus(plan), read_cuts(plan))
        )
    store_cuts(plan, record.cuts)
    return record
