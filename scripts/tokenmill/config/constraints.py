"""What the settings must satisfy together. All of it is refused before any job is submitted."""

import math
from collections.abc import Iterable
from itertools import pairwise

from tokenmill.base.errors import about, require, suggest
from tokenmill.base.sections import listed
from tokenmill.base.slurm import expand_hostlist
from tokenmill.base.web import is_http
from tokenmill.config.composing import EDITS
from tokenmill.config.curation import check_curation, names_function
from tokenmill.config.exports import EXPORTS
from tokenmill.config.groups import CLUSTER_SIZE, source_in
from tokenmill.config.model import Config, Reading, Source
from tokenmill.config.order import OrderSettings, PhaseSettings
from tokenmill.readers.model import ReadOptions, check_encoding
from tokenmill.trainers.interface import Configured, DataSettings, backend_of

LONGEST_ROW = 1 << 24


def configure_trainers(config: Config) -> list[Configured]:
    data = DataSettings(
        config.tokenizer.unit,
        config.sample.holdout.splits,
        auto_budget=config.sample.tokens == "auto",
        has_weights=any(source.weight for source in config.sources.values()),
        has_order=config.order is not None,
    )
    trainers = []
    for name, settings in config.trainers.items():
        with about(f"trainers.{name}"):
            flags = backend_of(settings.kind).validate(settings, data)
        trainers.append(Configured(name, settings, flags, data.holdouts))
    return trainers


def mixed_on_disk(config: Config, trainers: Iterable[Configured]) -> list[str]:
    """The outputs that are read without weights, so that the sources' sizes in them are the mix."""
    unweighted = [f"trainers.{each.name}" for each in trainers if not each.demand.reads_weights]
    return [f"export.{name}" for name in config.exports] + unweighted


def unmasked_exports(config: Config) -> list[str]:
    """The formats that cannot tell a trainer which of a row's tokens are padding."""
    return [name for name in config.exports if not EXPORTS[name].marks_padding]


def _check_reading(reading: Reading) -> None:
    check_encoding(reading.encoding)
    require(
        not reading.separator or reading.document in (None, "file"),
        "`separator` and `document` both say where a document ends. Keep one.",
    )


def _check_tokenized(config: Config, source: Source) -> None:
    require(
        source.read_options() == ReadOptions() and not source.fields,
        "tokens have no fields, format or encoding. Remove the keys that say how to read text.",
    )
    require(
        config.tokenizer.source,
        "`tokenized` needs the tokenizer that made those ids. Name it in `tokenizer.source`.",
    )
    require(
        config.tokenizer.unit == "document",
        "`tokenized` takes whole documents, so it cannot give `tokenizer.unit: sentence`.",
    )
    require(
        source.annotate or {*source.keep, *source.group_by} <= {"tokens", CLUSTER_SIZE},
        "tokens have no fields, so `keep` and `group_by` can only take `tokens`, "
        "or a column of `annotate`.",
    )


def _check_composition(config: Config, source: Source) -> None:
    for name in listed(source.edit):
        require(
            name in EDITS or names_function(name),
            f"edit: {name!r} is neither {' nor '.join(EDITS)}, nor MODULE:FUNCTION. For edits.py, "
            'write such as "edits:clean".',
        )
    require(
        not (source.tokenized and (source.edit or source.has_markers)),
        "tokens have no text to edit or render. Remove `edit`, `chat` and `special_tokens`.",
    )
    require(
        not (source.tokenized and config.export.text),
        "tokens have no exact text, so `export.text` cannot have them. Export it in a run without "
        "this source.",
    )
    require(
        not source.has_markers or config.tokenizer.unit == "document",
        "`chat` and `special_tokens: ids` need `tokenizer.unit: document`.",
    )
    require(
        not (source.chat and (source.text_field or source.special_tokens)),
        "a chat is in `chat.field`, and only its template writes special tokens. Remove "
        "`text_field` and `special_tokens`.",
    )
    if source.has_mask:
        unable = [f"export.{name}" for name in config.exports if not EXPORTS[name].takes_mask]
        require(
            not (outputs := [*(f"trainers.{name}" for name in config.trainers), *unable]),
            f"{' and '.join(outputs)} cannot take a mask, and would score the prompts too. Use "
            "`loss: all`, or else tokenmill.rows, export.flat or export.parquet.",
        )


def _check_groups(config: Config, source: Source) -> None:
    require(config.order or not source.group_by, "`group_by` needs an `order`. Add one.")
    require(source.group_by or not source.upsample, "`upsample` weighs groups. Add `group_by`.")
    for column, grouping in source.group_by.items():
        with about(f"group_by.{column}"):
            require(not (grouping.edges and grouping.quantiles), "give `edges` or `quantiles`.")
            edges = grouping.edges or []
            require(all(a < b for a, b in pairwise([-math.inf, *edges])), "its edges must rise.")
    require(
        not (config.sample.near and CLUSTER_SIZE in source.keep.keys() - listed(source.fields)),
        f"`keep` is applied before clusters are known. Use `group_by` on {CLUSTER_SIZE}, and "
        "give a group 0 in `upsample`.",
    )


