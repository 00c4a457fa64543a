"""Work out a cache's recipe from the flags, and refuse data on which Megatron would hang."""

import numpy as np

from tokenmill.base.errors import TokenmillError, UsageError
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array
from tokenmill.trainers.megatron.caches.model import (
    LONG_SENTENCE,
    GptRecipe,
    MaskedRecipe,
    SegmentRecipe,
)
from tokenmill.trainers.megatron.command.flags import CORE, MASKED, Trainer

DOCUMENTS_AT_ONCE = 1 << 18


def units(trainer: Trainer, data: Indexed) -> int:
    """What a split cuts: GPT counts sequences, BERT and T5 documents."""
    return data.documents if trainer.kind in MASKED else data.sequences


def eligible(data: Indexed, start: int, stop: int, least_sentences: int) -> Array:
    """Which of these documents BERT or T5 can make a sample from."""
    edges = data.first_sequences[start : stop + 1]
    sentences = np.diff(edges)
    if edges[0] < 0 or edges[-1] > data.sequences or sentences.min() < 0:
        raise data.damaged("its documents are out of order")
    is_long = data.lengths[edges[0] : edges[-1]] > LONG_SENTENCE
    long_before = np.concatenate([[0], np.cumsum(is_long)])[edges - edges[0]]
    has_none_long = np.diff(long_before) == 0
    result: Array = (sentences >= least_sentences) & ((sentences == 1) | has_none_long)
    return result


def make_recipe(
    trainer: Trainer, data: Indexed, split: str, how: str | None, span: range, target: int | None
) -> GptRecipe | MaskedRecipe:
    """`how` is the --split that gave `span`, if one did."""
    total = units(trainer, data)
    cut = f" (--split {how} of {total:,})" if how else ""
    which = "the data" if split == "whole" else f"the {split} split"
    place = f"{data.idx}: {which} has {len(span):,} documents{cut}"
    remedy = "Add data, or give that split a larger share or a share of 0."
    if not span:
        hangs = trainer.kind in CORE and trainer.kind not in MASKED
        fate = "never finish its index" if hangs else "have nothing to read in it"
        raise TokenmillError(f"{place}, so Megatron would {fate}. {remedy}")
    exact = trainer.integer("--train-data-exact-num-epochs", 0) if split == "train" else 0
    if trainer.kind in MASKED:
        return _masked(trainer, data, place, span, target, exact)
    tokens = data.count_tokens(span.start, span.stop)
    if not tokens:
        raise TokenmillError(f"{place} and no tokens, so Megatron would never finish. {remedy}")
    wide = trainer.kind not in CORE or trainer.release.wide_sample_index
    length, seed = trainer.sequence_length, trainer.seed
    if data.canary_tokens:  # Megatron counts these among the tokens, and hashes its epochs.
        tokens += data.canary_tokens
        return SegmentRecipe(data, span.start, span.stop, tokens, target, length, seed, wide)
    recipe = GptRecipe(data, span.start, span.stop, tokens, target, length, seed, wide, exact)
    if not recipe.samples and target != 0:
        raise TokenmillError(f"{place} and {tokens:,} tokens: not one sample of {length}. {remedy}")
    in_last_epoch = (target or 0) - recipe.samples_in(exact - 1)
    if exact > 1 and not 0 <= in_last_epoch <= recipe.samples_in(1) + 1:
        raise TokenmillError(
            f"{place}, and {exact} exact epochs fit {recipe.samples_in(exact - 1):,} to "
            f"{recipe.samples:,} samples, not {target:,}. Change the epochs or the training length."
        )
    return recipe


def _masked(
    trainer: Trainer, data: Indexed, place: str, span: range, target: int | None, exact: int
) -> MaskedRecipe:
    t5 = trainer.kind.endswith("t5")
    least = 1 if t5 or trainer.has("--bert-no-binary-head") else 2
    if not any(
        eligible(data, start, min(start + DOCUMENTS_AT_ONCE, span.stop), least).any()
        for start in span[::DOCUMENTS_AT_ONCE]
    ):
        raise TokenmillError(
            f"{place}, and 0 of them have {least} or more sentences with none over {LONG_SENTENCE} "
            "tokens, so Megatron would cache an empty map and fail with 'no sample to consume: 0'. "
            "Split the text into sentences (`tokenizer.unit: sentence`, or --split-sentences when "
            "preprocessing), or add longer documents."
        )
    if not target:
        raise UsageError(
            f"{place}, but no number of samples is asked of it, which {trainer.kind} cannot index. "
            "Give the blend weights and --eval-iters above 0, or the split a share of 0."
        )
    length = trainer.sequence_length - (2 if t5 else 3)
    short = trainer.real("--short-seq-prob", 0.1)
    return MaskedRecipe(
        data, span.start, span.stop, target, length, short, trainer.seed, least, exact
    )
