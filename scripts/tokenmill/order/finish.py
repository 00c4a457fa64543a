"""The job behind the rule finish_order: write order.json, and the catalogs that `trace` follows."""

from itertools import product
from pathlib import Path

from msgspec import UNSET
from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, digest, write_json
from tokenmill.bundle.manifest import File
from tokenmill.bundle.order import ORDER, Groups, GroupShare, Phase, Segment
from tokenmill.bundle.origins import Catalog, CatalogShard, as_origin
from tokenmill.config.constraints import unmasked_exports
from tokenmill.corpus.documents import Corpus
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Grouped, Ordered, Queued

MOST_UNMASKED = 0.03


class _Finisher:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.corpus = plan, Corpus(plan)
        self.queues = {name: plan.read(f"queue/{name}", Queued) for name in plan.sources}
        self.origins: dict[str, Stored] = {}
        self.catalogs: dict[str, File] = {}
        grouped = (
            each for record in plan.read_all("groups", Grouped) for each in record.sources.items()
        )
        self.groups = {
            name: Groups(own.key, list(own.groups)) for name, own in grouped if own.groups
        }

    def origin(self, file: Stored) -> File:
        self.origins[file.checksum] = file
        return as_origin(file)

    def catalog(self, source: str) -> File:
        if source not in self.catalogs:
            shards = []
            for shard in self.corpus.sources[source]:
                sidecar, columns = self.origin(shard.sidecar), shard.attributes.columns.items()
                fields = {column: self.origin(file) for column, file in columns}
                shards.append(CatalogShard(shard.inputs(), sidecar, fields))
            path = self.plan.paths.sample / "queues" / f"{source}.catalog.json"
            self.catalogs[source] = self.origin(write_json(path, Catalog(shards=shards)))
        return self.catalogs[source]

    def segment(self, segment: Segment) -> Segment:
        if segment.checksum:
            return segment
        written = self.plan.read(f"segment/{Path(segment.prefix).name}", Step)
        tokens, pieces = written.file(".bin"), written.file(".pieces.npy")
        catalogs = {source: self.catalog(source) for source in segment.sources}
        groups = {
            name: digest(self.groups[name]) for name in segment.sources if name in self.groups
        }
        segment = replace(segment, checksum=tokens.checksum, pieces=self.origin(pieces))
        return replace(segment, catalogs=catalogs, groups=groups or UNSET)

    def phase(self, phase: Phase) -> Phase:
        key = str(phase.start)
        taken = {name: q.phases[key] for name, q in self.queues.items() if key in q.phases}
        if not taken:
            return phase
        padding = sum(each.padding for each in taken.values())
        epochs = {name: round(each.epochs, 6) for name, each in taken.items()}
        labels = (phase.stop - phase.start) * phase.length
        groups = {
            group: GroupShare(
                rows * phase.length, round(rows * phase.length / labels, 9), round(read, 6)
            )
            for name in filter(self.groups.__contains__, taken)
            for group, (rows, read) in zip(self.groups[name].names, taken[name].groups, strict=True)
            if rows
        }
        return replace(
            phase, epochs=epochs, padding=round(padding / labels, 6), groups=groups or UNSET
        )


def finish(plan: Plan) -> Ordered:
    assert plan.order is not None
    finisher, tokenizer = _Finisher(plan), frozen_tokenizer(plan)
    selection = plan.read("select", Step)
    held = [finisher.origin(selection.file(f"/{name}.held.npy")) for name in plan.sources]
    order = replace(
        plan.order,
        phases=list(map(finisher.phase, plan.order.phases)),
        segments=list(map(finisher.segment, plan.order.segments)),
        tokenizer=tokenizer.vocabulary.digest,
        bos=tokenizer.special.bos,
        eos=tokenizer.special.eos,
        held_out=list(dict.fromkeys(plan.order.held_out + held)),
        groups=(plan.order.groups or {}) | {digest(g): g for g in finisher.groups.values()}
        or UNSET,
    )
    for phase, name in product(order.phases, unmasked_exports(plan.config)):
        if phase.padding > MOST_UNMASKED:
            raise TokenmillError(
                f"{phase.padding:.0%} of the phase {phase.name} is padding, and export.{name} has "
                "no mask, so it would be trained on. Use `packing: concat` or a greater length, "
                "or export.parquet, which marks it."
            )
    stored = write_json(plan.paths.sample / ORDER, order)
    return Ordered(order=order, files=[stored, *finisher.origins.values()])
