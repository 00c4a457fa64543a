"""Look into the inputs while planning, so that a mistake fails before any job runs."""

import os
from collections.abc import Iterator
from contextlib import suppress

from msgspec import structs

from tokenmill.base.errors import InputError, require
from tokenmill.config.groups import MOST_GROUPS, too_many_values
from tokenmill.plan.blocking import columns_for
from tokenmill.plan.model import Plan, Step
from tokenmill.readers.model import Piece, ReadOptions, Records
from tokenmill.steps.attributes import is_misspelled, lacks_attributes, missing_everywhere

MOST_FILES = 64
MOST_BLOCKS = 128  # A block holds about half a megabyte.


def _first_blocks(paths: list[str], options: ReadOptions) -> Iterator[Records | None]:
    """Blocks from the starts of files spread over the source, and None where more is left."""
    from tokenmill.readers.reader import parse, read

    chosen = [path for path in paths[:: -(-len(paths) // MOST_FILES)] if os.path.exists(path)]
    if len(chosen) < len(paths):
        yield None
    for path in chosen:
        with suppress(InputError):  # The shard's own job will report this.
            for number, block in enumerate(read(Piece(path), options)):
                if number == MOST_BLOCKS // len(chosen):
                    break
                yield parse(block, options)
            else:
                continue
        yield None


def probe_fields(plan: Plan, name: str) -> list[str]:
    """Returns a notice for each field that was not seen, but that later records may have."""
    source = plan.sources[name]
    fields = tuple(each.name for each in source.attributes if each.kind == "field")
    has_functions = any(each.kind == "function" for each in source.attributes)
    has_records = not plan.config.sources[name].tokenized
    if (
        not (fields and has_records)
        or has_functions
        or not lacks_attributes(plan, source.shards[0])
    ):
        return []
    paths = dict.fromkeys(file.path for shard in source.shards for file in plan.shards[shard].files)
    unseen, keys, records, whole = dict(enumerate(fields)), dict[str, None](), 0, True
    for block in _first_blocks(list(paths), structs.replace(source.options, stored_fields=fields)):
        if block is None:
            whole = False
            continue
        rows, records = block.values.values(), records + len(block.texts)
        keys |= dict.fromkeys(block.keys)
        unseen = {n: field for n, field in unseen.items() if all(row[n] is None for row in rows)}
        if not unseen:
            return []
    for field in unseen.values() if records else ():
        if whole or is_misspelled(field, keys):
            raise missing_everywhere(field, keys, f"of the {records:,} that were read")
    return [
        f"sources.{name}: none of {records:,} first records has {field!r}. If no later one has it, "
        "the run will fail"
        for field in unseen.values()
        if records
    ]


def probe_groups(plan: Plan, name: str) -> None:
    """Refuse a field such as a URL before anything is tokenized."""
    source, group_by = plan.sources[name], plan.config.sources[name].group_by
    stored = {each.name for each in source.attributes if each.kind == "field"}
    fields = tuple(key for key, each in group_by.items() if key in stored and not each.buckets)
    if not fields or plan.config.sources[name].keep or not lacks_attributes(plan, source.shards[0]):
        return
    paths = dict.fromkeys(file.path for shard in source.shards for file in plan.shards[shard].files)
    seen: list[set[str]] = [set() for _ in fields]
    for block in _first_blocks(list(paths), structs.replace(source.options, stored_fields=fields)):
        columns = zip(*block.values.values(), strict=True) if block else ()
        for field, known, values in zip(fields, seen, columns, strict=False):
            known.update(map(str, values))
            require(len(known) <= MOST_GROUPS, too_many_values(field))


def probe_blocked_fields(plan: Plan, name: str) -> None:
    """Refuse a source that has a blocked field but does not store it. Its lists would miss it."""
    source, stored = plan.sources[name], {each.name for each in plan.sources[name].attributes}
    wanted = [columns_for(field) for field in plan.config.sample.block]
    fields = tuple(column for own in wanted if stored.isdisjoint(own) for column in own)
    if not fields or plan.config.sources[name].tokenized:
        return
    paths = [plan.shards[source.shards[0]].files[0].path]
    blocks = _first_blocks(paths, structs.replace(source.options, stored_fields=fields))
    for row in block.values.values() if (block := next(blocks, None)) else ():
        for field, value in zip(fields, row, strict=True):
            require(
                value is None,
                f"its records have {field!r}, but it does not store that, so `sample.block` would "
                f"miss them. Add {field} to its `fields`.",
            )


def probe_evaluations(plan: Plan) -> None:
    """Read the evaluation files whole, unless they have been searched for as they are."""
    settings = plan.config.sample.decontaminate
    if settings and not any(plan.find(step, Step) for step in plan.named("overlap")[:1]):
        from tokenmill.readers.evaluations import read_evaluations

        paths = {file.name: file.path for file in plan.evaluation_files}
        read_evaluations(paths, settings.read_options())
