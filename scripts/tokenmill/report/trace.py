"""`tokenmill trace`: find the documents that a training iteration or sample is made of."""

from dataclasses import dataclass

from tokenmill.bundle.manifest import read_manifest
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.files import digest
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import open_fates
from tokenmill.formats.indexed import Indexed
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Bundled, Checked, Converted, Exported, Step
from tokenmill.plan.staleness import Survey
from tokenmill.report.origins import Origin, find_origin
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference
from tokenmill.trainers.interface import backend_of


@dataclass(frozen=True)
class Excerpt:
    """The part of one document that a sample holds."""

    source: str
    file: str
    unit: str
    line: int
    start: int  # These two count tokens from the start of the document.
    stop: int
    length: int
    text: str
    tokens: list[int]


def _records_agree(plan: Plan, bundled: Bundled) -> bool:
    """Whether the records that lead from tokens to files are those that the bundle was made of."""
    if bundled.format > 1:
        return Survey(plan, trusted="check").follows_from("bundle")
    checked, selection = (plan.find_at(plan.paths.marker(s), Step) for s in ("check", "select"))
    return bool(
        checked and selection and bundled.content == digest(checked.content, selection.content)
    )


class Tracer:
    def __init__(self, plan: Plan, trainer: str | None) -> None:
        bundled = plan.find_at(plan.paths.marker("bundle"), Bundled)
        if bundled is None or not _records_agree(plan, bundled):
            raise TokenmillError(f"{plan.paths.run} has no current bundle. Run `prepare` first.")
        self.plan, self.bundle = plan, plan.paths.bundle_of(bundled)
        prepared = read_manifest(self.bundle).pick(trainer)
        if prepared is None:
            raise UsageError("trace follows a Megatron trainer's caches, and there is none here.")
        self.prepared, self.backend = prepared, backend_of(prepared.trainer.kind)
        self.checked = plan.read("check", Checked)
        self.exports = list(plan.read_all("export", Exported))
        self.tokenizer = load_reference(load_stored(self.bundle / "data/tokenizer"))

    def samples_of(self, iteration: int) -> range:
        return self.backend.samples_of(self.prepared, iteration)

    def excerpts(self, split: str, sample: int) -> list[Excerpt]:
        excerpts = []
        for prefix, document, start, stop in self.backend.spans(
            self.prepared, self.bundle, split, sample
        ):
            whole = Indexed(self.bundle / "data" / prefix).document(document)
            found, tokens = self._origin(split, prefix, document), whole[start:stop]
            place = found.source, found.file, found.unit, found.line
            text = self.tokenizer.decode(tokens)
            excerpts.append(
                Excerpt(*place, start, start + len(tokens), len(whole), text, tokens.tolist())
            )
        return excerpts

    def _origin(self, split: str, prefix: str, document: int) -> Origin:
        exports = [export for export in self.exports if export.prefixes.get(split) == prefix]
        if not exports:  # The prefix is a conversion, which holds this split's exports in a row.
            conversion = self.plan.read(f"convert/{prefix.partition('/')[0]}", Converted)
            parts = [part for part in conversion.parts.values() if part.prefix == prefix]
            part = parts[0] if parts[0].source else conversion.parts[split]
            document -= part.start
            exports = [
                e for e in self.exports if split in e.prefixes and part.source in ("", e.source)
            ]
        for export in exports:
            if document < export.tallies[split].documents:
                break
            document -= export.tallies[split].documents
        with open_fates(self.plan.paths.fates) as fates:
            return find_origin(
                self.plan.paths,
                self.checked,
                fates.find(CODE[split], document, export.start, export.stop),
            )
