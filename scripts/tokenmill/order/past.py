"""What a run takes from the bundle that it continues: its first rows, and their origins."""

from pathlib import Path

from tokenmill.base.files import Stored, link
from tokenmill.bundle.manifest import File, is_as_bundled
from tokenmill.bundle.origins import files_in_catalog, verified
from tokenmill.corpus.past import kept_segments
from tokenmill.corpus.training import kept_path
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.reuse import reuse_or_build


def keep(plan: Plan) -> Step:
    """The job behind the rule keep_past: verify the earlier bundle's files, and link to them."""
    continued, order = plan.continued, plan.order
    assert continued is not None and order is not None
    bundle = Path(continued.bundle)

    def linked(folder: Path, file: File, path: str) -> Stored:
        is_sound = is_as_bundled(bundle, folder / file.path, file)
        link(
            folder / file.path if is_sound else Path(verified(folder, file).path),
            plan.paths.sample / path,
        )
        return Stored.of(plan.paths.sample / path, file.checksum)

    def build() -> Step:
        segments = kept_segments(plan)
        catalogs = {file for segment in segments for file in segment.catalogs.values()}
        origins = {*catalogs, *order.held_out, *filter(None, (s.pieces for s in segments))}
        origins.update(file for each in catalogs for file in files_in_catalog(bundle, each))
        files = [linked(bundle / "data", f, kept_path(f.path)) for f in continued.files.values()]
        return Step(files=files + [linked(bundle, f, f.path) for f in sorted(origins, key=str)])

    return reuse_or_build(plan, "kept", Step, plan.steps["kept"], build)
