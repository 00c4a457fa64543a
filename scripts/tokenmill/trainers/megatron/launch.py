"""Read the command that `exec` is to run, and see whether the bundle's caches serve it."""

from pathlib import Path

import msgspec

from tokenmill.bundle.manifest import CONTENTS, Contents, Part, Prepared, fill
from tokenmill.bundle.order import find_order
from tokenmill.errors import name_some, notice, require
from tokenmill.files import read_record
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.vocabulary import DataTokenizer, SpecialIds, find_special_ids
from tokenmill.trainers.launchers import shell_script
from tokenmill.trainers.megatron import following
from tokenmill.trainers.megatron.caches import Cache, GptRecipe
from tokenmill.trainers.megatron.commands import ONE_PATH, require_interval
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.data_paths import per_split_flags
from tokenmill.trainers.megatron.flags import FLAGS, Trainer, parse_trainer
from tokenmill.trainers.megatron.tokenizers import EOD_FLAGS, compare_tokenizers
from tokenmill.trainers.megatron.validation import lost_validation, refuses_valid_weights

SEE_ORDER = "With `order` nothing is replayed: see docs/order.md"


def _as_commanded(prepared: Prepared, command: list[str], version: str | None) -> Prepared:
    """`prepared` with the flags that the command really has."""
    planned = msgspec.structs.replace(Trainer.of(prepared.trainer), version=version)
    typed = parse_trainer(planned.kind, version, command, planned.pasted)
    if typed.has("--train-iters") or typed.has("--train-samples"):
        require_interval(typed, is_whole=shell_script(command) is None)
        if not typed.tokenizer_type:
            named = {
                name: v for name, v in planned.flags.items() if FLAGS[name].role == "tokenizer"
            }
            typed = msgspec.structs.replace(typed, flags=named | typed.flags)
    else:
        # A wrapper script holds the rest of the flags, so the bundle's are the best guess.
        typed = planned.with_flags(typed.flags)
    require(
        not typed.needs_one_path or "--train-data-path" not in prepared.data_flags,
        f"megatron-core {version} {ONE_PATH}, which this bundle has. Make the bundle again, with "
        "that version.",
    )
    offered = {} if typed.tokenizer_type else prepared.tokenizer_flags
    supplied = {name: values for name, values in offered.items() if not typed.has(name)}
    return msgspec.structs.replace(prepared, trainer=typed, tokenizer_flags=supplied)


def _replays(trainer: Trainer, planned: Trainer) -> list[str]:
    """Megatron resumes by counting samples, so any other shuffle serves some of them again."""
    if len(count_samples(trainer).phases) > 1:
        return [f"each phase starts the same shuffle again, and so replays data. {SEE_ORDER}"]
    changed = {
        "--seed": trainer.seed != planned.seed,
        "--seq-length": trainer.sequence_length != planned.sequence_length,
    }
    return [
        f"with another {name} than the bundle's, the data is shuffled anew, so a run that resumes "
        f"replays some of it. {SEE_ORDER}"
        for name, differs in changed.items()
        if differs
    ]


def _notice_repeats(caches: list[Cache]) -> None:
    """`max_epochs` held for the config's flags, and Megatron repeats data without a word."""
    epochs = {
        Path(recipe.data.idx).stem: (recipe.target or 0) * recipe.length / recipe.tokens
        for cache in caches
        if cache.split == "train" and isinstance(recipe := cache.recipe, GptRecipe)
    }
    if repeated := [f"{part} {times:.1f} times" for part, times in epochs.items() if times >= 1.05]:
        notice(f"this command repeats data: it reads {name_some(repeated)}. {SEE_ORDER}")


def _final_id(data: Path, part: Part) -> int | None:
    """The id that documents end in. A bundle does not record it, and may not be tokenmill's own."""
    from tokenmill.formats.indexed import Indexed

    prefix = Indexed(data / part.prefix)
    ends = {int(id) for n in range(min(100, prefix.documents)) for id in prefix.document(n)[-1:]}
    return ends.pop() if len(ends) == 1 else None


def _review(
    real: Prepared, command: list[str], data: Path, splits: dict[str, list[Part]]
) -> list[str]:
    trainer = Trainer.of(real.trainer)
    notices = lost_validation(trainer, command, splits)
    if not (data / "tokenizer").is_dir():
        return notices
    vocabulary, order = load_stored(data / "tokenizer"), find_order(data)
    eos = order.eos if order else _final_id(data, splits["train"][0])
    size = max(find_special_ids(vocabulary, False, False).vocab_size, (eos or 0) + 1)
    # An earlier release may have staged a tokenizer whose EOS is not the data's, so the supplied
    # flags are compared too.
    staged = {
        flag: [fill(word, str(data), "") for word in words]
        for flag, words in real.tokenizer_flags.items()
    }
    tokenizer = DataTokenizer(vocabulary, SpecialIds(size, None, eos))
    return notices + compare_tokenizers(trainer.with_flags(staged), tokenizer, command)


def _with_valid_paths(real: Prepared, planned: Prepared, valid: list[Part]) -> Prepared:
    """The validation paths have weights or not, as the command's own flags need them."""
    trainer, before = Trainer.of(real.trainer), Trainer.of(planned.trainer)
    name, apart = "--valid-data-path", "--multiple-validation-sets"
    if name not in real.data_flags or (refuses_valid_weights(trainer), trainer.has(apart)) == (
        refuses_valid_weights(before),
        before.has(apart),
    ):
        return real
    if trainer.has(apart) and len(valid) > (sources := len({part.source for part in valid})):
        notice(
            f"{apart} makes {len(valid)} sets of these {sources} sources, one for each prefix. For "
            "one set a source, add the flag to the trainer's `args` and run `prepare` again"
        )
    paths = per_split_flags(
        {"valid": valid}, unweighted="valid" if refuses_valid_weights(trainer) else ""
    )
    return msgspec.structs.replace(real, data_flags=real.data_flags | paths)


def caches_needed_by(
    command: list[str], planned: Prepared, data: Path, version: str | None
) -> Prepared | None:
    """`planned` with the command's own flags and release, if those would miss its caches."""
    real = _as_commanded(planned, command, version)
    splits = read_record(data / CONTENTS, Contents).splits
    trainer, before = Trainer.of(real.trainer), Trainer.of(planned.trainer)
    same = trainer.flags == before.flags and (
        version == before.version or trainer.minor == before.minor
    )
    if order := find_order(data):
        advice = following.check_flags(trainer, order)
        following.check_words(trainer, order, command)
    else:
        advice = _replays(trainer, before)
    if same and not any(flag in command for flag in EOD_FLAGS):
        notices = lost_validation(Trainer.of(real.trainer), command, splits)
    else:
        notices = _review(real, command, data, splits)
    for text in *notices, *advice:
        notice(text)
    if same:
        return None
    from tokenmill.trainers.megatron.portable import caches_of

    real = _with_valid_paths(real, planned, splits.get("valid", []))
    caches = caches_of(real, data)
    asked = [(cache.description, cache.arrays) for cache in caches if cache.folder]
    built = [(cache.description, list(cache.arrays)) for cache in planned.caches]
    head = "--bert-no-binary-head"  # It changes the old BERTs' maps, but not their file names.
    as_wide = trainer.release.wide_sample_index == before.release.wide_sample_index
    if (
        asked == built
        and as_wide
        and (head in real.trainer.flags) == (head in planned.trainer.flags)
    ):
        return None
    if order is None:
        _notice_repeats(caches)
    return real
