"""Find the files of a `tokenized` source: Megatron prefixes, .npy shards, .ds and flat files."""

import os
import re

from tokenmill.base.errors import UsageError
from tokenmill.base.files import stamp
from tokenmill.base.web import is_url
from tokenmill.readers.names import format_by_name, is_data_name
from tokenmill.sources.cards import Choice
from tokenmill.sources.local import Found, walk

ENDINGS = (".bin", ".npy", ".ds")
KINDS = "Megatron prefixes, .npy shards, datatrove's .ds files and flat files of ids"
FLAT = "flat"  # The `index_stamp` of a file of ids that has neither an index nor a header.
# The index caches of Megatron and its forks, which are .npy files beside the data.
CACHE = re.compile(
    r"(_indices|index-cache)/|_indexmap_|_(doc|sample|shuffle)_idx\.npy$"
    r"|[0-9a-f]{32}(-\w+Dataset-[\w-]+\.(npy|txt)|_(sample_)?index\.npy|\.dsc)$"
)
BESIDE_TOKENS = re.compile(r"(^|/)meta\.pkl$|\.metadata$|\.attribute\.parquet$")
MEGATRON_NAME = re.compile(r"_(document|sentence)\.bin$")
OTHER_FORMATS = {
    ".mds": "MDS",
    ".mds.zstd": "MDS",
    ".parquet": "Parquet",
    ".arrow": "Arrow",
    ".pt": "pickled tensors",
    ".pkl": "a pickle",
    ".npz": "a numpy archive",
    ".h5": "HDF5",
    ".hdf5": "HDF5",
    ".tfrecord": "TFRecord",
    ".tfrecords": "TFRecord",
    ".pbin": "packed by Modalities",
    ".loss": "a loss mask",
}


def index_path(path: str) -> str:
    return f"{path}.index" if path.endswith(".ds") else f"{path[:-4]}.idx"


def index_stamp(path: str) -> str:
    """The stamp of the file's index. It is empty for a .npy array, which is never cut in pieces."""
    if path.endswith(".npy"):
        with open(path, "rb") as file:
            return "" if file.read(6) == b"\x93NUMPY" else FLAT
    found = stamp(index := index_path(path))
    if found is None and MEGATRON_NAME.search(path):
        raise UsageError(f"{index} is missing, and {path} cannot be read without it. Restore it.")
    return found or FLAT


def what_it_is(name: str) -> str:
    """A remark on a file that `tokenized` cannot read."""
    if name.endswith((".idx", ".ds.index")):
        return "an index whose tokens are missing"
    return next((kind for end, kind in OTHER_FORMATS.items() if name.endswith(end)), "")


def _is_tokens(path: str) -> bool:
    return path.endswith(ENDINGS) and is_data_name(path, any_format=True)


def _belongs_to_tokens(path: str) -> bool:
    """Indexes, caches, and the text that the tokens were made from, are no data of their own."""
    owner = f"{path[:-4]}.bin" if path.endswith(".idx") else path.removesuffix(".index")
    is_text = format_by_name(path) not in (None, "parquet", "arrow")
    return bool(is_text or BESIDE_TOKENS.search(path) or (owner != path and os.path.exists(owner)))


def find_tokenized(pattern: str, own_folders: set[str]) -> Found:
    if is_url(pattern):
        raise UsageError("`tokenized` takes local files. Download them first.")
    # A prefix is named without its ending. Megatron also makes a folder of that name, for caches.
    prefix = pattern.removesuffix(".idx")
    walks = [walk(f"{prefix}.bin", _is_tokens, Choice(whole=True), own_folders)]
    if not os.path.exists(os.path.expanduser(f"{prefix}.bin")):
        walks.append(walk(pattern, _is_tokens, Choice(whole=True), own_folders))
    found = Found(walks[-1].root)
    for path in sorted({path for each in walks for path in (*each.files, *each.passed_over)}):
        if not CACHE.search(path.removeprefix(found.root)) and not _belongs_to_tokens(path):
            (found.files if _is_tokens(path) else found.passed_over).append(path)
    if not found.files:
        other = next((f" {p} is {what_it_is(p)}." for p in found.passed_over if what_it_is(p)), "")
        raise UsageError(
            f"{pattern} matches no file of tokens in {os.getcwd()}.{other} `tokenized` reads "
            f"{KINDS}. Check the path, or give the text under `files`."
        )
    return found
