"""Print what Hugging Face Trainers train on: hf_trainer.py BUNDLE LONGER OTHER OUT

LONGER is the same order, lengthened, and OTHER has another seed. Under torchrun it only resumes a
checkpoint that an earlier call has left in OUT. A row is printed as its inputs.
"""

import json
import os
import sys
from pathlib import Path

# A light install has none of these, and importing one now fails.
sys.modules.update(dict.fromkeys(["snakemake", "datasets", "pyarrow"]))

import torch  # noqa: E402
import transformers  # noqa: E402
from torch.utils.data import SequentialSampler  # noqa: E402

import tokenmill  # noqa: E402
from tokenmill.hf import Trainer  # noqa: E402

ROWS, LONGER, OTHER = map(tokenmill.rows, sys.argv[1:4])
OUT = Path(sys.argv[4])
SAVED = str(OUT / "first/checkpoint-6")


class InOrder(transformers.Trainer):
    def _get_train_sampler(self, dataset=None):
        return SequentialSampler(self.train_dataset)


def tiny():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
    # It has learned positions for one row's inputs, and no more.
    shape = {"n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(
        vocab_size=48_001, initializer_range=0.5, **shape, **no_dropout
    )
    return transformers.GPT2LMHeadModel(config)


def train(dataset, resume=None, kind=Trainer, folder="other", options=None, **settings):
    model, seen = tiny(), []

    def note(module, _, inputs):
        seen.extend(inputs["input_ids"][:, :-1].tolist() * module.training)

    model.register_forward_pre_hook(note, with_kwargs=True)
    usual = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 2}
    arguments = transformers.TrainingArguments(
        str(OUT / folder), learning_rate=0, logging_steps=1, report_to=[], use_cpu=True,
        disable_tqdm=True, **usual | settings,
    )  # fmt: skip
    try:
        trainer = kind(model, arguments, train_dataset=dataset, **options or {})
        trainer.train(resume)
    except tokenmill.TokenmillError as error:
        return {"refusal": str(error), "rows": seen}
    logged = {
        key: [e[key] for e in trainer.state.log_history if key in e]
        for key in ("loss", "eval_loss")
    }
    return {"rows": seen, **logged}


def loss_of(rows):
    batch = torch.utils.data.default_collate(rows)
    logits = tiny()(batch["input_ids"], position_ids=batch["position_ids"]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).item()


def in_one_process():
    unshifted, stock = ROWS.for_transformers(), transformers.Trainer
    valid = {"eval_dataset": tokenmill.rows(sys.argv[1], "valid")}
    evaluating = {"options": valid, "eval_strategy": "steps", "eval_steps": 10}
    strategies = ["group_by_length", "batch_rebalance"] * (transformers.__version__ >= "5")
    old, larger = str(OUT / "old/checkpoint-6"), {"per_device_train_batch_size": 3}
    return {
        "version": transformers.__version__,
        "wanted": [loss_of(ROWS[start : start + 4]) for start in range(0, 40, 4)],
        "first": train(ROWS, folder="first", dataloader_num_workers=1, **evaluating),
        "too many steps": train(ROWS, max_steps=25),
        "resumed": train(ROWS, SAVED),
        "larger": train(LONGER, SAVED, folder="larger", **larger),
        "smaller": train(LONGER, str(OUT / "larger/checkpoint-8"), gradient_accumulation_steps=1),
        "finished": train(ROWS, True, folder="first"),
        "changed": train(OTHER, SAVED),
        "accepted": train(OTHER, SAVED, options={"accept_new_data": True}),
        "subclass": train(unshifted, kind=InOrder, folder="old", max_steps=10),
        "no state": train(ROWS, old),
        "adopted": train(ROWS, old, options={"consumed_rows": 24}),
        "shifted": train(ROWS, kind=InOrder),
        "shuffled": [
            train(unshifted, kind=stock, **settings)
            for settings in [{}, *({"train_sampling_strategy": name} for name in strategies)]
        ],
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        found = train(
            LONGER, SAVED, folder="ranks", ddp_backend="gloo", per_device_train_batch_size=1
        )
    else:
        found = in_one_process()
    (OUT / f"found{os.environ.get('RANK', '')}.json").write_text(json.dumps(found))
