"""The job behind the rule gate_shards: set bad shards aside, or else add up each source's counts.

The counts are the ledger: every listed file must be in a shard, and every record that was read
must be a document or a drop with a reason.
"""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tokenmill.base.errors import Problems, TokenmillError, name_some
from tokenmill.base.files import Stored, read_record, write_bytes
from tokenmill.config.curation import comparisons_in
from tokenmill.formats.receipt import Receipt, receipt_path, set_aside_path, spare_path
from tokenmill.plan.model import Plan, PlannedShard
from tokenmill.readers.model import found_nowhere
from tokenmill.steps.faults import unseen_in
from tokenmill.steps.records import Checked, CheckedShard, CheckedSource, Example, Scan

NOTICES_PER_SOURCE = 8
EXAMPLES_PER_REASON = 5
FEWEST_IN_COPY = 5  # Files with fewer records are single documents, which may repeat by chance.


def _set_aside(plan: Plan, shards: Iterable[CheckedShard]) -> None:
    problems = []
    for shard in shards:
        if shard.problem:
            problems.append(shard.problem)
            path = plan.paths.checked_shard(shard.path)
            with suppress(FileNotFoundError):
                path.replace(set_aside_path(path))
            for stale in spare_path(path), receipt_path(path):
                stale.unlink(missing_ok=True)
    if problems:
        raise TokenmillError(
            f"{len(problems)} bad shards were set aside as *.npy.bad. Run the same command again "
            "to rebuild just them.\n" + "\n".join(problems)
        )


def _require_own_receipt(path: Path, shard: PlannedShard, receipt: Receipt) -> None:
    read, listed = [piece.path for piece in receipt.inputs], [file.path for file in shard.files]
    if (read, receipt.stamp) != (listed, shard.stamp):
        raise TokenmillError(
            f"{path} should hold {name_some(listed)} as listed for this run, but its receipt is "
            f"for another version of {name_some(read)}. Run the same command again to rebuild it."
        )


def _note_copies(receipt: Receipt, firsts: dict[str, str], copies: dict[str, str]) -> None:
    """Find the files that have an earlier one's bytes, such as a.jsonl and a (1).jsonl."""
    if receipt.engine == "imported" and receipt.fixes < 2:  # Its inputs share a fingerprint.
        return
    for piece in (piece for piece in receipt.inputs if piece.span >= FEWEST_IN_COPY):
        if (first := firsts.setdefault(piece.fingerprint, piece.path)) != piece.path:
            copies[piece.path] = first


def _refusal_of(copies: dict[str, str]) -> str:
    pairs = name_some(f"{copy} repeats {first}" for copy, first in copies.items())
    listed = json.dumps(list(copies)[:40], ensure_ascii=False)
    return f"{pairs}, and would be read twice. Add {listed} to `skip`, or set `sample.dedup`."


