"""Read the command that `exec` is to run, and see whether the bundle's caches serve it."""

from pathlib import Path

import msgspec

from tokenmill.bundle.manifest import Prepared
from tokenmill.errors import name_some, notice
from tokenmill.tokenizer.vocabulary import load_vocabulary
from tokenmill.trainers.megatron.caches import Cache, GptRecipe
from tokenmill.trainers.megatron.flags import FLAGS, Trainer, parse_trainer
from tokenmill.trainers.megatron.tokenizers import compare_tokenizers


def _as_commanded(prepared: Prepared, command: list[str]) -> Prepared:
    """`prepared` with the flags that the command really has."""
    planned = Trainer.of(prepared.trainer)
    typed = parse_trainer(planned.kind, planned.version, command, planned.pasted)
    if not (typed.has("--train-iters") or typed.has("--train-samples")):
        # A wrapper script holds the rest of the flags, so the bundle's are the best guess.
        typed = planned.with_flags(typed.flags)
    elif not typed.has("--tokenizer-type"):
        named = {name: v for name, v in planned.flags.items() if FLAGS[name].role == "tokenizer"}
        typed = msgspec.structs.replace(typed, flags=named | typed.flags)
    offered = {} if typed.has("--tokenizer-type") else prepared.tokenizer_flags
    supplied = {name: values for name, values in offered.items() if not typed.has(name)}
    return msgspec.structs.replace(prepared, trainer=typed, tokenizer_flags=supplied)


def _notice_repeats(caches: list[Cache]) -> None:
    """`max_epochs` held for the config's flags, and Megatron repeats data without a word."""
    epochs = {
        Path(recipe.data.idx).stem: (recipe.target or 0) * recipe.length / recipe.tokens
        for cache in caches
        if cache.split == "train" and isinstance(recipe := cache.recipe, GptRecipe)
    }
    if repeated := [f"{part} {times:.1f} times" for part, times in epochs.items() if times >= 1.05]:
        notice(f"this command repeats data: it reads {name_some(repeated)}")


def caches_needed_by(command: list[str], planned: Prepared, data: Path) -> Prepared | None:
    """`planned` with the command's own flags, if those would miss its caches."""
    real = _as_commanded(planned, command)
    if real.trainer.flags == planned.trainer.flags:
        return None
    from tokenmill.trainers.megatron.portable import caches_of

    if (data / "tokenizer").is_dir():
        compare_tokenizers(Trainer.of(real.trainer), load_vocabulary(data / "tokenizer"))
    caches = caches_of(real, data)
    asked = [(cache.description, cache.arrays) for cache in caches if cache.folder]
    built = [(cache.description, list(cache.arrays)) for cache in planned.caches]
    head = "--bert-no-binary-head"  # It changes the old BERTs' maps, but not their file names.
    if asked == built and (head in real.trainer.flags) == (head in planned.trainer.flags):
        return None
    _notice_repeats(caches)
    return real
