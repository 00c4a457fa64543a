"""What a run takes from the bundle that it continues: its first rows, and their origins."""

from pathlib import Path

from tokenmill.base.files import Stored, link
from tokenmill.bundle.manifest import File, is_as_bundled
from tokenmill.bundle.origins import files_in_catalog, verified
from tokenmill.corpus.training import kept_path
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.reuse import reuse_or_build
from tokenmill.steps.spread import kept_segments


def _link_files(plan: Plan, step: str, number: int, count: int) -> Step:
    """Verify one of `count` shares of the earlier bundle's files, and link to them."""
    continued, order = plan.continued, plan.order
    assert continued is not None and order is not None
    bundle = Path(continued.bundle)

    def linked(folder: Path, file: File, path: str) -> Stored:
        if not is_as_bundled(bundle, folder / file.path, file):
            verified(folder, file)
        link(folder / file.path, plan.paths.sample / path)
        return Stored.of(plan.paths.sample / path, file.checksum)

    def build() -> Step:
        segments = kept_segments(plan)
        catalogs = {file for segment in segments for file in segment.catalogs.values()}
        origins = {*catalogs, *order.held_out, *filter(None, (s.pieces for s in segments))}
        origins.update(file for each in catalogs for file in files_in_catalog(bundle, each))
        wanted = [(bundle / "data", f, kept_path(f.path)) for f in continued.files.values()]
        wanted += [(bundle, f, f.path) for f in sorted(origins, key=str)]
        if count > 1:  # Dealt by size, the shares come out about even.
            wanted = sorted(wanted, key=lambda each: each[1].size)[number::count]
        return Step(files=[linked(*each) for each in wanted])

    return reuse_or_build(plan, step, Step, plan.steps[step], build)


def verify(plan: Plan, number: str) -> Step:
    """The job behind the rule verify_past, for a large bundle whose files may have changed."""
    return _link_files(plan, f"verified/{number}", int(number), len(plan.named("verified")))


def keep(plan: Plan) -> Step:
    """The job behind the rule keep_past."""
    if parts := list(plan.read_all("verified", Step)):
        return Step(files=[file for part in parts for file in part.files])
    return _link_files(plan, "kept", 0, 1)
