"""`tokenmill diff`: how two bundles differ."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.base.errors import printable
from tokenmill.base.files import find_record
from tokenmill.base.table import table
from tokenmill.bundle.compare import Description, described_at, first_difference
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array, document_hashes
from tokenmill.formats.spills import Spill, key_runs, partitions_for
from tokenmill.formats.tables import Table
from tokenmill.report.trace import BundleTracer

Diff = dict[str, Any]


def _differing(pair: list[dict[str, Any]]) -> dict[str, list[Any]]:
    values = {key: [each.get(key) for each in pair] for key in pair[0] | pair[1]}
    return {key: both for key, both in values.items() if both[0] != both[1]}


def _by_ids(side: BundleTracer, split: str) -> Iterator[Array]:
    for part in side.splits.get(split, []):
        blocks = Indexed(side.bundle / "data" / part.prefix).blocks()
        yield from (document_hashes(lengths, ids) for _, lengths, ids in blocks)


def _served(side: BundleTracer) -> Iterator[Array]:
    assert side.rows is not None
    for _, number, row, rows in side.rows.runs:
        opened = side.rows.segments[number]
        start, stop = opened.indexed.first_sequences[[row, row + rows]].tolist()
        for pieces in Table(side.whole(opened.segment.pieces)).blocks(stop, start):
            yield pieces["hash"][pieces["length"] > 0]
        opened.unmap()


def _count_shared(pair: list[Iterator[Array]], about: int, folder: Path) -> dict[str, int]:
    rows = (
        np.column_stack([h, np.full_like(h, bit)])
        for bit, own in zip((1, 2), pair, strict=True)
        for h in own
    )
    counts = np.zeros(4, int)
    for block in Spill(folder / "hashes", rows, partitions_for(about)).in_order():
        sides = np.bitwise_or.reduceat(block[:, 1], key_runs(block[:, 0])[0])
        counts += np.bincount(sides.astype(int), minlength=4)
    return dict(zip(("only_a", "only_b", "shared"), counts[1:].tolist(), strict=True))


def compare(bundles: list[Path], folder: Path) -> Diff:
    """`folder` takes temporary files."""
    sides = [BundleTracer(bundle, None) for bundle in bundles]
    described = [find_record(described_at(side.bundle), Description) for side in sides]
    result: Diff = {"schema_version": 1, "bundles": [str(side.bundle) for side in sides]}
    for key in "settings", "tokens":
        result[key] = _differing([getattr(d, key) for d in described]) if all(described) else None
    files = (file for side in sides for file in side.manifest.data)
    about = sum(file.size // 20 for file in files if file.path.endswith(".idx"))
    orders = [side.rows.order for side in sides if side.rows]
    # Pieces name their texts. Parts have only ids, which cannot be compared with those names.
    trained = [_served(side) if side.rows else _by_ids(side, "train") for side in sides]
    result["documents"] = None if len(orders) == 1 else _count_shared(trained, about, folder)
    result["samples"] = result["first_different_sample"] = None
    if len(orders) == 2:
        result["samples"] = [order.samples for order in orders]
        result["first_different_sample"] = first_difference(sides[0].bundle, sides[1].bundle)
    for split in "valid", "test":
        counts = _count_shared([_by_ids(side, split) for side in sides], about, folder)
        result[split] = counts | {"same": not (counts["only_a"] or counts["only_b"])}
    return result


def _counts(counts: dict[str, int]) -> str:
    return "{shared:,} shared, {only_a:,} only in A, {only_b:,} only in B".format(**counts)


def describe(diff: Diff) -> Iterator[str]:
    yield from (f"{side}: {path}" for side, path in zip("AB", diff["bundles"], strict=True))
    for key in "settings", "tokens":
        if diff[key] is None:
            yield f"\nThe {key} of one were not recorded. Run it again to record them."
        elif not diff[key]:
            yield f"\nThe {key} are the same."
        else:
            cells = (
                [name, *((v or 0) if key == "tokens" else printable(str(v))[:60] for v in both)]
                for name, both in diff[key].items()
            )
            yield "\n" + table([[key, "A", "B"], *cells], left=3 if key == "settings" else 1)
    documents = diff["documents"]
    yield f"\nTraining documents: {_counts(documents) if documents else 'only one has an order'}"
    if (sample := diff["first_different_sample"]) is not None:
        yield f"Orders: they part at sample {sample:,}"
    elif diff["samples"]:
        yield f"Orders: the same for all {min(diff['samples']):,} samples that both have"
    for split, name in ("valid", "Validation"), ("test", "Test"):
        if not diff[split]["same"]:
            yield f"{name} sets: not the same, so losses cannot be compared: {_counts(diff[split])}"
        elif diff[split]["shared"]:
            yield f"{name} sets: the same"
