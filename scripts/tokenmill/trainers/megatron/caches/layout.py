"""Every cache that a training command will ask for. Nothing is built or written here."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from tokenmill.base.errors import UsageError
from tokenmill.bundle.order import Order, find_order
from tokenmill.formats.indexed import Indexed
from tokenmill.trainers.megatron.caches import core, legacy
from tokenmill.trainers.megatron.caches.model import BlendRecipe, Cache, SegmentRecipe
from tokenmill.trainers.megatron.command.counts import count_samples
from tokenmill.trainers.megatron.command.data_paths import DataPaths
from tokenmill.trainers.megatron.command.flags import CORE, Trainer
from tokenmill.trainers.megatron.command.following import check_flags


def _order_of(paths: DataPaths, opened: Callable[[str], Indexed]) -> Order | None:
    """The order whose segments the paths name, if they name any."""
    every = [(split, opened(p)) for split, blend in paths.blends.items() for p in blend.prefixes]
    if not (segments := [(split, data) for split, data in every if data.canary_tokens]):
        return None
    folder = Path(segments[0][1].idx).parents[1]
    order = find_order(folder)
    wanted = [("train", folder / f"{s.prefix}.idx") for s in order.segments] if order else []
    named = [(split, Path(d.idx)) for split, d in every if split == "train" or d.canary_tokens]
    if named != wanted:
        raise UsageError(
            f"{segments[0][1].idx} is a segment of an order, which must be read whole and alone. "
            "Use the --train-data-path that `tokenmill stage` prints for its bundle."
        )
    return order


def _following(top: Cache, order: Order) -> Cache:
    if isinstance(top.recipe, SegmentRecipe):
        return replace(top, recipe=replace(top.recipe, alone=order))
    assert isinstance(top.recipe, BlendRecipe)
    return replace(top, recipe=replace(top.recipe, order=order))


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
    if order := _order_of(paths, open_prefix):
        check_flags(trainer, order)
    wanted = [("train", samples, phase) for phase, samples in enumerate(counts.phases)]
    caches: list[Cache] = []
    for split, samples, phase in [*wanted, ("valid", counts.valid, 0), ("test", counts.test, 0)]:
        if split in paths.blends:
            family = core if trainer.kind in CORE else legacy
            for top in family.caches_for(trainer, paths, split, samples, open_prefix):
                top = _following(top, order) if order and split == "train" else top
                parts = top.recipe.parts if isinstance(top.recipe, BlendRecipe) else []
                caches += [replace(found, phase=phase) for found in (*parts, top)]
    return caches
