"""Find the lists of `sample.block`, and refuse one that could not apply."""

import os

from tokenmill.base.errors import require
from tokenmill.base.files import stamp
from tokenmill.base.sections import listed
from tokenmill.config.model import Config
from tokenmill.plan.model import Attribute, BlockList

HOST, URL = "host", "url"


def columns_for(field: str) -> tuple[str, ...]:
    """The columns that a list of this field is compared with."""
    return (URL, HOST) if field == HOST else (field,)


def plan_block_lists(config: Config, attributes: dict[str, list[Attribute]]) -> list[BlockList]:
    every = [attribute for own in attributes.values() for attribute in own]
    computes = any(each.kind in ("function", "language") for each in every)
    lists: list[BlockList] = []
    for field, paths in config.sample.block.items():
        require(
            computes or any(each.name in columns_for(field) for each in every),
            f"no source stores {(column := columns_for(field)[0])!r}, so the list of `{field}` "
            f"cannot apply. Add `fields: [{column}]` to the sources that have it.",
        )
        require(paths, f"`{field}` names no list. Give a file, or remove it.")
        for path in map(os.path.expanduser, listed(paths)):
            require(
                os.path.isfile(path),
                f"entry {len(lists) + 1} is not a file. Put the values in a file, one on each "
                "line, and give its path.",
            )
            lists.append(BlockList(field, path, stamp(path) or ""))
    return lists
