"""Whatever a user does between launches, a training either stops or keeps every promise.

The training here counts as megatron-core 0.16 does, and each checkpoint holds the rows that it has
read. The user pastes the remedy of each refusal.
"""

import json
import random
import re
import shlex
from collections import Counter
from itertools import pairwise

import pytest

import tokenmill as library
from indexing import command
from ordering import EOS, NAMES, SPAN, Mill, read_rows, served
from support import write_config
from tokenmill.base.errors import UsageError
from training import MIX, TRACKER, TRAINERS, Training, pasted_order

MOVES = {"train": 6, "edit": 6, "change_batch": 2, "roll_back": 1, "collect_garbage": 1}


class Programme:
    def __init__(self, folder, seed):
        self.random, self.mill = random.Random(seed), Mill(folder)
        self.training, self.checkpoints, self.iteration = Training(folder / "ckpt"), {0: []}, 0
        self.batch, self.remedies, self.names = 4, Counter(), {name: name for name in "abc"}
        self.phases, self.order, self.threshold = [(200, MIX)], {}, 0
        self.sample = {"holdout": {"valid": 0.05}, "dedup": "near" if seed % 2 else True}
        self.spare_ids = iter(range(NAMES.index("d") * SPAN + 1, len(NAMES) * SPAN))
        self.prepare()

    def prepare(self):
        keep = {"score": {"min": self.threshold}}
        sources = {name: {"files": folder, "keep": keep} for folder, name in self.names.items()}
        phases = [(n, {self.names[f]: w for f, w in mix.items()}) for n, mix in self.phases]
        settings = phases, sources, self.order, self.sample
        self.mill(*settings, trainers=TRAINERS)
        write_config(self.mill.folder, self.mill.config(*settings, trainers=TRAINERS))
        summary = self.mill.summary
        for name, source in summary["sources"].items():
            in_splits = [
                split[name]["documents"] for split in summary["splits"].values() if name in split
            ]
            assert sum(in_splits) + sum(source["sample_dropped"].values()) == source["documents"]

    def add_copies(self, folder, name):
        """Copies of any texts, which have one more word where near-duplicates are removed."""
        texts = [ids for some in self.mill.documents.values() for ids in some if len(ids) > 30]
        copies = [list(ids) for ids in self.random.sample(texts, 60)]
        if self.sample["dedup"] == "near":
            copies = [[*ids, next(self.spare_ids)] for ids in copies]
        lines = (json.dumps({"text": " ".join(f"w{n}" for n in ids), "score": 8}) for ids in copies)
        (self.mill.folder / folder / f"{name}.jsonl").write_text("\n".join(lines))

    def edit(self):
        choose, folder = self.random.choice, self.random.choice("abc")
        name = choose("!z") + str(self.random.getrandbits(30))
        match choose(["add", "copy", "remove", "filter", "rename", "seed", "holdout", "mix"]):
            case "add":
                self.mill.add_file(folder, name, 500)
            case "copy":
                self.add_copies(folder, name)
            case "remove":
                for path in sorted(self.mill.folder.glob("?/[!0]*.jsonl"))[:1]:
                    path.unlink()
            case "filter":
                self.threshold = choose([0, 1, 2])
            case "rename":
                self.names[folder] = name.replace("!", "n")
            case "seed":
                self.sample["seed"] = self.random.randrange(9)
            case "holdout":
                self.sample["holdout"] = {"valid": choose([0.03, 0.05, 0.1])}
            case "mix":
                self.phases[1:] = [(choose([20, 60]), {"c": 2, choose("ab"): 1})]
        self.prepare()

    def change_batch(self):
        self.batch = self.random.choice([2, 3, 4, 8])

    def roll_back(self):
        if saved := sorted(self.checkpoints.keys() - {0}):
            self.iteration = self.random.choice(saved)
            self.training.roll_back(self.iteration)

    def collect_garbage(self):
        command(["gc", "--directory", self.mill.folder])

    def launch(self):
        bundle, flags = self.mill.bundle, f"--global-batch-size {self.batch}"
        flags += f" --train-samples {self.mill.summary['order']['samples']}"
        for _ in range(4):
            try:
                return bundle, self.training.launch(bundle, flags)
            except UsageError as error:
                refusal = str(error)
            if "To stop there" in refusal:
                remedy, flags = "flags", f"{flags} {refusal.splitlines()[-1]}"
            elif "continue_from" in refusal and self.random.random() < 0.8:
                remedy, self.order = "continue_from", pasted_order(refusal)
                self.prepare()
                bundle = self.mill.bundle
            else:
                remedy = "the old bundle"
                (old,) = shlex.split(re.search(r"its bundle:\n(.*)", refusal)[1])
                bundle = self.mill.folder / old
                flags += f" --train-samples {len(read_rows(bundle))}"
            self.remedies[remedy] += 1
        raise AssertionError(f"the remedies do not help: {refusal}")

    def train(self, steps=None):
        bundle, words = self.launch()
        rows, read = read_rows(bundle), list(self.checkpoints[self.iteration])
        flags = dict(pairwise(words))
        last = int(flags["--train-samples"]) // self.batch
        last = min(last, int(flags.get("--exit-interval", last)))
        for _ in range(min(last - self.iteration, steps or self.random.randint(0, 4))):
            assert len(read) + self.batch <= len(rows)
            read, self.iteration = read + rows[len(read) :][: self.batch], self.iteration + 1
            if steps or self.random.random() < 0.7:
                self.checkpoints[self.iteration] = read
                self.training.save(self.iteration)
        tracker = self.training.folder / TRACKER
        self.iteration = int(tracker.read_text()) if tracker.exists() else 0
        counts, held_out = served(read), library.open(bundle, "valid")
        assert max(counts.values(), default=1) == 1
        assert counts.keys().isdisjoint(id for ids in held_out for id in ids.tolist() if id != EOS)
        assert read == rows[: len(read)]
        return len(rows) - len(read)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_no_sequence_of_changes_replays_leaks_or_loses_a_document(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    programme = Programme(tmp_path, seed)
    for move in programme.random.choices(list(MOVES), MOVES.values(), k=40):
        getattr(programme, move)()
    assert programme.train(steps=1000) < programme.batch
    assert programme.remedies["continue_from"]
