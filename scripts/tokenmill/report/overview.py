"""The top of the report: a few figures, and the funnel from records to trained tokens."""

from typing import NamedTuple

from tokenmill.plan.mix import tokens_read
from tokenmill.plan.model import Plan
from tokenmill.report.summary import Summary
from tokenmill.steps.records import Selection, Tally

HELD_OUT = ("valid", "test", "retrieval", "held_out_elsewhere", "held_out_earlier")
# Any other fate is a filter's, an entry of `keep`, or a limit on length.
STEPS = {
    "duplicate": "Without duplicates",
    "near_duplicate": "Without duplicates",
    "blocked": "Without blocked documents",
    "contaminated": "Without evaluation text",
    **dict.fromkeys(HELD_OUT, "Without holdouts"),
    "over_budget": "Within the budget",
}
FILTERED = "After filters"


class Level(NamedTuple):
    name: str
    documents: int | None
    tokens: int | None


def trained_tokens(plan: Plan, summary: Summary) -> int:
    """With repeats, and without what no trainer gets to."""
    if "order" in summary:
        return int(summary["order"]["tokens"])
    selected = sum(source["tokens"] for source in summary["splits"]["train"].values())
    return int(max(tokens_read(plan.configured_trainers()).values(), default=selected))


def funnel(plan: Plan, summary: Summary) -> list[Level]:
    """A step that removes nothing is left out."""
    removed: dict[str, list[Tally]] = {name: [] for name in (FILTERED, *STEPS.values())}
    # The summary's own splits will not do, since a continued run's are those of an older bundle.
    for source in plan.read("select", Selection).sources.values():
        for fate, tally in source.fates.items():
            if fate != "train" and tally.documents:
                removed[STEPS.get(fate, FILTERED)].append(tally)
    sources = summary["sources"].values()
    records, documents, tokens = (
        sum(source[key] for source in sources) for key in ("records", "documents", "tokens")
    )
    levels = [Level("Records read", records, None), Level("Tokenized", documents, tokens)]
    for name, tallies in removed.items():
        if tallies:
            documents -= sum(tally.documents for tally in tallies)
            tokens -= sum(tally.tokens for tally in tallies)
            levels.append(Level(name, documents, tokens))
    return [*levels, Level("Trained on", None, trained_tokens(plan, summary))]
