"""Refuse existing data whose ids lie outside the vocabulary that the trainer's flags state."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError, UsageError, notice
from tokenmill.formats.indexed import Indexed
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.trainers.megatron.command.flags import Trainer

TOKENS_AT_ONCE = 1 << 22


def _stated_size(trainer: Trainer) -> tuple[int, str] | None:
    """How many ids the trainer has, and the flag that says so."""
    kind = trainer.tokenizer_type
    if trainer.has("--vocab-size") and kind in ("NullTokenizer", "TikTokenizer", None):
        stated = trainer.integer("--vocab-size")
        # Up to 0.17, NullTokenizer puts its `eod` after the stated ids.
        adds_eod = kind == "NullTokenizer" and not trainer.is_core_from(18)
        return stated + (1 if adds_eod else 0), f"--vocab-size {stated}"
    for name in "--tokenizer-model", "--vocab-file":
        if (typed := trainer.text(name)) and os.path.exists(typed):
            merges = trainer.text("--merge-file")
            try:
                vocabulary = load_vocabulary(typed, Path(merges) if merges else None)
            except UsageError:
                continue
            ids = vocabulary.ids() | vocabulary.extra
            added = set(trainer.flags.get("--tokenizer-special-tokens", [])) - ids.keys()
            extra = len(added) + trainer.integer("--vocab-extra-ids", 0, 0)
            # The older SentencePieceTokenizer appends <CLS>, <SEP>, <EOD>, <MASK> and three more.
            extra += 7 if kind == "SentencePieceTokenizer" else 0
            return max(ids.values()) + 1 + extra, f"{name} {typed}"
    if trainer.has("--vocab-size"):
        return (stated := trainer.integer("--vocab-size")), f"--vocab-size {stated}"
    return None


def require_ids_in_vocabulary(trainer: Trainer, prefixes: Iterable[str]) -> None:
    if (stated := _stated_size(trainer)) is None:
        notice(
            "the flags have no --vocab-size and no tokenizer that can be read here, so the ids "
            "were not checked against a vocabulary"
        )
        return
    size, flag = stated
    for data in map(Indexed, prefixes):
        outside, example = 0, 0
        with open(data.bin, "rb") as file:
            while len(ids := np.fromfile(file, data.dtype, TOKENS_AT_ONCE)):
                if ids.min() < 0 or int(ids.max()) >= size:
                    wrong = ids[(ids < 0) | (ids.astype(np.int64) >= size)]
                    outside, example = outside + len(wrong), int(wrong[0])
        if outside:
            raise TokenmillError(
                f"{data.bin}: {outside:,} ids, such as {example:,}, are outside the {size:,} ids "
                f"of {flag}. Name the tokenizer that made the data, or tokenize it again."
            )
