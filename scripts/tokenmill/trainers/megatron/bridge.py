"""Megatron-Bridge as a trainer backend. It reads megatron-core's caches, but takes Hydra overrides.

A recipe keeps its settings in Python, where they cannot be seen. So the command gets an override
for each setting that names a cache, and not only for the paths.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import UsageError, notice, require
from tokenmill.bundle.manifest import Prepared, TrainerFlags, to_words
from tokenmill.bundle.order import Order
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.trainers.interface import Admission, Configured, DataSettings, Request
from tokenmill.trainers.megatron.backend import Megatron
from tokenmill.trainers.megatron.command.data_paths import parse_blend
from tokenmill.trainers.megatron.command.flags import BRIDGE, PER_SPLIT, Trainer, pick_flags
from tokenmill.trainers.settings import TrainerSettings

# The flag of Megatron-LM that each key stands for.
VALUES = {
    "train.train_iters": "--train-iters",
    "train.train_samples": "--train-samples",
    "train.global_batch_size": "--global-batch-size",
    "validation.eval_iters": "--eval-iters",
    "validation.eval_interval": "--eval-interval",
    "validation.eval_global_batch_size": "--eval-global-batch-size",
    "dataset.seq_length": "--seq-length",
    "dataset.random_seed": "--seed",
    "dataset.mid_level_dataset_surplus": "--mid-level-dataset-surplus",
    "dataset.dataloader_type": "--dataloader-type",
    "tokenizer.tokenizer_type": "--tokenizer-type",
    "tokenizer.tokenizer_model": "--tokenizer-model",
    "tokenizer.vocab_file": "--vocab-file",
    "tokenizer.merge_file": "--merge-file",
    "tokenizer.vocab_size": "--vocab-size",
}
SWITCHES = {
    "dataset.eod_mask_loss": "--eod-mask-loss",
    "dataset.reset_position_ids": "--reset-position-ids",
    "dataset.reset_attention_mask": "--reset-attention-mask",
    "dataset.defer_npy_index_mmap": "--dataloader-defer-npy-index-mmap",
    "checkpoint.finetune": "--finetune",
    "scheduler.override_opt_param_scheduler": "--override-opt-param-scheduler",
    "scheduler.use_checkpoint_opt_param_scheduler": "--use-checkpoint-opt-param-scheduler",
    "train.decrease_batch_size_if_needed": "--decrease-batch-size-if-needed",
}
# These are only read. They name no cache, so the command keeps them as they are typed.
OTHERS = {
    "checkpoint.save": "--save",
    "checkpoint.load": "--load",
    "checkpoint.pretrained_checkpoint": "--pretrained-checkpoint",
    "checkpoint.ckpt_step": "--ckpt-step",
    "checkpoint.non_persistent_ckpt_type": "--non-persistent-ckpt-type",
    "checkpoint.non_persistent_global_ckpt_dir": "--non-persistent-global-ckpt-dir",
    "train.exit_interval": "--exit-interval",
    "dataset.split": "--split",
}
DEFAULTS = {"--seed": ["1234"], "--mid-level-dataset-surplus": ["0.005"]}
MIXES = ("dataset.blend", "dataset.data_path", "dataset.blend_per_split")
LENGTHS = ("--train-iters", "--train-samples")


def _overrides(words: Sequence[str]) -> dict[str, str | None]:
    found = (re.fullmatch(r"\+{0,2}(\w+\.[\w.]+)=(['\"]?)(.*)\2", word) for word in words)
    return {m[1]: None if m[3].lower() == "null" else m[3] for m in found if m}


def _as_flags(words: Sequence[str], before: dict[str, list[str]]) -> list[str]:
    """Megatron-LM's flags for the overrides in `words`, on top of the flags `before`."""
    given = _overrides(words)
    for key, value in given.items():
        unknown = key.startswith("tokenizer.") and key != "tokenizer.use_tokenizer_vocab_size"
        require(
            key in VALUES or value is None or not (unknown or key == "train.rampup_batch_size"),
            f"{key} may change the cache's name in ways not known here. Remove it.",
        )
    typed = {VALUES[key]: value for key, value in given.items() if key in VALUES}
    replaced = {*typed, *(LENGTHS if any(map(typed.get, LENGTHS)) else ())}
    flags = {name: values for name, values in before.items() if name not in replaced}
    flags |= {name: [value] for name, value in typed.items() if value is not None}
    on = [flag for key, flag in SWITCHES.items() if (given.get(key) or "").lower() == "true"]
    others = [f"{flag}={given[key] or ''}" for key, flag in OTHERS.items() if key in given]
    for key in MIXES:  # Of a mix, only the weights matter here.
        if weights := re.findall(r"(?<![\w./-])\d*\.?\d+(?![\w./-])", given.get(key) or ""):
            others += ["--data-path", *(word for weight in weights for word in (weight, "prefix"))]
    return to_words(flags) + on + others


