"""Print what real megatron-core serves: serve.py LAUNCHES.json. It saves starting once for each.

A launch has `flags`, and the samples `start` and `stop`. Ranks take micro-batches of one in turn,
as Megatron's sampler deals them, and each rank builds the data for itself.
"""

import json
import sys
from pathlib import Path

import mcore


def serve(launch):
    flags = mcore.parse(launch["flags"])
    before, rows = mcore.snapshot([flags.data_cache_path]), {}
    blends = mcore.blends_of(flags)
    try:
        for rank in range(ranks := launch.get("ranks", 1)):
            train = mcore.build(flags, blends)[0]
            for sample in range(launch["start"] + rank, launch["stop"], ranks):
                item = train[sample]
                ids = item["tokens"].tolist() + item["labels"][-1:].tolist()
                rows[sample] = {"ids": ids, "mask": item["loss_mask"].int().tolist()}
    except (IndexError, ValueError) as error:
        return {"error": type(error).__name__, "served": len(rows)}
    hit = mcore.snapshot([flags.data_cache_path]) == before
    return {"rows": [rows[sample] for sample in sorted(rows)], "hit": hit}


with mcore.process_group():
    print(json.dumps({"launches": list(map(serve, json.loads(Path(sys.argv[1]).read_text())))}))
