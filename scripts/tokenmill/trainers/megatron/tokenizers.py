"""Give Megatron the data's tokenizer, or make sure that the one which it names is the same."""

import os
from pathlib import Path

from tokenmill.bundle.manifest import DATA
from tokenmill.errors import UsageError
from tokenmill.tokenizer.vocabulary import Vocabulary, find_special_ids, load_vocabulary
from tokenmill.trainers.megatron.flags import CORE, Trainer

STAGED = f"{DATA}/tokenizer"


def _flags(main: str, lowercase: bool = False) -> dict[str, list[str]]:
    bert = "BertWordPieceLowerCase" if lowercase else "BertWordPieceCase"
    file = f"{STAGED}/{main}"
    kind, flags = {
        "tokenizer.model": ("Llama2Tokenizer", {"--tokenizer-model": file}),
        "tokenizer.json": ("HuggingFaceTokenizer", {"--tokenizer-model": STAGED}),
        "vocab.json": (
            "GPT2BPETokenizer",
            {"--vocab-file": file, "--merge-file": f"{STAGED}/merges.txt"},
        ),
        "vocab.txt": (bert, {"--vocab-file": file}),
    }[main]
    return {"--tokenizer-type": [kind]} | {name: [value] for name, value in flags.items()}


def supplied_tokenizer(trainer: Trainer, vocabulary: Vocabulary | None) -> dict[str, list[str]]:
    """Flags for the staged tokenizer, if a megatron-core trainer names none of its own."""
    if trainer.has("--tokenizer-type") or trainer.pasted or trainer.kind not in CORE:
        return {}
    if vocabulary is None:  # tokenmill is still to train it, and trains SentencePiece models.
        return _flags("tokenizer.model")
    return _flags(vocabulary.main, vocabulary.main == "vocab.txt" and vocabulary.lowercase)


def compare_tokenizers(trainer: Trainer, vocabulary: Vocabulary) -> str | None:
    """Refuse a trainer whose tokenizer is not the data's. Returns a notice if it cannot be read."""
    data_ids = vocabulary.ids()
    kind = trainer.text("--tokenizer-type") or ""
    if kind == "NullTokenizer":
        if trainer.integer("--vocab-size") <= max(data_ids.values()):
            raise UsageError(
                f"--vocab-size {trainer.text('--vocab-size')} is too small for the data's "
                f"tokenizer. Make it {max(data_ids.values()) + 1} or more."
            )
        return None
    by_vocab = kind.startswith(("Bert", "GPT2"))
    typed = trainer.text("--vocab-file" if by_vocab else "--tokenizer-model")
    if typed is None:
        return None
    try:
        if kind != "HuggingFaceTokenizer" and not os.path.exists(typed):
            raise UsageError(typed)
        merges = trainer.text("--merge-file")
        theirs = load_vocabulary(typed, Path(merges) if merges else None)
        find_special_ids(theirs, False, False)
    except UsageError:
        return f"{typed} cannot be read here, so it was not compared with the data's tokenizer"
    pieces = {id: piece for piece, id in theirs.ids().items()}
    for piece, id in data_ids.items():
        # One form of a tokenizer may lack the other's special tokens, which text never yields.
        if pieces.get(id, piece if piece[:1] + piece[-1:] in ("<>", "[]") else None) != piece:
            raise UsageError(
                f"the trainer's tokenizer {typed} differs from the data's, {vocabulary.path}: id "
                f"{id} is {pieces.get(id)!r} there and {piece!r} here. Use the same one in both."
            )
    return None
