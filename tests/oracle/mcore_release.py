"""Run jobs on one unpacked wheel of megatron-core: mcore_release.py FOLDER JOBS.json.

A job has a `folder` and `flags`, and may ask for its first `rows`. Wheels from 0.17 hold the
trainer too, so there the parser, the sample counts and the tokenizer's options are Megatron's own.
"""

import argparse
import contextlib
import json
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import mcore
import mcore_wheel


def real_parser():
    from megatron.training.arguments import add_megatron_arguments

    return add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))


def real_sizes(args):
    from megatron.training import training

    if hasattr(training, "calculate_train_valid_test_num_samples"):
        return training.calculate_train_valid_test_num_samples(
            args, args, phase_transition_iterations=args.phase_transition_iterations, iteration=0
        )
    with patch.object(training, "get_args", lambda: args):
        return training.get_train_valid_test_num_samples()


def read_flags(parser, words):
    """The rest of `validate_args` needs a model and a GPU, so its few steps for data are here."""
    from megatron.core.tokenizers.utils.build_tokenizer import build_tokenizer

    args = parser.parse_args(words)
    args.rank, args.iteration, args.padded_vocab_size = 1, 0, 0
    args.train_iters = args.train_iters or args.train_samples // args.global_batch_size
    args.eval_global_batch_size = vars(args).get("eval_global_batch_size") or args.global_batch_size
    if cuts := args.phase_transition_iterations:
        args.phase_transition_iterations = list(map(int, cuts.split(",")))
    if older := vars(args).get("tiktoken_special_tokens"):
        args.tokenizer_special_tokens = args.tokenizer_special_tokens or older
    args.model, args.sizes, args.built_tokenizer = "gpt", real_sizes(args), build_tokenizer(args)
    return args


def run(parser, job):
    args = read_flags(parser, job["flags"]) if parser else mcore.parse(job["flags"])
    before = mcore.snapshot(["."])
    train = mcore.build(args, mcore.blends_of(args))[0]
    items = [train[number] for number in range(job.get("rows", 0))]
    rows = [item["tokens"].tolist() + item["labels"][-1:].tolist() for item in items]
    return {"hit": mcore.snapshot(["."]) == before, "rows": rows}


def attempt(parser, job):
    try:
        with contextlib.chdir(job["folder"]):
            return run(parser, job)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}


def describe(parser):
    """Each flag's number of values, and all its spellings."""
    counts = {None: 1, "*": -1, "+": -1}
    return {
        name: {
            "values": counts.get(action.nargs, action.nargs),
            "names": action.option_strings,
            "default": str(action.default),
        }
        for action in parser._actions
        for name in action.option_strings
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    wheel, jobs = Path(sys.argv[1]), json.loads(Path(sys.argv[2]).read_text())
    with contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as stack:
        mcore_wheel.use(wheel)
        stack.enter_context(mcore.process_group())
        parser = real_parser() if (wheel / "megatron/training").exists() else None
        reports = {name: attempt(parser, job) for name, job in jobs.items()}
    print(json.dumps({"jobs": reports, "flags": parser and describe(parser)}))
