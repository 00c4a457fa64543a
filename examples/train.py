"""Train a tiny language model on an order, on CPUs. If it is killed, the same command resumes it.

torchrun --nproc-per-node 2 examples/train.py results/demo/bundle
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

import tokenmill


class Model(nn.Module):
    def __init__(self, vocab_size, length, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(length, width)
        self.layer = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids, position_ids):
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        causal = nn.Transformer.generate_square_subsequent_mask(input_ids.shape[1])
        return self.head(self.layer(hidden, causal, is_causal=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default=os.environ.get("TOKENMILL_DATA"))
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
    parser.add_argument("--vocab-size", type=int, default=8000)
    args = parser.parse_args()
    if not args.data:
        parser.error("name a bundle, or launch with `tokenmill exec`, which sets TOKENMILL_DATA")

    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    rows = tokenmill.rows(args.data)
    batches = tokenmill.Batches(rows, args.batch_size, rank, world_size)

    torch.manual_seed(0)
    model, done = Model(args.vocab_size, len(rows[0]["input_ids"])), 0
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if args.checkpoint.exists():
        saved = torch.load(args.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.load_state_dict(saved["data"])
        done = saved["step"]
    parallel, consumed = nn.parallel.DistributedDataParallel(model), batches.start

    loader = DataLoader(rows, batch_sampler=batches, num_workers=1)
    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        logits = parallel(batch["input_ids"], batch["position_ids"])
        # The labels are the next tokens already, so nothing is shifted here.
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        consumed += args.batch_size * world_size
        if rank == 0 and (step % 5 == 0 or step == args.steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            # Workers fetch ahead, so the sampler is told how many rows were trained on.
            state |= {"data": batches.state_dict(consumed), "step": step}
            torch.save(state, draft := args.checkpoint.with_suffix(".part"))
            draft.replace(args.checkpoint)  # A kill while saving leaves the last one whole.
            print(f"step {step}: loss {loss.item():.3f} after {consumed} rows", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
