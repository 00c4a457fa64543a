"""The start of a document, with where it came from, as the report shows it."""

from dataclasses import dataclass

from tokenmill.plan.model import Plan
from tokenmill.report.origins import Origin, find_origin, kept_fields
from tokenmill.steps.records import Checked
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference

SHOWN_TOKENS = 120


@dataclass(frozen=True)
class Shown:
    origin: Origin
    tokens: int
    text: str
    fields: dict[str, object]


class Viewer:
    def __init__(self, plan: Plan, checked: Checked) -> None:
        self.plan, self.checked = plan, checked
        self.tokenizer = load_reference(load_stored(plan.tokenizer.path))
        self.firsts, place = {}, 0
        for source in checked.sources.values():
            for shard in source.shards:
                self.firsts[shard.path.removesuffix(".npy")] = place
                place += shard.documents

    def at(self, place: int) -> Shown:
        origin = find_origin(self.plan.paths, self.checked, place)
        tokens = origin.tokens()
        text = self.tokenizer.decode(tokens[:SHOWN_TOKENS]) + " …" * (len(tokens) > SHOWN_TOKENS)
        return Shown(origin, len(tokens), text, kept_fields(self.plan, origin))

    def in_shard(self, shard: str, document: int) -> Shown:
        return self.at(self.firsts[shard] + document)
