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

from tokenmill.files import Stored, atomic, write_bytes
from tokenmill.formats.shard import Array

SHARD_SIZE = 64 << 20


class MdsWriter:
    def __init__(self, folder: Path, columns: dict[str, int | None]) -> None:
        """Each column is an int32 array of the given length, or a string if that is None."""
        self.folder = folder
        self.columns = dict(sorted(columns.items()))
        lengths = self.columns.values()
        self.settings: dict[str, Any] = {
            "column_encodings": ["str" if n is None else f"ndarray:int32:{n}" for n in lengths],
            "column_names": list(self.columns),
            "column_sizes": [None if n is None else 4 * n for n in lengths],
            "compression": None,
            "format": "mds",
            "hashes": [],
            "size_limit": SHARD_SIZE,
            "version": 2,
        }
        self.samples: list[bytes] = []
        self.size = 0
        self.shards: list[dict[str, Any]] = []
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
        # The shard's settings need some room too.
        if self.samples and self.size + len(data) > SHARD_SIZE - 4096:
            self._flush()
        self.samples.append(data)
        self.size += len(data) + 4

    def _flush(self) -> None:
        settings = json.dumps(self.settings, sort_keys=True).encode()
        start = 4 * (len(self.samples) + 2) + len(settings)
        offsets = accumulate(map(len, self.samples), initial=start)
        with atomic(self.folder / f"shard.{len(self.shards):05d}.mds") as out:
            out.write(np.array([len(self.samples), *offsets], "<u4"))
            for data in settings, *self.samples:
                out.write(data)
        self.files.append(stored := out.stored())
        raw = {"basename": out.path.name, "bytes": stored.size, "hashes": {}}
        entry = {"samples": len(self.samples), "raw_data": raw, "zip_data": None}
        self.shards.append(self.settings | entry)
        self.samples, self.size = [], 0

    def close(self) -> list[Stored]:
        if self.samples:
            self._flush()
        index = json.dumps({"shards": self.shards, "version": 2}, sort_keys=True)
        return [*self.files, write_bytes(self.folder / "index.json", index.encode())]
