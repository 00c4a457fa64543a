"""What decontamination found in each batch of shards, and the sum for each evaluation file."""

from typing import Any

import msgspec

from tokenmill.plan.model import Plan, Step

EXAMPLES = 10
ITEM_CHARACTERS = 200


class ItemHit(msgspec.Struct, array_like=True):
    number: int  # It tells apart the items of one file, several of which may share a place.
    place: str
    item: str
    documents: int


class FileHits(msgspec.Struct):
    items: int
    documents: int  # A document that matches several of the file's items counts once.
    hits: list[ItemHit]
    records: int = 0
    unprotected: int = 0  # The records that have no item which could be found.


class Overlap(Step, kw_only=True):
    """What a batch shares with the evaluations. Its file has the places of the matches."""

    evaluations: dict[str, FileHits] = {}


def evaluation_hits(plan: Plan) -> dict[str, dict[str, Any]]:
    """Counts and the most-hit items, by evaluation file. Held-out documents count too."""
    totals = {file.name: FileHits(0, 0, []) for file in plan.evaluation_files}
    matched: dict[str, dict[int, ItemHit]] = {name: {} for name in totals}
    for record in plan.read_all("overlap", Overlap):
        for name, found in record.evaluations.items():
            totals[name].items, totals[name].records = found.items, found.records
            totals[name].unprotected = found.unprotected
            totals[name].documents += found.documents
            for hit in found.hits:
                if (first := matched[name].setdefault(hit.number, hit)) is not hit:
                    first.documents += hit.documents

    def examples(name: str) -> list[dict[str, Any]]:
        ranked = sorted(matched[name].values(), key=lambda hit: (-hit.documents, hit.number))
        return [
            {"place": hit.place, "item": hit.item, "documents": hit.documents}
            for hit in ranked[:EXAMPLES]
        ]

    return {
        name: {
            "records": total.records,
            "records_unprotected": total.unprotected,
            "items": total.items,
            "items_matched": len(matched[name]),
            "documents": total.documents,
            "examples": examples(name),
        }
        for name, total in totals.items()
    }
