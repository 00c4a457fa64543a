"""The start of a document, with where it came from, as the report shows it."""

from dataclasses import dataclass

from tokenmill.corpus.documents import Corpus, Document
from tokenmill.corpus.rounds import selected_fates
from tokenmill.formats.fate_names import CODE
from tokenmill.plan.model import Plan
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference

SHOWN_TOKENS = 120


@dataclass(frozen=True)
class Shown:
    origin: Document
    tokens: int
    text: str
    fields: dict[str, object]


class Viewer:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.corpus = plan, Corpus(plan)
        self.tokenizer = load_reference(load_stored(plan.tokenizer.path))

    def at(self, place: int) -> Shown:
        tokens = (document := self.corpus.locate(place)).tokens()
        with selected_fates(self.plan) as fates:
            if fates.read(place, 1)[0] == CODE["blocked"]:
                return Shown(document, len(tokens), "(blocked)", {})
        text = self.tokenizer.decode(tokens[:SHOWN_TOKENS])
        text += " …" if len(tokens) > SHOWN_TOKENS else ""
        return Shown(document, len(tokens), text, document.fields())

    def in_shard(self, shard: str, document: int) -> Shown:
        return self.at(self.corpus.shards[shard].places[document])
