"""Print what real PyTorch loaders and the Hugging Face Trainer get: load_rows.py BUNDLE LONGER OUT

LONGER is the same order, lengthened. A row is printed as its inputs.
"""

import json
import sys
from itertools import islice

import torch
from torch.utils.data import DataLoader, SequentialSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenmill


def in_turn(ranks):
    """The rows of each rank's batches, as the ranks consume them together."""
    steps = zip(*ranks, strict=True)
    return [row for step in steps for batch in step for row in batch["input_ids"].tolist()]


def refusal(attempt):
    try:
        attempt()
    except tokenmill.TokenmillError as error:
        return str(error)
    return ""


def plain(rows):
    # Spawned workers get the rows by pickle.
    spawned = {"num_workers": 1, "multiprocessing_context": "spawn"}
    ranks = [
        list(DataLoader(rows, batch_sampler=tokenmill.Batches(rows, 2, rank, 2), **options))
        for rank, options in enumerate([spawned, {"num_workers": 2}])
    ]
    batches = tokenmill.Batches(rows, 2)
    next(running := iter(DataLoader(rows, batch_sampler=batches, num_workers=2)))
    del running
    return {"rows": in_turn(ranks), "ahead": refusal(batches.state_dict)}


def stateful(launches, workers):
    """Each launch resumes from the state of rank 0 of the one before."""
    served, state = [], {}
    for rows, world_size, batch_size, steps in launches:
        ranks, states = [], []
        for rank in range(world_size):
            batches = tokenmill.Batches(rows, batch_size, rank, world_size)
            loader = StatefulDataLoader(rows, batch_sampler=batches, num_workers=workers)
            loader.load_state_dict(state)
            ranks.append(list(islice(loader, steps)))
            states.append(loader.state_dict())
        served, state = served + in_turn(ranks), states[0]
    return served


def hugging_face(rows, out):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    class InOrder(Trainer):
        def _get_train_sampler(self, dataset=None):
            return SequentialSampler(self.train_dataset)

    def tiny():
        torch.manual_seed(0)
        no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        # It has learned positions for one row's inputs, and no more.
        shape = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
        return GPT2LMHeadModel(GPT2Config(48_001, initializer_range=0.5, **shape, **no_dropout))

    def train(kind, dataset, resume=None):
        model, seen = tiny(), []
        model.register_forward_pre_hook(
            lambda _, __, inputs: seen.extend(inputs["input_ids"][:, :-1].tolist()),
            with_kwargs=True,
        )
        arguments = TrainingArguments(
            out, max_steps=10, per_device_train_batch_size=2, gradient_accumulation_steps=2,
            dataloader_drop_last=True, dataloader_num_workers=1, learning_rate=0, logging_steps=1,
            save_steps=6, report_to=[], use_cpu=True, disable_tqdm=True,
        )  # fmt: skip
        trainer = kind(model, arguments, train_dataset=dataset)
        trainer.train(resume)
        return seen, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    def wanted_loss(start):
        batch = torch.utils.data.default_collate(rows[start : start + 4])
        logits = model(batch["input_ids"], position_ids=batch["position_ids"]).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    model, (seen, losses) = tiny(), train(InOrder, rows.for_transformers())
    return {
        "rows": seen,
        "losses": losses,
        "wanted": [wanted_loss(start).item() for start in range(0, 40, 4)],
        "resumed": train(InOrder, rows.for_transformers(), f"{out}/checkpoint-6")[0],
        "shifted": refusal(lambda: train(InOrder, rows)),
        "shuffled": refusal(lambda: train(Trainer, rows.for_transformers())),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows, longer = map(tokenmill.rows, sys.argv[1:3])
    launches = [(rows, 2, 2, 3), (rows, 3, 2, 0), (rows, 4, 1, 7), (longer, 2, 5, None)]
    sys.stdout, stdout = sys.stderr, sys.stdout  # The Trainer prints its logs.
    found = {
        "plain": plain(rows),
        "stateful": [stateful(launches, workers) for workers in (0, 2)],
        "trainer": hugging_face(rows, sys.argv[3]),
    }
    print(json.dumps(found), file=stdout)
