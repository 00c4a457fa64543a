"""Write summary.json, which holds a run's counts, and the few lines that a run ends with."""

import shlex
from typing import Any

import msgspec
from msgspec.structs import replace

from tokenmill.base.errors import TokenmillError, printable
from tokenmill.base.files import Stored, checksum, to_json, write_bytes
from tokenmill.base.table import table
from tokenmill.bundle.manifest import Part
from tokenmill.bundle.order import Order
from tokenmill.corpus.training import fresh_parts, kept_path, kept_splits, written_order
from tokenmill.formats.fate_names import SPLIT_FATES
from tokenmill.plan.mix import weight_shares
from tokenmill.plan.model import Plan, Step
from tokenmill.report.timeline import group_table, timeline
from tokenmill.steps.effects import effects_of
from tokenmill.steps.overlaps import evaluation_hits
from tokenmill.steps.records import Checked, Converted, Grouped, NodeResult, Selection, Takedown
from tokenmill.steps.staleness import Survey

SCHEMA_VERSION = 1
Summary = dict[str, Any]
THRESHOLD_KEYS = ("fate", "setting", "failed", "removed", "lacking")


def _by_source(plan: Plan, parts: list[Part]) -> Summary:
    sources: Summary = {}
    for part in parts:
        entry = sources.setdefault(part.source, {"prefixes": [], "documents": 0, "tokens": 0})
        entry["prefixes"].append(str(plan.paths.sample / part.prefix))
        entry["documents"] += part.documents
        entry["tokens"] += part.tokens
    return sources


def _add_kept_sets(summary: Summary, plan: Plan, splits: dict[str, list[Part]]) -> None:
    """List the sets of a continued bundle, so that each source's ledger still adds up.

    A set counts for its source while the source has just those texts. If not, it is listed as
    kept/SOURCE, and what the source has of it stays among its drops.
    """
    parts, names = [part for some in splits.values() for part in some], {}
    for name, entry in summary["sources"].items():
        own = [part for part in parts if part.source == name]
        sizes = [sum(part.documents for part in own), sum(part.tokens for part in own)]
        drops = entry["sample_dropped"], entry["sample_dropped_tokens"]
        if [by_fate.get("held_out_earlier") for by_fate in drops] == sizes:
            for by_fate in drops:
                del by_fate["held_out_earlier"]
        else:
            names[name] = f"kept/{name}"
    for split, some in splits.items():
        kept = [
            replace(part, source=names.get(part.source, part.source), prefix=kept_path(part.prefix))
            for part in some
        ]
        summary["splits"][split] = _by_source(plan, kept + fresh_parts(plan).get(split, []))
        summary["notices"].append(
            f"the bundle keeps the {sum(part.tokens for part in some):,} {split} tokens of the "
            "one that it continues. What their sources hold out beyond those is not used"
        )


def _add_order(summary: Summary, plan: Plan, order: Order) -> None:
    given = dict.fromkeys(plan.sources, 0.0)
    for phase in order.phases:
        for name, share in phase.mix.items():
            given[name] = given.get(name, 0) + share * len(order.samples_in(phase)) * phase.length
    for name, entry in summary["sources"].items():
        entry["wanted_share"] = entry["real_share"] = given[name] / sum(given.values())
        entry["epochs"] = max(phase.epochs.get(name, 0.0) for phase in order.phases)
    for record in plan.read_all("groups", Grouped):
        for name, source in record.sources.items():
            summary["sources"][name]["groups"] = {
                k: {"documents": g.documents, "tokens": g.tokens} for k, g in source.groups.items()
            }
    summary["order"] = {
        "samples": order.samples,
        "tokens": round(sum(given.values())),
        "phases": msgspec.to_builtins(order.phases),
        "drop": order.drop,
        "segments": [str(plan.paths.sample / segment.prefix) for segment in order.segments],
    }


