"""Find what tokenmill made and nothing uses. Only names that tokenmill gives are considered."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import structs

from tokenmill.base.errors import UsageError, notice
from tokenmill.base.files import DRAFT, find_record
from tokenmill.bundle.order import Divergence
from tokenmill.bundle.users import folders_in_use, records_in, trainings
from tokenmill.plan.model import Plan, Step, last_plan
from tokenmill.plan.paths import Paths
from tokenmill.publish.stage import Latest
from tokenmill.publish.store import STAGED, unlinked

COMPARED = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})\.json")
OF_SHARD = re.compile(
    r"\.?(.+-[0-9a-f]{8,32}(?:-\d{5,})?\.npy)"
    r"(\.kept|\.bad|\.sidecar\.parquet|\.receipt\.json|\.attributes\.json"
    r"|\.(?P<attribute>[a-z]+-[0-9a-f]{12})\.attribute\.parquet)?"
)


def unused_on_scratch(root: Path, everything: bool) -> list[Path]:
    """Copies that are neither in use nor, unless `everything`, the newest of their run."""
    keep, unused = folders_in_use(root)
    for path in records_in(root / "latest"):
        if everything:
            unused.append(path)
        elif latest := find_record(path, Latest):
            keep.update(latest.folders)
    for path in sorted(root.iterdir()):
        is_ours = STAGED.fullmatch(path.name) or DRAFT.fullmatch(path.name)
        if is_ours and not path.is_symlink() and path.name not in keep:
            unused.append(path)
    return [*unused, *unlinked(root, (path for path in root.iterdir() if path.name in keep))]


def _files(folder: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(folder):
        yield from (Path(parent, name) for name in sorted(names))


def _unused_bundles(paths: Paths, continued: set[Path], released: set[Path]) -> list[Path]:
    in_use, unused = folders_in_use(paths.bundles)
    keep = {bundle.name for bundle in (paths.bundle.resolve(), *continued)}
    reasons = dict.fromkeys(in_use, "a running process reads it")
    for path, training in trainings(paths.bundles).items():
        bundle = paths.bundles / training.bundle
        if bundle.resolve() in released or not bundle.exists():
            unused.append(path)
        else:
            reasons[training.bundle] = (
                f"the training of {training.by} has read it. Once none of its checkpoints will be "
                f"resumed or traced: tokenmill gc --release {shlex.quote(str(bundle))}"
            )
    for name in sorted(reasons.keys() - keep):
        notice(f"keeping {paths.bundles / name}: {reasons[name]}")
    keep.update(reasons)
    # A config may yet continue from the bundle before the last change.
    divergence = find_record(paths.divergence, Divergence)
    if divergence and (paths.bundles / divergence.before).resolve() not in released:
        keep.add(divergence.before)
    for path in sorted(paths.bundles.glob("*")):
        if re.fullmatch(r"[0-9a-f]{16}", path.name) and path.name not in keep:
            unused.append(path)
    unused += [path for path in records_in(paths.bundles / "described") if path.stem not in keep]
    for path in sorted(paths.bundles.glob("compared/*")):
        if (pair := COMPARED.fullmatch(path.name)) and not keep.issuperset(pair.groups()):
            unused.append(path)
    return unused


def _unused_in_run(plan: Plan, continued: set[Path], released: set[Path]) -> list[Path]:
    paths = plan.paths
    unused = _unused_bundles(paths, continued, released)
    last = paths.last_plan.read_bytes()
    unused += [path for path in records_in(paths.run / "plans") if path.read_bytes() != last]
    # A step that is no longer in the plan leaves its record, which lists the files that it made.
    planned = {
        path for step in plan.steps for path in (paths.marker(step), paths.spare_record(step))
    }
    wanted, dropped = set[Path](), set[Path]()
    for path in _files(paths.marker("any").parent):
        if path.suffix == ".json" and (record := plan.find_at(path, Step)):
            made = wanted if path in planned else dropped
            made.update(Path(file.path) for file in record.files)
    left = sorted(dropped - wanted)
    return unused + [path for path in left if path.is_relative_to(paths.run) and path.exists()]


def unused_in_results(paths: Paths, current: Plan, release: Sequence[str] = ()) -> list[Path]:
    """What no training, config or last plan of a run in this folder refers to.

    The trainings of the bundles in `release` no longer count.
    """
    released = {Path(bundle).resolve() for bundle in release}
    bundles = {path.resolve() for path in Path(paths.results).glob("*/bundles/*/")}
    for unknown in released - bundles:
        raise UsageError(f"--release {unknown} is no bundle of {paths.results}. Check the path.")
    names = sorted(path.parent.name for path in Path(paths.results).glob("[!_]*/plan.json"))
    last = [plan for name in names if (plan := last_plan(structs.replace(paths, name=name)))]
    continued = {Path(plan.continued.bundle) for plan in (*last, current) if plan.continued}
    unused = [path for plan in last for path in _unused_in_run(plan, continued, released)]
    if paths.shards.is_symlink():
        notice(f"sparing {paths.shards}: it is a link, so runs in other folders may use its shards")
        return unused
    attributes: dict[Path, set[str]] = {}  # For each shard in use, the keys of those in use.
    for plan in *last, current:
        for name, shard in plan.shards.items():
            keys = (attribute.key for attribute in plan.sources[shard.source].attributes)
            attributes.setdefault(paths.shard(name), set()).update(keys)
    for path in _files(paths.shards):
        if match := OF_SHARD.fullmatch(path.name):
            used = attributes.get(path.with_name(match[1]))
            if used is None or match["attribute"] not in (None, *used):
                unused.append(path)
    return unused


def bytes_freed(paths: list[Path]) -> int:
    """A file's space comes back only when its last name goes."""
    names: dict[tuple[int, int], list[os.stat_result]] = {}
    for path in paths:
        for file in _files(path) if path.is_dir() and not path.is_symlink() else [path]:
            status = file.lstat()
            names.setdefault((status.st_dev, status.st_ino), []).append(status)
    return sum(found[0].st_size for found in names.values() if len(found) >= found[0].st_nlink)
