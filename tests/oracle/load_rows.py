"""Print what real PyTorch loaders get: load_rows.py BUNDLE LONGER

LONGER is the same order, lengthened. A row is printed as its inputs.
"""

import json
import sys
from itertools import islice

import torch
from torch.utils.data import DataLoader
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


if __name__ == "__main__":
    torch.set_num_threads(1)
    rows, longer = map(tokenmill.rows, sys.argv[1:3])
    launches = [(rows, 2, 2, 3), (rows, 3, 2, 0), (rows, 4, 1, 7), (longer, 2, 5, None)]
    found = {
        "plain": plain(rows),
        "stateful": [stateful(launches, workers) for workers in (0, 2)],
    }
    print(json.dumps(found))
