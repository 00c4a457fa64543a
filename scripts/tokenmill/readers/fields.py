"""Find a field in a record, and make one text of what it holds."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby
from typing import Any

from tokenmill.base.errors import name_some

JOINER = "\n\n"
DEEPEST_LIST = 8
# What a turn of a chat calls its author.
SPEAKERS = {"role", "roles", "from", "speaker", "speakers"}


class NotText(Exception):
    pass


class MissingField(Exception):
    pass


def match_key(keys: Iterable[str], wanted: str) -> str | None:
    """The one key that is `wanted` but for letter case and surrounding spaces."""
    known = list(keys)
    matches = [key for key in known if key == wanted] or [
        key for key in known if str(key).strip().casefold() == wanted.casefold()
    ]
    if len(matches) > 1:
        raise MissingField(f"both {matches[0]!r} and {matches[1]!r} could be the field {wanted!r}")
    return matches[0] if matches else None


def name_keys(keys: Iterable[str], most: int = 20) -> str:
    return name_some((repr(str(key)[:40]) for key in keys), most)


def missing_field(field: str, keys: Iterable[str]) -> MissingField:
    seen = name_keys(keys) or "none"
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
            yield str(key)


def _lookup_in_each(items: list[dict[str, Any]], field: str) -> list[Any]:
    """Some items may lack the field, as a tool call lacks `content`, but not all of them."""
    first = outer_of(field)
    having = [item for item in items if match_key(item, first) or match_key(item, field)]
    # A chat turn's `content` is either a string, or a list of parts that each have a `text`.
    return [
        item[first] if isinstance(item.get(first, []), str | None) else lookup(item, field)
        for item in having or items
    ]


def outer_of(field: str) -> str:
    return field.partition(".")[0]


def _as_turns(value: dict[str, Any], paths: list[str], is_record: bool) -> list[Any] | None:
    """Arrow stores a list of turns as a dict of lists that are equally long."""
    named = {key: value[key] for path in paths if (key := match_key(value, outer_of(path)))}
    has_speakers = any(key.lower() in SPEAKERS for key in named)
    if is_record and not has_speakers:
        return None
    lists = {
        key: each for key, each in (named if has_speakers else value).items() if each is not None
    }
    lengths = {len(each) if isinstance(each, list) else -1 for each in lists.values()}
    if len(named) < 2 or len(lengths) != 1 or -1 in lengths:
        return None
    return [dict(zip(lists, turn, strict=True)) for turn in zip(*lists.values(), strict=True)]


def _in_turns(
    value: Any, fields: dict[str, str], is_record: bool = False
) -> Iterator[tuple[str, Any]]:
    """`fields` has each field's path from `value` on. Yields the fields that are there."""
    if isinstance(value, dict):
        value = _as_turns(value, list(fields.values()), is_record) or value
    if isinstance(value, list):
        for turn in value:
            yield from _in_turns(turn, fields)
    elif isinstance(value, dict):
        for outer, pairs in groupby(fields.items(), lambda pair: outer_of(pair[1])):
            group, key = dict(pairs), match_key(value, outer)
            inner = {field: path.partition(".")[2] for field, path in group.items()}
            go_deeper_together = len(group) > 1 and all(inner.values())
            if key and go_deeper_together and isinstance(value[key], dict | list):
                yield from _in_turns(value[key], inner)
                continue
            for field, path in group.items():
                with suppress(MissingField):
                    found = lookup(value, path) if is_record else _lookup_in_each([value], path)
                    yield field, found


def lookup_all(record: dict[str, Any], fields: tuple[str, ...], seen: set[str]) -> list[Any]:
    """The values of those fields that the record has, whose names are added to `seen`.

    Neighbouring fields that go through one list are taken turn by turn, as `role` and `content`.
    """
    found = list(_in_turns(record, dict(zip(fields, fields, strict=True)), is_record=True))
    present = {field for field, _ in found}
    if all(field.rpartition(".")[2].lower() in SPEAKERS for field in present):
        for field in fields:  # This raises for one that is missing, but not for an empty chat.
            lookup(record, field)
    seen.update(present)
    return [value for _, value in found]


def _strings(value: object, depth: int) -> Iterator[str | None]:
    if isinstance(value, list) and depth < DEEPEST_LIST:
        for item in value:
            yield from _strings(item, depth + 1)
    elif isinstance(value, bytes):
        yield value.decode(errors="surrogatepass")
    elif isinstance(value, str | None):
        yield value
    elif isinstance(value, dict):
        keys = name_keys(value, 8) or "none"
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
