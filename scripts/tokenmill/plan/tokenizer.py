"""Know the run's tokenizer by its content, and keep a copy of it for the jobs to read."""

import json
from functools import lru_cache
from pathlib import Path

from tokenmill.config.model import Config, Tokenizer
from tokenmill.errors import TokenmillError
from tokenmill.files import digest, stamp, write_bytes
from tokenmill.plan.model import Plan, TokenizerPlan
from tokenmill.plan.paths import Paths
from tokenmill.tokenizer.vocabulary import (
    DamagedTokenizer,
    DataTokenizer,
    SpecialIds,
    Vocabulary,
    find_special_ids,
    load_vocabulary,
)


def special_ids_of(vocabulary: Vocabulary, settings: Tokenizer) -> SpecialIds:
    bos, eos = settings.bos_token or settings.bos, settings.eos_token or settings.eos
    return find_special_ids(vocabulary, bos, eos)


def _training_key(config: Config) -> str:
    """The files are left out: more files must not change the ids of those already tokenized."""
    train = config.tokenizer.train
    return digest(config.name, train, (train and train.sources) or sorted(config.sources))


def trained_tokenizer(config: Config, paths: Paths) -> TokenizerPlan:
    folder = paths.tokenizers / f"trained-{_training_key(config)}"
    return TokenizerPlan(str(folder), "tokenizer.model", None)


def plan_tokenizer(config: Config, paths: Paths) -> tuple[TokenizerPlan, DataTokenizer | None, str]:
    """Also returns the tokenizer, unless it is to be trained, and its part of the shards' key."""
    settings = config.tokenizer
    if settings.train:
        asked = settings.bos, settings.eos, settings.bos_token, settings.eos_token
        return trained_tokenizer(config, paths), None, digest(_training_key(config), asked)
    vocabulary = load_vocabulary(settings.source or "")
    special = special_ids_of(vocabulary, settings)
    folder = paths.tokenizers / digest(vocabulary.digest, vocabulary.settings)
    planned = TokenizerPlan(str(folder), vocabulary.main, vocabulary.digest)
    return planned, DataTokenizer(vocabulary, special), digest(vocabulary.digest, special)


def frozen_tokenizer(plan: Plan) -> DataTokenizer:
    try:
        vocabulary = load_vocabulary(plan.tokenizer.path)
        return DataTokenizer(vocabulary, special_ids_of(vocabulary, plan.config.tokenizer))
    except DamagedTokenizer:
        raise TokenmillError(
            f"{plan.tokenizer.path} is damaged. Delete it and run again."
        ) from None


@lru_cache(1)
def _digest_of(path: Path, file_stamp: str | None) -> str | None:
    return load_vocabulary(path).digest if file_stamp else None


def tokenizer_digest(plan: Plan) -> str | None:
    """None while the tokenizer is still to be trained."""
    return plan.tokenizer.digest or _digest_of(plan.tokenizer.path, stamp(plan.tokenizer.path))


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
