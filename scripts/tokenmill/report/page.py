"""report.html: one offline page, with no scripts. Corpus text is escaped wherever it appears."""

import base64
import statistics
from collections.abc import Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import msgspec
import pygal
import yaml

from tokenmill.bundle.manifest import read_manifest
from tokenmill.files import read_record, write_bytes
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import open_fates
from tokenmill.formats.receipt import Receipt, receipt_path
from tokenmill.plan.model import Plan
from tokenmill.plan.nodes import node_results
from tokenmill.plan.parts import written_order
from tokenmill.plan.paths import Paths
from tokenmill.plan.records import Checked, Selection, Step
from tokenmill.report.curation import charts_by_source
from tokenmill.report.excerpts import Shown, Viewer
from tokenmill.report.summary import build_summary
from tokenmill.report.timeline import timeline_rows
from tokenmill.tokenizer.load import load_stored
from tokenmill.units import format_bytes
from tokenmill.web import redact

EXAMPLES = 2
FATES_SHOWN = ("train", "too_short", "too_long", "duplicate", "near_duplicate", "contaminated")
SHARDS_SHOWN = 200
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


def _chart(
    title: str, labels: Sequence[str], series: dict[str, Sequence[float]], x_title: str | None
) -> str:
    """An image, not inline SVG, so that nothing in a chart can run."""
    sizes = {f"{part}_font_size": 13 for part in ("label", "major_label", "legend", "title")}
    colors = {"background": "white", "plot_background": "white", "colors": ("#2a6f97", "#e08e0b")}
    style = pygal.style.Style(font_family="sans-serif", opacity=1, **colors, **sizes)
    chart = pygal.Bar(
        width=520, height=250, js=[], style=style, title=title, x_title=x_title,
        x_labels=list(labels), show_legend=len(series) > 1, legend_at_bottom=True, max_scale=6,
        truncate_label=-1, x_label_rotation=45 * (len(labels) > 12),
        value_formatter=lambda value: f"{value:,.10g}",
    )  # fmt: skip
    for name, values in series.items():
        chart.add(name, list(values))
    return "data:image/svg+xml;base64," + base64.b64encode(chart.render()).decode()


def _length_charts(checked: Checked, chunk_size: int) -> Iterator[tuple[str, list[str]]]:
    for name, source in checked.sources.items():
        documents, chunks = (
            [
                sum(counts)
                for counts in zip_longest(*(getattr(s, column) for s in source.shards), fillvalue=0)
            ]
            for column in ("lengths", "chunks_by_length")
        )
        first = next(bits for bits, count in enumerate(documents) if count)
        edges = [1 << bits - 1 for bits in range(first, len(documents))]
        labels = [f"{n >> 20}M" if n >> 20 else f"{n >> 10}k" if n >> 10 else str(n) for n in edges]
        plots = {"Documents": documents[first:], f"Chunks of {chunk_size:,} tokens": chunks[first:]}
        yield (
            name,
            [
                _chart(title, labels, {title: values}, "document length in tokens, at least")
                for title, values in plots.items()
            ],
        )


def _examples(viewer: Viewer, selection: Selection) -> Iterator[tuple[str, Shown]]:
    """Some documents of each fate that has no chart of its own."""
    with open_fates(viewer.plan.paths.fates) as fates:
        for name, source in selection.sources.items():
            stop = source.first + viewer.checked.sources[name].documents
            for fate in FATES_SHOWN:
                count = source.fates[fate].documents
                spread = {count * (2 * n + 1) // (2 * EXAMPLES) for n in range(EXAMPLES) if count}
                for number in sorted(spread):
                    yield fate, viewer.at(fates.find(CODE[fate], number, source.first, stop))


def _throughput(paths: Paths, checked: Checked) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, source in checked.sources.items():
        receipts = {
            s.path: read_record(receipt_path(paths.checked_shard(s)), Receipt)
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


def report(plan: Plan) -> Step:
    """The job behind the rule write_report."""
    write_report(plan)
    return Step()


def write_report(plan: Plan) -> None:
    summary, checked = build_summary(plan), plan.read("check", Checked)
    manifest, sources = read_manifest(plan.paths.bundle), summary["sources"]
    viewer, selection = Viewer(plan, checked), plan.read("select", Selection)
    mix = {
        kind: [100 * s[f"{kind}_share"] for s in sources.values()] for kind in ("wanted", "real")
    }
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"n": "{:,}".format, "size": format_bytes}
    page = environment.get_template("page.html").render(
        summary=summary,
        checked=checked,
        manifest=manifest,
        mix=_chart("Share of training tokens, %", list(sources), {**mix}, None),
        lengths=list(_length_charts(checked, summary["chunk_size"])),
        examples=list(_examples(viewer, selection)),
        timeline=timeline_rows(plan, order) if (order := written_order(plan)) else None,
        thresholds=list(charts_by_source(viewer)),
        clusters=[(c.copies, viewer.at(c.place), viewer.at(c.copy)) for c in selection.clusters],
        shards=_throughput(plan.paths, checked),
        shards_shown=SHARDS_SHOWN,
        nodes=node_results(plan.paths),
        tokenizer=load_stored(plan.tokenizer.path).digest,
        versions=list(_versions()),
        config=redact(
            yaml.safe_dump(msgspec.to_builtins(plan.config), sort_keys=False, width=1000)
        ),
    )
    write_bytes(plan.paths.report, page.encode())