def _check_source(config: Config, name: str, source: Source) -> None:
    # A hub data set may have `files` too, which then choose among its own.
    ways = source.preset, source.hub or source.files, source.url_list, source.tokenized
    given = [way for way in ways if way]
    require(len(given) == 1, "give exactly one of files, preset, hub, url_list and tokenized.")
    require(
        not source.config or source.hub or source.files,
        "`config` belongs to a `hub` data set, or a clone of one. Remove it.",
    )
    require(
        not (source.hub and source.files and (source.config or source.split)),
        "a hub data set takes `files`, or `config` and `split`, not both.",
    )
    require(not source.mirror or is_http(source.mirror), "`mirror` must be an http(s) URL.")
    _check_reading(source)
    require(
        source.weight is not None or not any(other.weight for other in config.sources.values()),
        f"other sources have a weight, but {name} has none. Give all a weight, or none.",
    )
    require(
        source.weight != 0 or config.sample.holdout.splits,
        "with weight 0 it gives only holdouts, and there are none. Set `sample.holdout`, such as "
        "{valid: {tokens: 10M}}.",
    )
    if source.tokenized:
        _check_tokenized(config, source)
    _check_composition(config, source)
    _check_groups(config, source)
    check_curation(source.keep, source.filters, listed(source.annotate))
    if source.max_files == "auto":
        require(config.sample.tokens, "`max_files: auto` needs a budget. Set `sample.tokens`.")
        trained = [other for other in config.sources.values() if other.weight != 0]
        require(source.weight != 0, "with weight 0, give `max_files` as a number.")
        require(source.weight or len(trained) == 1, "`max_files: auto` needs weights.")


def _check_phase(config: Config, order: OrderSettings, phase: PhaseSettings) -> None:
    length = phase.length or order.length
    require(length, "it has no length. Set `order.length` to the trainer's sequence length.")
    require((length or 0) <= LONGEST_ROW, f"its length is past the limit of {LONGEST_ROW:,}.")
    require(
        (phase.packing or order.packing) == "concat" or config.tokenizer.eos,
        "best-fit pads with EOS, but `tokenizer.eos` is off. Turn it on, or use concat.",
    )
    for pattern, weight in (phase.mix or {}).items():
        remedy = suggest(name := source_in(pattern), config.sources)
        require(name in config.sources, f"its mix names {name!r}, which is no source. {remedy}")
        require(
            pattern.count("/") <= len(keys := config.sources[name].group_by),
            f"its mix names {pattern!r}, but the groups of {name} are {'/'.join([name, *keys])}. "
            "Check its `group_by`.",
        )
        require(
            not weight or config.sources[name].weight != 0,
            f"its mix names {name}, which has weight 0 and so only validates. Remove one of them.",
        )
    weights = [source.weight for source in config.sources.values() if source.weight != 0]
    require(
        any(phase.mix.values()) if phase.mix is not None else len(weights) == 1 or any(weights),
        "it needs a mix with a weight above 0, such as `mix: {web: 0.7, code: 0.3}`.",
    )


def _check_order(config: Config, order: OrderSettings) -> None:
    require(config.tokenizer.unit == "document", "`order` needs `tokenizer.unit: document`.")
    require(
        not isinstance(config.sample.tokens, int),
        "with `order`, the phases say how many tokens are taken. Remove `sample.tokens`.",
    )
    require(
        all(source.max_files != "auto" for source in config.sources.values()),
        "with `max_files: auto`, a longer run would read other files, and so change its past. "
        "With `order`, give `max_files` as a number.",
    )
    if length := config.export.mds and config.export.mds.length:
        require(
            all(length - (phase.length or order.length or 0) in (0, 1) for phase in order.phases),
            "with `order`, an MDS sample is one of its rows. Remove `export.mds.length`.",
        )
    for number, phase in enumerate(order.phases):
        with about(f"order.phases[{number}]"):
            _check_phase(config, order, phase)


def check_config(config: Config) -> None:
    tokenizer, sample = config.tokenizer, config.sample
    require(bool(tokenizer.source) != bool(tokenizer.train), "tokenizer: give `source` or `train`.")
    for role in "bos", "eos":
        require(
            getattr(tokenizer, role) or not getattr(tokenizer, f"{role}_token"),
            f"tokenizer.{role}_token is set, but {role} is off. Set `{role}: true`.",
        )
    for name in tokenizer.train.sources if tokenizer.train else []:
        remedy = suggest(name, config.sources)
        require(name in config.sources, f"tokenizer.train.sources: {name!r} is unknown. {remedy}")
    held = sum(sample.holdout.fractions.values())
    require(held < 1, "sample.holdout leaves nothing to train on. Its fractions must sum below 1.")
    require(
        sample.max_tokens is None or sample.min_tokens <= sample.max_tokens,
        "sample.min_tokens is above max_tokens. Swap them.",
    )
    require(
        sample.tokens != "auto" or config.trainers or config.order,
        "sample.tokens: `auto` needs a trainer.",
    )
    if config.order:
        _check_order(config, config.order)
    if sample.decontaminate:
        require(sample.decontaminate.files, "sample.decontaminate needs `files`.")
    weights = [source.weight for source in config.sources.values() if source.weight != 0]
    require(weights, "every source has weight 0, so nothing is trained on. Raise one.")
    weighted = len(weights) > 1 and any(weights)
    for output in mixed_on_disk(config, configure_trainers(config)):
        require(
            sample.tokens or config.order or not weighted,
            f"{output} is read without weights, so the mix must be cut on disk. Set "
            "`sample.tokens`.",
        )
    for name, source in config.sources.items():
        with about(f"sources.{name}"):
            _check_source(config, name, source)
    with about("sample.decontaminate"):
        _check_reading(sample.decontaminate or Reading())
    with about("publish.nodes"):
        for hostlist in listed(config.publish and config.publish.nodes):
            expand_hostlist(hostlist)
