"""Find a field in a record, and make one text of what it holds."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from tokenmill.errors import name_some

JOINER = "\n\n"
DEEPEST_LIST = 8


class NotText(Exception):
    pass


class MissingField(Exception):
    pass


def match_key(keys: Iterable[str], wanted: str) -> str | None:
    """The one key that is `wanted` but for letter case and surrounding spaces."""
    known = list(keys)
    matches = [key for key in known if key == wanted] or [
        key for key in known if key.strip().casefold() == wanted.casefold()
    ]
    if len(matches) > 1:
        raise MissingField(f"both {matches[0]!r} and {matches[1]!r} could be the field {wanted!r}")
    return matches[0] if matches else None


def missing_field(field: str, keys: Iterable[str]) -> MissingField:
    seen = name_some((repr(key[:40]) for key in keys), 20) or "none"
    return MissingField(
        f"there is no field {field!r} (keys seen: {seen}); check `text_field` and any `where`"
    )


def lookup(record: dict[str, Any], field: str) -> Any:
    """The value of a dotted field. A path through a list gives a list of values."""
    if field in record:
        return record[field]
    if (key := match_key(record, field)) is not None:
        return record[key]
    outer, _, inner = field.partition(".")
    if inner and (key := match_key(record, outer)) is not None:
        if isinstance(value := record[key], dict):
            return lookup(value, inner)
        if isinstance(value, list) and all(isinstance(item, dict | None) for item in value):
            return _lookup_in_each([item for item in value if item is not None], inner)
    raise missing_field(field, record)


def find(record: dict[str, Any], field: str) -> Any:
    """The value of a dotted field, or None if the record lacks it."""
    try:
        return lookup(record, field)
    except MissingField:
        return None


def dotted_keys(record: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for key, value in record.items():
        if isinstance(value, dict) and value and depth > 1:
            yield from (f"{key}.{inner}" for inner in dotted_keys(value, depth - 1))
        else:
            yield key


def _lookup_in_each(items: list[dict[str, Any]], field: str) -> list[Any]:
    """Some items may lack the field, as a tool call lacks `content`, but not all of them."""
    first = field.partition(".")[0]
    having = [item for item in items if match_key(item, first) or match_key(item, field)]
    # A chat turn's `content` is either a string, or a list of parts that each have a `text`.
    return [
        item[first] if isinstance(item.get(first, []), str | None) else lookup(item, field)
        for item in having or items
    ]


def lookup_all(record: dict[str, Any], fields: tuple[str, ...]) -> list[Any]:
    """Neighbouring fields that go through one list are taken item by item, as `role`, `content`."""
    values: list[Any] = []
    for outer, group in groupby(fields, lambda field: field.partition(".")[0]):
        paths, items = list(group), record.get(outer)
        found = [lookup(record, path) for path in paths]
        if len(paths) > 1 and isinstance(items, list) and outer not in paths:
            inner = [path.partition(".")[2] for path in paths]
            found = [
                _lookup_in_each([item], path)
                for item in filter(None, items)
                for path in inner
                if match_key(item, path.partition(".")[0])
            ]
        values += found
    return values


def _strings(value: object, depth: int) -> Iterator[str | None]:
    if isinstance(value, list) and depth < DEEPEST_LIST:
        for item in value:
            yield from _strings(item, depth + 1)
    elif isinstance(value, bytes):
        yield value.decode(errors="surrogatepass")
    elif isinstance(value, str | None):
        yield value
    elif isinstance(value, dict):
        keys = name_some(repr(key[:40]) for key in value) or "none"
        raise NotText(
            f"the text is a dict, not a string; add one of its keys ({keys}) to `text_field`, "
            "after a dot"
        )
    else:
        raise NotText(f"the text is a {type(value).__name__}, not a string")


def joined(value: object) -> str:
    """The strings in a value, with a blank line between them. Null and empty ones are left out."""
    parts = list(_strings(value, 0))
    if parts and all(part is None for part in parts):
        raise NotText("the text is null, not a string")
    return JOINER.join(filter(None, parts))
