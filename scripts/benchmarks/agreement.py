"""How right curation is on real C4 text: agreement.py SAMPLES. It skips if they are absent."""

import gzip
import json
import random
import sys
from pathlib import Path

import numpy as np
from measure import heading, row

from tokenmill.annotate.minhash import signatures
from tokenmill.annotate.quality import count
from tokenmill.config.filters import COUNTS, FILTERS
from tokenmill.curate.near.search import least_equal

GOLDEN = Path(__file__).parents[2] / "tests/annotate/curation-verdicts.json"


def shingles(words: list[str]) -> set[tuple[str, ...]]:
    return {tuple(words[at : at + 5]) for at in range(len(words) - 4)}


def filters(texts: list[str], verdicts: list[dict]) -> None:
    counts = dict(zip(COUNTS, count([text.encode() for text in texts]).T, strict=True))
    heading("Verdicts equal to datatrove's", "filter", "documents", "%")
    for name, rules in FILTERS.items():
        signs = {"min": np.less, "max": np.greater}
        dropped = np.any([signs[r.bound](r.measure(counts), r.default) for r in rules], axis=0)
        wanted = [reason is not None for file in verdicts for reason in file[name]]
        row(name, len(texts), 100 * float(np.mean(dropped == wanted)))


def planted_pairs(texts: list[str]) -> None:
    generator, similarities, linked = random.Random(0), [], []
    for text in texts * 6:
        if len(words := [word for word in text.lower().split() if word.isalpha()]) >= 20:
            rate = generator.uniform(0, 0.06)
            edited = [word + "zq" * (generator.random() < rate) for word in words]
            a, b = shingles(words), shingles(edited)
            equal = np.equal(*signatures([" ".join(some).encode() for some in (words, edited)]))
            similarities.append(len(a & b) / len(a | b))
            linked.append(equal.sum() >= least_equal(0.8) and equal.reshape(14, 8).all(1).any())
    jaccard, found = np.array(similarities), np.array(linked)
    heading(
        "Planted pairs", "pairs", "% found of Jaccard 0.9 or more", "% of found with 0.7 or more"
    )
    row(len(found), 100 * found[jaccard >= 0.9].mean(), 100 * (jaccard[found] >= 0.7).mean())


if (samples := Path(sys.argv[1])).is_dir():
    golden = {
        path: v for path, v in json.loads(GOLDEN.read_text())["files"].items() if "c4" in path
    }
    files = ((gzip.open if path.endswith(".gz") else open)(samples / path, "rb") for path in golden)
    documents = [json.loads(line)["text"] for file in files for line in file]
    filters(documents, list(golden.values()))
    planted_pairs(documents)
