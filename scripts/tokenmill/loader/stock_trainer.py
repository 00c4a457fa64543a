"""Have the Hugging Face Trainer refuse rows that it would shift twice or shuffle.

It would do either without a word, and it tells a dataset nothing about itself. So in a process that
has loaded it, two of its public methods get a check in front. Other datasets pass untouched.
"""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from tokenmill.base.errors import require

_guarded: set[type] = set()


def _is_stock(*things: Any) -> bool:
    return all(thing.__module__.startswith("transformers.") for thing in things)


def _refuse_second_shift(trainer: Any, rows: Any) -> None:
    if rows.shifted and _is_stock(trainer.compute_loss) and trainer.compute_loss_func is None:
        require(
            not any(_is_stock(type(part)) for part in trainer.model.modules()),
            "these labels are the next tokens, and the Hugging Face Trainer would shift them "
            "again. Use `tokenmill.hf.Trainer`, or give it `rows.for_transformers()`.",
        )


def _refuse_shuffle(trainer: Any) -> None:
    require(
        not _is_stock(trainer.get_train_dataloader, trainer._get_train_sampler)
        or getattr(trainer.args, "train_sampling_strategy", None) == "sequential",
        "the Hugging Face Trainer would shuffle these rows, which undoes the order's phases. Use "
        "`tokenmill.hf.Trainer` in its place.",
    )


def _check_before(owner: type, name: str, check: Callable[[Any], None]) -> None:
    @wraps(method := getattr(owner, name))
    def checked(trainer: Any, *arguments: Any, **named: Any) -> Any:
        check(trainer)
        return method(trainer, *arguments, **named)

    setattr(owner, name, checked)


def guard_stock_trainer(rows_class: type) -> None:
    stock = getattr(sys.modules.get("transformers.trainer"), "Trainer", None)
    if stock is None or stock in _guarded:
        return
    _guarded.add(stock)

    def check_training(trainer: Any) -> None:
        for rows in trainer.train_dataset, trainer.eval_dataset:
            if isinstance(rows, rows_class):
                _refuse_second_shift(trainer, rows)
        if isinstance(trainer.train_dataset, rows_class):
            _refuse_shuffle(trainer)

    def check_evaluation(trainer: Any) -> None:
        rows = getattr(trainer.callback_handler.eval_dataloader, "dataset", None)
        if isinstance(rows, rows_class):
            _refuse_second_shift(trainer, rows)

    _check_before(stock, "train", check_training)
    _check_before(stock, "prediction_step", check_evaluation)
