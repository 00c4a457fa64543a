"""What the settings must satisfy together. All of it is refused before any job is submitted."""

import shlex

from tokenmill.config.model import Config, Source, TrainerSettings, Windows, listed
from tokenmill.errors import UsageError, suggest
from tokenmill.readers.model import check_encoding
from tokenmill.slurm import expand_hostlist
from tokenmill.trainers.megatron.counts import count_samples
from tokenmill.trainers.megatron.flags import MASKED, OLD_BERT, Trainer, parse_trainer, pick_flags
from tokenmill.trainers.megatron.tokenizer_object import read_pasted
from tokenmill.web import is_http


def trainer_words(settings: TrainerSettings) -> list[str]:
    if isinstance(settings.args, list):
        return [str(word) for word in settings.args]
    try:
        words = shlex.split(settings.args.replace("\\\n", " "))
    except ValueError as error:
        raise UsageError(f"args cannot be split into words ({error}). Close the quote.") from None
    if any(word.strip() == "#" or word.strip().startswith("#-") for word in words):
        raise UsageError("args holds a # comment, but YAML keeps those as text here. Remove it.")
    # Folded YAML turns a launch script's line continuations into escaped spaces.
    return [word.lstrip(" ") for word in words if word.strip(" ")]


def megatron_trainer(settings: TrainerSettings) -> Trainer:
    words = trainer_words(settings)
    for name, values in pick_flags(words, "count", "tokenizer").items():
        if any("$" in value for value in values):
            raise UsageError(f"{name} {' '.join(values)} holds an unexpanded $. Write its value.")
    pasted = read_pasted(settings.description, settings.tokenizer_object)
    return parse_trainer(settings.kind, settings.version, words, pasted)


def mixed_on_disk(config: Config) -> list[str]:
    """The outputs that are read without weights, so that their size is their mix."""
    formats = [name for name in ("mds", "flat", "parquet") if getattr(config.export, name)]
    old_bert = [name for name, trainer in config.trainers.items() if trainer.kind in OLD_BERT]
    return [*(f"export.{name}" for name in formats), *(f"trainers.{name}" for name in old_bert)]


def _require(holds: object, message: str) -> None:
    if not holds:
        raise UsageError(message)


def _check_source(config: Config, name: str, source: Source) -> None:
    ways = [source.preset, source.hub, source.url_list, source.files and not source.hub]
    _require(sum(map(bool, ways)) == 1, "give exactly one of files, preset, hub and url_list.")
    _require(not source.config or source.hub, "`config` belongs to a `hub` data set. Remove it.")
    _require(
        not (source.hub and source.files and (source.config or source.split)),
        "a hub data set takes `files`, or `config` and `split`, not both.",
    )
    _require(not source.mirror or is_http(source.mirror), "`mirror` must be an http(s) URL.")
    check_encoding(source.encoding)
    _require(
        source.weight or not any(other.weight for other in config.sources.values()),
        f"other sources have a weight, but {name} has none. Give all a weight, or none.",
    )
    if source.max_files == "auto":
        _require(config.sample.tokens, "`max_files: auto` needs a budget. Set `sample.tokens`.")
        _require(source.weight or len(config.sources) == 1, "`max_files: auto` needs weights.")


def _check_cepe(config: Config, settings: TrainerSettings) -> None:
    counts, holdout = settings.counts, config.sample.holdout
    _require(counts.train or counts.test, "it needs `counts`, such as {train: 1000, test: 10}.")
    for split in "test", "retrieval":
        _require(
            not getattr(counts, split) or getattr(holdout, split),
            f"counts.{split} needs documents of its own. Set `sample.holdout.{split}`.",
        )
    _require(
        settings.mode == "concat" or config.sample.tokens != "auto",
        "`sample.tokens: auto` cannot foresee how many documents are long enough for "
        "`ab`. Omit it.",
    )
    _require(not settings.args and not settings.version, "cepe takes no args or version.")


def _check_trainer(config: Config, settings: TrainerSettings) -> None:
    unit = "sentence" if settings.kind in MASKED else "document"
    _require(
        config.tokenizer.unit == unit,
        f"{settings.kind} needs `tokenizer.unit: {unit}`. Set it, or prepare it in another run.",
    )
    if settings.kind == "cepe":
        return _check_cepe(config, settings)
    _require(settings.counts == Windows(), "`counts` belongs to `kind: cepe`. Remove it.")
    counts = count_samples(megatron_trainer(settings))
    holdout = config.sample.holdout
    _require(
        unit == "document"
        or ((counts.valid or not holdout.valid) and (counts.test or not holdout.test)),
        f"{settings.kind} cannot index a holdout with no samples. Set --eval-iters above 0.",
    )
    return None


def check_config(config: Config) -> None:
    tokenizer, sample = config.tokenizer, config.sample
    _require(
        bool(tokenizer.source) != bool(tokenizer.train), "tokenizer: give `source` or `train`."
    )
    for role in "bos", "eos":
        _require(
            getattr(tokenizer, role) or not getattr(tokenizer, f"{role}_token"),
            f"tokenizer.{role}_token is set, but {role} is off. Set `{role}: true`.",
        )
    for name in tokenizer.train.sources if tokenizer.train else []:
        remedy = suggest(name, config.sources)
        _require(name in config.sources, f"tokenizer.train.sources: {name!r} is unknown. {remedy}")
    held = sample.holdout.valid + sample.holdout.test + sample.holdout.retrieval
    _require(held < 1, "sample.holdout leaves nothing to train on. Its fractions must sum below 1.")
    _require(
        sample.max_tokens is None or sample.min_tokens <= sample.max_tokens,
        "sample.min_tokens is above max_tokens. Swap them.",
    )
    _require(sample.tokens != "auto" or config.trainers, "sample.tokens: `auto` needs a trainer.")
    _require(
        sample.decontaminate is None or sample.decontaminate.files,
        "sample.decontaminate needs `files`.",
    )
    weighted = len(config.sources) > 1 and any(source.weight for source in config.sources.values())
    for output in mixed_on_disk(config):
        _require(
            sample.tokens or not weighted,
            f"{output} is read without weights, so the mix must be cut on disk. Set "
            "`sample.tokens`.",
        )
    place = ""
    try:
        for name, source in config.sources.items():
            place = f"sources.{name}"
            _check_source(config, name, source)
        for name, settings in config.trainers.items():
            place = f"trainers.{name}"
            _check_trainer(config, settings)
        place = "sample.decontaminate"
        check_encoding(sample.decontaminate.encoding if sample.decontaminate else None)
        place = "publish.nodes"
        for hostlist in listed(config.publish and config.publish.nodes):
            expand_hostlist(hostlist)
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
