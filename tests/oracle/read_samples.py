"""Print every training sample that real megatron-core returns, as a rank that never builds."""

import json

import mcore
import torch.distributed as dist
from megatron.core.datasets.utils import get_blend_from_list
from torch.testing._internal.distributed.fake_pg import FakeStore

flags = mcore.parse()
dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
paths = flags.data_path, flags.train_data_path, flags.valid_data_path, flags.test_data_path
train = mcore.build(flags, [get_blend_from_list(words) for words in paths])[0]
items = [train[number] for number in range(len(train))]
rows = [[*item["tokens"].tolist(), int(item["labels"][-1])] for item in items]
masked = [(item["loss_mask"] == 0).nonzero().flatten().tolist() for item in items]
print(json.dumps({"train": rows, "masked": masked}))
