"""Build caches for a bundle: arrays that suit any node, and descriptions with placeholders."""

from pathlib import Path

import msgspec

from tokenmill.base.files import remove
from tokenmill.bundle.manifest import Prepared
from tokenmill.trainers.interface import Built
from tokenmill.trainers.megatron.caches.build import write_portable
from tokenmill.trainers.megatron.caches.layout import lay_out
from tokenmill.trainers.megatron.caches.model import Cache
from tokenmill.trainers.megatron.command.data_paths import parse_data_paths
from tokenmill.trainers.megatron.command.flags import Trainer


def caches_of(prepared: Prepared, data: Path) -> list[Cache]:
    """The caches that the trainer needs, for data that is now in the folder `data`."""
    trainer = Trainer.of(prepared.trainer).with_flags(prepared.tokenizer_flags)
    paths = parse_data_paths(trainer, prepared.data_flags)
    return lay_out(trainer, paths, lambda prefix: str(data / prepared.data_prefix(prefix)))


def build_caches(prepared: Prepared, data: Path, folder: Path) -> Built:
    caches = caches_of(prepared, data)
    remove(folder / "caches")
    entries, files = write_portable(caches, folder / "caches")
    return Built(training=msgspec.structs.replace(prepared, caches=entries), files=files)
