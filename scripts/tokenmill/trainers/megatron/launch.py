"""The commands that join indexing with publishing: `exec` and `index --bundle`."""

from pathlib import Path

import msgspec

from tokenmill.bundle.manifest import CACHE, DATA, MANIFEST, Part, Training, read_manifest
from tokenmill.errors import UsageError, name_some, notice
from tokenmill.files import Stored, atomic, digest, draft_of, read_blocks, remove
from tokenmill.plan.records import Indexes, run_step
from tokenmill.publish.bundle import assemble, fill_bundle
from tokenmill.publish.stage import Stager
from tokenmill.trainers.megatron.caches import Cache, GptRecipe
from tokenmill.trainers.megatron.data_paths import PER_SPLIT, Blend, DataPaths
from tokenmill.trainers.megatron.flags import (
    CORE,
    FLAGS,
    OLD_BERT,
    SPLITS,
    Trainer,
    parse_trainer,
    replace_data_flags,
)


def _as_commanded(training: Training, command: list[str]) -> Training:
    """`training` with the flags that the command really has."""
    planned = training.trainer
    typed = parse_trainer(planned.kind, planned.version, command, planned.pasted)
    if not (typed.has("--train-iters") or typed.has("--train-samples")):
        # A wrapper script holds the rest of the flags, so the bundle's are the best guess.
        typed = planned.with_flags(typed.flags)
    elif not typed.has("--tokenizer-type"):
        named = {name: v for name, v in planned.flags.items() if FLAGS[name].role == "tokenizer"}
        typed = msgspec.structs.replace(typed, flags=named | typed.flags)
    offered = {} if typed.has("--tokenizer-type") else training.tokenizer_flags
    supplied = {name: values for name, values in offered.items() if not typed.has(name)}
    return msgspec.structs.replace(training, trainer=typed, tokenizer_flags=supplied)


def _notice_repeats(caches: list[Cache]) -> None:
    """`max_epochs` held for the config's flags, and Megatron repeats data without a word."""
    epochs = {
        Path(recipe.data.idx).stem: (recipe.target or 0) * recipe.length / recipe.tokens
        for cache in caches
        if cache.split == "train" and isinstance(recipe := cache.recipe, GptRecipe)
    }
    if repeated := [f"{part} {times:.1f} times" for part, times in epochs.items() if times >= 1.05]:
        notice(f"this command repeats data: it reads {name_some(repeated)}")


def _with_caches(stager: Stager, planned: Training, real: Training) -> Training:
    from tokenmill.index.job import build_indexes, caches_of
    from tokenmill.plan.tokenizer import compare_tokenizers
    from tokenmill.tokenizer.vocabulary import load_vocabulary

    if (stager.data / "tokenizer").is_dir():
        compare_tokenizers(real.trainer, load_vocabulary(stager.data / "tokenizer"))
    caches = caches_of(real, stager.data)
    asked = [(cache.description, cache.arrays) for cache in caches if cache.folder]
    head = "--bert-no-binary-head"  # old BERT's file names leave it out
    if real.trainer.has(head) == planned.trainer.has(head) and asked == [
        (cache.description, list(cache.arrays)) for cache in planned.caches
    ]:
        return planned
    _notice_repeats(caches)

    def build() -> Indexes:
        notice("the command's flags would miss the bundle's cache, so one is built for them")
        return build_indexes(real, stager.data, folder)

    key = digest(real, stager.manifest.data_digest)
    folder = stager.root / f"built-{key}"
    built = run_step(folder / "index.json", "", key, Indexes, build).training
    stager.folders.append(folder.name)
    arrays = {folder / file.path: file for cache in built.caches for file in cache.arrays.values()}
    stager.store.fetch(arrays, stager.verify)
    return built


