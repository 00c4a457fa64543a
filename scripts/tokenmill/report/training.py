"""`tokenmill trace --checkpoint`: find the bundle and the samples that a real training read."""

import atexit
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from tokenmill.bundle.manifest import Prepared
from tokenmill.errors import TokenmillError, require
from tokenmill.plan.model import last_plan
from tokenmill.plan.paths import Paths
from tokenmill.report.trace import BundleTracer, Tracer
from tokenmill.trainers.interface import backend_of
from tokenmill.trainers.megatron.launches import Launch, find_bundle, lineage_in

# Arrays do not depend on the tokenizer, so any description of one will do to build them.
ANY_TOKENIZER = '{"tokenizer": {}}'


def _tracer_of(bundle: Path) -> BundleTracer:
    """A run's records know files and lines, but only for its current bundle."""
    run = bundle.parent.parent
    with suppress(TokenmillError):
        plan = last_plan(Paths(run.name, str(run.parent), ""))
        if plan and (tracer := Tracer(plan, None)).bundle == bundle:
            return tracer
    return BundleTracer(bundle, None)


def _use_caches_of(launch: Launch, tracer: BundleTracer) -> None:
    """If the launch had other flags than the config, its caches are built again."""
    kin = [p for p in tracer.manifest.trainers.values() if p.trainer.kind == launch.trainer.kind]
    for prepared in kin:
        if launch.is_like(prepared.trainer):
            tracer.prepared = prepared
            return
    trainer = replace(launch.trainer, pasted=ANY_TOKENIZER)
    paths = kin[0] if kin else Prepared(trainer, tracer.manifest.default_flags)
    flags = paths.data_flags | {"--data-cache-path": ["caches"]}
    tracer.caches = Path(tempfile.mkdtemp(prefix="tokenmill-"))
    atexit.register(shutil.rmtree, tracer.caches)
    (data := tracer.caches / "data").symlink_to(tracer.bundle / "data")
    prepared = Prepared(trainer, flags, beside=paths.beside)
    tracer.prepared = backend_of(trainer.kind).build(prepared, data, tracer.caches).training


def follow_launches(
    folder: Path, iterations: range | None, samples: range | None, split: str
) -> list[tuple[BundleTracer, range]]:
    """The samples of these iterations, or else these samples, cut where the launch changes."""
    lineage, stretches = lineage_in(folder), []
    require(
        all(launch.is_counted for launch in lineage),
        f"a launch of {folder} did not show its batch size. Use --bundle with --batch-size.",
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
                _use_caches_of(launch, tracer)
            stretches.append((tracer, own))
    return stretches
