"""Find the file, line and tokens of a document, from its number in the run."""

from dataclasses import dataclass
from pathlib import Path

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import find_record
from tokenmill.formats.attributes import value_at
from tokenmill.formats.receipt import Receipt, receipt_path, sidecar_path
from tokenmill.formats.shard import Array, Shard
from tokenmill.formats.sidecar import file_and_line
from tokenmill.plan.model import Plan
from tokenmill.plan.paths import Paths
from tokenmill.steps.attributes import ShardColumns
from tokenmill.steps.records import Checked


@dataclass(frozen=True)
class Origin:
    source: str
    file: str
    unit: str
    line: int
    shard: Path
    document: int  # Its number within the shard.

    def tokens(self) -> Array:
        shard = Shard(self.shard)
        start = int(shard.lengths[: self.document].sum(dtype="int64"))
        return shard.tokens[start : start + int(shard.lengths[self.document])]


def find_origin(paths: Paths, checked: Checked, place: int) -> Origin:
    for name, source in checked.sources.items():
        for shard in source.shards:
            if place >= shard.documents:
                place -= shard.documents
                continue
            path = paths.checked_shard(shard.path)
            receipt = find_record(receipt_path(path), Receipt)
            if receipt is None or receipt.sidecar_checksum != shard.sidecar_checksum:
                raise TokenmillError(f"{path} changed after it was sampled. Run `prepare` first.")
            file, line = file_and_line(sidecar_path(path), place)
            piece = receipt.inputs[file]
            return Origin(name, piece.path, piece.unit, shard.bases[file] + line, path, place)
    raise IndexError(place)


def kept_fields(plan: Plan, origin: Origin) -> dict[str, object]:
    """The document's fields and computed columns, if its source keeps any."""
    name = str(origin.shard.relative_to(plan.paths.shards)).removesuffix(".npy")
    columns = ShardColumns(plan, name).columns.items()
    return {column: value_at(Path(file.path), column, origin.document) for column, file in columns}
