"""The job behind the rule select_documents: give every document a fate, from sidecars alone."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from tokenmill.config.model import Sample
from tokenmill.errors import TokenmillError
from tokenmill.files import Stored, checksum, draft_of, remove, text_hash
from tokenmill.formats.fate_names import FATES, SPLIT_FATES
from tokenmill.formats.fates import CODE, Fates, new_fates
from tokenmill.formats.receipt import sidecar_path
from tokenmill.formats.shard import Array
from tokenmill.formats.sidecar import read_sidecar
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Checked, SelectedSource, Selection, Step, Tally
from tokenmill.plan.staleness import Survey
from tokenmill.plan.work import reuse_or_build
from tokenmill.ranks import ranks
from tokenmill.sample.dedup import Deduplicator
from tokenmill.sample.holdouts import split_by_text
from tokenmill.sample.shares import assign_shares, count_epochs, unrepeated

BUCKET_BITS = 16
Rows = Iterator[tuple[int, dict[str, Array]]]


def _rows(plan: Plan, checked: Checked, name: str, first: int, *columns: str) -> Rows:
    """Yield (place in the run, columns) for a source. The column `rank` is computed."""
    stored = [c for column in columns for c in (("file", "line") if column == "rank" else [column])]
    for shard, found in zip(plan.sources[name].shards, checked.sources[name].shards, strict=True):
        seeded = [f"{plan.config.sample.seed} {file.name}" for file in plan.shards[shard].files]
        keys, bases = np.array(list(map(text_hash, seeded)), np.uint64), np.array(found.bases)
        for rows in read_sidecar(sidecar_path(plan.paths.shard(shard)), stored):
            if "rank" in columns:
                rows["rank"] = ranks(keys[rows["file"]], bases[rows["file"]] + rows["line"])
            yield first, rows
            first += len(rows[stored[0]])


def _first_fates(rows: dict[str, Array], settings: Sample) -> Array:
    fates = split_by_text(rows["hash"], settings.holdout)
    fates[rows["tokens"] < min(settings.min_tokens, 2**31 - 1)] = CODE["too_short"]
    if settings.max_tokens:
        fates[rows["tokens"] > min(settings.max_tokens, 2**31 - 1)] = CODE["too_long"]
    return fates


def _drop(fates: Fates, places: Array, reason: str, among: tuple[str, ...]) -> None:
    """Give `reason` to the documents at `places` whose fate is still one of `among`."""
    if len(places):
        start = int(places.min())
        window = fates.read(start, int(places.max()) + 1 - start)
        places = places - start
        window[places[np.isin(window[places], [CODE[fate] for fate in among])]] = CODE[reason]
        fates.write(start, window)


def _tally(fates: Fates, rows: Rows) -> dict[str, Tally]:
    documents, tokens = np.zeros((2, len(FATES)), np.int64)
    for first, columns in rows:
        found = fates.read(first, len(columns["tokens"]))
        documents += np.bincount(found, minlength=len(FATES))
        tokens += np.bincount(found, columns["tokens"], len(FATES)).astype(np.int64)
    return {name: Tally(int(documents[code]), int(tokens[code])) for name, code in CODE.items()}


def _apply_budget(fates: Fates, rows: Callable[[], Rows], wanted: int) -> Tally:
    """Keep the lowest ranks until they hold `wanted` tokens. Returns what is left out."""

    def training() -> Iterator[tuple[Array, Array]]:
        for first, columns in rows():
            is_train = fates.read(first, len(columns["rank"])) == CODE["train"]
            yield columns["rank"][is_train], columns["tokens"][is_train]

    # A histogram of ranks finds the bucket that the cut falls in. Only that one is sorted.
    shift, totals = 64 - BUCKET_BITS, np.zeros(1 << BUCKET_BITS, np.int64)
    for rank, tokens in training():
        np.add.at(totals, (rank >> shift).view(np.int64), tokens.astype(np.int64))
    bucket = int(np.searchsorted(np.cumsum(totals), wanted))
    near = [
        (rank[at], tokens[at]) for rank, tokens in training() for at in [rank >> shift == bucket]
    ]
    rank, tokens = (np.concatenate(column) for column in zip(*near, strict=True))
    order = np.argsort(rank)
    running = totals[:bucket].sum() + np.cumsum(tokens[order], dtype=np.int64)
    last = rank[order[np.searchsorted(running, wanted)]]
    left_out = Tally()
    for first, columns in rows():
        found = fates.read(first, len(columns["rank"]))
        over = (found == CODE["train"]) & (columns["rank"] > last)
        fates.write(first, np.where(over, np.uint8(CODE["over_budget"]), found))
        left_out.documents += int(np.count_nonzero(over))
        left_out.tokens += int((columns["tokens"] * over).sum(dtype=np.int64))
    return left_out


def _empty_splits(settings: Sample, sources: dict[str, SelectedSource]) -> list[str]:
    notices = []
    total = sum(tally.documents for source in sources.values() for tally in source.fates.values())
    for split in SPLIT_FATES:
        if share := getattr(settings.holdout, split, 1):
            empty = [name for name, source in sources.items() if not source.fates[split].documents]
            if len(empty) == len(sources) and split != "train":
                raise TokenmillError(
                    f"the {split} split is empty: `sample.holdout.{split}` is {share:g} of only "
                    f"{total:,} documents. Raise it to about {min(0.3, 10 / total):.2g}, or "
                    "set it to 0."
                )
            notices += [
                f"sources.{name} has no {split} document, and is left out of it" for name in empty
            ]
    return notices


def choose(plan: Plan, checked: Checked) -> Selection:
    settings, sources, firsts, documents = plan.config.sample, {}, {}, 0
    for name, source in checked.sources.items():
        sources[name] = SelectedSource(documents, {})
        for shard in source.shards:
            firsts[shard.path] = documents
            documents += shard.documents

    def rows(name: str, *columns: str) -> Rows:
        return _rows(plan, checked, name, sources[name].first, *columns)

    spill = draft_of(plan.paths.sample / "dedup")
    with new_fates(plan.paths.fates, documents) as fates:
        spill.mkdir()
        try:
            deduplicator = Deduplicator(spill, documents)
            for name in sources:
                for first, columns in rows(name, "hash", "tokens"):
                    fates.write(first, _first_fates(columns, settings))
                    if settings.dedup:
                        deduplicator.add(columns["hash"])
            for places in deduplicator.repeated_places():
                _drop(fates, places, "duplicate", SPLIT_FATES)
        finally:
            remove(spill)
        for step in plan.named("overlap"):
            batch = plan.batches[step.partition("/")[2]]
            found = np.load(plan.read(step, Step).files[0].path, allow_pickle=False)
            _drop(fates, firsts[f"{batch[0]}.npy"] + found, "contaminated", ("train",))
        for name, selected in sources.items():
            selected.fates = _tally(fates, rows(name, "tokens"))
        notices = _empty_splits(settings, sources)
        budget = assign_shares(plan, sources)
        for name, selected in sources.items():
            train = selected.fates["train"]
            if selected.wanted_tokens and selected.wanted_tokens < train.tokens:
                over = _apply_budget(
                    fates, partial(rows, name, "tokens", "rank"), selected.wanted_tokens
                )
                selected.fates["over_budget"] = over
                selected.fates["train"] = Tally(
                    train.documents - over.documents, train.tokens - over.tokens
                )
        count_epochs(plan, sources)
    notices += unrepeated(plan, sources)
    notices += dict.fromkeys(
        text for step in plan.read_all("overlap", Step) for text in step.notices
    )
    files = [Stored.of(plan.paths.fates, checksum(plan.paths.fates))]
    return Selection(
        vocab_size=checked.vocab_size, budget=budget, sources=sources, files=files, notices=notices
    )


def select(plan: Plan) -> Selection:
    content = plan.steps["select"], Survey(plan).made_from("select")
    return reuse_or_build(
        plan, "select", Selection, content, lambda: choose(plan, plan.read("check", Checked))
    )
