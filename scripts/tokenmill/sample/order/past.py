"""What a run takes from the bundle that it continues: its first rows, and what those have read."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import File
from tokenmill.bundle.order import Segment
from tokenmill.bundle.origins import files_in_catalog, verified
from tokenmill.files import Stored, link
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import kept_path
from tokenmill.plan.records import Step
from tokenmill.plan.work import reuse_or_build
from tokenmill.sample.order.queue import HELD_OUT, SERVED


def kept_segments(plan: Plan) -> list[Segment]:
    return [segment for segment in plan.order.segments if segment.checksum] if plan.order else []


def keep(plan: Plan) -> Step:
    """The job behind the rule keep_past: verify the earlier bundle's files, and link to them."""
    continued, order = plan.continued, plan.order
    assert continued is not None and order is not None
    bundle = Path(continued.bundle)

    def linked(folder: Path, file: File, path: str) -> Stored:
        link(Path(verified(folder, file).path), plan.paths.sample / path)
        return Stored.of(plan.paths.sample / path, file.checksum)

    def build() -> Step:
        segments = kept_segments(plan)
        catalogs = {file for segment in segments for file in segment.catalogs.values()}
        origins = {*catalogs, *order.held_out, *filter(None, (s.pieces for s in segments))}
        origins.update(file for each in catalogs for file in files_in_catalog(bundle, each))
        files = [linked(bundle / "data", f, kept_path(f.path)) for f in continued.files.values()]
        return Step(files=files + [linked(bundle, f, f.path) for f in sorted(origins, key=str)])

    return reuse_or_build(plan, "kept", Step, plan.steps["kept"], build)


def _as_served(hashes: Array, tokens: Array | int) -> Array:
    served = np.empty(len(hashes), SERVED)
    served["key"], served["tokens"] = hashes, tokens
    return served


def history(plan: Plan) -> tuple[int, Iterator[Array]]:
    """The number of records of what the kept rows have served, and those records."""
    folder, held = plan.paths.sample, plan.order.held_out if plan.order else []
    hashes = [Table(folder / file.path) for file in held]
    counts = [
        (
            Table(folder / s.pieces.path),
            Indexed(folder / s.prefix).first_sequences[s.stop - s.start],
        )
        for s in kept_segments(plan)
        if s.pieces
    ]

    def records() -> Iterator[Array]:
        for table, count in counts:
            for pieces in table.blocks(int(count)):
                pieces = pieces.compress(pieces["length"] > 0)
                yield _as_served(pieces["hash"], pieces["size"] - pieces["context"])
        for table in hashes:
            yield from (_as_served(block, HELD_OUT) for block in table.blocks())

    return sum(map(len, hashes)) + sum(int(count) for _, count in counts), records()
