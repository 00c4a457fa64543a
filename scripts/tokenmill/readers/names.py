"""What a file's name says about it: its format, and whether it is data at all."""

import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from tokenmill.base.errors import name_some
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
# Files that lie beside a corpus and hold none of it: media, logs, checksums and other tools' marks.
NEVER_TEXT = re.compile(
    r".*\.(png|jpe?g|gif|webp|svg|ico|bmp|tiff?|mp[34]|wav|flac|ogg|log|out|err|lock|pyc|md5|crc"
    r"|sha\d*(sum)?|sig|asc|cff|bib|model|tiktoken|safetensors|done|completed?)"
    r"|_(common_)?metadata|_(started|committed)_\w+|thumbs\.db|desktop\.ini|.*:zone\.identifier"
    r"|(snake|make|docker)file|(readme|licen[sc]e)[-._].*|copying|authors|citation|version",
    re.IGNORECASE,
)
# A few scripts and settings come with many a corpus. More than that may be a corpus of code.
HELPER = re.compile(r".*\.(py|sh|sbatch|slurm|ipynb|ya?ml|toml|cfg|ini)", re.IGNORECASE)
MOST_HELPERS = 20
PASSED_OVER = "passed over, as not data: "
# The words by which `datasets` tells a split from the name of a file or a folder.
HELD_OUT = re.compile(
    r"(^|[-._ /0-9])(test|testing|eval|evaluation|validation|valid|val|dev)[-._ /0-9]"
)
TRAIN = re.compile(r"(^|[-._ /0-9])(train|training)[-._ /0-9]")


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


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") and part.strip(".") for part in name.split("/"))


def may_hold_data(unread: Iterable[str]) -> list[str]:
    """The unread files whose names suggest that they hold data. A folder's name ends in /."""
    bases = ((name, name.rpartition("/")[2]) for name in unread if not is_hidden(name))
    left = {n: base for n, base in bases if _may_be_data(base) and not NEVER_TEXT.fullmatch(base)}
    helpers = {name for name, base in left.items() if HELPER.fullmatch(base)}
    harmless = helpers if len(helpers) <= MOST_HELPERS else set()
    return [name for name, base in left.items() if base and name not in harmless]


def passed_over_notice(names: Iterable[str]) -> list[str]:
    listed = sorted(names)
    return [PASSED_OVER + name_some(listed, 40)] if listed else []


def passed_over_in(notices: Iterable[str]) -> list[str]:
    """Lock files and receipts up to e90833e have the names of unread files only in a notice."""
    lists = (text.partition(PASSED_OVER)[2] for text in notices if PASSED_OVER in text)
    return [name for text in lists for name in re.sub(r" and \d+ more$", "", text).split(", ")]


def held_out_among(names: Collection[str], all_text: bool = False) -> list[str]:
    """The files that are named like test or validation data, unless all of them are.

    A text file is often one document, and test_plan.md is no split. So such a file counts only if
    the word is all that tells it from a training file, as in wiki.test.raw or test/1.txt.
    """
    words = {name: word for name in names if (word := HELD_OUT.search(name.lower()))}
    if len(words) in (0, len(names)):
        return []

    def before(word: re.Match[str] | None) -> str | None:
        """All that precedes the word, if only numbers follow it in that part of the path."""
        is_last = word and re.match(r"[-_ 0-9]*[./]|[-_]\d+-of-", word.string[word.end(2) :])
        return word.string[: word.start(2)] if word and is_last else None

    trains = {before(TRAIN.search(name.lower())) for name in names} - {None}
    is_text = {name: all_text or format_by_name(name) == "text" for name in words}
    return [name for name, word in words.items() if not is_text[name] or before(word) in trains]
