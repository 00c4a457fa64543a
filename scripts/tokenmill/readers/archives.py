"""Give the files within a tar or zip archive as streams. Nothing is unpacked under its name."""

import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from tokenmill.base.progress import Advance
from tokenmill.readers.model import BLOCK, damaged
from tokenmill.readers.streams import Chunks, Member, as_file

# zipfile raises the last two for a member that is encrypted, or packed by a method that it lacks.
FAILURES = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    ValueError,
    NotImplementedError,
    RuntimeError,
)


@contextmanager
def _explained(place: str) -> Iterator[None]:
    try:
        yield
    except FAILURES as error:
        raise damaged(place, f"the archive is truncated, corrupt or locked ({error})") from None


def _chunks(place: str, file: IO[bytes]) -> Chunks:
    with _explained(place), file:
        while chunk := file.read(BLOCK):
            yield chunk


def tar_members(place: str, chunks: Chunks) -> Iterator[Member]:
    closed = False

    class StrictHeader(tarfile.TarInfo):
        """tarfile takes a damaged or missing header for the archive's end, and stops quietly."""

        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> Any:
            nonlocal closed
            was_closed, closed = closed, False
            try:
                return super().fromtarfile(tar)
            except tarfile.HeaderError as error:
                closed = type(error).__name__ == "EOFHeaderError"
                if closed or (was_closed and type(error).__name__ == "EmptyHeaderError"):
                    raise
                raise tarfile.ReadError(f"{error} at byte {tar.offset:,}") from None

    # With `ignore_zeros`, archives that were joined by `cat` are read to the end of the last one.
    with (
        _explained(place),
        tarfile.open(
            fileobj=as_file(chunks),
            mode="r|",
            tarinfo=StrictHeader,
            ignore_zeros=True,
            errors="replace",
        ) as tar,
    ):
        while member := tar.next():
            vars(tar)["members"].clear()  # tarfile would keep millions of headers in memory.
            if not member.isdir():
                file = tar.extractfile(member) if member.isfile() else None
                yield member.name, file and _chunks(place, file)


def zip_members(place: str, path: str, advance: Advance) -> Iterator[Member]:
    with _explained(place), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                is_link = member.external_attr >> 28 == 0o12
                yield member.filename, None if is_link else _chunks(place, archive.open(member))
            advance(member.compress_size)
