"""Find the files of a `tokenized` source: Megatron prefixes, by their .bin, and .npy shards."""

import glob
import os
import re
from pathlib import Path

from tokenmill.errors import UsageError
from tokenmill.files import stamp
from tokenmill.web import is_url

CACHE = re.compile(r"(_indices|index-cache)/|_indexmap_|Dataset-|_idx\.npy$")


def index_stamp(path: str) -> str:
    if not path.endswith(".bin"):
        return ""
    if (found := stamp(index := f"{path[:-4]}.idx")) is None:
        raise UsageError(f"{index} is missing, and {path} cannot be read without it. Restore it.")
    return found


def _data_files(match: str) -> list[str]:
    if os.path.isdir(match):
        inside = (str(path) for path in Path(match).rglob("[!.]*"))
        # Megatron keeps its index caches, which are .npy files too, beside the data.
        return [
            p for p in inside if p.endswith((".bin", ".npy")) and not CACHE.search(p[len(match) :])
        ]
    if match.endswith(".idx"):
        return [f"{match[:-4]}.bin"]
    return [match] * match.endswith((".bin", ".npy"))


def find_tokenized(pattern: str) -> list[str]:
    if is_url(pattern):
        raise UsageError("`tokenized` takes local files. Download them first.")
    path = os.path.expanduser(pattern)
    # Megatron makes a folder with the prefix's own name, so the prefix is tried first.
    literal = [name for name in (f"{path}.bin", path) if os.path.exists(name)][:1]
    matches = literal or [m for p in (path, f"{path}.bin") for m in glob.glob(p, recursive=True)]
    if found := sorted({file for match in matches for file in _data_files(match)}):
        return found
    raise UsageError(
        f"{pattern} matches no Megatron prefix (.bin and .idx) and no .npy shard in {os.getcwd()}. "
        "Check the path."
    )
