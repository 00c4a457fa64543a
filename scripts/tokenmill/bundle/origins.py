"""origins/ of a bundle with an order: where each of its tokens came from.

A segment's pieces file has a row for each sequence of its .idx. A piece names a document by its
shard's number in the source's catalog, which leads to that shard's sidecar and fields.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from msgspec import Struct

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Record, Stored, checksum, read_record
from tokenmill.bundle.manifest import File

ROW_HASHES = ".hashes.npy"  # After a segment's checksum: a hash of each of its rows.
PIECE = np.dtype(
    [
        ("hash", "<u8"),  # Of the document's text.
        ("offset", "<u8"),  # The tokens that precede the document in its shard.
        ("shard", "<u4"),
        ("document", "<u4"),
        ("length", "<u4"),  # Of the whole document. It is 0 for a piece of padding.
        ("start", "<u4"),
        ("size", "<u4"),
        ("epoch", "<u2"),
        ("context", "<u2"),  # It is 1 if the first token was an earlier row's last label.
    ]
)


class InputName(Struct):
    path: str
    unit: str
    base: int  # The file's lines or rows that earlier shards hold.


class CatalogShard(Struct):
    inputs: list[InputName]
    sidecar: File
    columns: dict[str, File] = {}


class Catalog(Record, kw_only=True):
    shards: list[CatalogShard]


def as_origin(file: Stored) -> File:
    """Files are named by content, so those of a bundle that is continued need no new names."""
    return File(f"origins/{file.checksum}{Path(file.path).suffix}", file.size, file.checksum)


def verified(bundle: Path, file: File) -> Stored:
    path = bundle / file.path
    if not path.is_file() or checksum(path) != file.checksum:
        raise TokenmillError(f"{path} is missing or altered. Use a whole copy of that bundle.")
    return Stored.of(path, file.checksum)


def files_in_catalog(bundle: Path, catalog: File) -> Iterator[File]:
    for shard in read_record(Path(verified(bundle, catalog).path), Catalog).shards:
        yield shard.sidecar
        yield from shard.columns.values()
