"""Sources in which every token is unique, so that a replayed or skipped one shows."""

import json
import random
from collections import Counter

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from support import prepare
from tokenmill.bundle.order import find_order
from tokenmill.bundle.stored_rows import StoredRows

EOS = 0
SPAN = 12_000  # Source N's ids start at N * SPAN + 1.
NAMES = "abcd"


class Mill:
    def __init__(self, folder, longest=40):
        self.folder, self.longest, self.documents = folder, longest, {name: [] for name in NAMES}
        vocabulary = {"</s>": EOS} | {f"w{id}": id for id in range(1, len(NAMES) * SPAN + 1)}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, "</s>"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(["</s>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        for name in "abc":
            self.add_file(name, "0", 6000)

    def add_file(self, source, name, tokens):
        generator, known = random.Random(source + name), self.documents[source]
        first = start = known[-1][-1] + 1 if known else NAMES.index(source) * SPAN + 1
        (path := self.folder / source / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        with path.open("w") as file:
            while start < first + tokens:
                known.append(ids := range(start, start + generator.randint(1, self.longest)))
                text = " ".join(f"w{id}" for id in ids)
                print(json.dumps({"text": text, "url": f"u{start}", "score": start % 9}), file=file)
                start = ids.stop

    def config(self, phases, sources="abc", order=None, sample=None, **more):
        """A phase is (samples, mix), and may go on with its length and its packing."""
        listed = [
            {"tokens": rows * length, "mix": mix, "length": length, "packing": packing}
            for rows, mix, length, packing in ((*p, *(16, "concat")[len(p) - 2 :]) for p in phases)
        ]
        if isinstance(sources, str):
            sources = {name: {"files": name} for name in sources}
        return {
            "name": "t",
            "tokenizer": {"source": "tokenizer.json", "eos_token": "</s>"},
            "sources": sources,
            "sample": {"part_size": 4000} | (sample or {}),
            "order": {"phases": listed} | (order or {}),
        } | more

    def __call__(self, *arguments, **options):
        """Prepare, and return the samples as lists of ids, without their padding."""
        self.summary = prepare(self.folder, self.config(*arguments, **options))
        self.bundle = (self.folder / "results/t/bundle").resolve()
        return read_rows(self.bundle)


def read_rows(bundle):
    stored = StoredRows(bundle / "data", find_order(bundle / "data"))
    places = map(stored.locate, range(stored.order.samples))
    return [s.tokens[row][: s.width - s.padding[row]].tolist() for s, row in places]


def source_of(row):
    return NAMES[(max(row) - 1) // SPAN]


def served(rows):
    """How often each id is served. A row's first token counts only if it is no row's label."""
    counts = Counter(id for row in rows for id in row[1:])
    starts = Counter(row[0] for row in rows if row[0] not in counts)
    del counts[EOS], starts[EOS]
    return counts + starts


def require_no_replay_or_skip(mill, rows, queues=1):
    """Each document is served from its start, once, and at most one a queue is unfinished."""
    counts = served(rows)
    assert max(counts.values()) == 1
    for documents in mill.documents.values():
        seen = [np.array([id in counts for id in ids]) for ids in documents]
        assert all((np.diff(some.astype(int)) <= 0).all() for some in seen)
        assert sum(some.any() and not some.all() for some in seen) <= queues
