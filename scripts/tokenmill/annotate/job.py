"""The job behind the rule annotate_shards: read the raw files, and make what each shard lacks."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from msgspec import structs

from tokenmill.annotate.columns import Batch, annotator
from tokenmill.base.errors import TokenmillError, about
from tokenmill.base.files import Stored, checksum, drafted, write_json
from tokenmill.edit.reread import reread
from tokenmill.formats.attributes import AttributeWriter
from tokenmill.formats.receipt import (
    AttributeReceipt,
    StoredAttribute,
    attribute_path,
    attribute_receipt_path,
)
from tokenmill.formats.shard import Shard
from tokenmill.plan.model import Attribute, Plan
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.readers.model import BLOCK
from tokenmill.steps.attributes import (
    annotated_from,
    attributes_of,
    is_misspelled,
    missing_everywhere,
    stored_attributes,
)
from tokenmill.steps.records import Annotated, FoundFields
from tokenmill.steps.reuse import require_inputs
from tokenmill.tokenizer.reference import decode_documents, load_reference, spelled_with_specials

MOST_KEYS = 200


def _documents(plan: Plan, name: str, fields: tuple[str, ...]) -> Iterator[Batch]:
    batch, size = Batch([], [], fields, [], []), 0
    for found, records in reread(plan, name, fields):
        batch.keys.extend(key for key in records.keys if key not in batch.keys[:MOST_KEYS])
        batch.texts.extend(found.texts)
        batch.encoded.extend(map(str.encode, found.texts))
        batch.rows.extend(map(records.values.get, found.lines))
        # Small files share a batch, since a model wants many texts.
        if (size := size + sum(map(len, found.texts))) >= BLOCK // 2:
            yield batch
            batch, size = Batch([], [], fields, [], []), 0
    if batch.texts:
        yield batch


def _decoded(plan: Plan, shard: Path, fields: tuple[str, ...]) -> Iterator[Batch]:
    """A `tokenized` source has no text but what its ids spell, and no fields."""
    tokenizer = frozen_tokenizer(plan)
    reference = load_reference(tokenizer.vocabulary)
    for _, lengths, tokens in Shard(shard).blocks():
        texts = decode_documents(reference, tokenizer.special, lengths, tokens)
        encoded = [text.encode() for text in texts]
        known_by = spelled_with_specials(encoded, tokenizer, lengths, tokens)
        yield Batch(texts, encoded, fields, [None] * len(texts), [], known_by)


def _make(plan: Plan, name: str, wanted: list[Attribute]) -> dict[str, StoredAttribute]:
    shard, path = plan.shards[name], plan.paths.shard(name)
    composition = plan.sources[shard.source].composition
    fields = composition.fields + tuple(each.name for each in wanted if each.kind == "field")
    require_inputs(plan, shard)
    keys: dict[str, None] = {}
    with ExitStack() as stack:
        writers = {
            attribute: AttributeWriter(
                stack.enter_context(drafted(attribute_path(path, attribute.key))),
                compress=attribute.kind != "signature",  # Hashes do not compress.
            )
            for attribute in wanted
        }
        is_text = not plan.config.sources[shard.source].tokenized
        for batch in _documents(plan, name, fields) if is_text else _decoded(plan, path, fields):
            keys |= dict.fromkeys(batch.keys[: max(0, MOST_KEYS - len(keys))])
            for attribute, writer in writers.items():
                with about(shard.files[0].path):
                    writer.append(annotator(attribute)(batch))
        for writer in writers.values():
            writer.close()
        require_inputs(plan, shard)
    made = {}
    for attribute, writer in writers.items():
        file = attribute_path(path, attribute.key)
        seen = list(keys) if attribute.kind == "field" else []
        made[attribute.key] = StoredAttribute(Stored.of(file, checksum(file)), writer.found, seen)
    return made


def _annotate_shard(plan: Plan, name: str, forced: bool) -> None:
    path, made_from = plan.paths.shard(name), annotated_from(plan.paths.shard(name))
    if made_from is None:
        raise TokenmillError(f"{path} has lost its receipt. Run again to rebuild it.")
    wanted = [each for each, stored in attributes_of(plan, name).items() if forced or not stored]
    # Other runs in this folder may use the shard's other attributes, so those stay listed.
    entries = stored_attributes(path) | (_make(plan, name, wanted) if wanted else {})
    for entry in entries.values():
        entry.file = structs.replace(entry.file, path=Path(entry.file.path).name)
    receipt = AttributeReceipt(made_from=made_from, attributes=entries)
    write_json(attribute_receipt_path(path), receipt)
    print(f"{path}: {len(wanted)} attributes were made", file=sys.stderr)


def annotate(plan: Plan, batch: str) -> Annotated:
    source, found, files = plan.shards[plan.annotated[batch][0]].source, FoundFields(), []
    for shard in plan.annotated[batch]:
        _annotate_shard(plan, shard, f"annotate/{batch}" in plan.forced)
        for attribute, stored in attributes_of(plan, shard).items():
            assert stored is not None
            files.append(stored.file)
            if attribute.kind in ("quality", "signature"):
                continue
            found.keys_seen = [*dict.fromkeys(found.keys_seen + stored.keys_seen)][:MOST_KEYS]
            for column, count in stored.found.items():
                found.documents[column] = found.documents.get(column, 0) + count
        for column, count in found.documents.items():
            if not count and is_misspelled(column, found.keys_seen):
                where = f"in {plan.shards[shard].files[0].path}"
                with about(f"sources.{source}"):
                    raise missing_everywhere(column, found.keys_seen, where)
    return Annotated(files=files, sources={source: found})