def _add_takedown(summary: Summary, plan: Plan, takedown: Takedown) -> None:
    paths, total = plan.paths, sum(takedown.shards.values())
    summary["blocked"] = {
        "lists": msgspec.to_builtins(takedown.lists),
        "documents": total,
        "already_read": takedown.read,
        "shards": {str(paths.shard(name)): count for name, count in takedown.shards.items()},
    }
    if total:
        read = f", {takedown.read:,} of which were already read" if plan.continued else ""
        places = [f"{len(takedown.shards):,} shards, which the summary lists, and their raw files"]
        places += ["the kept samples"] if takedown.read else []
        places += [f"any older bundle in {paths.bundles}", "any node that has staged one"]
        summary["notices"].append(
            f"sample.block: {total:,} documents are blocked{read}. Their text still lies in "
            f"{'; '.join(places)}. docs/answers.md says how to remove those"
        )


def _add_sample(summary: Summary, plan: Plan, survey: Survey) -> None:
    selection = plan.read("select", Selection)
    if plan.order:  # These are the documents that the order draws from.
        summary["splits"]["train"] = {
            name: {"prefixes": [], "documents": tally.documents, "tokens": tally.tokens}
            for name, source in selection.sources.items()
            if (tally := source.fates["train"]).documents
        }
    for split, parts in fresh_parts(plan).items():
        summary["splits"][split] = _by_source(plan, parts)
    # What a source gives to training: its tokens, or more if they repeat to fill its share.
    given = {
        n: max(s.fates["train"].tokens, s.wanted_tokens or 0) for n, s in selection.sources.items()
    }
    effects = effects_of(plan)
    blended = bool(plan.config.trainers) and selection.budget is None
    for name, source in selection.sources.items():
        drops = {f: t for f, t in source.fates.items() if t.documents and f not in SPLIT_FATES}
        share = source.share if given[name] else 0.0
        entry = summary["sources"][name]
        entry |= {
            "wanted_share": share,
            "real_share": share if blended else given[name] / sum(given.values()),
            "epochs": source.epochs,
            "wanted_tokens": source.wanted_tokens,
            "sample_dropped": {fate: tally.documents for fate, tally in drops.items()},
            "sample_dropped_tokens": {fate: tally.tokens for fate, tally in drops.items()},
        }
        if effects.get(name):
            entry["thresholds"] = [
                {key: getattr(effect, key) for key in THRESHOLD_KEYS} for effect in effects[name]
            ]
        written = [sources[name] for sources in summary["splits"].values() if name in sources]
        for unit, dropped in ("documents", "sample_dropped"), ("tokens", "sample_dropped_tokens"):
            found = sum(each[unit] for each in written) + sum(entry[dropped].values())
            if found != entry[unit]:
                raise TokenmillError(
                    f"sources.{name}: {entry[unit]:,} {unit} were checked, but {found:,} were "
                    f"exported or dropped. Delete {plan.paths.run} and run again; shards are kept."
                )
    if plan.continued:
        _add_kept_sets(summary, plan, kept_splits(plan))
    if order := written_order(plan):
        _add_order(summary, plan, order)
    if selection.takedown:
        _add_takedown(summary, plan, selection.takedown)
    summary["evaluation_hits"] = evaluation_hits(plan)
    unmixed = selection.budget is None and not (plan.config.trainers or plan.order)
    if unmixed and len(weight_shares(plan.config) or ()) > 1:
        summary["notices"].append(
            "nothing applies the sources' weights yet: every document is kept, and only Megatron's "
            "data flags carry them. To cut the mix, set `sample.tokens` or an `order`"
        )
    summary["budget"] = selection.budget
    summary["notices"] += selection.notices
    for step in plan.named("convert"):
        if survey.is_current(step):
            converted = plan.read(step, Converted)
            path = str(plan.paths.sample / converted.folder)
            summary["exports"][converted.folder] = {"path": path, "splits": converted.ledger}
            summary["notices"] += converted.notices