def _quoted(text: str) -> str:
    require(
        not re.search(r"\\|\$\{", text),
        f"Hydra would not read {text} as it stands. Use a path with no backslash and no ${{.",
    )
    return "'" + text.replace("'", "\\'") + "'"


def _in_overrides(text: str) -> str:
    """A message about Megatron-LM's flags, with Bridge's overrides in their place."""
    keys = {flag: key for key, flag in (VALUES | OTHERS).items()} | {"--data-path": MIXES[0]}
    switches = {flag: f"{key}=true" for key, flag in SWITCHES.items()}

    def override(match: re.Match[str]) -> str:
        if match[1] in keys:
            return keys[match[1]] + ("=" if match[2] else "")
        return switches.get(match[1].replace("_", "-"), match[1]) + (match[2] or "")

    return re.sub(r"(?<![\w/-])(--[\w-]+)( (?=[\d/]))?", override, text)


@contextmanager
def _in_bridges_words() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(_in_overrides(str(error))) from None


class Bridge(Megatron):
    def args(self, settings: TrainerSettings) -> list[str]:
        words = super().args(settings)
        if flags := pick_flags(words, "count", "tokenizer", "data"):
            raise UsageError(
                f"{BRIDGE} has no {next(iter(flags))}. Write overrides, like train.train_iters=900."
            )
        return _as_flags(words, {})

    def validate(self, settings: TrainerSettings, data: DataSettings) -> TrainerFlags:
        require(settings.version, 'it needs the `version` of its megatron-core, such as "0.21".')
        with _in_bridges_words():
            trainer = Trainer.of(super().validate(settings, data))
            # Each recipe has defaults of its own for these.
            trainer.integer("--eval-iters", least=0)
            trainer.integer("--eval-interval")
        return replace(trainer, kind=BRIDGE)

    def follow(self, trainer: Configured, order: Order) -> list[str]:
        with _in_bridges_words():
            return list(map(_in_overrides, super().follow(trainer, order)))

    def review(self, trainer: Configured, tokenizer: DataTokenizer | None) -> list[str]:
        with _in_bridges_words():
            return list(map(_in_overrides, super().review(trainer, tokenizer)))

    def prepare(
        self, trainer: Configured, data: MixedSet, conversion: Conversion | None
    ) -> Prepared:
        flags = Trainer.of(trainer.flags)
        if data.order:  # A recipe's own sampler might shuffle.
            flags = flags.with_flags({"--dataloader-type": ["single"]})
        prepared = super().prepare(trainer, data, conversion)
        return replace(prepared, trainer=replace(flags, kind=BRIDGE))

    def admit(self, prepared: Prepared | None, request: Request) -> Admission:
        from tokenmill.trainers.megatron.launch.admission import admit

        assert prepared is not None
        with _in_bridges_words():
            words = _as_flags(request.argv, prepared.trainer.flags)
            admission, notices = admit(prepared, request, words)
        for text in notices:
            notice(_in_overrides(text))
        return admission

    def adapt(self, prepared: Prepared, commanded: Prepared, data: Path) -> Prepared | None:
        with _in_bridges_words():
            needed = super().adapt(prepared, commanded, data)
        # The overrides are written from the result, so it must hold the command's own values.
        if needed is None and (flags := commanded.trainer.flags) != prepared.trainer.flags:
            needed = replace(prepared, trainer=replace(prepared.trainer, flags=flags))
        return needed and replace(needed, trainer=replace(needed.trainer, kind=BRIDGE))

    def words(self, prepared: Prepared, flags: dict[str, list[str]]) -> list[str]:
        trainer, blends = Trainer.of(prepared.trainer), []
        flags = DEFAULTS | trainer.flags | flags
        for name in PER_SPLIT.values():
            if name not in flags:
                blends.append("null")
                continue
            blend = parse_blend(trainer, name, flags[name])
            weights = str(blend.weights or "null").replace(" ", "")
            blends.append(f"[[{','.join(map(_quoted, blend.prefixes))}],{weights}]")
        values = dict.fromkeys(("dataset.blend", "dataset.data_path", "dataset.split"), "null")
        values["dataset.blend_per_split"] = f"[{','.join(blends)}]"
        values["dataset.path_to_cache"] = _quoted(flags["--data-cache-path"][0])
        for key, name in VALUES.items():
            if name in flags:
                is_text = key.startswith("tokenizer.") and name != "--vocab-size"
                values[key] = _quoted(flags[name][0]) if is_text else flags[name][0]
            elif name != "--dataloader-type":
                values[key] = "null"
        return [f"{key}={value}" for key, value in values.items()]

    def command(self, argv: list[str], flags: list[str]) -> list[str]:
        ours = _overrides(flags).keys()
        return [word for word in argv if ours.isdisjoint(_overrides([word]))] + flags


BACKEND = Bridge()
