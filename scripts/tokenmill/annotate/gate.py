"""The job behind the rule gate_attributes: refuse a field that no record of a source has."""

from collections import Counter

from tokenmill.base.errors import about
from tokenmill.plan.model import Plan
from tokenmill.steps.attributes import missing_everywhere
from tokenmill.steps.records import Annotated, FoundFields


def gate(plan: Plan) -> Annotated:
    sources: dict[str, FoundFields] = {}
    for record in plan.read_all("annotate", Annotated):
        for name, found in record.sources.items():
            total = sources.setdefault(name, FoundFields())
            total.documents = dict(Counter(total.documents) + Counter(found.documents))
            total.keys_seen = list(dict.fromkeys(total.keys_seen + found.keys_seen))
    for name, total in sources.items():
        for attribute in plan.sources[name].attributes:
            if attribute.kind == "field" and attribute.name not in total.documents:
                keys = dict.fromkeys([*total.documents, *total.keys_seen])
                with about(f"sources.{name}"):
                    raise missing_everywhere(attribute.name, keys, "of it")
    return Annotated(sources=sources)
