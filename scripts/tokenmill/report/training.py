"""`tokenmill trace --checkpoint`: find the bundle and the samples that a real training read."""

from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError, require
from tokenmill.plan.model import last_plan
from tokenmill.plan.paths import Paths
from tokenmill.report.trace import BundleTracer, Tracer
from tokenmill.trainers.megatron.caches.samples import caches_of_launch
from tokenmill.trainers.megatron.command.launches import find_bundle, lineage_in


def _tracer_of(bundle: Path) -> BundleTracer:
    """A run's records know files and lines, but only for its current bundle."""
    run = bundle.parent.parent
    with suppress(TokenmillError):
        plan = last_plan(Paths(run.name, str(run.parent), ""))
        if plan and (tracer := Tracer(plan, None)).bundle == bundle:
            return tracer
    return BundleTracer(bundle, None)


def follow_launches(
    folder: Path, iterations: range | None, samples: range | None, split: str
) -> list[tuple[BundleTracer, range]]:
    """The samples of these iterations, or else these samples, cut where the launch changes."""
    lineage, stretches = lineage_in(folder), []
    require(
        all(launch.is_counted for launch in lineage),
        f"a launch of {folder} did not show its batch size. Use --bundle with --batch-size.",
    )
    require(
        split != "train" or all(launch.trainer.reads_in_order for launch in lineage),
        f"the --dataloader-type of {folder} reorders samples on each rank, so it is not known "
        "which it has read. Leave out --checkpoint.",
    )
    first = lineage[0]
    require(
        iterations[0] > first.iteration if iterations else samples and samples[0] >= first.samples,
        f"the record in {folder} begins after iteration {first.iteration:,}. Use --bundle.",
    )
    if iterations:
        edges = iterations[0] - 1, iterations[-1]
        by = ([each for each in lineage if each.iteration <= edge][-1] for edge in edges)
        samples = range(*(launch.consumed_at(n) for launch, n in zip(by, edges, strict=True)))
    assert samples is not None
    if split != "train":
        lineage = [replace(lineage[-1], samples=0)]
    ends = [*(launch.samples for launch in lineage[1:]), samples.stop]
    for launch, end in zip(lineage, ends, strict=True):
        if own := range(max(samples.start, launch.samples), min(samples.stop, end)):
            if (bundle := find_bundle(launch, folder)) is None:
                raise TokenmillError(f"{launch.bundle}, which was trained on, is gone. Restore it.")
            tracer = _tracer_of(bundle)
            if not (tracer.rows and split == "train"):
                tracer.prepared, tracer.caches = caches_of_launch(launch, bundle)
            stretches.append((tracer, own))
    return stretches
