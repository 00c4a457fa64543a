"""tokenmill.hf.Trainer: the Hugging Face Trainer, reading an order once and in order.

The stock Trainer finds its place again by counting steps, so it goes wrong after a change of batch
size or data, and it starts over at the last row. This one keeps its place in each checkpoint.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils.data import DataLoader
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint

from tokenmill.base.errors import UsageError, notice, require
from tokenmill.base.files import Record, find_record, write_json
from tokenmill.loader.batches import Batches, require_whole_steps
from tokenmill.loader.rows import Rows

STATE = "tokenmill.json"


class DataState(Record, kw_only=True):
    batches: dict[str, Any]  # As Batches.state_dict gives it.


@dataclass
class _OneEpoch:
    """The batches that are left. Its length is the whole run's, so that no second epoch begins."""

    loader: Any
    length: int

    def __iter__(self) -> Iterator[Any]:
        yield from self.loader

    def __len__(self) -> int:
        return self.length


def _unshifted(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        return {name: _unshifted(each) for name, each in dataset.items()}
    return dataset.for_transformers() if isinstance(dataset, Rows) else dataset


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the stock Trainer's arguments, with `tokenmill.rows(...)` as its datasets.

    `consumed_rows` is the place of a checkpoint that another Trainer saved. With
    `accept_new_data`, a checkpoint is resumed even if the rows that it has read have changed.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        consumed_rows: int | None = None,
        accept_new_data: bool = False,
        **named: Any,
    ) -> None:
        require(
            isinstance(train_dataset, Rows),
            "this Trainer takes what tokenmill.rows returns. Give it that as `train_dataset`.",
        )
        require(
            not isinstance(data_collator, transformers.DataCollatorForLanguageModeling),
            "that collator would replace the rows' labels, and so train on padding. Leave it out.",
        )
        collator = data_collator or transformers.default_data_collator
        datasets = _unshifted(train_dataset), _unshifted(eval_dataset)
        super().__init__(model, args, collator, *datasets, *others, **named)
        require(
            not (self.args.auto_find_batch_size or self.accelerator.split_batches),
            "`auto_find_batch_size` and `split_batches` hide how many rows a step has. Set "
            "`per_device_train_batch_size` alone.",
        )
        # With a cache, release 4 would attend across documents while their positions restart.
        if not hasattr(self.args, "use_cache") and hasattr(self.model, "config"):
            self.model.config.use_cache = False
        self.consumed_rows, self.accept_new_data = consumed_rows, accept_new_data
        self._batches = Batches(self.train_dataset, self.args.train_batch_size)
        self._first_step = self._rows_per_step = 0

    def _restore(self, checkpoint: Path) -> None:
        state = transformers.TrainerState.load_from_json(checkpoint / "trainer_state.json")
        self._first_step, stored = state.global_step, find_record(checkpoint / STATE, DataState)
        if stored and not self.accept_new_data:
            self._batches.load_state_dict(stored.batches, "the Trainer `accept_new_data=True`")
            return
        if (start := stored.batches["rows"] if stored else self.consumed_rows) is None:
            raise UsageError(
                f"{checkpoint} has no {STATE}, so its place in the data is unknown. Give the "
                f"Trainer `consumed_rows`: {state.global_step:,} times the rows that a step had."
            )
        self._batches = Batches(self.train_dataset, self.args.train_batch_size, start=start)

    def _last_step(self) -> int:
        rows, start, step = self.train_dataset, self._batches.start, self._rows_per_step
        possible = self._first_step + (len(rows) - start) // step
        require(possible, f"a step takes {step:,} rows, but there are {len(rows):,}. Take fewer.")
        wanted = self.args.max_steps
        if wanted <= 0:
            wanted = math.ceil(min(1, self.args.num_train_epochs) * possible)
        elif wanted != possible and self.is_world_process_zero():
            notice(f"max_steps is {wanted:,}, and the order ends after step {possible:,}")
        last: int = max(self._first_step, min(wanted, possible))
        for change in rows.length_changes:
            if start < change < start + (last - self._first_step) * step:
                require_whole_steps(rows, start, change, step)
        return last

    def train(self, resume_from_checkpoint: Any = None, *others: Any, **named: Any) -> Any:
        self._first_step = 0
        self._batches = Batches(self.train_dataset, self.args.train_batch_size)
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)
        if checkpoint:
            self._restore(Path(checkpoint))
        given = self.args.max_steps, self.args.ignore_data_skip
        try:
            return super().train(resume_from_checkpoint, *others, **named)
        finally:
            self.args.max_steps, self.args.ignore_data_skip = given

    def get_train_dataloader(self) -> _OneEpoch:
        """Accelerate deals the batches to the ranks in turn, as it knows which share a model."""
        arguments = self.args
        loader = DataLoader(
            self.train_dataset,
            batch_sampler=self._batches,
            collate_fn=self.data_collator,
            num_workers=arguments.dataloader_num_workers,
            pin_memory=arguments.dataloader_pin_memory,
            prefetch_factor=arguments.dataloader_prefetch_factor,
            # Drawing a seed from the global generator would change dropout after a resume.
            generator=torch.Generator(),
        )
        loader = self.accelerator.prepare(loader)
        accumulated = arguments.gradient_accumulation_steps
        self._rows_per_step = loader.total_batch_size * accumulated
        # The Trainer reads these two just after this call.
        arguments.max_steps, arguments.ignore_data_skip = self._last_step(), True
        return _OneEpoch(loader, arguments.max_steps * accumulated)

    def save_model(self, output_dir: str | None = None, *others: Any, **named: Any) -> None:
        """Save the data's state with the first part of a checkpoint, so no whole one lacks it."""
        step = self.state.global_step
        is_checkpoint = Path(output_dir or "").name == f"{PREFIX_CHECKPOINT_DIR}-{step}"
        if output_dir and is_checkpoint and self.args.should_save:
            consumed = self._batches.start + (step - self._first_step) * self._rows_per_step
            state = DataState(batches=self._batches.state_dict(consumed))
            write_json(Path(output_dir, STATE), state)
        super().save_model(output_dir, *others, **named)
