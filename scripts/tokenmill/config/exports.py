"""The registry of exports. A new one is a row here, and the file of that name in export/."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import defstruct

from tokenmill.base.sections import Positive, Section


class PackedMds(Section, kw_only=True):
    length: Positive | None = None


class ExportFormat(NamedTuple):
    settings: Any = bool  # The type of its key under `export`.
    copies: int = 1  # Its size, as a multiple of the training set's.
    marks_padding: bool = False  # Whether it can tell a trainer which tokens are padding.
    takes_mask: bool = False  # Whether it can tell which tokens of a chat are scored.
    is_one_file: bool = False  # If so, only a large run has jobs that each `write` some files.
    opens_all: bool = False  # Whether a job keeps the lengths of all documents, not of one part.
    # What its bytes depend on, besides its own settings and the training set.
    also_from: Callable[[Any], object] = lambda config: False


EXPORTS = {
    "mds": ExportFormat(PackedMds | None, copies=2, opens_all=True),
    "flat": ExportFormat(is_one_file=True, takes_mask=True),
    "parquet": ExportFormat(marks_padding=True, takes_mask=True),
    "nanotron": ExportFormat(also_from=lambda config: config.tokenizer.source),
}

if TYPE_CHECKING:

    class Export(Section):
        def __getattr__(self, name: str) -> Any: ...
else:
    _fields = [(n, f.settings, False if f.settings is bool else None) for n, f in EXPORTS.items()]
    _fields.append(("text", bool, False))  # It is made of the raw files, and is not staged.
    Export = defstruct("Export", _fields, bases=(Section,), kw_only=True)