def prepare_command(stager: Stager, name: str | None, command: list[str]) -> list[str]:
    """Stage, and return `command` with data flags that are sure to hit a cache."""
    training = stager.manifest.pick(name)
    stager.stage_data([training] if training else [])
    if training is None:
        notice(
            "the bundle has no trainer, so no index cache is staged, and Megatron builds one on "
            "rank 0 only. For several nodes, add `trainers` to the config and run again"
        )
    elif training.caches:
        real = _as_commanded(training, command)
        if real.trainer.flags != training.trainer.flags:
            training = _with_caches(stager, training, real)
    flags = stager.stage_caches(training).flags
    stager.hold()
    return replace_data_flags(command, flags, training.trainer.kind if training else "")


def _copy(source: str, target: Path) -> Stored:
    """Not a hard link: preprocessing again would rewrite the bundle in place."""
    with open(source, "rb") as file, atomic(target) as out:
        for block in read_blocks(file):
            out.write(block)
    return out.stored()


def _portable_training(trainer: Trainer, paths: DataPaths, names: dict[str, str]) -> Training:
    old_bert = trainer.kind in OLD_BERT

    def words(blend: Blend) -> list[str]:
        moved = [f"{CACHE if old_bert else DATA}/{names[prefix]}" for prefix in blend.prefixes]
        return Blend(moved, blend.weights).words()

    if paths.shared:
        flags = {"--data-path": words(paths.blends["train"])}
    else:
        named = zip(SPLITS, PER_SPLIT, strict=True)
        flags = {flag: words(paths.blends[split]) for split, flag in named if split in paths.blends}
    if paths.split and (paths.shared or trainer.kind not in CORE):
        flags["--split"] = [paths.split]
    if old_bert:
        return Training(trainer, flags, beside={name: name for name in names.values()})
    return Training(trainer, flags | {"--data-cache-path": [CACHE]})


def wrap_as_bundle(trainer: Trainer, paths: DataPaths, out: Path) -> None:
    from tokenmill.index.job import build_indexes
    from tokenmill.trainers.megatron.build import refuse_overdraw
    from tokenmill.trainers.megatron.caches import BlendRecipe, GptRecipe
    from tokenmill.trainers.megatron.layout import lay_out

    held = {path.name for path in out.iterdir()} if out.exists() else set()
    if out.is_symlink() or (held and held != {MANIFEST, "data", "caches"}):
        raise UsageError(f"{out} exists, and was not made by `index --bundle`. Name a new folder.")
    if held:
        read_manifest(out)
    refuse_overdraw(caches := lay_out(trainer, paths))
    prefixes = dict.fromkeys(prefix for blend in paths.blends.values() for prefix in blend.prefixes)
    names = {prefix: f"{n:03d}-{Path(prefix).name}" for n, prefix in enumerate(prefixes)}
    splits: dict[str, list[Part]] = {}
    for cache in caches:
        if not isinstance(recipe := cache.recipe, BlendRecipe) and not cache.phase:
            gpt, data, span = (
                isinstance(recipe, GptRecipe),
                recipe.data,
                (recipe.start, recipe.stop),
            )
            tokens = data.count_tokens(
                *(span if gpt else map(int, data.first_sequences[list(span)]))
            )
            blend, parts = paths.blends[cache.split], splits.setdefault(cache.split, [])
            weight = blend.weights[len(parts)] if blend.weights else float(tokens)
            name = names[cache.prefix]
            parts.append(Part(name, name, span[1] - span[0], tokens, weight, span[0], gpt))
    draft, previous = draft_of(out), draft_of(out.with_name(f"{out.name}.old"))
    try:
        copies = {
            name + end: _copy(prefix + end, draft / "data" / (name + end))
            for prefix, name in names.items()
            for end in (".bin", ".idx")
        }
        indexes = build_indexes(_portable_training(trainer, paths, names), draft / "data", draft)
        fill_bundle(draft, assemble(out.name, copies, splits, {trainer.kind: indexes}, "copy")[1])
        if out.exists():
            out.rename(previous)
        draft.rename(out)
    finally:
        remove(draft)
        remove(previous)
