"""Find the config, read it strictly, and explain what is wrong with it."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any, cast

import msgspec
import yaml
from msgspec import inspect

from tokenmill.base.errors import UsageError, about, notice, suggest
from tokenmill.base.sections import AMOUNT, NAME_PATTERN
from tokenmill.base.units import BYTE_UNITS, COUNT_UNITS, parse_amount
from tokenmill.config.constraints import check_config
from tokenmill.config.model import Config
from tokenmill.config.yaml_text import StrictLoader, TextLoader, read_yaml
from tokenmill.readers.where import as_text

UNITS = {"bytes": (BYTE_UNITS, "2GB or 256MiB"), "count": (COUNT_UNITS, "4096, 500M or 2B")}
UNSET = (None, "null")  # Snakemake's --config gives every nested value as text.


def bundled(name: str) -> Path:
    """A file of the workflow: inside the installed package, or else in the checkout."""
    package = Path(__file__).resolve().parents[1]
    root = package / "_bundle"
    return (root if root.is_dir() else package.parents[1]) / name


def read_settings(path: Path) -> dict[str, Any]:
    try:
        data = read_yaml(path, path.read_bytes(), StrictLoader)
    except FileNotFoundError:
        raise UsageError(f"{path} does not exist. `tokenmill init` writes a config.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path} holds no settings. `tokenmill init` writes a config.")
    return data


def parse_overlay(pairs: Sequence[str]) -> dict[str, Any]:
    """The words after --config, as Snakemake reads them."""
    try:
        split = [pair.split("=", 1) for pair in pairs]
        if not all(re.fullmatch(r"[A-Za-z_][\w-]*", pair[0]) for pair in split):
            raise ValueError
        with about("--config"):
            return {key: yaml.load(value, TextLoader) for key, value in split}
    except (ValueError, yaml.YAMLError):
        raise UsageError("--config takes KEY=VALUE, such as 'sample={seed: 1}'.") from None


def merged(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for key, value in overlay.items():
        both = isinstance(value, Mapping) and isinstance(result.get(key), Mapping)
        result[key] = merged(result[key], value) if both else value
    return result


def _options(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.UnionType):
        return [option for member in kind.types for option in _options(member)]
    return [kind, *_options(kind.type)] if isinstance(kind, inspect.Metadata) else [kind]


def _named_sections(data: Mapping[str, Any], kind: inspect.StructType, place: str) -> Any:
    """Sections under names that the user chose. Those of sources and trainers name folders."""
    for name in data:
        if "." not in place and not (isinstance(name, str) and re.fullmatch(NAME_PATTERN, name)):
            raise UsageError(
                f"{place}: {name!r} cannot name a folder. Use quoted letters, digits and ._-"
            )
    return {name: _convert(each or {}, kind, f"{place}.{name}") for name, each in data.items()}


def _convert(value: Any, kind: inspect.Type, place: str) -> Any:
    """Convert section by section, so that an error can name its whole key."""
    options = _options(kind)
    plain = {type(option) for option in options} & {inspect.BoolType, inspect.FloatType}
    if inspect.BoolType in plain and value in ("true", "false"):
        return value == "true"
    if isinstance(value, date):
        raise UsageError(f"{place}: YAML reads {value} as a date, and not as text. Quote it.")
    is_number = inspect.FloatType in plain and inspect.StrType not in map(type, options)
    if is_number and isinstance(value, str) and value.endswith("%"):
        raise UsageError(f"{place}: write {value} as a fraction. For 5%, that is 0.05.")
    for option in options:
        if isinstance(option, inspect.StructType) and (isinstance(value, Mapping) or not plain):
            if not isinstance(value, Mapping):
                example = f"{{{option.fields[0].name}: ...}}"
                raise UsageError(f"{place} takes settings, such as {example}. See docs/config.md.")
            return _section(value, option, place)
        if isinstance(option, inspect.DictType) and isinstance(value, Mapping):
            if isinstance(option.value_type, inspect.StructType):
                return _named_sections(value, option.value_type, place)
            if place.endswith(".upsample"):  # YAML reads the key `2:` as a number.
                return {as_text(key): rate for key, rate in value.items()}
        if isinstance(option, inspect.ListType) and isinstance(value, list):
            if isinstance(option.item_type, inspect.StructType | inspect.Metadata):
                return [_convert(v, option.item_type, f"{place}[{n}]") for n, v in enumerate(value)]
            break
        if isinstance(option, inspect.Metadata) and option.extra and value not in (None, "auto"):
            units, example = UNITS[option.extra["units"]]
            if (amount := parse_amount(value, units)) is None:
                raise UsageError(f"{place}: {value!r} is not an amount. Write it like {example}.")
            return amount
        if isinstance(option, inspect.LiteralType) and isinstance(value, str):
            choices = [str(c) for o in options for c in getattr(o, "values", ())]
            choices += ["true", "false"] if inspect.BoolType in plain else []
            if value not in choices and not value.isdigit():
                raise UsageError(f"{place}: {value!r} is not a choice. {suggest(value, choices)}")
    return value


def _remedy(key: str, fields: Mapping[str, inspect.Type]) -> str:
    """A key that is unknown here is often spelled rightly, but in the wrong section."""
    homes = [
        f"`{section.encode_name}`"
        for section in cast(inspect.StructType, inspect.type_info(Config)).fields
        for option in _options(section.type)
        if any(field.encode_name == key for field in getattr(option, "fields", ()))
    ]
    return f"It belongs under {' or '.join(homes)}." if homes else suggest(key, fields)


def _section(data: Mapping[str, Any], kind: inspect.StructType, place: str) -> Any:
    fields = {field.encode_name: field.type for field in kind.fields}
    lead = f"{place}." if place else ""
    for key in data:
        if key not in fields:
            raise UsageError(f"{lead}{key} is not a setting. {_remedy(str(key), fields)}")
    for field in kind.fields:
        if field.required and data.get(field.encode_name, "") in UNSET:
            raise UsageError(f"{lead}{field.encode_name} is empty. See docs/config.md.")
    if isinstance(version := data.get("version"), int | float):
        raise UsageError(
            f"{lead}version reads as the number {version}. Quote it: unquoted, 0.10 would be 0.1."
        )
    values = {k: _convert(v, fields[k], lead + k) for k, v in data.items() if v not in UNSET}
    try:
        return msgspec.convert(values, kind.cls, strict=False)
    except msgspec.ValidationError as error:
        cause, _, at = str(error).partition(" - at `$.")
        cause = cause.replace("Object missing required field", "it needs")
        cause = cause.replace("`object", "`mapping")
        where = (lead + at.rstrip("`")).rstrip(".") or "the config"
        raise UsageError(f"{where}: {cause[0].lower()}{cause[1:]}. See docs/config.md.") from None


def parse_config(data: Mapping[str, Any]) -> Config:
    config: Config = _section(data, cast(inspect.StructType, inspect.type_info(Config)), "")
    check_config(config)
    # The earliest of some duplicates wins, and a source that only validates must keep its texts.
    config.sources = dict(sorted(config.sources.items(), key=lambda pair: pair[1].weight != 0))
    return config


def default_config_file() -> Path:
    local = Path("config/config.yaml")
    others = [local.with_suffix(".yml")]
    if not local.exists():
        patterns = "*.[yY]*[lL]*", "[cC]onfig*/*", "config*"
        others = [path for pattern in patterns for path in Path().glob(pattern)]
    for path in sorted(path for path in others if path.is_file()):
        with path.open("rb") as file:
            if re.search(rb"\bsources\W*:", file.read(1 << 20)):
                raise UsageError(
                    f"{path} looks like a config, but only {local} is read unasked. Rename it, or "
                    "give --configfile."
                )
    if local.exists():
        return local
    if earlier := [p for p in Path().glob("results/*/plan.json") if p.parent.name != "demo"]:
        raise UsageError(
            f"there is no {local}, and {earlier[0].parent} is not from the demo. Give --configfile."
        )
    notice(f"there is no {local} in {Path.cwd()}, so this is the demo")
    return bundled("config/config.yaml")


def load_config(files: Sequence[Path], overlay: Mapping[str, Any]) -> Config:
    data: dict[str, Any] = {}
    for path in files:
        data = merged(data, read_settings(path))
    try:
        return parse_config(merged(data, overlay))
    except UsageError as error:
        raise UsageError(f"{files[-1] if files else 'config'}: {error}") from None


def config_schema() -> str:
    def as_the_loader_reads(node: dict[str, Any]) -> dict[str, Any]:
        if "properties" in node:
            return node | {"additionalProperties": False}
        return node | {"type": ["number", "string"]} if node.get("description") == AMOUNT else node

    schema = json.loads(json.dumps(msgspec.json.schema(Config)), object_hook=as_the_loader_reads)
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
    header = "# Generated from scripts/tokenmill/config/model.py by `make schema`.\n"
    return header + yaml.safe_dump(schema, sort_keys=False)
