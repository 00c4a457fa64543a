"""Every setting, with its type and default. workflow/schemas is generated from this."""

import codecs
from typing import Annotated, Literal

from msgspec import Meta, field, structs

from tokenmill.base.sections import (
    NAME_PATTERN,
    Count,
    Fraction,
    Positive,
    Section,
    Size,
    Value,
    Weight,
    listed,
)
from tokenmill.config.composing import ChatSettings
from tokenmill.config.curation import Condition, Filters, NearDuplicates
from tokenmill.config.exports import EXPORTS, Export
from tokenmill.config.groups import Grouping
from tokenmill.config.order import OrderSettings
from tokenmill.readers.chats import USUAL_FIELDS
from tokenmill.readers.model import MAX_RECORD_SIZE, Document, Format, ReadOptions
from tokenmill.readers.where import as_text
from tokenmill.trainers.settings import TrainerSettings

Epochs = Annotated[float, Meta(ge=1, lt=1e9)]
USUAL_WINDOW = 13  # So many words in a row, or tokens, make a text a copy of an evaluation item.


class TrainTokenizer(Section, kw_only=True):
    vocab_size: Annotated[int, Meta(ge=300)] = 32000
    model_type: Literal["bpe", "unigram"] = "bpe"
    sources: list[str] = []
    text_size: Size = 200_000_000


class Tokenizer(Section, kw_only=True):
    source: str | None = None
    train: TrainTokenizer | None = None
    pattern: str | None = None
    bos: bool = False
    eos: bool = True
    bos_token: str | None = None
    eos_token: str | None = None
    unit: Literal["document", "sentence"] = "document"
    language: Annotated[str, Meta(pattern=r"^[a-z]{2,3}(-[A-Za-z]+)?$")] = "en"
    engine: Literal["auto", "reference"] = "auto"


class Reading(Section, kw_only=True):
    files: list[str] | str = []
    text_field: str | Annotated[list[str], Meta(min_length=1)] | None = None
    format: Format | None = None
    skip: list[str] = []
    document: Document | None = None
    separator: Annotated[str, Meta(min_length=1)] | None = None
    encoding: str | None = None
    quoted: bool | None = None
    where: dict[str, Value | list[Value]] = {}
    max_record_size: Size = MAX_RECORD_SIZE

    def read_options(self, usual_field: str = "text") -> ReadOptions:
        where = {key: sorted(map(as_text, listed(value))) for key, value in self.where.items()}
        first, *more = listed(self.text_field or usual_field)
        return ReadOptions(
            first,
            self.format,
            self.document or "file",
            codecs.lookup(self.encoding).name if self.encoding else None,
            self.quoted is not False,
            where,
            self.max_record_size,
            tuple(more),
            self.separator,
            trusts_quotes=self.quoted is not None,
            trusts_marks=self.document is not None,
        )


class Source(Reading, kw_only=True):
    tokenized: list[str] | str = []
    preset: str | None = None
    hub: str | None = None
    url_list: str | None = None
    config: str | None = None
    split: str | None = None
    revision: str | None = None
    mirror: str | None = None
    root: str | None = None
    max_files: Annotated[int, Meta(ge=1)] | Literal["auto"] | None = None
    max_bad_records: Count = 0
    weight: Annotated[float, Meta(ge=0, lt=1e30)] | None = None
    max_epochs: Epochs | None = None
    fields: list[str] | str = []
    keep: dict[str, Condition] = {}
    filters: Filters = []
    annotate: list[str] | str = []
    dedup: bool = True
    license: str | None = None
    edit: list[str] | str = []
    chat: bool | ChatSettings = False
    special_tokens: Literal["ids", "text"] | None = None
    group_by: dict[str, Grouping] = {}
    upsample: dict[str, Annotated[float, Meta(ge=0, lt=1e30)]] = {}

    @property
    def chat_settings(self) -> ChatSettings | None:
        return ChatSettings() if self.chat is True else self.chat or None

    @property
    def has_mask(self) -> bool:
        return isinstance(self.chat, ChatSettings) and self.chat.loss == "assistant"

    @property
    def has_markers(self) -> bool:
        return bool(self.chat) or self.special_tokens == "ids"

    def read_options(self, usual_field: str = "text") -> ReadOptions:
        options = super().read_options(usual_field)
        if self.special_tokens and not self.tokenized:
            options = structs.replace(options, trusts_marks=True)
        if chat := self.chat_settings:
            fields = (chat.field,) if chat.field else USUAL_FIELDS
            return structs.replace(options, text_field=fields[0], chat_fields=fields)
        return options


