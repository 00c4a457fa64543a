"""Read a shard's raw files again, for the records that became its documents."""

from collections.abc import Iterator
from pathlib import Path

import xxhash
from msgspec import structs

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum, read_record
from tokenmill.edit.compose import Documents, compose
from tokenmill.formats.receipt import ReceiptHeader, receipt_path, sidecar_path
from tokenmill.formats.sidecar import EDITED, read_sidecar
from tokenmill.plan.model import Composition, Plan
from tokenmill.readers.model import Records
from tokenmill.readers.reader import parse, read


def _tokenized_hashes(shard: Path, composition: Composition) -> Iterator[int]:
    sidecar, name = sidecar_path(shard), EDITED if composition.edits else "hash"
    if checksum(sidecar) != read_record(receipt_path(shard), ReceiptHeader).sidecar_checksum:
        raise TokenmillError(f"{sidecar} is damaged. Run again: the check will have it rebuilt.")
    for rows in read_sidecar(sidecar, [name]):
        yield from rows[name].tolist()


def reread(
    plan: Plan, name: str, fields: tuple[str, ...] = ()
) -> Iterator[tuple[Documents, Records]]:
    """Documents are told by the sidecar's hashes. `fields` must start with the edits' own."""
    shard, planned = plan.paths.shard(name), plan.shards[name]
    source = plan.sources[planned.source]
    composition = source.composition
    options = structs.replace(source.options, stored_fields=fields or composition.fields)
    hashes = _tokenized_hashes(shard, composition)
    awaited = next(hashes, None)
    for block in (block for piece in planned.pieces for block in read(piece, options)):
        found, wanted = compose(records := parse(block, options), composition), []
        for text in found.texts if composition.edits else found.originals:
            wanted.append(is_next := xxhash.xxh3_64_intdigest(text.encode()) == awaited)
            awaited = next(hashes, None) if is_next else awaited
        if not all(wanted):
            found.keep(wanted, "")
        yield found, records
    if awaited is not None and composition.edits:
        raise TokenmillError(
            f"the edits did not give the texts of {shard} again. An edit must give the same text "
            "each time: seed any randomness by the text."
        )
    if awaited is not None:
        raise TokenmillError(
            f"{planned.files[0].path} no longer holds the texts of {shard}. Delete that shard "
            "and its receipt, and run again."
        )
