"""Write a cache's arrays, either where the trainer will look or into a bundle."""

import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokenmill.base.errors import TokenmillError, notice
from tokenmill.base.files import Stored, write_bytes
from tokenmill.base.locks import exclusive
from tokenmill.bundle.manifest import CacheFiles, File
from tokenmill.formats.shard import BLOCK_TOKENS, Array
from tokenmill.formats.tables import Computed, save_array
from tokenmill.trainers.megatron.caches.arrays.blend import build_blend, is_blend_of
from tokenmill.trainers.megatron.caches.arrays.gpt import build_gpt
from tokenmill.trainers.megatron.caches.arrays.masked import build_masked
from tokenmill.trainers.megatron.caches.arrays.ordered import build_ordered_blend, build_segment
from tokenmill.trainers.megatron.caches.model import (
    BlendRecipe,
    Cache,
    GptRecipe,
    MaskedRecipe,
    SegmentRecipe,
)

T = TypeVar("T")
LOCK = ".tokenmill-index.lock"
ROUNDING = 1e-3  # Rounding cannot move a blend's score by this much.


def build_arrays(cache: Cache) -> Iterator[Array | Computed]:
    if isinstance(cache.recipe, SegmentRecipe):
        yield from build_segment(cache.recipe)
    elif isinstance(cache.recipe, BlendRecipe) and cache.recipe.order:
        yield from build_ordered_blend(cache.recipe)
    elif isinstance(cache.recipe, GptRecipe):
        yield from build_gpt(cache.recipe)
    elif isinstance(cache.recipe, MaskedRecipe):
        yield build_masked(cache.recipe)
    else:
        yield from build_blend(cache.recipe)[:2]


def for_each_array(cache: Cache, use: Callable[[str, Array | Computed], T]) -> dict[str, T]:
    """Call `use` with each name and array, and return its results. No array outlives its call."""
    arrays = build_arrays(cache)
    return {name: use(name, next(arrays)) for name in cache.arrays}


def load_array(path: str | Path) -> Array | None:
    """None if the file is damaged. Megatron would unpickle it; this never does."""
    try:
        found = np.load(path, mmap_mode="r", allow_pickle=False)
    except FileNotFoundError:
        return None
    except OSError:  # A failing disk does not show that the file is damaged.
        raise
    except Exception:  # A damaged header can fail anywhere in numpy's parser.
        return None
    return found if isinstance(found, np.ndarray) and found.ndim else None


def same_values(found: Array, wanted: Array | Computed) -> bool:
    """In either integer width, as Megatron reads both."""
    return (
        found.dtype.kind in "iu"
        and found.shape == wanted.shape
        and all(
            np.array_equal(found[at : at + BLOCK_TOKENS], wanted[at : at + BLOCK_TOKENS])
            for at in range(0, len(wanted), BLOCK_TOKENS)
        )
    )


def _is_saved(path: Path, array: Array | Computed) -> bool:
    found = load_array(path)
    return found is not None and found.dtype == array.dtype and same_values(found, array)


def holds_fair_blend(cache: Cache, folder: str | Path) -> bool:
    """Whether the folder has this blend as Megatron builds it on some kind of processor."""
    if not isinstance(cache.recipe, BlendRecipe) or cache.recipe.order:
        return False
    parts, samples = (load_array(Path(folder, cache.named(name))) for name in cache.arrays)
    return parts is not None and samples is not None and is_blend_of(cache.recipe, parts, samples)


def refuse_overdraw(caches: list[Cache]) -> None:
    """Megatron checks this only when it builds. With a prebuilt cache it would fail mid-run."""
    for cache in caches:
        blend = cache.recipe
        if not isinstance(blend, BlendRecipe) or blend.exhaustive or blend.order:
            continue
        drawn = None
        for number, (part, weight) in enumerate(zip(blend.parts, blend.weights, strict=True)):
            recipe = part.recipe
            assert not isinstance(recipe, BlendRecipe)
            holds = recipe.samples if isinstance(recipe, GptRecipe) else recipe.target
            exact = isinstance(recipe, MaskedRecipe) and recipe.exact_epochs
            # A part is picked only while it is not ahead of its weight, which bounds its draws.
            most = math.floor(weight * max(1, blend.size - 1) + ROUNDING) + 1
            if most <= holds and not exact:
                continue
            if isinstance(recipe, MaskedRecipe):
                holds = len(build_masked(recipe))
            # No part falls as many samples behind as there are parts, so this needs no replay.
            if holds < weight * blend.size - len(blend.parts):
                amount = f"about {round(weight * blend.size):,}"
            else:
                drawn = build_blend(blend)[2] if drawn is None else drawn
                if drawn[number] <= holds:
                    continue
                amount = f"{drawn[number]:,}"
            raise TokenmillError(
                f"{recipe.data.idx}: the {cache.split} blend would draw {amount} samples from "
                f"this part, which holds {holds:,}. Add data or epochs to it, change the number "
                "of samples, or raise --mid-level-dataset-surplus (megatron-core 0.13 and later)."
            )


def write_in_place(caches: list[Cache]) -> list[Path]:
    """Write each cache where the trainer looks. Returns the files that were missing or wrong."""
    refuse_overdraw(caches)
    by_folder: dict[str, list[Cache]] = {}
    for cache in caches:
        if cache.folder is not None:
            # A set in a folder that the trainer looks at first must be right too.
            first = cache.named(cache.arrays[0])
            rivals = [folder for folder in cache.looked_at_first if Path(folder, first).exists()]
            for folder in cache.folder, *rivals:
                by_folder.setdefault(folder, []).append(cache)
    written: list[Path] = []
    for folder, wanted in by_folder.items():
        with exclusive(Path(folder, LOCK), "another process that is indexing here"):
            for cache in wanted:
                written += _write_one(cache, Path(folder))
    return written


def _write_one(cache: Cache, folder: Path) -> list[Path]:
    written: list[Path] = []
    description = cache.description_name and folder / cache.named(cache.description_name)
    is_fair = functools.cache(lambda: holds_fair_blend(cache, folder))

    def save(name: str, array: Array | Computed) -> None:
        path = folder / cache.named(name)
        if path.exists():
            if _is_saved(path, array) or is_fair():
                return
            notice(f"replacing {path}: it is damaged, or was built from other data")
        if description:
            # Without a description, the trainer cannot take half-replaced arrays for a hit.
            description.unlink(missing_ok=True)
        save_array(path, array)
        written.append(path)

    for_each_array(cache, save)
    text = (cache.description or "").encode(errors="surrogateescape")
    if description and not (description.exists() and description.read_bytes() == text):
        write_bytes(description, text)
        written.append(description)
    return written


def write_portable(caches: list[Cache], folder: Path) -> tuple[list[CacheFiles], list[Stored]]:
    """Write the arrays into `folder`, each named by its checksum."""
    refuse_overdraw(caches)
    stored: dict[str, Stored] = {}

    def save(_name: str, array: Array | Computed) -> File:
        new = save_array(folder / "new.npy", array)
        path = Path(new.path).replace(folder / f"{new.checksum}.npy")
        stored[new.checksum] = Stored.of(path, new.checksum)
        return File(f"caches/{path.name}", new.size, new.checksum)

    entries = []
    for cache in caches:
        if cache.folder is not None:
            arrays = for_each_array(cache, save)
            description = cache.description, cache.description_name
            entries.append(CacheFiles(cache.split, cache.phase, cache.prefix, arrays, *description))
    return entries, list(stored.values())
