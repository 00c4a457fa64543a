"""See that the validation which a trainer's flags ask for is the one that it will get."""

import re
from collections.abc import Container, Sequence

from tokenmill.base.errors import UsageError
from tokenmill.trainers.megatron.command.flags import Trainer, pick_flags


def refuses_valid_weights(trainer: Trainer) -> bool:
    """With either flag Megatron reads validation data whole, and crashes on weighted paths."""
    return trainer.has("--full-validation") or trainer.has("--multiple-validation-sets")


def _typed_shares(words: Sequence[str]) -> dict[str, tuple[str, float]]:
    """The held-out splits that the command's own data flags ask for, with the flag and share."""
    data = pick_flags(words, "data")
    shares = [float(n) for n in re.findall(r"\d*\.?\d+", "".join(data.get("--split", [])))]
    asked = {s: (f"--{s}-data-path", 0.01) for s in ("valid", "test") if f"--{s}-data-path" in data}
    cut = zip(("valid", "test"), shares[1:], strict=False)
    return asked | {split: ("--split", share / sum(shares)) for split, share in cut if share}


def check_validation(trainer: Trainer, words: Sequence[str], splits: Container[str]) -> list[str]:
    """Refuse data flags whose held-out data the bundle's `splits` cannot replace.

    Returns notices about other flags that expect validation.
    """
    notices = []
    if trainer.has("--multiple-validation-sets") and not trainer.has("--full-validation"):
        notices.append("Megatron refuses --multiple-validation-sets without --full-validation")
    if not trainer.integer("--eval-iters", 100, 0):
        return notices
    asked = _typed_shares(words)
    lacking = [split for split in asked if split not in splits]
    if lacking == ["test"] and "valid" in asked:  # Nearly every pasted --split has a test share.
        notices.append(f"{asked['test'][0]} asks for a test set, but `sample.holdout` has none")
    elif lacking:
        flag, share = asked[lacking[0]]
        raise UsageError(
            f"{flag} asks for a {lacking[0]} set, but it would be discarded, and no documents are "
            f"held out in its place. Set `sample.holdout: {{{lacking[0]}: {share:.2g}}}`, or "
            f"remove {flag}."
        )
    elif trainer.has("--eval-iters") and "--split" not in words and "valid" not in splits:
        notices.append(
            "the flags ask for validation, but no documents are held out, so the trainer will run "
            "none. Set `sample.holdout: {valid: 0.01}`, or --eval-iters 0"
        )
    return notices
