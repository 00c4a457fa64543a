"""The job behind the rule find_overlap: documents that share a run of tokens with evaluations."""

from functools import cache

import numpy as np

from tokenmill.config.model import Decontaminate
from tokenmill.errors import TokenmillError
from tokenmill.formats.shard import Array, Shard, save_array
from tokenmill.plan.model import Plan
from tokenmill.plan.records import Scan, Step
from tokenmill.plan.work import reuse_or_build
from tokenmill.readers.reader import read_texts
from tokenmill.tokenizer.load import load_stored
from tokenmill.tokenizer.reference import load_reference

BASE = 0x9E3779B97F4A7C15  # It is odd, so it has an inverse modulo 2^64.
FILTER_BITS = 26


@cache
def _powers(bits: int) -> tuple[Array, Array]:
    """BASE^(i+1) and BASE^-i, for i below 2^bits."""
    up, down = (np.cumprod(np.full(1 << bits, b, np.uint64)) for b in (BASE, pow(BASE, -1, 2**64)))
    return up, down * np.uint64(BASE)


def run_hashes(tokens: Array, length: int) -> Array:
    """A polynomial hash of every run of `length` tokens, from one running sum."""
    if len(tokens) < length:
        return np.empty(0, np.uint64)
    up, down = _powers(len(tokens).bit_length())
    sums = np.zeros(len(tokens) + 1, np.uint64)
    np.cumsum(tokens.astype(np.uint64) * up[: len(tokens)], out=sums[1:])
    hashes: Array = sums[length:] - sums[:-length]
    hashes *= down[: len(hashes)]
    return hashes


def _evaluation_runs(plan: Plan, settings: Decontaminate) -> tuple[Array, list[str]]:
    tokenizer = load_reference(load_stored(plan.tokenizer.path))
    runs = [
        run_hashes(tokenizer.encode([text])[0], settings.tokens)
        for file in plan.evaluation_files
        for text in read_texts(file.path, settings.read_options())
    ]
    short = sum(not len(some) for some in runs)
    fact = f"{short:,} of {len(runs):,} evaluation texts are under {settings.tokens} tokens"
    if short == len(runs):
        raise TokenmillError(
            f"sample.decontaminate: {fact}. Lower `tokens`, or check `text_field`."
        )
    return np.unique(np.concatenate(runs)), [f"{fact}, and so match nothing"] * bool(short)


def _search(plan: Plan, batch: str, settings: Decontaminate) -> Step:
    known, notices = _evaluation_runs(plan, settings)
    # A look into this table rules out nearly every hash, far faster than a search would.
    likely = np.zeros(1 << FILTER_BITS, bool)
    likely[known >> (64 - FILTER_BITS)] = True
    found, base = [np.empty(0, np.int64)], 0
    for name in plan.batches[batch]:
        shard = Shard(plan.paths.shard(name))
        for first, lengths, tokens in shard.blocks():
            hashes = run_hashes(tokens, settings.tokens)
            starts = np.flatnonzero(likely.take((hashes >> (64 - FILTER_BITS)).view(np.int64)))
            nearest = np.minimum(np.searchsorted(known, hashes[starts]), len(known) - 1)
            starts = starts[known[nearest] == hashes[starts]]
            ends = np.cumsum(lengths)
            documents = np.searchsorted(ends, starts, side="right")
            found.append(
                base + first + np.unique(documents[starts + settings.tokens <= ends[documents]])
            )
        base += shard.documents
    stored = save_array(plan.paths.sample / "overlap" / f"{batch}.npy", np.concatenate(found))
    return Step(files=[stored], notices=notices)


def find_overlap(plan: Plan, batch: str) -> Step:
    step, settings = f"overlap/{batch}", plan.config.sample.decontaminate
    assert settings is not None
    content = plan.steps[step], [s.checksum for s in plan.read(f"scan/{batch}", Scan).shards]
    return reuse_or_build(plan, step, Step, content, lambda: _search(plan, batch, settings))
