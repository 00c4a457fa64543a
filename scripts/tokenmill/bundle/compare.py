"""Find the first sample at which two bundles' orders part.

Where their segments differ, that takes reading both. So a run stores its answer beside the bundles,
and `exec` need not read them again while GPUs wait.
"""

from pathlib import Path

from tokenmill.base.errors import yaml_path
from tokenmill.base.files import Record, find_record, write_json
from tokenmill.bundle.order import require_order
from tokenmill.bundle.stored_rows import StoredRows


class Comparison(Record, kw_only=True):
    sample: int | None


class Divergence(Record, kw_only=True):
    """The last time that a run's order changed samples which a checkpoint may have read."""

    before: str  # The name of the bundle that has them as they were.
    sample: int


def continue_setting(bundle: object, samples: object) -> str:
    return f"continue_from: {{bundle: {yaml_path(bundle)}, samples: {samples}}}"


def _read_both(old: StoredRows, new: StoredRows, limit: int | None) -> int | None:
    shared = min(old.order.samples, new.order.samples)
    start, shared = 0, shared if limit is None else min(shared, limit)
    edges = {min(shared, run.sample + run.rows) for run in (*old.runs, *new.runs)}
    for stop in sorted(edges - {0}):
        (before, row), (after, new_row) = old.locate(start), new.locate(start)
        if before.width != after.width:
            return start
        if (before.segment.checksum, row) != (after.segment.checksum, new_row):
            for _, at, rows in old.blocks(range(start, stop)):
                differs = (before.read(at, rows) != after.read(new_row + at - row, rows)).any(1)
                if differs.any():
                    return start + at - row + int(differs.argmax())
        start = stop
    return None


def _stored_at(old: Path, new: Path) -> Path:
    return new.with_name("compared") / f"{old.name}-{new.name}.json"


def first_difference(old: Path, new: Path, limit: int | None = None) -> int | None:
    """The first sample below `limit` that both bundles have, and that is not the same in both."""
    if stored := find_record(_stored_at(old, new), Comparison):
        is_beyond = limit is not None and stored.sample is not None and stored.sample >= limit
        return None if is_beyond else stored.sample
    old_rows, new_rows = (
        StoredRows(bundle / "data", require_order(bundle / "data", "")) for bundle in (old, new)
    )
    return _read_both(old_rows, new_rows, limit)


def compare_and_store(old: Path, new: Path) -> int | None:
    """As `first_difference`, for two bundles of one run."""
    sample = first_difference(old, new)
    write_json(_stored_at(old, new), Comparison(sample=sample))
    return sample
