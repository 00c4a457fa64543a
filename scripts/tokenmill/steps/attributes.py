"""Which attributes a shard has already, and where they are."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from msgspec import structs

from tokenmill.base.errors import TokenmillError, UsageError, name_some
from tokenmill.base.files import Stored, digest, find_record
from tokenmill.formats.receipt import (
    AttributeReceipt,
    ReceiptHeader,
    StoredAttribute,
    attribute_receipt_path,
    receipt_path,
)
from tokenmill.plan.attributes import LANGUAGE_COLUMNS
from tokenmill.plan.model import Attribute, Plan


def annotated_from(shard: Path) -> str | None:
    """A field can change while the text stays, so the inputs' fingerprints count too."""
    receipt = find_record(receipt_path(shard), ReceiptHeader)
    if receipt is None:
        return None
    return digest(receipt.sidecar_checksum, [piece.fingerprint for piece in receipt.inputs])


def stored_attributes(shard: Path, keys: Iterable[str] | None = None) -> dict[str, StoredAttribute]:
    """A shard's attributes that are whole and current, with paths that can be opened."""
    receipt = find_record(attribute_receipt_path(shard), AttributeReceipt)
    if receipt is None or receipt.made_from != annotated_from(shard):
        return {}
    found = {}
    for key in receipt.attributes if keys is None else keys:
        if entry := receipt.attributes.get(key):
            file = structs.replace(entry.file, path=str(shard.with_name(entry.file.path)))
            if whole := file.found_again():
                found[key] = structs.replace(entry, file=whole)
    return found


def attributes_of(plan: Plan, shard: str) -> dict[Attribute, StoredAttribute | None]:
    """Each attribute that the shard needs, with None for one that must still be made."""
    wanted = plan.sources[plan.shards[shard].source].attributes
    stored = stored_attributes(plan.paths.shard(shard), [each.key for each in wanted])
    found: dict[Attribute, StoredAttribute | None] = {}
    computed: set[str] = set()
    for attribute in wanted:
        entry = stored.get(attribute.key)
        if attribute.kind == "function" and entry:
            computed.update(entry.found)
        if attribute.kind != "field" or attribute.name not in computed:
            found[attribute] = entry
    return found


class ShardColumns:
    """Where an annotated shard's attributes are."""

    def __init__(self, plan: Plan, shard: str) -> None:
        self.path = plan.paths.shard(shard)
        self.files: dict[Attribute, Stored] = {}
        self.columns: dict[str, Stored] = {}  # The file of each field and computed column.
        for attribute, stored in attributes_of(plan, shard).items():
            if stored is None:
                raise TokenmillError(f"{self.path} has lost an attribute. Run again to make it.")
            self.files[attribute] = stored.file
            for name in () if attribute.kind in ("quality", "signature") else stored.found:
                if name in self.columns:
                    raise UsageError(
                        f"sources.{plan.shards[shard].source}.annotate: two entries give the "
                        f"column {name!r}. Rename it in your function."
                    )
                self.columns[name] = stored.file

    def stored(self, kind: str) -> Stored:
        return next(file for each, file in self.files.items() if each.kind == kind)


def lacks_attributes(plan: Plan, shard: str) -> bool:
    """Whether annotating the shard will read its raw files."""
    wanted = plan.sources[plan.shards[shard].source].attributes
    return bool(wanted) and None in attributes_of(plan, shard).values()


def is_misspelled(field: str, keys: Iterable[str]) -> bool:
    return field not in keys and bool(get_close_matches(field, list(keys), 1, 0.8))


def missing_everywhere(field: str, keys: Iterable[str], where: str) -> UsageError:
    seen = name_some((repr(key[:60]) for key in keys), 30) or "none, since it is plain text"
    remedy = "Check `keep` and `fields`."
    if field in LANGUAGE_COLUMNS:
        remedy = "To compute it, add `annotate: [language]`."
    return UsageError(f"no record {where} has a value for {field!r} (keys seen: {seen}). {remedy}")
