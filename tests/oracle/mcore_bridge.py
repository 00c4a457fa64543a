"""Build datasets as Megatron-Bridge does: mcore_bridge.py WHEEL BRIDGE COMMANDS.json.

The override parser, the configs, the sample counts, the tokenizer and the dataset builder are
Bridge's own. Its models are stubs, and the recipe differs from every command on purpose.
"""

import contextlib
import dataclasses
import json
import sys
import types
import warnings
from pathlib import Path

import mcore
import mcore_wheel


def load_bridge(wheel, bridge):
    mcore_wheel.use(wheel, bridge)
    import transformers

    transformers.PreTrainedConfig = transformers.PretrainedConfig  # Its name from release 5.
    # The package's own __init__ imports every model.
    sys.modules["megatron.bridge"] = package = types.ModuleType("megatron.bridge")
    package.__path__ = [f"{bridge}/megatron/bridge"]
    unused = "models", "peft", "diffusion", "data.builders", "data.energon", "training.state"
    sys.meta_path.insert(0, mcore_wheel.Stubs(*(f"megatron.bridge.{name}" for name in unused)))
    sys.meta_path.append(mcore_wheel.Stubs("datasets", "modelopt", "pydantic", "rich"))


def recipe():
    from megatron.bridge.training import config

    sections = {
        "train": config.TrainingConfig(train_iters=300_000, global_batch_size=32),
        "validation": config.ValidationConfig(eval_interval=500, eval_iters=32),
        "tokenizer": config.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=99),
        "dataset": config.GPTDatasetConfig(
            seq_length=4096,
            random_seed=42,
            blend=(["old"], None),
            split="9999,8,2",
            dataloader_type="cyclic",
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        ),
    }
    return dataclasses.make_dataclass("Recipe", list(sections))(**sections)


def run(overrides):
    from megatron.bridge.data.loaders import get_train_valid_test_num_samples
    from megatron.bridge.data.utils import pretrain_train_valid_test_datasets_provider
    from megatron.bridge.training.tokenizers.tokenizer import build_tokenizer
    from megatron.bridge.training.utils import omegaconf_utils

    try:
        config = omegaconf_utils.process_config_with_overrides(recipe(), cli_overrides=overrides)
    except omegaconf_utils.OverridesError as error:
        return {"error": str(error)}
    train, dataset = config.train, config.dataset
    assert (train.train_iters is None) != (train.train_samples is None)
    train.train_iters = train.train_iters or train.train_samples // train.global_batch_size
    dataset.finalize()
    dataset.tokenizer = build_tokenizer(config.tokenizer)
    before = mcore.snapshot([dataset.path_to_cache])
    sizes = get_train_valid_test_num_samples(config)
    built = pretrain_train_valid_test_datasets_provider(list(sizes), dataset)[0]
    rows = [built[n]["tokens"].tolist() + built[n]["labels"][-1:].tolist() for n in range(sizes[0])]
    hit = mcore.snapshot([dataset.path_to_cache]) == before
    return {"hit": hit, "rows": rows, "sampler": dataset.dataloader_type}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    with contextlib.redirect_stdout(sys.stderr):
        load_bridge(*sys.argv[1:3])
        with mcore.process_group():
            commands = json.loads(Path(sys.argv[3]).read_text())
            reports = {name: run(words) for name, words in commands.items()}
    print(json.dumps(reports))
