"""The job behind the rule find_blocked, and how selection drops what it finds, with copies."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import checksum, stamp
from tokenmill.corpus.documents import Corpus
from tokenmill.corpus.past import HELD, History
from tokenmill.curate.lists import Listed, read_entries
from tokenmill.curate.near.search import earliest_matches, match_files
from tokenmill.formats.fate_names import CODE
from tokenmill.formats.fates import Fates
from tokenmill.formats.shard import Array
from tokenmill.formats.spills import among
from tokenmill.formats.tables import save_array
from tokenmill.plan.blocking import columns_for
from tokenmill.plan.model import Plan
from tokenmill.steps.records import Blocked, ListEffect, Takedown
from tokenmill.steps.reuse import reuse_or_build

NONE = np.empty((0, 2), np.uint64)


def _distinct(blocks: list[Array]) -> Array:
    """Of rows of a place or a hash, and the entry that blocks it: the first of each, in order."""
    rows: Array = np.concatenate(blocks)
    return rows.take(np.unique(rows[:, 0], return_index=True)[1], axis=0)


def _following(keys: Array, blocked: Array, others: Array) -> Array:
    """For those `keys` that are blocked, rows of their `others`, with the same entries."""
    chosen = among(keys, blocked[:, 0])
    entries = blocked[np.searchsorted(blocked[:, 0], keys[chosen]), 1]
    return np.column_stack([others[chosen], entries])


def find_blocked(plan: Plan, batch: str) -> Blocked:
    corpus = Corpus(plan)
    shards = [corpus.shards[name] for name in plan.batches[batch]]
    for each in plan.block_lists:
        if stamp(each.path) != each.stamp:
            raise TokenmillError(f"{each.path} changed after this run began. Run again.")

    def build() -> Blocked:
        record, rows = Blocked(), [NONE]
        for each in plan.block_lists:
            listed = Listed(each.field, read_entries(each.path, each.field))
            effect = ListEffect(each.field, Path(each.path).name, len(listed.hashes))
            record.lists.append(effect)
            for shard in (shard for shard in shards if shard.places):
                if (found := listed.search(shard.column_paths)) is not None:
                    places = shard.places.start - shards[0].places.start + np.flatnonzero(found)
                    rows.append(np.column_stack([places.astype(np.uint64), found[found > 0]]))
                    effect.matched += len(places)
                    effect.searched += len(shard.places)
        path = plan.paths.sample / "block" / f"{batch}.npy"
        record.files.append(save_array(path, _distinct(rows)))
        return record

    lists = [(each.field, each.path, checksum(each.path)) for each in plan.block_lists]
    columns = [
        [f.checksum for f in s.attributes.columns.values()] + [len(s.places)] for s in shards
    ]
    return reuse_or_build(plan, f"block/{batch}", Blocked, (lists, columns), build)


def _hashes(corpus: Corpus) -> Iterator[tuple[Array, Array]]:
    """Blocks of places, with the hashes of their texts both as they were read and as edited."""
    for name in corpus.sources:
        for first, rows in corpus.columns(name, *{"hash", corpus.text_column(name)}):
            places = np.arange(first, first + len(rows["hash"]), dtype=np.uint64)
            yield from ((places, hashes) for hashes in rows.values())


def _texts_at(corpus: Corpus, places: Array, known: Array) -> Array:
    places = np.asfortranarray(places)  # Its first column is searched many times.
    found = (_following(own, places, hashes) for own, hashes in _hashes(corpus))
    return _distinct([known, *corpus.gather(lambda: [np.concatenate([NONE, *found])])])


def _places_of(corpus: Corpus, texts: Array) -> Array:
    texts = np.asfortranarray(texts)
    return _distinct([NONE, *(_following(hashes, texts, own) for own, hashes in _hashes(corpus))])


def _with_near_copies(corpus: Corpus, places: Array) -> Array:
    """The whole cluster goes, since any of it could be the one that is trained on."""
    files = match_files(corpus.plan, "band")
    while True:
        places, linked = np.asfortranarray(places), []
        for rows in earliest_matches(files, range(corpus.documents)):
            rows[:, 1] >>= 8
            linked += [_following(rows[:, side], places, rows[:, 1 - side]) for side in (0, 1)]
        if len(more := _distinct([places, *linked])) == len(places):
            return more
        places = more


def _remembered(plan: Plan) -> Array:
    """The texts that were blocked before, by an entry that is still listed.

    So the mirrors of a page stay blocked when the page itself is deleted from its file.
    """
    if not plan.paths.blocked.exists():
        return NONE
    texts: Array = np.load(plan.paths.blocked, allow_pickle=False)
    lists = (Listed(each.field, read_entries(each.path, each.field)) for each in plan.block_lists)
    return texts.compress(np.any([among(texts[:, 1], each.hashes) for each in lists], 0), axis=0)


def _blocked_places(corpus: Corpus) -> Array:
    plan, batches = corpus.plan, corpus.batch_results("block")
    listed = [rows + np.array([shards[0].places.start, 0], np.uint64) for shards, rows in batches]
    texts = _texts_at(corpus, np.concatenate(listed), _remembered(plan))
    is_first = corpus.own.start == 0  # One job does for all what cannot be shared.
    if plan.config.sample.near:
        (exact,) = corpus.gather(lambda: [_places_of(corpus, texts)])
        (near,) = corpus.gather(lambda: [_with_near_copies(corpus, exact) if is_first else NONE])
        texts = _texts_at(corpus, near, texts)
    if is_first:
        save_array(plan.paths.blocked, texts)
    return _places_of(corpus, texts)[:, 0].astype(np.int64)


def drop_blocked(fates: Fates, corpus: Corpus) -> Takedown:
    plan, records = corpus.plan, list(corpus.plan.read_all("block", Blocked))
    result = Takedown(records[0].lists)
    for record in records[1:]:
        for total, part in zip(result.lists, record.lists, strict=True):
            total.matched += part.matched
            total.searched += part.searched
    for effect in (each for each in result.lists if not each.searched):
        raise TokenmillError(
            f"sample.block: no source stores {(column := columns_for(effect.field)[0])!r}, so "
            f"{effect.name} cannot apply. Add `fields: [{column}]` to the sources that have it."
        )
    places = _blocked_places(corpus)
    history = History(corpus) if plan.continued else None
    for name, shard in corpus.shards.items():
        low, high = np.searchsorted(places, [shard.places.start, shard.places.stop])
        if len(own := places[low:high]):
            fates.set(own, CODE["blocked"])
            result.shards[name] = len(own)
            if history:
                uses = history.read(shard.places.start, len(shard.places))[own - shard.places.start]
                result.read += int(np.count_nonzero(uses["living"] | uses["gone"]))
                result.held += own[uses["mark"] == HELD].tolist()
    return result


def whole_takedown(parts: list[Takedown]) -> Takedown:
    shards = Counter[str]()
    for part in parts:
        shards.update(part.shards)
    held = [place for part in parts for place in part.held]
    return Takedown(parts[0].lists, dict(shards), sum(part.read for part in parts), held)
