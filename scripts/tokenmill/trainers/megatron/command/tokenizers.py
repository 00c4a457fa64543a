"""Give Megatron the data's tokenizer, or make sure that the one which it names agrees with it.

Pretraining asks two things of a trainer's tokenizer: its size, and `eod`, the id by which the loss
mask and the position resets find the end of a document.
"""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.base.errors import UsageError, require
from tokenmill.bundle.manifest import DATA
from tokenmill.tokenizer.load import load_vocabulary
from tokenmill.tokenizer.staged import keeps_own_eos
from tokenmill.tokenizer.vocabulary import DataTokenizer, Vocabulary, find_special_ids
from tokenmill.trainers.argv import scan
from tokenmill.trainers.megatron.command.flags import CORE, MASKED, Trainer
from tokenmill.trainers.megatron.command.tokenizer_object import (
    BERT,
    BY_VOCAB_FILE,
    SENTENCEPIECE,
    T5_SENTINELS,
)

STAGED = f"{DATA}/tokenizer"
EOD_FLAGS = ("--eod-mask-loss", "--reset-position-ids", "--reset-attention-mask")
FROM_HUB = ("HuggingFaceTokenizer", "HFTokenizer")  # The second is Megatron-DeepSpeed's name.
FIM_TOKENS = {
    **{f"--fim-{role}-token": f"<fim_{role}>" for role in ("prefix", "middle", "suffix", "pad")},
    "--fim-eod-token": "<|endoftext|>",
}


def _opens_the_hub(trainer: Trainer) -> bool:
    """From 0.15, the GPT-2 and BERT types load a hub id, whatever files they are given."""
    return trainer.is_core_from(15) and not trainer.has("--legacy-tokenizer")


def supplied_tokenizer(trainer: Trainer, tokenizer: DataTokenizer | None) -> dict[str, list[str]]:
    """Flags for the staged tokenizer, if a megatron-core trainer names none of its own."""
    if trainer.tokenizer_type or trainer.pasted or trainer.kind not in CORE:
        return {}
    # A tokenizer that is still to be trained will be a SentencePiece model.
    main = tokenizer.vocabulary.main if tokenizer else "tokenizer.model"
    own_eos, file = tokenizer is None or keeps_own_eos(tokenizer), f"{STAGED}/{main}"
    flags = {"--tokenizer-type": "HuggingFaceTokenizer", "--tokenizer-model": STAGED}
    if main == "tokenizer.model" and own_eos:
        flags = {"--tokenizer-type": "Llama2Tokenizer", "--tokenizer-model": file}
    elif tokenizer and not _opens_the_hub(trainer):
        eos = tokenizer.special.eos
        if main == "vocab.txt":
            kind = BERT[0] if tokenizer.vocabulary.lowercase else BERT[1]
            flags = {"--tokenizer-type": kind, "--vocab-file": file}
        elif main == "vocab.json" and eos in (None, tokenizer.ids.get("<|endoftext|>")):
            flags = {"--tokenizer-type": "GPT2BPETokenizer", "--vocab-file": file}
            flags["--merge-file"] = f"{STAGED}/merges.txt"
    words = {name: [value] for name, value in flags.items()}
    # T5 masks spans with these, and the BERT types would have added them.
    lacks_sentinels = main == "vocab.txt" and "--vocab-file" not in flags and trainer.minor >= 16
    is_t5 = trainer.kind == "megatron-core-t5"
    if is_t5 and lacks_sentinels and not trainer.has("--tokenizer-special-tokens"):
        words["--tokenizer-special-tokens"] = T5_SENTINELS
    return words


class Theirs(NamedTuple):
    """The trainer's own tokenizer, as far as it can be known here."""

    name: str
    eod: int | None
    remedy: str = "Leave out its tokenizer flags, and tokenmill supplies ones that agree."


def _null_tokenizer(trainer: Trainer, tokenizer: DataTokenizer) -> Theirs:
    """Up to 0.17 it has one id more than --vocab-size says. In every release, its last is `eod`."""
    stated, special = trainer.integer("--vocab-size"), tokenizer.special
    newer = trainer.is_core_from(18)
    right = special.vocab_size if newer else special.vocab_size - 1
    if stated < right:
        raise UsageError(
            f"--vocab-size {stated} is too small for the data's tokenizer. Make it {right}."
        )
    eod = trainer.integer("--null-tokenizer-eod-id", stated - 1, 0) if newer else stated
    theirs = Theirs(f"NullTokenizer with --vocab-size {stated}", eod)
    if newer:
        return theirs._replace(remedy=f"Add --null-tokenizer-eod-id {special.eos}.")
    if special.eos == right:
        return theirs._replace(remedy=f"Make it --vocab-size {right}.")
    return theirs


def _eod_of(trainer: Trainer, kind: str, theirs: Vocabulary) -> int | None:
    ids = theirs.ids() | theirs.extra
    if kind == "GPT2BPETokenizer":
        return ids.get("<|endoftext|>")
    if kind == SENTENCEPIECE[0] and not _opens_the_hub(trainer):
        # The older class appends these to the model's own pieces, unless the model has them.
        missing = [name for name in ("<CLS>", "<SEP>") if name not in ids]
        return ids.get("<EOD>", len(ids) + len(missing))
    return ids.get(theirs.usual_name("eos", ids) or "")


