"""Write one prefix with the splits in a row, for the old BERTs, which have no per-split paths."""

from pathlib import Path

import numpy as np

from tokenmill.bundle.manifest import Part
from tokenmill.bundle.sample import Conversion, ExportedSample
from tokenmill.formats.indexed import Indexed, indexed_writer


def write_joined(sample: ExportedSample, folder: Path) -> Conversion:
    result = Conversion(folder=folder.name)
    with indexed_writer(folder / "all", sample.vocab_size) as writer:
        for split, parts in sample.trained_splits.items():
            start, tokens_before = writer.documents, writer.tokens
            for part in parts:
                data = Indexed(sample.folder / part.prefix)
                for first, lengths, tokens in data.blocks():
                    edges = data.first_sequences[first : first + len(lengths) + 1]
                    writer.append(tokens, data.lengths[edges[0] : edges[-1]], np.diff(edges))
            documents, count = writer.documents - start, writer.tokens - tokens_before
            result.parts[split] = Part("", f"{folder.name}/all", documents, count, 1.0, start)
            result.ledger[split] = {"documents": documents, "tokens": count}
    result.files = writer.files
    return result
