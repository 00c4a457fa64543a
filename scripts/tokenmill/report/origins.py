"""Find the file, line and tokens of a document, from its number in the run."""

from dataclasses import dataclass
from pathlib import Path

from tokenmill.errors import TokenmillError
from tokenmill.files import find_record
from tokenmill.formats.attributes import read_values
from tokenmill.formats.receipt import Receipt, receipt_path, sidecar_path
from tokenmill.formats.shard import Array, Shard
from tokenmill.formats.sidecar import read_sidecar
from tokenmill.plan.attributes import ShardColumns
from tokenmill.plan.model import Plan
from tokenmill.plan.paths import Paths
from tokenmill.plan.records import Checked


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
            path, row = paths.checked_shard(shard), place
            receipt = find_record(receipt_path(path), Receipt)
            if receipt is None or receipt.sidecar_checksum != shard.sidecar_checksum:
                raise TokenmillError(f"{path} changed after it was sampled. Run `prepare` first.")
            for rows in read_sidecar(sidecar_path(path), ["file", "line"]):
                if row < len(rows["line"]):
                    file = int(rows["file"][row])
                    piece = receipt.inputs[file]
                    line = shard.bases[file] + int(rows["line"][row])
                    return Origin(name, piece.path, piece.unit, line, path, place)
                row -= len(rows["line"])
    raise IndexError(place)


def kept_fields(plan: Plan, origin: Origin) -> dict[str, object]:
    """The document's fields and computed columns, if its source keeps any."""
    name = str(origin.shard.relative_to(plan.paths.shards)).removesuffix(".npy")
    found = {}
    for column, path in ShardColumns(plan, name).columns.items():
        row = origin.document
        for values in read_values(path, column):
            if row < len(values.numbers):
                found[column] = values[row]
                break
            row -= len(values.numbers)
    return found
