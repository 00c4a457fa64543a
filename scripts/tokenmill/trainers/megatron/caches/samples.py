"""Follow a bundle's caches from a sample's number to its documents, as Megatron's loader does."""

import atexit
import shutil
import tempfile
from bisect import bisect_right
from functools import partial
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from tokenmill.base.errors import UsageError
from tokenmill.bundle.manifest import CACHE, CacheFiles, Prepared, read_manifest
from tokenmill.formats.indexed import Indexed
from tokenmill.formats.shard import Array
from tokenmill.trainers.interface import Span
from tokenmill.trainers.megatron.caches.portable import build_caches
from tokenmill.trainers.megatron.command.counts import count_samples
from tokenmill.trainers.megatron.command.flags import MASKED, Trainer
from tokenmill.trainers.megatron.command.launches import Launch, counting_flags

# Arrays do not depend on the tokenizer, so any description of one will do to build them.
ANY_TOKENIZER = '{"tokenizer": {}}'


def caches_of_launch(launch: Launch, bundle: Path) -> tuple[Prepared, Path]:
    """The caches that a launch used, and the folder to give `spans_of` for them.

    If it had other flags than the config, they are built again in a temporary folder.
    """
    manifest = read_manifest(bundle)
    kin = [each for each in manifest.trainers.values() if each.trainer.kind == launch.trainer.kind]
    for prepared in kin:
        if counting_flags(prepared.trainer) == launch.trainer:
            return prepared, bundle
    trainer = replace(launch.trainer, pasted=ANY_TOKENIZER)
    paths = kin[0] if kin else Prepared(trainer, manifest.default_flags)
    flags = paths.data_flags | {"--data-cache-path": [CACHE]}
    atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="tokenmill-")))
    (data := folder / "data").symlink_to(bundle / "data")
    built = build_caches(Prepared(trainer, flags, beside=paths.beside), data, folder)
    return built.training, folder


def _arrays(bundle: Path, cache: CacheFiles) -> list[Array]:
    paths = [bundle / file.path for file in cache.arrays.values()]
    return [np.load(path, mmap_mode="r", allow_pickle=False) for path in paths]


def readers_of(prepared: Prepared, bundle: Path, prefix: str, documents: Array) -> list[list[int]]:
    """The reverse of `spans_of`, for the samples that the trainer gets to."""
    trainer = Trainer.of(prepared.trainer)
    caches = [cache for cache in prepared.caches if cache.split == "train"]
    parts = [
        n for n, c in enumerate(caches) if c.prefix and prepared.data_prefix(c.prefix) == prefix
    ]
    if trainer.kind in MASKED or len(parts) != 1:
        raise UsageError("this trainer's samples cannot be told from a document. Use `trace`.")
    in_turn, rows, shuffle = _arrays(bundle, caches[parts[0]])
    turns, starts = np.flatnonzero(np.isin(in_turn, documents)), np.array(rows[:, 0])
    # Sample N reaches from the document in row N to the one in the next row.
    spans = zip(
        in_turn[turns].tolist(),
        np.searchsorted(starts, turns),
        np.searchsorted(starts, turns, "right"),
        strict=True,
    )
    stored = [(document, n) for document, low, high in spans for n in range(max(0, low - 1), high)]
    served = np.flatnonzero(np.isin(shuffle, [n for _, n in stored]))
    samples = dict(zip(shuffle[served].tolist(), served.tolist(), strict=True))
    if not caches[-1].prefix:
        part, own = _arrays(bundle, caches[-1])
        blended = np.flatnonzero((part == parts[0]) & np.isin(own, served))
        places = dict(zip(own[blended].tolist(), blended.tolist(), strict=True))
        samples = {n: places[sample] for n, sample in samples.items() if sample in places}
    found = {document: list[int]() for document in documents.tolist()}
    end = count_samples(trainer).train
    for document, n in stored:
        if n in samples and samples[n] < end:
            found[document].append(samples[n])
    return list(found.values())


def spans_of(prepared: Prepared, bundle: Path, split: str, number: int) -> list[Span]:
    arrays = partial(_arrays, bundle)
    trainer, sample, phase = Trainer.of(prepared.trainer), number, 0
    for size in count_samples(trainer).phases[:-1] if split == "train" else []:
        if sample < size:
            break
        sample, phase = sample - size, phase + 1
    caches = [c for c in prepared.caches if (c.split, c.phase) == (split, phase)]
    if not caches:
        raise UsageError(f"this trainer has no {split} split. Pick another with --split.")
    # A blend has no prefix, and is listed after its parts.
    cache = caches[0] if caches[-1].prefix else caches[-1]
    if not 0 <= sample < (count := len(arrays(cache)[-1])):
        raise UsageError(f"there is no {split} sample {number}: the index holds {count:,}.")
    if not cache.prefix:
        part, sample = (int(array[sample]) for array in arrays(cache))
        cache = caches[part]
    prefix = prepared.data_prefix(cache.prefix)
    if trainer.kind in MASKED:
        data = Indexed(bundle / "data" / prefix)
        first, end = map(int, arrays(cache)[0][sample][:2])
        document = bisect_right(data.first_sequences, first) - 1
        base = data.token_start(int(data.first_sequences[document]))
        start, stop = data.token_start(first) - base, data.token_start(end) - base
        return [Span(prefix, document, start, stop)]
    documents, rows, order = arrays(cache)
    (first, start), (last, stop) = rows[int(order[sample]) :][:2].tolist()
    spans = [Span(prefix, document, 0, None) for document in documents[first : last + 1].tolist()]
    spans[0] = spans[0]._replace(start=start)
    spans[-1] = spans[-1]._replace(stop=stop + 1)
    return spans
