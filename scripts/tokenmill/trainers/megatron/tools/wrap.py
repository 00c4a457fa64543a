"""`tokenmill index --bundle`: copy a user's own prefixes into a bundle, with their caches."""

from pathlib import Path

from tokenmill.base.errors import UsageError
from tokenmill.base.files import Stored, atomic, draft_of, read_blocks, remove
from tokenmill.bundle.assemble import assemble, fill_bundle
from tokenmill.bundle.manifest import CACHE, DATA, MANIFEST, Part, Prepared, read_manifest
from tokenmill.trainers.megatron.caches.build import refuse_overdraw
from tokenmill.trainers.megatron.caches.layout import lay_out
from tokenmill.trainers.megatron.caches.model import BlendRecipe, GptRecipe, SegmentRecipe
from tokenmill.trainers.megatron.caches.portable import build_caches
from tokenmill.trainers.megatron.command.data_paths import Blend, DataPaths, per_split_flags
from tokenmill.trainers.megatron.command.flags import OLD_BERT, PER_SPLIT, Trainer
from tokenmill.trainers.megatron.tools.id_range import require_ids_in_vocabulary


def _copy(source: str, target: Path) -> Stored:
    """With a hard link instead, preprocessing again would rewrite the bundle in place."""
    with open(source, "rb") as file, atomic(target) as out:
        for block in read_blocks(file):
            out.write(block)
    return out.stored()


def _with_bundle_paths(trainer: Trainer, paths: DataPaths, names: dict[str, str]) -> Prepared:
    old_bert = trainer.kind in OLD_BERT

    def words(blend: Blend) -> list[str]:
        moved = [f"{CACHE if old_bert else DATA}/{names[prefix]}" for prefix in blend.prefixes]
        return Blend(moved, blend.weights).words()

    if paths.shared:
        flags = {"--data-path": words(paths.blends["train"])}
    else:
        flags = {PER_SPLIT[split]: words(blend) for split, blend in paths.blends.items()}
    if paths.split:
        flags["--split"] = [paths.split]
    if old_bert:
        return Prepared(trainer, flags, beside={name: name for name in names.values()})
    return Prepared(trainer, flags | {"--data-cache-path": [CACHE]})


def wrap_as_bundle(trainer: Trainer, paths: DataPaths, out: Path) -> None:
    held = {path.name for path in out.iterdir()} if out.exists() else set()
    if out.is_symlink() or (held and held != {MANIFEST, "data", "caches"}):
        raise UsageError(f"{out} exists, and was not made by `index --bundle`. Name a new folder.")
    if held:
        read_manifest(out)
    refuse_overdraw(caches := lay_out(trainer, paths))
    if any(isinstance(cache.recipe, SegmentRecipe) for cache in caches):
        raise UsageError("these prefixes are the segments of an order. Copy their own bundle.")
    prefixes = dict.fromkeys(prefix for blend in paths.blends.values() for prefix in blend.prefixes)
    require_ids_in_vocabulary(trainer, prefixes)
    names = {prefix: f"{n:03d}-{Path(prefix).name}" for n, prefix in enumerate(prefixes)}
    splits: dict[str, list[Part]] = {}
    for cache in caches:
        if not isinstance(recipe := cache.recipe, BlendRecipe) and not cache.phase:
            data, start, stop = recipe.data, recipe.start, recipe.stop
            gpt = isinstance(recipe, GptRecipe)  # It counts sequences, and the others documents.
            sequences = [start, stop] if gpt else data.first_sequences[[start, stop]].tolist()
            tokens = data.count_tokens(*sequences)
            blend, parts = paths.blends[cache.split], splits.setdefault(cache.split, [])
            weight = blend.weights[len(parts)] if blend.weights else float(tokens)
            name = names[cache.prefix]
            parts.append(Part(name, name, stop - start, tokens, weight, start, gpt))
    draft, previous = draft_of(out), draft_of(out.with_name(f"{out.name}.old"))
    try:
        copies = {
            name + end: _copy(prefix + end, draft / "data" / (name + end))
            for prefix, name in names.items()
            for end in (".bin", ".idx")
        }
        built = build_caches(_with_bundle_paths(trainer, paths, names), draft / "data", draft)
        trainers, flags = {trainer.kind: built.training}, per_split_flags(splits)
        fill_bundle(draft, assemble(out.name, copies, splits, trainers, built.files, flags)[1])
        if out.exists():
            out.rename(previous)
        draft.rename(out)
    finally:
        remove(draft)
        remove(previous)
