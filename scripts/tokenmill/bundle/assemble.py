"""Put a bundle together from files that exist already, and write its manifest."""

from collections.abc import Mapping
from pathlib import Path

import xxhash
from msgspec import UNSET

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, digest, link, to_json, write_bytes
from tokenmill.bundle.manifest import (
    CONTENTS,
    MANIFEST,
    Contents,
    File,
    Manifest,
    Part,
    Prepared,
    data_digest,
)
from tokenmill.bundle.order import ORDER
from tokenmill.formats.receipt import MASK


def assemble(
    name: str,
    data: Mapping[str, Stored | bytes],
    splits: dict[str, list[Part]],
    trainers: dict[str, Prepared],
    arrays: list[Stored],
    default_flags: dict[str, list[str]],
    data_mode: str = "copy",
    max_epochs: dict[str, float] | None = None,
    max_size: int | None = None,
) -> tuple[Manifest, dict[str, Stored | bytes]]:
    """A bundle's manifest, and the source of each of its files. The manifest comes last."""
    data = {**data, CONTENTS: to_json(Contents(splits=splits))}
    files = [
        File(path, len(source), xxhash.xxh3_128_hexdigest(source))
        if isinstance(source, bytes)
        else File(path, source.size, source.checksum)
        for path, source in data.items()
    ]
    manifest = Manifest(
        format=3 if any(path.endswith(MASK) for path in data) else 2 if ORDER in data else 1,
        name=name,
        data=sorted(files, key=lambda file: file.path),
        data_digest=data_digest(files),
        cache_digest=digest(trainers),
        trainers=trainers,
        default_flags=default_flags,
        data_mode=data_mode,
        max_epochs=max_epochs or UNSET,
        max_size=max_size or UNSET,
    )
    sources: dict[str, Stored | bytes] = {f"data/{path}": stored for path, stored in data.items()}
    sources |= {f"caches/{f.checksum}.npy": f for f in arrays}
    return manifest, sources | {MANIFEST: to_json(manifest)}


def fill_bundle(folder: Path, sources: dict[str, Stored | bytes]) -> None:
    for name, source in sources.items():
        path = folder / name
        if isinstance(source, bytes):
            if not path.exists() or path.read_bytes() != source:
                write_bytes(path, source)
        elif not source.untouched():
            raise TokenmillError(f"{source.path} changed after it was written. Run again.")
        else:
            link(Path(source.path), path)
