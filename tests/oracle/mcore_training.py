"""Train as megatron-core does, but for the model: mcore_training.py WHEEL.

Each line of input has a launch's `flags`, the `checkpoint` that it resumes, and perhaps the most
`steps` to take. Each line of output has the rows that were served, and the next checkpoint. The
parser, scheduler, sampler, dataset and the loop's condition are Megatron's own.
"""

import ast
import inspect
import json
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import mcore
import mcore_release
import mcore_wheel


def configure(args):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.training.argument_utils import _default_config_from_args
    from megatron.training.config import SchedulerConfig, TrainingConfig, container

    args.start_weight_decay = args.end_weight_decay = args.weight_decay
    config = SimpleNamespace(
        train=_default_config_from_args(TrainingConfig, args),
        scheduler=_default_config_from_args(SchedulerConfig, args),
        optimizer=OptimizerConfig(lr=args.lr, min_lr=args.min_lr),
    )
    container.PretrainConfigContainer._resolve_scheduler_step_fields(config)
    container.update_train_iters(config.train)
    return config


def loop_condition(training, **names):
    """It is a function inside Megatron's `train`, so it cannot be imported."""
    nodes = ast.walk(ast.parse(inspect.getsource(training.train)))
    (found,) = (node for node in nodes if getattr(node, "name", "") == "_finished_training")
    exec(ast.unparse(found), names)
    return names["_finished_training"]


def train(parser, flags, checkpoint=None, steps=None):
    import torch
    from megatron.training import training
    from megatron.training.datasets.data_samplers import MegatronPretrainingSampler

    config, args = configure(parser.parse_args(flags)), mcore_release.read_flags(parser, flags)
    optimizer, size = torch.optim.SGD([torch.zeros(1)]), args.global_batch_size
    with patch.multiple(training, get_run_config=lambda: config, get_args=lambda: args):
        scheduler = training.get_optimizer_param_scheduler(optimizer)
    iteration, state, rows = 0, SimpleNamespace(consumed_train_samples=0), []
    if checkpoint:
        scheduler.load_state_dict(checkpoint["scheduler"])
        iteration, state.consumed_train_samples = checkpoint["iteration"], checkpoint["samples"]
    dataset = mcore.build(args, mcore.blends_of(args))[0]
    batches = iter(
        MegatronPretrainingSampler(len(dataset), state.consumed_train_samples, size, 0, 1)
    )
    is_finished = loop_condition(training, cfg=config, train_state=state)
    while not is_finished(iteration) and len(rows) // size != steps:
        items = [dataset[sample] for sample in next(batches)]
        rows += [item["tokens"].tolist() + item["labels"][-1:].tolist() for item in items]
        scheduler.step(increment=size)
        iteration += 1
        state.consumed_train_samples += size
        if args.exit_interval and iteration % args.exit_interval == 0:
            break
    saved = {"iteration": iteration, "samples": state.consumed_train_samples}
    return {"rows": rows, "checkpoint": saved | {"scheduler": scheduler.state_dict()}}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    answers, sys.stdout = sys.stdout, sys.stderr
    mcore_wheel.use(sys.argv[1])
    with mcore.process_group():
        parser = mcore_release.real_parser()
        for line in sys.stdin:
            try:
                answer = train(parser, **json.loads(line))
            except (AssertionError, IndexError, StopIteration) as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers, flush=True)
