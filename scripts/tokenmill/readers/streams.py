"""Turn a file's bytes into runs of whole UTF-8 lines: decompress, decode and cut them."""

import codecs
import io
import re
import sys
from collections.abc import Callable, Iterator
from itertools import chain
from tempfile import SpooledTemporaryFile
from typing import Any, BinaryIO

from tokenmill.base.errors import InputError
from tokenmill.base.files import read_blocks
from tokenmill.readers.model import BLOCK, damaged

Chunks = Iterator[bytes]
# The name of a file in an archive, and its bytes, or None for a link or a device.
Member = tuple[str, Chunks | None]
HEAD = 1 << 16
MAGIC = {
    "gzip": rb"\x1f\x8b",
    # The second pattern is a skippable frame, with which pzstd starts its files.
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
}


def compression_of(head: bytes) -> str | None:
    return next((name for name, magic in MAGIC.items() if re.match(magic, head)), None)


def _codec(name: str) -> tuple[Callable[[], Any], Any]:
    """A maker of decompressors for one member each, and the error that they raise."""
    if name == "gzip":
        from isal import igzip_lib

        return lambda: igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), igzip_lib.IsalError
    if name == "bzip2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if name == "xz":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    long_window = {int(zstd.DecompressionParameter.window_log_max): 31}
    return lambda: zstd.ZstdDecompressor(options=long_window), zstd.ZstdError


def decompress(path: str, chunks: Chunks, name: str) -> Chunks:
    """Every member, or an error. The libraries' file readers stop quietly at a damaged one."""
    new, failure = _codec(name)
    member: Any = None
    position = 0
    for data in chunks:
        position += len(data)
        while data or (member is not None and not member.needs_input):
            if member is None:
                if not (data := data.lstrip(b"\0")):  # Zeros may pad the gap between members.
                    break
                member = new()
            try:
                output, data = member.decompress(data, BLOCK), b""
            except failure as error:
                cause = f"the {name} data is corrupt before byte {position:,} ({error})"
                raise damaged(path, cause) from None
            if output:
                yield output
            if member.eof:
                data = member.unused_data
                member = None
    if member is not None:
        raise damaged(path, f"the {name} data is truncated at byte {position:,}")


def peek(chunks: Chunks) -> tuple[bytes, Chunks]:
    head = b""
    while len(head) < HEAD and (chunk := next(chunks, None)) is not None:
        head += chunk
    return head[:HEAD], chain([head], chunks)


class ChunkFile(io.RawIOBase):
    """Chunks as a file that can be read once, from start to end."""

    def __init__(self, chunks: Chunks) -> None:
        self.chunks, self.rest = filter(None, chunks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.rest = self.rest or memoryview(next(self.chunks, b""))
        size = min(len(buffer), len(self.rest))
        buffer[:size], self.rest = self.rest[:size], self.rest[size:]
        return size


def as_file(chunks: Chunks) -> BinaryIO:
    return io.BufferedReader(ChunkFile(chunks), HEAD)


def to_utf8(path: str, chunks: Chunks, encoding: str | None) -> Chunks:
    """Convert from `encoding`, and end lines with a line feed. None leaves the bytes alone."""
    if encoding is None:
        yield from chunks
        return
    errors = "surrogatepass" if encoding.startswith("utf") else "strict"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), True)
    try:
        for chunk in chunks:
            yield decoder.decode(chunk).encode(errors="surrogatepass")
        yield decoder.decode(b"", final=True).encode(errors="surrogatepass")
    except UnicodeError as error:
        raise not_in(encoding, path, error) from None


def not_in(encoding: str, path: str, error: UnicodeError) -> InputError:
    return InputError(
        f"{path}: it is not whole {encoding} text ({error}). Set `encoding`, or mend the file."
    )


def line_start(file: BinaryIO, offset: int) -> int:
    """The first offset at or after `offset` where a line starts."""
    if offset == 0:
        return 0
    position = file.seek(offset - 1)
    for block in read_blocks(file, size=HEAD):
        if (found := block.find(b"\n")) >= 0:
            return position + found + 1
        position += len(block)
    return position


def whole_lines(chunks: Chunks, limit: int) -> Iterator[bytes | None]:
    """Runs of whole lines, and None in place of each line longer than `limit`.

    The last run may lack its line feed. A long line waits on disk, so one that is refused was
    never held in memory.
    """
    with SpooledTemporaryFile(max_size=16 << 20) as start:
        skipping = False
        for chunk in _no_longer_than(chunks, limit):
            end = chunk.find(b"\n")
            if not skipping and start.tell() + (len(chunk) if end < 0 else end) > limit:
                skipping = True
                yield None
            if end < 0:
                if not skipping:
                    start.write(chunk)
                continue
            cut = chunk.rfind(b"\n") + 1
            view = memoryview(chunk)
            start.seek(0)
            lines = bytes(view[end + 1 : cut]) if skipping else start.read() + view[:cut]
            start.seek(0)
            start.truncate()
            start.write(view[cut:])
            skipping = False
            if lines:
                yield lines
        if start.tell() and not skipping:
            start.seek(0)
            yield start.read()


def _no_longer_than(chunks: Chunks, limit: int) -> Chunks:
    for chunk in chunks:
        for at in range(0, len(chunk), limit):
            yield chunk[at : at + limit]
