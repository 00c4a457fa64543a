"""Tell whether a launch would serve the samples that an earlier one did, and what to do if not."""

import shlex
from pathlib import Path

from msgspec.structs import replace

from tokenmill.base.errors import UsageError
from tokenmill.base.files import digest
from tokenmill.bundle.compare import continue_setting, first_difference
from tokenmill.bundle.manifest import TrainerFlags, read_manifest
from tokenmill.bundle.order import find_order
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.formats.indexed import Indexed
from tokenmill.trainers.megatron.caches.core import normalize
from tokenmill.trainers.megatron.caches.model import GptRecipe
from tokenmill.trainers.megatron.command.counts import count_samples, is_countable, part_targets
from tokenmill.trainers.megatron.command.flags import MASKED, Trainer
from tokenmill.trainers.megatron.command.launches import (
    Launch,
    counting_flags,
    find_bundle,
    training_digest,
)

RUN_LENGTH = "the length of the run"
# These flags change Megatron's own shuffle. Each is given with its default.
SHUFFLING = {
    "--seed": "1234",
    "--seq-length": "",
    "--encoder-seq-length": "",
    "--dataloader-type": "single",
}
# The files that tokenmill writes beside a tokenizer's own may differ between its releases.
WRITTEN_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json")


def _epochs(trainer: Trainer, data: Path) -> object:
    """Megatron shuffles all of a part's epochs together, so their number decides every sample."""
    samples = count_samples(trainer).train
    is_cyclic = not trainer.reads_in_order
    if trainer.kind in MASKED or is_cyclic or trainer.has("--renormalize-blend-weights"):
        return samples, trainer.text("--short-seq-prob"), trainer.has("--bert-no-binary-head")
    parts = TrainingSet.open(data).splits.get("train", [])
    sizes, targets = [sum(part.tokens for part in parts)], [samples]
    if len(parts) > 1 and not trainer.needs_one_path:
        sizes, weights = [part.tokens for part in parts], [part.weight for part in parts]
        targets = part_targets(trainer, samples, normalize(weights))[0]
    exact, length = trainer.integer("--train-data-exact-num-epochs", 0), trainer.sequence_length
    recipes = (
        GptRecipe(Indexed(data / part.prefix), 0, 0, size, target, length, 0, False, exact)
        for part, size, target in zip(parts, sizes, targets, strict=False)
    )
    return [(recipe.epochs, recipe.separate_last_epoch) for recipe in recipes]


def describe_launch(bundle: Path, flags: TrainerFlags) -> Launch:
    """A launch on `bundle` from the very start."""
    trainer, shuffle = Trainer.of(flags), {}
    if order := find_order(bundle / "data"):
        tokenizer = digest(order.tokenizer, order.bos, order.eos)
    else:
        files = [file for file in read_manifest(bundle).data if file.path.startswith("tokenizer/")]
        tokenizer = digest([f.checksum for f in files if not f.path.endswith(WRITTEN_SETTINGS)])
        shuffle = {name: trainer.text(name) or usual for name, usual in SHUFFLING.items()}
        if is_countable(trainer):
            shuffle[RUN_LENGTH] = digest(_epochs(trainer, bundle / "data"))
    return Launch(
        bundle=str(bundle),
        data=training_digest(bundle),
        tokenizer=tokenizer,
        trainer=counting_flags(flags),
        iteration=0,
        samples=0,
        shuffle=shuffle,
    )


def _reshuffled(then: Launch, now: Launch) -> tuple[str, str] | None:
    for name, before in then.shuffle.items():
        if now.shuffle.get(name, before) == before:
            continue
        if name != RUN_LENGTH:
            cause = f"{name} was {before or 'not given'}, and is {now.shuffle[name] or 'not given'}"
            flags = f"{name} {before}"
        else:
            cause = "the new length of the run gives the data another number of epochs"
            counts = ("--train-iters", "--train-samples", "--global-batch-size")
            flags = " ".join(f"{n} {v[0]}" for n, v in then.trainer.flags.items() if n in counts)
        return f"{cause}, so Megatron would shuffle anew", f"Go on with {flags}."
    return None


def disagreement(then: Launch, now: Launch, consumed: int | None) -> tuple[str, str] | None:
    """Why `now` would not serve the first `consumed` samples of `then`, and the remedies.

    With None, it is not known how many samples were consumed.
    """
    if (then.data, then.tokenizer) == (now.data, now.tokenizer):
        return _reshuffled(then, now)
    new, old = Path(now.bundle), find_bundle(then, Path(now.bundle))
    if old is None:
        cause = "this bundle has other data, and that one is gone, so they cannot be compared"
        return cause, "Restore that bundle."
    go_back = f"To go on with the old data, give `exec` its bundle:\n  {shlex.quote(str(old))}"
    if then.tokenizer != now.tokenizer:
        return "this bundle has another tokenizer", go_back
    before, after = find_order(old / "data"), find_order(new / "data")
    if not (before and after):
        return "this bundle has other data or another mix, which is shuffled anew", go_back
    limit = min(before.samples, before.samples if consumed is None else consumed)
    sample = first_difference(old, new, limit)
    if sample is None and after.samples >= limit:
        return None
    sample = after.samples if sample is None else sample
    return (
        f"this bundle's order differs from sample {sample:,} on",
        f"{go_back}\nTo go on with the new data, set this under `order`, run tokenmill, and launch "
        f"again:\n  {continue_setting(old, 'CONSUMED' if consumed is None else consumed)}",
    )


def require_agreement(what: str, then: Launch, now: Launch, consumed: int | None) -> None:
    if found := disagreement(then, now, consumed):
        read = f"the first {consumed:,} samples of " if consumed else ""
        raise UsageError(
            f"{what} has read {read}{then.bundle}, but {found[0]}. Resuming would replay some "
            f"data and skip other data.\n{found[1]}\n`exec --accept-new-data` goes on regardless."
        )


def starts_alike(then: Launch, now: Launch) -> bool:
    """Whether `now` would serve from its start what `then` has served."""
    new = Path(now.bundle)
    if then.data == now.data or (old := find_bundle(then, new)) is None:
        return then.data == now.data
    if not (find_order(old / "data") and find_order(new / "data")):
        return False
    is_same_run = old.parent == new.parent and read_manifest(old).name == read_manifest(new).name
    return is_same_run or first_difference(old, new, 1) is None


def rivals_of(now: Launch, consumed: int | None) -> tuple[list[Path], list[Path]]:
    """The run's bundles that agree with this one for `consumed` samples, and those that do not."""
    bundle, agreeing, differing = Path(now.bundle), list[Path](), list[Path]()
    others = bundle.parent.glob("[!.]*/manifest.json") if bundle.parent.name == "bundles" else ()
    for other in sorted({bundle, *(path.parent for path in others)}):
        then = replace(describe_launch(other, now.trainer), shuffle={})
        (differing if disagreement(then, now, consumed) else agreeing).append(other)
    return agreeing, differing
