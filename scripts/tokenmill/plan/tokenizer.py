"""Pin the tokenizer by content, and see that each trainer will use the same one."""

import json
import os
from pathlib import Path

from tokenmill.bundle.manifest import DATA
from tokenmill.config.model import Config, Tokenizer
from tokenmill.errors import UsageError
from tokenmill.files import digest, write_bytes
from tokenmill.plan.model import Paths, TokenizerPlan
from tokenmill.tokenizer.vocabulary import Marks, Vocabulary, find_marks, load_vocabulary
from tokenmill.trainers.megatron.flags import CORE, Trainer

STAGED = f"{DATA}/tokenizer"


def marks_of(vocabulary: Vocabulary, settings: Tokenizer) -> Marks:
    bos, eos = settings.bos_token or settings.bos, settings.eos_token or settings.eos
    return find_marks(vocabulary, bos, eos)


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


def plan_tokenizer(config: Config, paths: Paths) -> tuple[TokenizerPlan, Vocabulary | None, str]:
    """Also gives the vocabulary, unless it is still to be trained, and the shards' key for it."""
    settings = config.tokenizer
    if train := settings.train:
        # Trained once: more files later must not change the ids of those already tokenized.
        key = digest(config.name, train, train.sources or sorted(config.sources))
        main = "tokenizer.model"
        plan = TokenizerPlan(str(paths.tokenizers / f"trained-{key}"), main, None, _flags(main))
        marks = settings.bos, settings.eos, settings.bos_token, settings.eos_token
        return plan, None, digest(key, marks)
    vocabulary = load_vocabulary(settings.source or "")
    key = digest(vocabulary.digest, marks_of(vocabulary, settings))
    flags = _flags(vocabulary.main, vocabulary.main == "vocab.txt" and vocabulary.lowercase)
    folder = paths.tokenizers / digest(vocabulary.digest, vocabulary.settings)
    return TokenizerPlan(str(folder), vocabulary.main, vocabulary.digest, flags), vocabulary, key


def supplied_tokenizer(trainer: Trainer, tokenizer: TokenizerPlan) -> dict[str, list[str]]:
    """A megatron-core trainer that names no tokenizer is given the staged one."""
    named = trainer.has("--tokenizer-type") or trainer.pasted or trainer.kind not in CORE
    return {} if named else tokenizer.flags


def freeze_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """Jobs read this copy, so the user's files may change while they run."""
    files = dict(vocabulary.files)
    if vocabulary.main == "tokenizer.json" and "tokenizer_class" not in vocabulary.settings:
        # Without a model's config.json, transformers needs these to open the folder.
        ids = vocabulary.ids()
        names = {f"{role}_token": vocabulary.usual_name(role, ids) for role in ("bos", "eos")}
        settings = {"tokenizer_class": "PreTrainedTokenizerFast", **names, **vocabulary.settings}
        files["tokenizer_config.json"] = json.dumps(settings, indent=1).encode()
    for name, data in files.items():
        if not (folder / name).exists() or (folder / name).read_bytes() != data:
            write_bytes(folder / name, data)


def compare_tokenizers(trainer: Trainer, vocabulary: Vocabulary) -> str | None:
    """Refuse a trainer whose tokenizer is not the data's. Returns a notice if it cannot be read."""
    ours = vocabulary.ids()
    kind = trainer.text("--tokenizer-type") or ""
    if kind == "NullTokenizer":
        if trainer.integer("--vocab-size") <= max(ours.values()):
            raise UsageError(
                f"--vocab-size {trainer.text('--vocab-size')} is too small for the data's "
                f"tokenizer. Make it {max(ours.values()) + 1} or more."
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
        find_marks(theirs, False, False)
    except UsageError:
        return f"{typed} cannot be read here, so it was not compared with the data's tokenizer"
    pieces = {id: piece for piece, id in theirs.ids().items()}
    for piece, id in ours.items():
        # One form of a tokenizer may lack the other's special tokens, which text never yields.
        if pieces.get(id, piece if piece[:1] + piece[-1:] in ("<>", "[]") else None) != piece:
            raise UsageError(
                f"the trainer's tokenizer {typed} differs from the data's, {vocabulary.path}: id "
                f"{id} is {pieces.get(id)!r} there and {piece!r} here. Use the same one in both."
            )
    return None
