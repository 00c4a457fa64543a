"""Fetch just enough of a remote file to read its first records, into a file with holes."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from tokenmill.base import web
from tokenmill.base.errors import TokenmillError
from tokenmill.download.demo import demo_file
from tokenmill.readers.model import ReadOptions
from tokenmill.sources.lockfile import filesystem_error, open_filesystem
from tokenmill.sources.model import InputFile
from tokenmill.sources.presets import DEMO_SCHEME

START_BYTES = 2 << 20
COLUMN_BYTES = 4 << 20  # This holds a Parquet column's dictionary and its first page.


def _read_range(url: str, start: int, size: int) -> bytes:
    if not web.is_http(url):
        filesystem, path = open_filesystem(url)
        try:
            return bytes(filesystem.cat_file(path, start, start + size))
        except Exception as error:  # Each of fsspec's file systems raises its own errors.
            raise filesystem_error(url, error) from None
    with web.new_session() as session:
        headers = {"Range": f"bytes={start}-{start + size - 1}"}
        answer = web.with_retries(lambda: web.send(session, "GET", url, headers, stream=True))
        with closing(answer):
            if start and answer.status_code != 206:
                raise TokenmillError(
                    f"{web.redact(url)} is not served in parts. Run the target `download` first."
                )
            return bytes(answer.raw.read(size))


def _parquet_ranges(path: Path, options: ReadOptions) -> Iterator[tuple[int, int]]:
    """The start of each column that is read, in the first row group."""
    import pyarrow.parquet as pq

    from tokenmill.readers.columnar import columns_to_read

    file = pq.ParquetFile(path)
    names = tuple(f"{name}." for name in columns_to_read(file.schema_arrow.names, options))
    group = file.metadata.row_group(0)
    for part in map(group.column, range(group.num_columns)):
        if f"{part.path_in_schema}.".startswith(names):
            start = part.dictionary_page_offset or part.data_page_offset
            yield start, min(part.total_compressed_size, COLUMN_BYTES)


def fetch_start(file: InputFile, options: ReadOptions, path: Path) -> bool:
    """Returns whether `path` is the whole file."""
    url, size = file.url or "", file.size or 0
    if url.startswith(DEMO_SCHEME):
        demo_file(url.removeprefix(DEMO_SCHEME), path)
        return True
    path.write_bytes(head := _read_range(url, 0, min(size or START_BYTES, START_BYTES)))
    if len(head) == size or len(head) < START_BYTES:
        return True

    def copy(start: int, length: int) -> bytes:
        with path.open("r+b") as out:
            out.seek(start)
            out.write(data := _read_range(url, start, length))
        return data

    # These formats are read from an index at their end.
    if head.startswith((b"PAR1", b"PK", b"ARROW1", b"\xff\xff\xff\xff")) and size:
        tail = copy(size - START_BYTES, START_BYTES)
        if head.startswith(b"PAR1") and tail.endswith(b"PAR1"):
            if (footer := int.from_bytes(tail[-8:-4], "little") + 8) > START_BYTES:
                copy(max(0, size - footer), footer)
            for start, length in _parquet_ranges(path, options):
                if start + length > START_BYTES:
                    copy(start, length)
    return False
