"""Read YAML within limits, and refuse what YAML would quietly read otherwise than it was meant."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from tokenmill.base.errors import UsageError

DEEPEST = 32
MOST_FROM_ALIASES = 4_000_000  # In characters. Anchors that name each other multiply.
NODE_SIZE = 8  # What a value counts for, besides its text.
# Web pages and word processors put these where a space was typed.
ODD = "\u00a0\u2000-\u200b\u202f\u3000"
MISPLACED_SPACE = re.compile(f"^[{ODD}]|(?<=:)[{ODD}]|(?<=^-)[{ODD}]|[{ODD}](?=#|$)")


def _odd_space(line: int, character: str) -> UsageError:
    name = unicodedata.name(character).lower()
    return UsageError(
        f"line {line}: there is a {name} (U+{ord(character):04X}), which YAML does not take for "
        "a space. Type a plain one."
    )


class _Bounded(yaml.composer.Composer):
    """Counts each value as it would be once all its aliases were written out."""

    depth = from_aliases = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[attr-defined]
        line = event.start_mark.line + 1
        self.depth += 1
        node: Any = super().compose_node(parent, index) if self.depth <= DEEPEST else None
        self.depth -= 1
        if isinstance(event, yaml.AliasEvent):
            # A value that holds itself has not been measured yet.
            self.from_aliases += getattr(node, "size", MOST_FROM_ALIASES + 1)
        elif isinstance(node, yaml.ScalarNode):
            vars(node).update(size=NODE_SIZE + len(node.value), height=1)
            if node.style is None and (odd := MISPLACED_SPACE.search(node.value)):
                raise _odd_space(line, odd[0])
        elif node:
            inner = [n for item in node.value for n in (item if type(item) is tuple else [item])]
            node.size = NODE_SIZE + sum(each.size for each in inner)
            node.height = 1 + max((each.height for each in inner), default=0)
        if node is None or getattr(node, "height", 0) > DEEPEST:
            raise UsageError(f"line {line}: it is nested more than {DEEPEST} deep. Flatten it.")
        if self.from_aliases > MOST_FROM_ALIASES:
            raise UsageError(
                f"line {line}: its aliases expand to over {MOST_FROM_ALIASES:,} characters, which "
                "is the limit. Use fewer anchors."
            )
        return node


class TextLoader(_Bounded, yaml.BaseLoader):
    """Gives every value as text."""


class StrictLoader(_Bounded, yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise UsageError(
                    f"line {line}: the key {name!r} is on line {lines[name]} already. Keep one."
                )
            lines[name] = line
            if name == "where":
                _refuse_accidental_booleans(value)
            if name in ("in", "not_in") and value.id != "mapping":
                _refuse_accidental_booleans(value)
                _refuse_octal(value)
        return super().construct_mapping(node, deep)


def _refuse_accidental_booleans(node: yaml.Node) -> None:
    """`lang: no` must not drop every Norwegian record."""
    if isinstance(node, yaml.CollectionNode):
        for item in node.value:
            _refuse_accidental_booleans(item[1] if isinstance(item, tuple) else item)
    elif node.tag.endswith(":bool") and node.value.lower() not in ("true", "false"):
        line = node.start_mark.line + 1
        raise UsageError(f"line {line}: YAML reads {node.value} as true or false. Quote it.")


def _refuse_octal(node: yaml.Node) -> None:
    for item in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if item.tag.endswith(":int") and re.fullmatch(r"0\d+", item.value):
            line = item.start_mark.line + 1
            raise UsageError(f"line {line}: YAML reads {item.value} as an octal number. Quote it.")


def read_yaml(path: Path, data: bytes, loader: Any) -> Any:
    try:
        return yaml.load(data, loader)
    except UsageError as error:
        raise UsageError(f"{path}, {error}") from None
    except (yaml.YAMLError, ValueError) as error:  # A date such as 2024-13-01 raises ValueError.
        mark = getattr(error, "problem_mark", None)
        lines = mark.buffer.split("\n")[: mark.line + 1] if mark and mark.buffer else []
        for number, line in enumerate(lines, 1):
            if odd := MISPLACED_SPACE.search(line.partition("#")[0].lstrip(" ")):
                raise UsageError(f"{path}, {_odd_space(number, odd[0])}") from None
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise UsageError(f"{place}: invalid YAML ({cause}). Check indents and quotes.") from None
