"""Say how a new bundle compares with the last one, and with those that trainings have read."""

from pathlib import Path

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import write_json
from tokenmill.bundle.compare import compare_and_store, continue_setting
from tokenmill.bundle.order import Divergence, find_order
from tokenmill.bundle.users import trainings
from tokenmill.plan.model import Plan
from tokenmill.trainers.megatron.command.launches import latest_progress, training_digest

TRAININGS_SHOWN = 3


def _against_last(plan: Plan, last: Path, new: Path, advises: bool) -> list[str]:
    before, after = find_order(last / "data"), find_order(new / "data")
    if not (before or after):
        return []
    sample = compare_and_store(last, new) if before and after else 0
    if before and after and sample is None:
        shared = f"{min(before.samples, after.samples):,} of these {after.samples:,} samples"
        return [f"the first {shared} are those of the last bundle, {last}"]
    text = f"from sample {sample:,} on, the order differs from that of the last bundle, {last}"
    if before:
        write_json(plan.paths.divergence, Divergence(before=last.name, sample=sample or 0))
    if before and advises and not plan.continued:
        text += f". If you trained on that one, set `{continue_setting(last, 'CONSUMED')}`"
    return [text]


def _against_training(by: str, old: Path, new: Path) -> list[str]:
    name, consumed = progress if (progress := latest_progress(Path(by))) else (old.name, None)
    if (old := old.with_name(name)) == new or not old.exists():
        return []
    read = f"the training of {by} has read {old}"
    if not (find_order(old / "data") and find_order(new / "data")):
        if training_digest(old) == training_digest(new):
            return []
        return [f"{read}, which has other data. Resume it on that bundle, not on this one"]
    if (sample := compare_and_store(old, new)) is None:
        return []
    differs = f"{read}, and this order differs from sample {sample:,} on"
    if consumed is not None and consumed <= sample:
        return [f"{differs}. Its checkpoint, at sample {consumed:,}, can be resumed on either"]
    setting = continue_setting(old, "CONSUMED" if consumed is None else consumed)
    return [f"{differs}. To resume it past that on the new data, set `{setting}`"]


def compare_with_earlier(plan: Plan, new: Path) -> list[str]:
    """Call this before the run's link is moved to the bundle `new`. Returns notices."""
    paths, notices = plan.paths, []
    if plan.order and (continued := plan.continued):
        kept = plan.order.sample_of(continued.rows)
        notices.append(f"the first {kept:,} samples are kept from {continued.bundle}")
    trained = {training.by: training.bundle for training in trainings(paths.bundles).values()}
    try:
        if paths.bundle.exists() and paths.bundle.resolve() != new.resolve():
            last = paths.bundles / paths.bundle.resolve().name
            notices += _against_last(plan, last, new, advises=not trained)
        for by, name in list(trained.items())[-TRAININGS_SHOWN:]:
            notices += _against_training(by, paths.bundles / name, new)
    except (TokenmillError, OSError) as error:
        notices.append(f"this bundle could not be compared with an earlier one: {error}")
    return notices
