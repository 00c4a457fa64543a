"""Know the run's tokenizer by its content, and keep a copy of it for the jobs to read."""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import DamagedRecord, digest, stamp, write_bytes
from tokenmill.bundle.users import trainings
from tokenmill.config.model import Config, Tokenizer
from tokenmill.plan.model import Plan, TokenizerPlan, last_plan
from tokenmill.plan.paths import Paths
from tokenmill.sources.lockfile import LockFile
from tokenmill.tokenizer.exactness import FAST_ENGINES, fast_spec
from tokenmill.tokenizer.load import fetch_from_hub, load_stored, load_vocabulary
from tokenmill.tokenizer.staged import frozen_files
from tokenmill.tokenizer.vocabulary import (
    DamagedTokenizer,
    DataTokenizer,
    SpecialIds,
    Vocabulary,
    find_special_ids,
)

TRAINED = "trained-"


def special_ids_of(vocabulary: Vocabulary, settings: Tokenizer) -> SpecialIds:
    bos, eos = settings.bos_token or settings.bos, settings.eos_token or settings.eos
    return find_special_ids(vocabulary, bos, eos)


def _training_key(config: Config) -> str:
    """The files are left out: more files must not change the ids of those already tokenized."""
    train = config.tokenizer.train
    return digest(config.name, train, (train and train.sources) or sorted(config.sources))


def _key_in_use(config: Config, paths: Paths) -> str:
    """Other sources get another tokenizer, unless a training depends on the last run's."""
    is_trained_on = trainings(paths.bundles) or (config.order and config.order.continue_from)
    with suppress(DamagedRecord):
        last = last_plan(paths) if config.tokenizer.train else None
        if last and last.config.tokenizer.train == config.tokenizer.train:
            key = last.tokenizer.name.removeprefix(TRAINED)
            was_kept = key != _training_key(last.config)  # Releasing a training retrains nothing.
            if (is_trained_on or was_kept) and last.config.name == config.name:
                return key
    return _training_key(config)


def trained_tokenizer(config: Config, paths: Paths) -> TokenizerPlan:
    folder = paths.tokenizers / f"{TRAINED}{_key_in_use(config, paths)}"
    return TokenizerPlan(str(folder), "tokenizer.model", None)


def _pinned(source: str) -> str | Path:
    """A hub id at the commit that the lock file names, so that every machine gets the same ids."""
    if Path(source).expanduser().exists():
        return source
    lock = LockFile()
    folder = fetch_from_hub(source, lock.pins.tokenizers.get(source))
    lock.pin_tokenizer(source, folder.name)
    lock.save()
    return folder


def plan_tokenizer(config: Config, paths: Paths) -> tuple[TokenizerPlan, DataTokenizer | None, str]:
    """Also returns the tokenizer, unless it is to be trained, and its part of the shards' key."""
    settings = config.tokenizer
    if settings.train:
        asked = settings.bos, settings.eos, settings.bos_token, settings.eos_token
        trained = trained_tokenizer(config, paths)
        return trained, None, digest(trained.name.removeprefix(TRAINED), asked)
    vocabulary = load_vocabulary(_pinned(settings.source or ""), pattern=settings.pattern)
    special = special_ids_of(vocabulary, settings)
    key = digest(vocabulary.digest, special)
    if any(source.has_markers for source in config.sources.values()):
        size = max([special.vocab_size, *(id + 1 for id in vocabulary.extra.values())])
        special = SpecialIds(size, special.bos, special.eos)
    folder = paths.tokenizers / digest(vocabulary.digest, vocabulary.settings)
    planned = TokenizerPlan(
        str(folder), vocabulary.main, vocabulary.digest, special, vocabulary.extra
    )
    return planned, DataTokenizer(vocabulary, special), key


def missing_engine(settings: Tokenizer, tokenizer: DataTokenizer | None) -> list[str]:
    if tokenizer is None or settings.engine != "auto" or find_spec("fastokens"):
        return []
    advice = "this tokenizer is several times faster with the extra `fastokens`"
    needs_it = fast_spec(tokenizer.vocabulary)[1] == ("fastokens",)
    return [f"{advice}. Run `pip install fastokens==0.3.5`"] if needs_it else []


def frozen_tokenizer(plan: Plan) -> DataTokenizer:
    try:
        vocabulary = replace(load_stored(plan.tokenizer.path), extra=plan.tokenizer.extra)
        special = plan.tokenizer.special or special_ids_of(vocabulary, plan.config.tokenizer)
        return DataTokenizer(vocabulary, special)
    except DamagedTokenizer:
        raise TokenmillError(
            f"{plan.tokenizer.path} is damaged. Delete it and run again."
        ) from None


@lru_cache(1)
def _digest_of(path: Path, file_stamp: str | None) -> str | None:
    return load_stored(path).digest if file_stamp else None


def tokenizer_digest(plan: Plan) -> str | None:
    """None while the tokenizer is still to be trained."""
    return plan.tokenizer.digest or _digest_of(plan.tokenizer.path, stamp(plan.tokenizer.path))


def freeze_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """Jobs read this copy, so the user's files may change while they run."""
    for name, data in frozen_files(vocabulary).items():
        if not (folder / name).exists() or (folder / name).read_bytes() != data:
            write_bytes(folder / name, data)


@lru_cache(1)
def exact_engines_of(path: Path) -> tuple[str, ...]:
    # A dry run may come before the copy is frozen again. No engine is then known to be wrong.
    return fast_spec(load_stored(path))[1] if path.exists() else FAST_ENGINES
