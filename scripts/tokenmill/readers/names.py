"""What a file's name says about it: its format, and whether it is data at all."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from tokenmill.errors import name_some
from tokenmill.readers.model import Format

COMPRESSED = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
SUFFIXES: dict[str, Format] = {
    ".jsonl": "json",
    ".ndjson": "json",
    ".json": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".txt": "text",
    ".text": "text",
    ".md": "text",
    ".rst": "text",
    ".csv": "csv",
    ".tsv": "tsv",
}
PACKED = re.compile(r".*\.(tar|tgz|tbz2?|txz|tzst|zip|wet)|wiki_\d+", re.IGNORECASE)
NOT_DATA = re.compile(
    r"(readme|licen[sc]e|notice|changelog)(\.(md|txt|rst))?|_success|(md5|sha\d+)sums(\.txt)?"
    r"|.*\.npy\.(sidecar\.parquet|receipt\.json)"
    r"|(dataset_infos?|dataset_dict|croissant|config)\.json",
    re.IGNORECASE,
)
# The words by which `datasets` tells a split from the name of a file or a folder.
HELD_OUT = re.compile(
    r"(^|[-._ /0-9])(test|testing|eval|evaluation|validation|valid|val|dev)[-._ /0-9]"
)


def is_compressed_name(name: str) -> bool:
    return PurePosixPath(name).suffix.lower() in COMPRESSED


def format_by_name(name: str) -> Format | None:
    path = PurePosixPath(name.lower())
    return SUFFIXES.get((path.with_suffix("") if path.suffix in COMPRESSED else path).suffix)


def _may_be_data(base: str) -> bool:
    return not base.startswith(".") and not NOT_DATA.fullmatch(base)


def is_data_name(name: str, any_format: bool) -> bool:
    """Whether a file that was found in a folder, not named, is read."""
    base = name.rpartition("/")[2]
    return _may_be_data(base) and (any_format or format_by_name(base) is not None)


def is_packed_name(name: str) -> bool:
    """Whether it is an archive or a dump. These often lie beside the files made from them."""
    base = name.rpartition("/")[2]
    return _may_be_data(base) and (is_compressed_name(base) or bool(PACKED.fullmatch(base)))


def held_out_notice(names: Iterable[str]) -> list[str]:
    """A notice of the files that are named like test data, if they are read with other files."""
    listed = list(names)
    held = [name for name in listed if HELD_OUT.search(name.lower())]
    if not held or len(held) == len(listed):
        return []
    return [
        f"named like test or validation data, but read with the rest: {name_some(held)}. "
        "To keep them out of training, name the other files alone"
    ]
