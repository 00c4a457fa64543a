"""Records with fields, and ways to see what became of them."""

import json
import random

import numpy as np

from support import make_texts, prepare, split_documents


def write_records(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def scored(count, seed=0):
    texts = make_texts(count, seed)
    return [{"text": t, "score": n % 5, "url": f"u{n}"} for n, t in enumerate(texts)]


def edited(text, seed, share=0.01):
    """The text with that share of its words replaced, and at least one."""
    generator, words = random.Random(seed), text.split()
    for at in generator.sample(range(len(words)), max(1, round(share * len(words)))):
        words[at] = "".join(generator.choices("qzxjv", k=8))
    return " ".join(words)


class Curator:
    """Prepares sources, and tells the texts in each split."""

    def __init__(self, folder, model, encode):
        self.folder, self.model, self.encode = folder, model, encode

    def __call__(self, sample=None, more=None, **sources):
        config = {"tokenizer": {"source": self.model}, "sources": sources, "sample": sample or {}}
        self.summary = prepare(self.folder, config | (more or {}))
        self.splits = split_documents(self.folder, self.summary)
        return self

    def kept(self, texts, split="train", source="a"):
        """The numbers of the texts that are in the split."""
        found = set(self.splits.get(split, {}).get(source, ()))
        return [n for n, text in enumerate(texts) if tuple(self.encode(text)) in found]

    def dropped(self, source="a"):
        return self.summary["sources"][source]["sample_dropped"]

    def matches(self):
        parts = sorted(self.folder.glob("results/t/sample/**/near_duplicates.npy"))
        return [row for part in parts for row in np.load(part).tolist()]
