"""Short ways to resolve a source in the working directory."""

import os
from pathlib import Path

from support import write_jsonl
from tokenmill.config.model import Source
from tokenmill.sources.lockfile import LockFile
from tokenmill.sources.resolve import resolve

RECORD = b'{"text": "a"}\n'


def listed(**settings):
    lock = LockFile()
    try:
        return resolve(Source(**settings), lock, "downloads", {os.path.realpath("results")}, 0)
    finally:
        lock.save()


def names(**settings):
    return [file.name for file in listed(**settings).files]


def touch(*paths):
    for path in paths:
        write_jsonl(Path(path), ["a"])
