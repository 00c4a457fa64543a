"""CEPE's training data: windows of previous and decoder tokens, and a retrieval corpus."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, atomic, text_hash
from tokenmill.base.ranking import ranks
from tokenmill.base.units import apportion
from tokenmill.bundle.stream import Stream, streams_by_source
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.formats.mds import MdsWriter
from tokenmill.formats.shard import Array
from tokenmill.tokenizer.reference import load_reference
from tokenmill.tokenizer.vocabulary import DataTokenizer
from tokenmill.trainers.settings import TrainerSettings

RANKS_AT_ONCE = 1 << 22
RETRIEVAL_SHARDS = 100
PASSAGES_PER_SHARD = 1000  # A retrieval shard holds at least this many passages.


@dataclass(frozen=True)
class Windows:
    """Windows of `previous + step` tokens that advance by `step` within each span of a stream."""

    stream: Stream
    starts: Array
    lengths: Array
    previous: int
    step: int

    @classmethod
    def over(cls, stream: Stream, previous: int, step: int, within_documents: bool) -> "Windows":
        whole = np.array([0]), np.array([len(stream)])
        starts, lengths = stream.documents(previous + step) if within_documents else whole
        return cls(stream, starts, lengths, previous, step)

    @property
    def counts(self) -> Array:
        return np.asarray(np.maximum(0, (self.lengths - self.previous) // self.step))

    def choose(self, count: int, key: int) -> tuple[Array, Array]:
        """The starts of the `count` lowest-ranking windows, in order, and their spans' ends."""
        ends, best = np.cumsum(self.counts), np.empty(0, np.int64)
        for first in range(0, int(ends[-1]), max(count, RANKS_AT_ONCE)):
            more = np.arange(first, min(first + max(count, RANKS_AT_ONCE), int(ends[-1])))
            best = np.concatenate([best, more])
            best = best[np.argsort(ranks(key, best))[:count]]
        spans = np.searchsorted(ends, best, side="right")
        within = best - (ends - self.counts)[spans]
        return self.starts[spans] + within * self.step, (self.starts + self.lengths)[spans]


def _write_windows(folder: Path, domain: str, windows: Windows, starts: Array) -> list[Stored]:
    previous, decoder = windows.previous, windows.step
    writer = MdsWriter(folder, {"token_ids": decoder, "prev_token_ids": previous, "domain": None})
    for start in np.sort(starts).tolist():
        tokens = windows.stream.read(start, start + previous + decoder)
        writer.write(token_ids=tokens[previous:], prev_token_ids=tokens[:previous], domain=domain)
    return writer.close()


def _write_passages(
    tokenizer: DataTokenizer,
    folder: Path,
    domain: str,
    windows: Windows,
    chosen: tuple[Array, Array],
    shards: int,
) -> list[Stored]:
    decode = load_reference(tokenizer.vocabulary).decode
    files, size = [], windows.step
    for shard, rows in enumerate(np.array_split(np.stack(chosen, 1), shards)):
        if not len(rows):
            continue
        with atomic(folder / str(shard) / f"{domain}.jsonl") as out:
            for counter, (start, end) in enumerate(sorted(rows.tolist())):
                tokens = windows.stream.read(start, min(end, start + 2 * size))
                passage = {
                    "id": f"{domain}_{shard}_{counter}",
                    "contents": decode(tokens[:size]),
                    "neighbor": decode(tokens[size:]),
                    "contents_token_ids": tokens[:size].tolist(),
                    "neighbor_token_ids": tokens[size:].tolist(),
                }
                out.write(msgspec.json.encode(passage) + b"\n")
        files.append(out.stored())
    return files


def write_cepe(name: str, settings: TrainerSettings, data: MixedSet, folder: Path) -> Conversion:
    shares, result = data.shares, Conversion(folder=folder.name)
    work, short = [], []
    for split, total in msgspec.structs.asdict(settings.counts).items():
        shape = (settings.previous, settings.decoder, settings.mode == "ab")
        if split == "retrieval":
            shape = (0, settings.passage, True)
        streams = streams_by_source(data.folder, data.splits.get(split, []), list(shares))
        # Shares that only follow size need not hold for a source with nothing in this split.
        insists = data.weighted and split != "train"  # A source of weight 0 gives no training.
        present = {d: shares[d] for d in shares if insists or len(streams[d])}
        for domain, count in apportion(total, present).items() if total else ():
            windows = Windows.over(streams[domain], *shape)
            if (there := int(windows.counts.sum())) < count:
                short.append(f"{domain} has {there:,} {split} windows, but {count:,} are needed")
            elif count:
                work.append((split, domain, windows, count))
            else:
                result.notices.append(f"trainers.{name}: {domain}'s share of {split} rounds to 0")
    if short:
        raise TokenmillError(
            f"trainers.{name}: {'; '.join(short)}. Lower `counts` or the lengths, raise that "
            "split's holdout, or add data."
        )
    shards = max(1, min(RETRIEVAL_SHARDS, settings.counts.retrieval // PASSAGES_PER_SHARD))
    for split, domain, windows, count in work:
        chosen = windows.choose(count, text_hash(f"{data.seed} {split} {domain}"))
        if split == "retrieval":
            result.files += _write_passages(
                data.tokenizer, folder / split, domain, windows, chosen, shards
            )
        else:
            result.files += _write_windows(folder / split / domain, domain, windows, chosen[0])
        result.ledger.setdefault(split, {})[domain] = count
    return result
