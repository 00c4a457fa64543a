"""report.html: one offline page, with no scripts. Corpus text is escaped wherever it appears."""

import statistics
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import yaml

from tokenmill.base.files import read_record, write_bytes
from tokenmill.base.units import format_bytes, format_count
from tokenmill.base.web import redact
from tokenmill.bundle.manifest import read_manifest
from tokenmill.bundle.order import Phase
from tokenmill.corpus.training import written_order
from tokenmill.formats.receipt import Receipt, receipt_path
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.paths import Paths
from tokenmill.report.charts import Bar, length_bars
from tokenmill.report.curation import charts_by_source
from tokenmill.report.excerpts import Shown, Viewer
from tokenmill.report.nodes import with_nodes
from tokenmill.report.overview import funnel
from tokenmill.report.summary import build_summary
from tokenmill.report.timeline import group_rows, timeline_rows
from tokenmill.steps.records import Checked, Selection
from tokenmill.tokenizer.load import load_stored

SHARDS_SHOWN = 20
STRAGGLER = 0.5  # A shard is a straggler below this share of its source's median speed.
STRAGGLER_SECONDS = 5.0  # The time of a shorter job is mostly start-up.
PACKAGES = (
    "tokenmill",
    "snakemake",
    "numpy",
    "sentencepiece",
    "tokenizers",
    "gigatoken",
    "fastokens",
)


def _trained_lengths(plan: Plan) -> list[int]:
    lengths = {trainer.demand.length for trainer in plan.configured_trainers()}
    lengths |= {phase.length for phase in plan.order.phases} if plan.order else set()
    return sorted(filter(None, lengths))


def _length_charts(
    plan: Plan, checked: Checked, selection: Selection
) -> Iterator[tuple[str, str, list[Bar]]]:
    """Chunks are counted only for want of a trainer's own length."""
    marks = _trained_lengths(plan)
    for name, source in checked.sources.items():
        yield name, "tokens", length_bars(selection.sources[name].lengths, marks)
        chunks = zip_longest(*(shard.chunks_by_length for shard in source.shards), fillvalue=0)
        if not marks and (bars := length_bars([(sum(some), 0) for some in chunks], marks)):
            yield name, f"chunks of {plan.config.check.chunk_size:,} tokens", bars


def _examples(viewer: Viewer, selection: Selection) -> Iterator[tuple[str, Shown]]:
    """Some documents of each fate that has no chart of its own."""
    for source in selection.sources.values():
        for fate, places in source.examples.items():
            yield from ((fate, viewer.at(place)) for place in places)


def _throughput(paths: Paths, checked: Checked) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, source in checked.sources.items():
        receipts = {
            s.path: read_record(receipt_path(paths.checked_shard(s.path)), Receipt)
            for s in source.shards
        }
        speeds = {path: r.text_bytes / 1e6 / max(r.seconds, 1e-3) for path, r in receipts.items()}
        slow = STRAGGLER * statistics.median(speeds.values())
        rows += [
            {"source": name, "shard": Path(path).name, "receipt": receipt, "speed": speeds[path]}
            | {"straggler": speeds[path] < slow and receipt.seconds >= STRAGGLER_SECONDS}
            for path, receipt in receipts.items()
        ]
    return sorted(rows, key=lambda row: (not row["straggler"], row["speed"]))


def _versions() -> Iterator[str]:
    for package in PACKAGES:
        try:
            yield f"{package} {version(package)}"
        except PackageNotFoundError:  # A conda environment holds only what jobs need.
            continue


def _most_epochs(summary: dict[str, Any], phases: list[Phase]) -> float:
    groups = [own.epochs for phase in phases for own in (phase.groups or {}).values()]
    return max(*groups, *(float(source["epochs"]) for source in summary["sources"].values()), 0.0)


def report(plan: Plan) -> Step:
    """The job behind the rule write_report."""
    summary, checked = build_summary(plan), plan.read("check", Checked)
    manifest = read_manifest(plan.paths.bundle)
    viewer, selection = Viewer(plan), plan.read("select", Selection)
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"n": "{:,}".format, "size": format_bytes, "short": format_count}
    order = written_order(plan)
    config = yaml.safe_dump(msgspec.to_builtins(plan.config), sort_keys=False, width=1000)
    page = environment.get_template("page.html").render(
        summary=summary,
        checked=checked,
        manifest=manifest,
        funnel=funnel(plan, summary),
        lengths=list(_length_charts(plan, checked, selection)),
        trained_lengths=_trained_lengths(plan),
        examples=list(_examples(viewer, selection)),
        timeline=timeline_rows(plan, order) if order else None,
        most_epochs=_most_epochs(summary, order.phases if order else []),
        groups=group_rows(order.phases) if order else [],
        has_card=plan.config.export.text,
        thresholds=list(charts_by_source(viewer)),
        clusters=[(c.copies, viewer.at(c.place), viewer.at(c.copy)) for c in selection.clusters],
        shards=_throughput(plan.paths, checked),
        shards_shown=SHARDS_SHOWN,
        tokenizer=load_stored(plan.tokenizer.path).digest,
        versions=list(_versions()),
        config=redact(config),
    )
    write_bytes(plan.paths.report, with_nodes(page, plan).encode())
    return Step()