class Download(Section, kw_only=True):
    dir: str = "downloads"
    parallel: Positive = 4
    run_on: Literal["login", "compute"] = "login"


class Shards(Section, kw_only=True):
    size: Size = 2_000_000_000
    dtype: Literal["int32", "int64"] = "int32"
    max_jobs: Positive = 200
    job_size: Size = 300_000_000_000


class Check(Section, kw_only=True):
    chunk_size: Positive = 4096


class HeldTokens(Section, kw_only=True):
    tokens: Positive


class Holdout(Section, kw_only=True):
    valid: Fraction | HeldTokens = 0.0
    test: Fraction | HeldTokens = 0.0
    retrieval: Fraction = 0.0

    @property
    def fractions(self) -> dict[str, float]:
        """A split that is sized in tokens has the fraction 0."""
        sizes = structs.asdict(self).items()
        return {split: 0.0 if isinstance(size, HeldTokens) else size for split, size in sizes}

    @property
    def tokens(self) -> dict[str, int]:
        sizes = structs.asdict(self).items()
        return {split: size.tokens for split, size in sizes if isinstance(size, HeldTokens)}

    @property
    def splits(self) -> frozenset[str]:
        return frozenset(split for split, size in structs.asdict(self).items() if size)


class Decontaminate(Reading, kw_only=True):
    tokens: Annotated[int, Meta(ge=2, le=1024)] | None = None
    words: Annotated[int, Meta(ge=2, le=1024)] | None = None
    min_words: Annotated[int, Meta(ge=1, le=1024)] = 6

    @property
    def word_window(self) -> int | None:
        """None if the config asks to match by tokens."""
        return self.words or (None if self.tokens else USUAL_WINDOW)


class Sample(Section, kw_only=True):
    seed: Annotated[int, Meta(ge=0)] = 42
    tokens: Positive | Literal["auto"] | None = None
    max_epochs: Epochs = 1.0
    holdout: Holdout = field(default_factory=Holdout)
    min_tokens: Count = 0
    max_tokens: Positive | None = None
    dedup: bool | Literal["near"] | NearDuplicates = False
    decontaminate: Decontaminate | None = None
    part_size: Size = 16_000_000_000
    block: dict[str, list[str] | str] = {}

    @property
    def near(self) -> NearDuplicates | None:
        if isinstance(self.dedup, NearDuplicates):
            return self.dedup
        return NearDuplicates() if self.dedup == "near" else None


class Publish(Section, kw_only=True):
    scratch: str
    nodes: str | list[str] | None = None
    partition: Annotated[str, Meta(pattern=NAME_PATTERN)] | None = None
    data: Literal["copy", "shared"] = "copy"
    max_size: Size | None = None
    parallel: Positive = 8
    wait_minutes: Weight = 30.0
    gres: Annotated[str, Meta(pattern=r"^\w+(:[\w.-]+)?:\d+$")] | None = None
    account: Annotated[str, Meta(pattern=NAME_PATTERN)] | None = None
    qos: Annotated[str, Meta(pattern=NAME_PATTERN)] | None = None
    constraint: Annotated[str, Meta(pattern=r"^[\w.,&|*()\[\]-]+$")] | None = None


class Config(Section, kw_only=True):
    name: Annotated[str, Meta(pattern=NAME_PATTERN)]
    tokenizer: Tokenizer
    sources: Annotated[dict[str, Source], Meta(min_length=1)]
    download: Download = field(default_factory=Download)
    shards: Shards = field(default_factory=Shards)
    check: Check = field(default_factory=Check)
    sample: Sample = field(default_factory=Sample)
    order: OrderSettings | None = None
    trainers: dict[str, TrainerSettings] = {}
    export: Export = field(default_factory=Export)
    publish: Publish | None = None
    pathvars: dict[str, str] = {}

    @property
    def exports(self) -> dict[str, object]:
        """The exports that are asked for, each with its settings."""
        return {name: value for name in EXPORTS if (value := getattr(self.export, name))}

    def max_epochs_of(self, source: str) -> float:
        return self.sources[source].max_epochs or self.sample.max_epochs

    def dedups(self, source: str) -> bool:
        return bool(self.sample.dedup) and self.sources[source].dedup

    @property
    def outside_dedup(self) -> list[str]:
        return [name for name in self.sources if self.sample.dedup and not self.dedups(name)]
