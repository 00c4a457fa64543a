"""Every cache that a training command will ask for. Nothing is built or written here."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from tokenmill.formats.indexed import Indexed
from tokenmill.trainers.megatron import core, legacy
from tokenmill.trainers.megatron.caches import BlendRecipe, Cache
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.data_paths import DataPaths
from tokenmill.trainers.megatron.flags import CORE, Trainer


def lay_out(
    trainer: Trainer, paths: DataPaths, locate: Callable[[str], str] = lambda prefix: prefix
) -> list[Cache]:
    """Parts come before their blends. `locate` maps a prefix as spelled to where it is now."""

    @cache
    def open_prefix(prefix: str) -> Indexed:
        data = Indexed(locate(prefix))
        data.verify_bin()
        return data

    counts = count_samples(trainer)
    wanted = [("train", samples, phase) for phase, samples in enumerate(counts.phases)]
    caches: list[Cache] = []
    for split, samples, phase in [*wanted, ("valid", counts.valid, 0), ("test", counts.test, 0)]:
        if split in paths.blends:
            family = core if trainer.kind in CORE else legacy
            for top in family.caches_for(trainer, paths, split, samples, open_prefix):
                parts = top.recipe.parts if isinstance(top.recipe, BlendRecipe) else []
                caches += [replace(found, phase=phase) for found in (*parts, top)]
    return caches
