"""tokenmill: from raw text corpora to training data that is ready on every node."""

from importlib import import_module
from typing import TYPE_CHECKING

from tokenmill.base.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.api import Batches, once, open, rows, stage

__all__ = ["Batches", "TokenmillError", "once", "open", "rows", "stage"]


def __getattr__(name: str) -> object:
    # Imported on first use, since every job and `tokenmill --help` load this file.
    if name == "hf":
        return import_module("tokenmill.hf")
    if name in __all__:
        from tokenmill import api

        return getattr(api, name)
    raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
