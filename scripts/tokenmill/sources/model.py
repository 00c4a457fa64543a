"""One input file of a run, local or remote."""

from msgspec import Struct


class InputFile(Struct, omit_defaults=True):
    # The path from its source's root. Sampling ranks documents by it, so moving a whole source
    # changes no sample.
    name: str
    path: str
    size: int | None
    stamp: str  # Its size and time, or a remote file's pinned version.
    url: str | None = None
    checksum: str | None = None
    index_stamp: str = ""  # For a file of tokens that can be cut in pieces, its index's stamp.