def build_summary(plan: Plan) -> Summary:
    """As much as is finished and current."""
    checked = plan.read("check", Checked)
    summary: Summary = {
        "schema_version": SCHEMA_VERSION,
        "name": plan.config.name,
        "chunk_size": plan.config.check.chunk_size,
        "vocab_size": checked.vocab_size,
        "sources": {
            name: {
                "files": plan.sources[name].files,
                "skipped_files": plan.sources[name].skipped,
                "revision": plan.sources[name].revision,
                "shards": [str(plan.paths.checked_shard(shard.path)) for shard in source.shards],
                "records": source.records,
                "documents": source.documents,
                "tokens": source.tokens,
                "chunks": source.chunks,
                "dropped": source.dropped,
                "repaired": source.repaired,
                "text_bytes": source.text_bytes,
                "engines": source.engines,
            }
            for name, source in checked.sources.items()
        },
        "splits": {},
        "budget": None,
        "exports": {},
        "evaluation_hits": {},
        "notices": [*plan.notices, *checked.notices],
    }
    for name, source in checked.sources.items():
        if source.edited:
            summary["sources"][name]["edited"] = source.edited
        if count := source.dropped.get("bad_record"):
            text = f"sources.{name}: {count} bad records were dropped; see {plan.paths.bad_records}"
            summary["notices"].append(text)
    survey = Survey(plan, trusted="check")
    steps = plan.named("export") + plan.named("order") + plan.named("cleared")
    if all(map(survey.is_current, steps)):
        _add_sample(summary, plan, survey)
    return summary


def describe(plan: Plan, summary: Summary) -> str:
    splits = list(summary["splits"])
    chunks = f"chunks of {plan.config.check.chunk_size}"
    rows: list[list[object]] = [["source", "documents", "tokens", chunks, *splits]]
    rows[0] += ["share", "epochs"] if splits else []
    for name, source in summary["sources"].items():
        in_splits = [summary["splits"][split].get(name, {}).get("tokens", 0) for split in splits]
        mix = [f"{source['real_share']:.1%}", f"{source['epochs']:.2f}"] if splits else []
        counts = [source["documents"], source["tokens"], source["chunks"]]
        rows.append([name, *counts, *in_splits, *mix])
    lines = [*(f"notice: {printable(text)}" for text in summary["notices"]), table(rows), ""]
    if splits and (order := written_order(plan)):
        lines += [timeline(plan, order), ""]
        lines += [groups, ""] if (groups := group_table(order.phases)) else []
    if splits and plan.config.export.text:
        lines.append(f"Text     {plan.paths.text}")
    lines.append(f"Summary  {plan.paths.summary}")
    if splits and Survey(plan, trusted="check").is_current("bundle"):
        lines[:0] = [f"notice: {printable(text)}" for text in plan.read("bundle", Step).notices]
        lines.append(f"Bundle   {plan.paths.bundle}")
    return "\n".join(lines)


def summarize(plan: Plan, target: str) -> Step:
    """The job behind the rule write_summary."""
    summary = build_summary(plan)
    # The summaries of all targets share this file, and rewriting it would make the others stale.
    path, data = plan.paths.summary, to_json(summary)
    if not path.exists() or path.read_bytes() != data:
        write_bytes(path, data)
    text = describe(plan, summary)
    if target == "index":
        scratch = plan.config.publish.scratch if plan.config.publish else "DIR"
        command = shlex.join(["tokenmill", "stage", str(plan.paths.bundle), "--scratch", scratch])
        text += f"\nStage it on a node with: {command}"
    write_bytes(plan.paths.outcome, text.encode())
    return Step(files=[Stored.of(path, checksum(path))])


def describe_published(plan: Plan, results: list[NodeResult]) -> str:
    lines = [describe(plan, build_summary(plan))]
    places: dict[str, list[NodeResult]] = {}
    for result in results:
        places.setdefault(result.data, []).append(result)
    for data, same in places.items():
        lines.append(f"Data     {data} on {', '.join(result.node for result in same)}")
        for trainer, flags in same[0].flags.items():
            lines += ["", f"Flags for {trainer or 'Megatron'}:", shlex.join(flags)]
    return "\n".join(lines)
