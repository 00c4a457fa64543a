"""Mosaic's MDS: a folder of shards and an index.json, written last.

A shard is a uint32 count N, N+1 uint32 offsets, its settings as JSON, then the samples. A sample
is a uint32 size for each column of variable size, then every column's bytes, in order of name.
"""

import json
import struct
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.base.files import Stored, atomic, write_bytes
from tokenmill.formats.shard import Array

SHARD_SIZE = 64 << 20
SETTINGS_ROOM = 4096
Columns = dict[str, int | None]  # Each is an int32 array of that length, or a string if it is None.


def _settings(columns: Columns) -> dict[str, Any]:
    lengths = [columns[name] for name in sorted(columns)]
    return {
        "column_encodings": ["str" if n is None else f"ndarray:int32:{n}" for n in lengths],
        "column_names": sorted(columns),
        "column_sizes": [None if n is None else 4 * n for n in lengths],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "size_limit": SHARD_SIZE,
        "version": 2,
    }


def samples_per_shard(length: int) -> int:
    """For one column of that length. Knowing it, several jobs can each write some of the shards."""
    return max(1, (SHARD_SIZE - SETTINGS_ROOM + 4) // (4 * length + 4))


def write_index(folder: Path, columns: Columns, shards: list[Stored]) -> Stored:
    entries = [
        _settings(columns)
        | {
            "samples": int(np.fromfile(shard.path, "<u4", 1)[0]),
            "raw_data": {"basename": Path(shard.path).name, "bytes": shard.size, "hashes": {}},
            "zip_data": None,
        }
        for shard in shards
    ]
    index = json.dumps({"shards": entries, "version": 2}, sort_keys=True)
    return write_bytes(folder / "index.json", index.encode())


class MdsWriter:
    def __init__(self, folder: Path, columns: Columns, first_shard: int = 0) -> None:
        self.folder, self.first_shard = folder, first_shard
        self.columns = dict(sorted(columns.items()))
        self.samples: list[bytes] = []
        self.size = 0
        self.files: list[Stored] = []

    def write(self, **sample: Array | str) -> None:
        sizes, values = [], []
        for name in self.columns:
            if isinstance(value := sample[name], str):
                values.append(value.encode())
                sizes.append(struct.pack("<I", len(values[-1])))
            else:
                values.append(value.astype("<i4").tobytes())
        data = b"".join(sizes + values)
        if self.samples and self.size + len(data) > SHARD_SIZE - SETTINGS_ROOM:
            self.flush()
        self.samples.append(data)
        self.size += len(data) + 4

    def flush(self) -> list[Stored]:
        """End the shard. Returns all the shards so far."""
        if self.samples:
            settings = json.dumps(_settings(self.columns), sort_keys=True).encode()
            start = 4 * (len(self.samples) + 2) + len(settings)
            offsets = accumulate(map(len, self.samples), initial=start)
            with atomic(self.folder / f"shard.{self.first_shard + len(self.files):05d}.mds") as out:
                out.write(np.array([len(self.samples), *offsets], "<u4"))
                for data in settings, *self.samples:
                    out.write(data)
            self.files.append(out.stored())
            self.samples, self.size = [], 0
        return self.files

    def close(self) -> list[Stored]:
        return [*self.flush(), write_index(self.folder, self.columns, self.files)]
