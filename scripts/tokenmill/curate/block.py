"""The job behind the rule find_blocked, and how selection drops what it finds, with copies."""

from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum, stamp
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import HELD, History
from tokenmill.curate.lists import Listed, read_entries
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.formats.tables import Table, save_array
from tokenmill.plan.blocking import columns_for
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Blocked, ListEffect, Takedown
from tokenmill.steps.reuse import reuse_or_build


def find_blocked(plan: Plan, batch: str) -> Blocked:
    corpus = Corpus(plan)
    shards = [corpus.shards[name] for name in plan.batches[batch]]
    for each in plan.block_lists:
        if stamp(each.path) != each.stamp:
            raise TokenmillError(f"{each.path} changed after this run began. Run again.")

    def build() -> Blocked:
        record, places = Blocked(), [np.empty(0, np.int64)]
        for each in plan.block_lists:
            listed = Listed(each.field, read_entries(each.path, each.field))
            record.lists.append(
                effect := ListEffect(each.field, Path(each.path).name, len(listed.hashes))
            )
            for shard in (shard for shard in shards if shard.places):
                if (found := listed.search(shard.column_paths)) is not None:
                    places.append(shard.places.start - shards[0].places.start + found)
                    effect.matched += len(found)
                    effect.searched += len(shard.places)
        path = plan.paths.sample / "block" / f"{batch}.npy"
        record.files.append(save_array(path, np.unique(np.concatenate(places))))
        return record

    lists = [(each.field, each.path, checksum(each.path)) for each in plan.block_lists]
    columns = [
        [f.checksum for f in s.attributes.columns.values()] + [len(s.places)] for s in shards
    ]
    return reuse_or_build(plan, f"block/{batch}", Blocked, (lists, columns), build)


def _among(values: Array, known: Array) -> Array:
    found: Array = known.take(np.searchsorted(known, values), mode="clip") == values
    return found


def _with_exact_copies(corpus: Corpus, places: Array) -> Array:
    def columns(name: str) -> set[str]:
        return {"hash", corpus.text_column(name)}

    hashes, copies = [], []
    for name in corpus.sources:
        for first, rows in corpus.columns(name, *columns(name)):
            low, high = np.searchsorted(places, [first, first + len(rows["hash"])])
            hashes += [column[places[low:high] - first] for column in rows.values()]
    known = np.unique(np.concatenate(hashes))
    for name in corpus.sources:
        for first, rows in corpus.columns(name, *columns(name)):
            copies.append(
                first + np.flatnonzero(np.any([_among(c, known) for c in rows.values()], 0))
            )
    return np.concatenate(copies)


def _with_near_copies(corpus: Corpus, places: Array) -> Array:
    """The whole cluster goes, since any of it could be the one that is trained on."""
    while True:
        pairs = (
            rows[:, :2].astype(np.int64)
            for rows in Table(corpus.plan.paths.near_duplicates).blocks()
        )
        linked = [some[_among(some, places).any(1)].ravel() for some in pairs]
        if len(more := np.unique(np.concatenate([places, *linked]))) == len(places):
            return places
        places = more


def drop_blocked(fates: Fates, corpus: Corpus) -> Takedown:
    plan, records = corpus.plan, list(corpus.plan.read_all("block", Blocked))
    result = Takedown(records[0].lists)
    for record in records[1:]:
        for total, part in zip(result.lists, record.lists, strict=True):
            total.matched, total.searched = (
                total.matched + part.matched,
                total.searched + part.searched,
            )
    for effect in (each for each in result.lists if not each.searched):
        raise TokenmillError(
            f"sample.block: no source stores {(column := columns_for(effect.field)[0])!r}, so "
            f"{effect.name} cannot apply. Add `fields: [{column}]` to the sources that have it."
        )
    if len(places := corpus.listed):
        places = _with_exact_copies(corpus, places)
        if plan.config.sample.near:
            places = _with_exact_copies(corpus, _with_near_copies(corpus, places))
    history = History(corpus) if plan.continued else None
    for name, shard in corpus.shards.items():
        if len(
            own := places[slice(*np.searchsorted(places, [shard.places.start, shard.places.stop]))]
        ):
            fates.set(own, CODE["blocked"])
            result.shards[name] = len(own)
            if history:
                uses = history.read(shard.places.start, len(shard.places))[own - shard.places.start]
                result.read += int(np.count_nonzero(uses["living"] | uses["gone"]))
                result.held += own[uses["mark"] == HELD].tolist()
    return result