def _add_up(
    plan: Plan,
    name: str,
    found: dict[str, CheckedShard],
    result: Checked,
    bad: list[Example],
    problems: Problems,
) -> None:
    """Add a source's counts and notices to `result`."""
    source = result.sources[name] = CheckedSource([])
    firsts: dict[str, str] = {}  # The first file that has each fingerprint.
    copies: dict[str, str] = {}
    dropped: Counter[str] = Counter()
    said: list[str] = []
    shown: Counter[str] = Counter()
    seen: Counter[str] = Counter()  # The lines or rows of each file that earlier shards cover.
    unseen: list[set[str]] = []
    spelling = 0
    for shard in plan.sources[name].shards:
        checked = found[f"{shard}.npy"]
        receipt = read_record(receipt_path(path := plan.paths.shard(shard)), Receipt)
        _require_own_receipt(path, plan.shards[shard], receipt)
        checked.bases = [seen[piece.path] for piece in receipt.inputs]
        seen.update({piece.path: piece.span for piece in receipt.inputs})
        for drop in receipt.drops:
            piece, line = receipt.inputs[drop.file], checked.bases[drop.file] + drop.line
            example = Example(piece.path, piece.unit, line, drop.reason, drop.cause)
            shown[drop.reason] += 1
            if shown[drop.reason] <= EXAMPLES_PER_REASON:
                source.examples.append(example)
            if drop.cause:
                bad.append(example)
        source.shards.append(checked)
        source.records += receipt.records
        source.documents += checked.documents
        source.tokens += checked.tokens
        source.chunks += checked.chunks
        source.text_bytes += receipt.text_bytes
        source.repaired += receipt.repaired
        source.engines = sorted({*source.engines, receipt.engine})
        dropped.update(receipt.dropped)
        spelling += receipt.spelling
        result.vocab_size = max(result.vocab_size, receipt.vocab_size)
        for edit, count in receipt.edited.items():
            source.edited[edit] = source.edited.get(edit, 0) + count
        said += receipt.notices
        unseen += [unseen_in(receipt)] if receipt.documents else []
        _note_copies(receipt, firsts, copies)
    if unseen and (nowhere := sorted(set.intersection(*unseen))):
        problems.append(f"sources.{name}: {found_nowhere(nowhere, plan.sources[name].options)}")
    settings = plan.config.sources[name]
    if 2 * spelling > source.documents and not settings.special_tokens:
        problems.append(
            f"sources.{name}: most of its documents spell special tokens, which would be tokenized "
            "as plain text. Set `special_tokens: ids` if they are meant as tokens, or else "
            "`special_tokens: text`."
        )
    if copies and not plan.config.dedups(name):
        problems.append(f"sources.{name}: {_refusal_of(copies)}")
    result.notices += said[:NOTICES_PER_SOURCE]
    if more := len(said[NOTICES_PER_SOURCE:]):
        result.notices.append(f"sources.{name}: {more:,} more notices are in its shards' receipts")
    source.dropped = dict(sorted(dropped.items()))
    if len(seen) != (listed := plan.sources[name].files):
        raise TokenmillError(
            f"sources.{name} lists {listed:,} files, but its shards' receipts cover {len(seen):,}. "
            "This is a fault in tokenmill; please report it."
        )
    if empty := [file for file, lines in seen.items() if not lines]:
        result.notices.append(f"sources.{name}: no record is in {name_some(empty)}")


def _list_bad_records(path: Path, bad: list[Example]) -> None:
    if not bad:
        path.unlink(missing_ok=True)
        return
    rows = [("file", "line", "cause"), *((e.file, str(e.line), e.cause) for e in bad)]
    one_line = str.maketrans("\t\n\r", "   ")
    text = "".join("\t".join(cell.translate(one_line) for cell in row) + "\n" for row in rows)
    write_bytes(path, text.encode())


def gate(plan: Plan) -> Checked:
    found = {shard.path: shard for scan in plan.read_all("scan", Scan) for shard in scan.shards}
    _set_aside(plan, found.values())
    result = Checked(vocab_size=0, sources={})
    bad: list[Example] = []
    problems = Problems()
    for name in plan.sources:
        _add_up(plan, name, found, result, bad, problems)
    if (train := plan.config.tokenizer.train) and result.vocab_size < train.vocab_size:
        result.notices.append(
            f"the tokenizer has {result.vocab_size:,} ids, not {train.vocab_size:,}: its text "
            "held no more"
        )
    listing = plan.paths.bad_records
    _list_bad_records(listing, bad)
    for name, source in result.sources.items():
        count = source.dropped.get("bad_record", 0)
        allowed = plan.config.sources[name].max_bad_records
        if count > allowed:
            first = next(example for example in source.examples if example.cause)
            problems.append(
                f"sources.{name} has {count} bad records, but `max_bad_records` is {allowed}. The "
                f"first is {first.file}, {first.unit} {first.line}: {first.cause}. {listing} lists "
                "them all. Mend them, or raise the limit."
            )
        elif not source.documents:
            advice = comparisons_in(plan.config.sources[name].where)
            remedy = advice[0] if advice else "Check its files and `where`, or remove the source"
            problems.append(
                f"sources.{name} has no document: {source.records:,} records were read, and "
                f"dropped as {source.dropped}. {remedy}."
            )
    problems.raise_any(TokenmillError)
    if bad:
        result.files.append(Stored.of(listing, ""))
    return result
