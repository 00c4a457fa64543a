"""See that the validation which a trainer's flags ask for is the one that it will get."""

import re
from collections.abc import Container, Sequence

from tokenmill.trainers.megatron.flags import Trainer, pick_flags


def refuses_valid_weights(trainer: Trainer) -> bool:
    """With either flag Megatron reads validation data whole, and crashes on weighted paths."""
    return trainer.has("--full-validation") or trainer.has("--multiple-validation-sets")


def lost_validation(trainer: Trainer, words: Sequence[str], splits: Container[str]) -> list[str]:
    """Notices for flags that expect validation data which the bundle's `splits` do not include."""
    notices = []
    if trainer.has("--multiple-validation-sets") and not trainer.has("--full-validation"):
        notices.append("Megatron refuses --multiple-validation-sets without --full-validation")
    data = pick_flags(words, "data")
    shares = [float(n) for n in re.findall(r"\d*\.?\d+", "".join(data.get("--split", [])))]
    share = shares[1] / sum(shares) if len(shares) > 1 and shares[1] else None
    asks = share or "--valid-data-path" in data or (trainer.has("--eval-iters") and not shares)
    if asks and trainer.integer("--eval-iters", 100, 0) and "valid" not in splits:
        notices.append(
            "the flags ask for validation, but no documents are held out, so the trainer will run "
            f"none. Set `sample.holdout: {{valid: {share or 0.01:.2g}}}`, or --eval-iters 0"
        )
    return notices
