"""Join exported prefixes, for the trainers that need data in one prefix and not in several."""

from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.bundle.training_set import Conversion, MixedSet
from tokenmill.formats.indexed import Indexed, IndexedWriter, indexed_writer


def _append(writer: IndexedWriter, data: MixedSet, parts: list[Part]) -> None:
    for part in parts:
        prefix = Indexed(data.folder / part.prefix)
        for first, lengths, tokens in prefix.blocks():
            edges = prefix.first_sequences[first : first + len(lengths) + 1]
            writer.append(tokens, prefix.lengths[edges[0] : edges[-1]], np.diff(edges))


def write_all_splits(data: MixedSet, folder: Path) -> Conversion:
    """One prefix with the splits in a row, for the trainers that have no per-split paths."""
    result = Conversion(folder=folder.name)
    with indexed_writer(folder / "all", data.vocab_size) as writer:
        for split in data.trained_splits:
            start, tokens_before = writer.documents, writer.tokens
            _append(writer, data, data.splits[split])
            documents, count = writer.documents - start, writer.tokens - tokens_before
            result.parts[split] = Part("", f"{folder.name}/all", documents, count, 1.0, start)
            result.ledger[split] = {"documents": documents, "tokens": count}
    result.files = writer.files
    return result


def write_valid_sets(data: MixedSet, folder: Path) -> Conversion:
    """One prefix for each source, since Megatron makes a validation set of each prefix."""
    result = Conversion(folder=folder.name, ledger={"valid": {}})
    for source in data.shares:
        parts = [part for part in data.splits["valid"] if part.source == source]
        if len(parts) > 1:
            with indexed_writer(folder / source, data.vocab_size) as writer:
                _append(writer, data, parts)
            result.files += writer.files
            parts = [Part(source, f"{folder.name}/{source}", writer.documents, writer.tokens, 1.0)]
        for part in parts:
            result.parts[source], result.ledger["valid"][source] = part, part.documents
    return result
