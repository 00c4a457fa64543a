"""Find the first sample at which two bundles' orders part.

Where their segments differ, that takes reading the hashes of both's rows, or the rows themselves if
an earlier release wrote them. A run stores its answer beside the bundles, so that `exec` need not.
"""

from pathlib import Path
from typing import Any

from tokenmill.base.errors import yaml_path
from tokenmill.base.files import Record, find_record, write_json
from tokenmill.bundle.order import require_order
from tokenmill.bundle.origins import ROW_HASHES
from tokenmill.bundle.stored_rows import OpenSegment, StoredRows
from tokenmill.formats.shard import BLOCK_TOKENS
from tokenmill.formats.tables import BLOCK_ROWS, Table


class Comparison(Record, kw_only=True):
    sample: int | None


class Description(Record, kw_only=True):
    """What `tokenmill diff` needs of a run. It lies beside the bundle, which it does not define."""

    settings: dict[str, Any]  # By their dotted keys.
    tokens: dict[str, int]  # By a source and a fate, or by a group.


def described_at(bundle: Path) -> Path:
    return bundle.with_name("described") / f"{bundle.name}.json"


def continue_setting(bundle: object, samples: object) -> str:
    return f"continue_from: {{bundle: {yaml_path(bundle)}, samples: {samples}}}"


def _first_other_row(pair: list[tuple[OpenSegment, int]], rows: int) -> int | None:
    """Compare that many rows of two segments, each from a row of its own."""
    bundles = [opened.prefix.parents[2] for opened, _ in pair]
    names = [f"origins/{opened.segment.checksum}{ROW_HASHES}" for opened, _ in pair]
    paths = [next(filter(Path.exists, (b / name for b in bundles)), None) for name in names]
    tables = [Table(path) for path in paths if path]
    step = BLOCK_ROWS if len(tables) == 2 else max(1, BLOCK_TOKENS // pair[0][0].width)
    for at in range(0, rows, step):
        count = min(step, rows - at)
        if len(tables) == 2:
            firsts = (row + at for _, row in pair)
            old, new = (t.read(n, n + count)[:, None] for t, n in zip(tables, firsts, strict=True))
        else:
            old, new = (opened.read(row + at, count) for opened, row in pair)
        if (differs := (old != new).any(1)).any():
            return at + int(differs.argmax())
    return None


def _read_both(old: StoredRows, new: StoredRows, limit: int | None) -> int | None:
    shared = min(old.order.samples, new.order.samples)
    start, shared = 0, shared if limit is None else min(shared, limit)
    edges = {min(shared, run.sample + run.rows) for run in (*old.runs, *new.runs)}
    for stop in sorted(edges - {0}):
        (before, row), (after, new_row) = pair = [old.locate(start), new.locate(start)]
        if before.width != after.width:
            return start
        is_same = (before.segment.checksum, row) == (after.segment.checksum, new_row)
        if not is_same and (at := _first_other_row(pair, stop - start)) is not None:
            return start + at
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