def _require_same_ids(typed: str, theirs: Vocabulary, tokenizer: DataTokenizer) -> None:
    pieces = {id: piece for piece, id in (theirs.ids() | theirs.extra).items()}
    marks = tokenizer.special.bos, tokenizer.special.eos
    matched = tokenizer.vocabulary.matched_tokens
    extra = {piece: id for piece, id in tokenizer.vocabulary.extra.items() if id in marks}
    for piece, id in (tokenizer.vocabulary.ids() | extra).items():
        # One form of a tokenizer may lack those of the other's special tokens that no data has.
        unused = piece[:1] + piece[-1:] in ("<>", "[]") and id not in marks and piece not in matched
        if pieces.get(id, piece if unused else None) != piece:
            raise UsageError(
                f"the trainer's tokenizer {typed} differs from the data's, "
                f"{tokenizer.vocabulary.path}: id {id} is {pieces.get(id)!r} there and {piece!r} "
                "here. Use the same one in both."
            )


def _named_tokenizer(
    trainer: Trainer, tokenizer: DataTokenizer, notices: list[str]
) -> Theirs | None:
    kind = trainer.tokenizer_type or ""
    by_vocab = kind in BY_VOCAB_FILE
    if by_vocab and _opens_the_hub(trainer):
        notices.append(
            f"from megatron-core 0.15, {kind} opens a model on the hub, which fails on a node that "
            "is offline. Leave out the tokenizer flags, and tokenmill supplies ones that do not"
        )
    if (typed := trainer.text("--vocab-file" if by_vocab else "--tokenizer-model")) is None:
        return None
    try:
        if kind not in FROM_HUB and not os.path.exists(typed):
            raise UsageError(typed)
        merges = trainer.text("--merge-file")
        theirs = load_vocabulary(typed, Path(merges) if merges else None)
        find_special_ids(theirs, False, False)
    except UsageError:
        notices.append(
            f"{typed} cannot be read here, so it was not compared with the data's tokenizer"
        )
        return None
    _require_same_ids(typed, theirs, tokenizer)
    data = tokenizer.vocabulary
    if kind in BERT and data.main == "vocab.txt" and data.lowercase != (kind == BERT[0]):
        case, right = ("lower-cased", BERT[0]) if data.lowercase else ("cased", BERT[1])
        raise UsageError(f"the data is {case}, and {kind} is not. Use --tokenizer-type {right}.")
    return Theirs(f"{kind} {typed}", _eod_of(trainer, kind, theirs))


def _check_eod(theirs: Theirs | None, tokenizer: DataTokenizer, words: Sequence[str]) -> list[str]:
    """Raise if a flag in `words` would look for another id than the one that ends documents."""
    eos, users = tokenizer.special.eos, [flag for flag in EOD_FLAGS if flag in words]
    if eos is None and users:
        raise UsageError(
            f"{users[0]} looks for the ends of documents, but these have no EOS. Set "
            "`tokenizer.eos: true`, or remove the flag."
        )
    if eos is None or theirs is None or theirs.eod == eos:
        return []
    name = f" ({name})" if (name := tokenizer.name_of(eos)) else ""
    fact = f"documents end in id {eos}{name}, but the `eod` of {theirs.name} is {theirs.eod}"
    if users:
        raise UsageError(f"{fact}, so {users[0]} would find none of their ends. {theirs.remedy}")
    return [f"{fact}. That is harmless only without {', '.join(EOD_FLAGS)}"]


def _check_fim(trainer: Trainer, tokenizer: DataTokenizer, words: Sequence[str]) -> None:
    """Megatron takes the unknown token's id for a name that the tokenizer lacks."""
    typed = scan(words, dict.fromkeys(FIM_TOKENS, 1))
    names = FIM_TOKENS | {flag: values[0] for flag, values, _ in typed if flag and values}
    known = {*tokenizer.ids, *trainer.flags.get("--tokenizer-special-tokens", [])}
    missing = {flag: name for flag, name in names.items() if name not in known}
    require(
        not missing,
        f"the data's tokenizer has no {', '.join(missing.values())}, which --fim-data needs. Name "
        f"tokens that it has with {', '.join(missing)}, or remove --fim-data.",
    )
    eod, eos = names["--fim-eod-token"], tokenizer.special.eos
    remedy = "Set `tokenizer.eos: true`"
    if eos is not None:
        remedy = f"Use --fim-eod-token {shlex.quote(tokenizer.name_of(eos) or 'EOS')}"
    require(
        tokenizer.ids.get(eod) == eos,
        f"documents do not end in {eod}, so FIM would join them. {remedy}.",
    )


def compare_tokenizers(
    trainer: Trainer, tokenizer: DataTokenizer, words: Sequence[str]
) -> list[str]:
    """Refuse a trainer whose tokenizer disagrees with the data's, and return any notices."""
    notices: list[str] = []
    theirs: Theirs | None
    if trainer.tokenizer_type == "NullTokenizer":
        theirs = _null_tokenizer(trainer, tokenizer)
    else:
        theirs = _named_tokenizer(trainer, tokenizer, notices)
    if "--fim-data" in words:
        _check_fim(trainer, tokenizer, words)
    if trainer.kind not in MASKED:
        notices += _check_eod(theirs, tokenizer, words)
    return notices
