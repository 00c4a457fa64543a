"""summary.json, and the few lines that a run ends with."""

import shlex
from typing import Any

from tokenmill.errors import TokenmillError
from tokenmill.files import digest, find_record, write_bytes, write_json
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import exported_parts
from tokenmill.plan.records import (
    FATES,
    SPLIT_FATES,
    Bundled,
    Checked,
    Converted,
    Exported,
    NodeResult,
    Selection,
    Step,
)
from tokenmill.report.table import table

SCHEMA_VERSION = 1
Summary = dict[str, Any]


def _current_selection(plan: Plan, checked: Checked) -> Selection | None:
    selection = plan.find("select", Selection)
    if selection is None or selection.content != digest(selection.settings, checked.content):
        return None
    for name in plan.named("export"):
        export = plan.find(name, Exported)
        made_from = checked.content, selection.files[0].checksum
        if export is None or export.content != digest(*made_from, export.start, export.stop):
            return None
    return selection


def _add_sample(summary: Summary, plan: Plan, selection: Selection) -> None:
    for split, parts in exported_parts(plan).items():
        for part in parts:
            empty = {"prefixes": [], "documents": 0, "tokens": 0}
            entry = summary["splits"].setdefault(split, {}).setdefault(part.source, empty)
            entry["prefixes"].append(str(plan.paths.sample / part.prefix))
            entry["documents"] += part.documents
            entry["tokens"] += part.tokens
    # What a source gives to training: its tokens, or more if they repeat to fill its share.
    given = {
        n: max(s.fates["train"].tokens, s.wanted_tokens or 0) for n, s in selection.sources.items()
    }
    blended = bool(plan.config.trainers) and selection.budget is None
    for name, source in selection.sources.items():
        drops = {f: source.fates[f] for f in FATES[len(SPLIT_FATES) :] if source.fates[f].documents}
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
        written = [sources[name] for sources in summary["splits"].values() if name in sources]
        for unit, dropped in ("documents", "sample_dropped"), ("tokens", "sample_dropped_tokens"):
            if (found := sum(w[unit] for w in written) + sum(entry[dropped].values())) != entry[
                unit
            ]:
                raise TokenmillError(
                    f"sources.{name}: {entry[unit]:,} {unit} were checked, but {found:,} were "
                    f"exported or dropped. Delete {plan.paths.run} and run again; shards are kept."
                )
    summary["budget"] = selection.budget
    summary["notices"] += selection.notices
    for step in plan.named("convert"):
        if converted := plan.find(step, Converted):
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
                "shards": [shard.path for shard in source.shards],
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
        "notices": [*plan.notices, *checked.notices],
    }
    if selection := _current_selection(plan, checked):
        _add_sample(summary, plan, selection)
    return summary


def describe(plan: Plan, summary: Summary) -> str:
    splits = list(summary["splits"])
    rows: list[list[object]] = [["source", "documents", "tokens", "chunks", *splits]]
    rows[0] += ["share", "epochs"] if splits else []
    for name, source in summary["sources"].items():
        in_splits = [summary["splits"][split].get(name, {}).get("tokens", 0) for split in splits]
        mix = [f"{source['real_share']:.1%}", f"{source['epochs']:.2f}"] if splits else []
        rows.append(
            [name, source["documents"], source["tokens"], source["chunks"], *in_splits, *mix]
        )
    lines = [*(f"notice: {text}" for text in summary["notices"]), table(rows), ""]
    lines.append(f"Summary  {plan.paths.summary}")
    if splits and plan.find("bundle", Bundled):
        lines.append(f"Bundle   {plan.paths.bundle}")
    return "\n".join(lines)


def summarize(plan: Plan, stage: str) -> None:
    """The job behind the rule write_summary."""
    summary = build_summary(plan)
    write_json(plan.paths.summary, summary)
    text = describe(plan, summary)
    if stage == "index":
        command = shlex.join(["tokenmill", "stage", str(plan.paths.bundle), "--scratch", "DIR"])
        text += f"\nStage it on a node with: {command}"
    write_bytes(plan.paths.outcome, text.encode())
    step = f"summary/{stage}"
    write_json(plan.paths.marker(step), Step(settings=plan.steps[step]))


def node_results(plan: Plan) -> list[NodeResult]:
    found = (find_record(path, NodeResult) for path in sorted(plan.paths.run.glob("nodes/*.json")))
    return [result for result in found if result]


def describe_published(plan: Plan, results: list[NodeResult]) -> str:
    lines = [describe(plan, build_summary(plan)), f"Report   {plan.paths.report}"]
    places: dict[str, list[NodeResult]] = {}
    for result in results:
        places.setdefault(result.data, []).append(result)
    for data, same in places.items():
        lines.append(f"Data     {data} on {', '.join(result.node for result in same)}")
        for trainer, flags in same[0].flags.items():
            lines += ["", f"Flags for {trainer or 'Megatron'}:", shlex.join(flags)]
    return "\n".join(lines)
