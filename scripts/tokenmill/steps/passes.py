"""The rows of the table of steps that only a large run has. steps/spread.py says how large."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from tokenmill.plan.model import Plan
from tokenmill.steps import costs, inspections, instances, spread
from tokenmill.steps.kinds import Needs, StepKind, every, no_shards

Instances = Callable[[Plan], Mapping[str, object]]


def _pass(name: str, rule: str, job: str, instances: Instances, needs: Needs) -> StepKind:
    inspect = partial(inspections.passed, name)
    kind = StepKind(name, rule, job, instances, needs, cost=costs.PASSES[name], inspect=inspect)
    return replace(kind, label="sample", disposable=True, is_pass=True)


def _chain(
    share: str, instances: Instances, needs: Needs, last: tuple[str, str] | None, **rules: str
) -> list[StepKind]:
    """Passes, each with its rule, that are methods of the class `share`.

    `last` names the kind that keeps their result, and its rule, unless a small run has it too.
    """
    names = [None, *rules]
    kinds = [
        replace(_pass(name, rule, f"{share}.send", instances, needs), follows=before)
        for before, (name, rule) in zip(names, rules.items(), strict=False)
    ]
    if last:
        keeps = StepKind(*last, f"{share}.keep", instances, needs, "sample", costs.PASSES[last[0]])
        kinds.append(replace(keeps, follows=names[-1]))
    return kinds


_REQUESTS = _pass(
    "requests", "request_pieces", "order.segments:request", spread.requests, every("queue")
)
_SCATTER = _pass("scatter", "scatter_pieces", "order.segments:scatter", spread.scatters, every())
PASSES = {
    "kept": [
        StepKind(
            "verified",
            "verify_past",
            "order.past:verify",
            lambda plan: spread.verifying(plan, instances.kept(plan)),
            target="sample",
            cost=costs.keeping,
            reads=no_shards,
        )
    ],
    "recall": _chain(
        "annotate.past:Recall",
        spread.recall,
        every("check", "attributes", "kept"),
        ("history", "write_history"),
        texts="file_past_texts",
        served="join_past_texts",
    ),
    "exact": _chain(
        "curate.exact:Dedup",
        spread.exact,
        every("check", "screen"),
        ("repeats", "find_repeats"),
        hashes="file_hashes",
    ),
    "near": _chain(
        "curate.near.documents:DocumentSearch",
        partial(spread.searching, "near"),
        every("screen", "block"),
        None,
        buckets="file_buckets",
        shared="find_shared_buckets",
        candidates="file_candidates",
        matches="match_candidates",
    ),
    "past": _chain(
        "curate.near.past:PastSearch",
        partial(spread.searching, "past"),
        every("screen", "block", "recall", "near"),
        None,
        past_seeds="file_past_seeds",
        past_buckets="file_past_buckets",
        past_shared="find_shared_past_buckets",
        past_candidates="file_past_candidates",
        past_matches="match_past_candidates",
    ),
    "select": [
        StepKind(
            "judge",
            "judge_documents",
            "sample.select:judge_share",
            instances.judges,
            partial(instances.round_needs, "judge"),
            "sample",
            costs.judging,
            inspect=inspections.selection,
        )
    ],
    "groups": [
        StepKind(
            "group",
            "group_share",
            "sample.grouping:group_share",
            instances.groupers,
            partial(instances.round_needs, "group"),
            "sample",
            costs.grouping,
        )
    ],
    "queue": [
        *_chain(
            "order.queue:Shuffle",
            spread.shuffles,
            every("select", "groups"),
            ("sorted", "sort_queue"),
            spans="file_spans",
            ranked="rank_spans",
        ),
        StepKind(
            "pack",
            "pack_rows",
            "order.job:pack",
            spread.links,
            instances.link_needs,
            "sample",
            costs.PASSES["pack"],
        ),
    ],
    "segment": [
        replace(_REQUESTS, reads=no_shards),
        replace(_SCATTER, reads=no_shards, follows="requests"),
    ],
}
