"""Read the flags of the command that `exec` is to run, and see whether the caches serve them."""

from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import notice, require
from tokenmill.base.files import read_record
from tokenmill.bundle.manifest import CONTENTS, Contents, Part, Prepared, fill
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.formats.indexed import Indexed
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.vocabulary import DataTokenizer, SpecialIds, find_special_ids
from tokenmill.trainers.launchers import shell_script
from tokenmill.trainers.megatron.command.data_paths import per_split_flags
from tokenmill.trainers.megatron.command.flags import FLAGS, Trainer, parse_trainer
from tokenmill.trainers.megatron.command.recognition import ONE_PATH, require_interval
from tokenmill.trainers.megatron.command.tokenizers import EOD_FLAGS, compare_tokenizers
from tokenmill.trainers.megatron.command.validation import refuses_valid_weights


def as_commanded(prepared: Prepared, command: list[str], version: str | None) -> Prepared:
    """`prepared` with the flags that the command really has."""
    planned = replace(Trainer.of(prepared.trainer), version=version)
    typed = parse_trainer(planned.kind, version, command, planned.pasted)
    if typed.has("--train-iters") or typed.has("--train-samples"):
        require_interval(typed, is_whole=shell_script(command) is None)
        if not typed.tokenizer_type:
            named = {n: words for n, words in planned.flags.items() if FLAGS[n].role == "tokenizer"}
            typed = replace(typed, flags=named | typed.flags)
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
    return replace(prepared, trainer=typed, tokenizer_flags=supplied)


def _final_id(data: TrainingSet) -> int | None:
    """The id that documents end in. A bundle does not record it, and may not be tokenmill's own."""
    prefix = Indexed(data.folder / data.splits["train"][0].prefix)
    ends = {int(id) for n in range(min(100, prefix.documents)) for id in prefix.document(n)[-1:]}
    return ends.pop() if len(ends) == 1 else None


def _has_same_flags(real: Prepared, planned: Prepared) -> bool:
    trainer, before = Trainer.of(real.trainer), Trainer.of(planned.trainer)
    is_same_release = trainer.version == before.version or trainer.minor == before.minor
    return trainer.flags == before.flags and is_same_release


def check_tokenizer(
    real: Prepared, planned: Prepared, command: list[str], data: TrainingSet
) -> list[str]:
    """Refuse a command whose tokenizer disagrees with the data's, and return any notices."""
    # The run has checked the config's flags, and loading a tokenizer takes time.
    uses_ids = any(flag in command for flag in (*EOD_FLAGS, "--fim-data"))
    folder = data.folder / "tokenizer"
    if (_has_same_flags(real, planned) and not uses_ids) or not folder.is_dir():
        return []
    trainer, vocabulary = Trainer.of(real.trainer), load_stored(folder)
    eos = data.order.eos if data.order else _final_id(data)
    size = max(find_special_ids(vocabulary, False, False).vocab_size, (eos or 0) + 1)
    # An earlier release may have staged a tokenizer whose EOS is not the data's, so the supplied
    # flags are compared too.
    staged = {
        flag: [fill(word, str(data.folder), "") for word in words]
        for flag, words in real.tokenizer_flags.items()
    }
    tokenizer = DataTokenizer(vocabulary, SpecialIds(size, None, eos))
    return compare_tokenizers(trainer.with_flags(staged), tokenizer, command)


def _with_valid_paths(real: Prepared, planned: Prepared, valid: list[Part]) -> Prepared:
    """The validation paths have weights or not, as the command's own flags need them."""
    trainer, before = Trainer.of(real.trainer), Trainer.of(planned.trainer)
    apart, unweighted = "--multiple-validation-sets", refuses_valid_weights(trainer)
    is_same = (unweighted, trainer.has(apart)) == (refuses_valid_weights(before), before.has(apart))
    if is_same or "--valid-data-path" not in real.data_flags:
        return real
    if trainer.has(apart) and len(valid) > (sources := len({part.source for part in valid})):
        notice(
            f"{apart} makes {len(valid)} sets of these {sources} sources, one for each prefix. For "
            "one set a source, add the flag to the trainer's `args` and run `prepare` again"
        )
    paths = per_split_flags({"valid": valid}, unweighted="valid" if unweighted else "")
    return replace(real, data_flags=real.data_flags | paths)


def caches_needed_by(real: Prepared, planned: Prepared, data: Path) -> Prepared | None:
    """`real`, if its flags and release would miss the caches of `planned`."""
    if _has_same_flags(real, planned):
        return None
    splits = read_record(data / CONTENTS, Contents).splits
    trainer, before = Trainer.of(real.trainer), Trainer.of(planned.trainer)
    from tokenmill.trainers.megatron.caches.portable import caches_of

    real = _with_valid_paths(real, planned, splits.get("valid", []))
    caches = caches_of(real, data)
    asked = [(cache.description, cache.arrays) for cache in caches if cache.folder]
    built = [(cache.description, list(cache.arrays)) for cache in planned.caches]
    # These two change the arrays, but not always the names of their files.
    same_width = trainer.release.wide_sample_index == before.release.wide_sample_index
    same_head = trainer.has("--bert-no-binary-head") == before.has("--bert-no-binary-head")
    return None if asked == built and same_width and same_head else real
