"""Gather a shard's documents, then give the shard, its sidecar and its receipt their names."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from tokenmill.base.files import check_guards, checksum, drafted, is_in_memory, read_blocks
from tokenmill.formats.receipt import Receipt, receipt_path, sidecar_path
from tokenmill.formats.shard import BLOCK_TOKENS, Array, narrowest
from tokenmill.formats.sidecar import SidecarWriter
from tokenmill.formats.tables import save_blocks

SPOOL_BYTES_PER_BYTE = 16  # This leaves room for well-compressed input, and for other jobs' spools.
SPOOL_IN_MEMORY = 256 << 20


def spool_folder(shard: Path, input_bytes: int) -> Path:
    """The node's temporary disk, unless it lacks room, or counts towards the job's memory."""
    folder, most = Path(tempfile.gettempdir()), SPOOL_BYTES_PER_BYTE * input_bytes
    if shutil.disk_usage(folder).free < most or (most > SPOOL_IN_MEMORY and is_in_memory(folder)):
        return shard.parent
    return folder


class ShardWriter:
    """Lengths come first in a shard but are known last, so both parts wait in nameless files."""

    def __init__(
        self, receipt: Receipt, sidecar: SidecarWriter, lengths: IO[bytes], tokens: IO[bytes]
    ) -> None:
        self.receipt, self.sidecar = receipt, sidecar
        self.spools = ((lengths, np.dtype("<i4")), (tokens, narrowest(receipt.vocab_size)))

    def append(self, ids: Array, **columns: Array) -> None:
        """Add some documents: all their ids, and their columns of the sidecar."""
        for (spool, dtype), values in zip(self.spools, (columns["tokens"], ids), strict=True):
            spool.write(values.astype(dtype, copy=False).data)
        self.sidecar.append(**columns)
        self.receipt.documents += len(columns["tokens"])
        self.receipt.tokens += len(ids)

    def blocks(self) -> Iterator[Array]:
        yield np.array([self.receipt.documents])
        for spool, dtype in self.spools:
            spool.seek(0)
            for block in read_blocks(spool, size=BLOCK_TOKENS):
                yield np.frombuffer(block, dtype)


@contextmanager
def new_shard(
    path: Path,
    tokens_at: Path,
    receipt: Receipt,
    dtype: str,
    input_bytes: int,
    more_columns: Sequence[str] = (),
) -> Iterator[ShardWriter]:
    """If the block ends well, store the shard `path` under `tokens_at`, and complete `receipt`."""
    with (
        drafted(sidecar_path(path)) as draft,
        tempfile.TemporaryFile(dir=(folder := spool_folder(path, input_bytes))) as lengths,
        tempfile.TemporaryFile(dir=folder) as tokens,
    ):
        writer = ShardWriter(receipt, SidecarWriter(draft, more_columns), lengths, tokens)
        yield writer
        writer.sidecar.close()
        check_guards()
        # The old receipt goes first, so that it never stands beside another shard.
        receipt_path(path).unlink(missing_ok=True)
        values, wide = 1 + receipt.documents + receipt.tokens, np.dtype(dtype).newbyteorder("<")
        stored = save_blocks(tokens_at, writer.blocks(), wide, rows=values)
        receipt.size, receipt.checksum = stored.size, stored.checksum
        receipt.sidecar_checksum = checksum(draft)
