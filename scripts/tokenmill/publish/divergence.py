"""Say how a new bundle's order compares with the last one's, which a checkpoint may depend on."""

from pathlib import Path

from tokenmill.bundle.order import find_order
from tokenmill.bundle.rows import StoredRows, first_difference
from tokenmill.errors import TokenmillError
from tokenmill.files import write_json
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Divergence


def compare_with_last(plan: Plan, folder: Path) -> list[str]:
    """Call this before the run's link is moved to `folder`. Returns notices."""
    paths, notices = plan.paths, []
    if plan.order and (continued := plan.continued):
        kept = plan.order.sample_of(continued.rows)
        notices.append(f"the first {kept:,} samples are kept from {continued.bundle}")
    if not paths.bundle.exists() or paths.bundle.resolve() == folder.resolve():
        return notices
    last = paths.bundles / paths.bundle.resolve().name
    old, new, sample = find_order(last / "data"), find_order(folder / "data"), 0
    if old and new:
        try:
            found = first_difference(
                StoredRows(last / "data", old), StoredRows(folder / "data", new)
            )
        except (TokenmillError, OSError):
            return [*notices, f"the last bundle, {last}, is damaged, and could not be compared"]
        if found is None:
            shared = f"{min(old.samples, new.samples):,} of these {new.samples:,} samples"
            return [*notices, f"the first {shared} are those of the last bundle, {last}"]
        sample = found
    elif not (old or new):
        return notices
    text = f"from sample {sample:,} on, the order differs from that of the last bundle, {last}"
    if old:
        write_json(paths.divergence, Divergence(before=last.name, sample=sample))
    if old and not plan.continued:
        text += f". To resume past it, set `continue_from: {{bundle: {last}, samples: CONSUMED}}`"
    return [*notices, text]
