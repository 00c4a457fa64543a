"""Rough figures for data that has not been read yet. docs/performance.md gives their basis."""

from tokenmill.readers.names import format_by_name, is_compressed_name
from tokenmill.sources.model import InputFile

TEXT_PER_COMPRESSED_BYTE = 2.4
TEXT_PER_PARQUET_BYTE = 1.6
TEXT_PER_PLAIN_BYTE = 0.9
BYTES_PER_TOKEN = 4.0
FAST_BYTES_PER_SECOND = 20e6
SLOW_BYTES_PER_SECOND = 1e6  # This is a reference tokenizer on a busy node.
UNKNOWN_SIZE = 1_000_000


def text_bytes(file: InputFile, size: int | None = None) -> float:
    if file.index_stamp:
        ratio = BYTES_PER_TOKEN / 2  # Most prefixes have ids of two bytes.
    elif is_compressed_name(file.path) or file.path.lower().endswith((".zip", ".tgz")):
        ratio = TEXT_PER_COMPRESSED_BYTE
    elif format_by_name(file.path) == "parquet":
        ratio = TEXT_PER_PARQUET_BYTE
    else:
        ratio = TEXT_PER_PLAIN_BYTE
    return ratio * (size or (UNKNOWN_SIZE if file.size is None else file.size))


def file_tokens(file: InputFile) -> float:
    return text_bytes(file) / BYTES_PER_TOKEN
