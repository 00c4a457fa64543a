"""Time what the record of launches adds to `exec`, late in a long training.

Each command's data is staged already. The one without checkpoints keeps no record.
"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path

from measure import TOKENMILL, alternate, heading, measure, row
from resources import write_run

from tokenmill.publish.command import prepare_command
from tokenmill.publish.stage import staging

DOCUMENTS, LAUNCHES = 5_000_000, 1000
FLAGS = (
    "--seq-length 4096 --global-batch-size 4 --train-iters 5000 --eval-iters 0 --eval-interval 9"
)
SAVING = ["true", *FLAGS.split(), "--save", "saved", "--load", "saved"]


def prepare(tokens: str) -> Path:
    config = json.loads((path := Path("config/config.yaml")).read_text())
    config = {key: config[key] for key in ("name", "tokenizer", "sources")}
    config["order"] = {"length": 4096, "phases": [{"tokens": tokens}]}
    config["sample"] = {"max_epochs": 2}
    config["trainers"] = {"gpt": {"kind": "megatron-core", "version": "0.21", "args": FLAGS}}
    path.write_text(json.dumps(config))
    measure(TOKENMILL, "run", "index")
    return Path("results/t/bundle").resolve()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_run(Path(folder), DOCUMENTS)
        first = prepare("100M")
        for iteration in range(4, 4 * LAUNCHES + 1, 4):
            with staging(first, "scratch") as stager:
                prepare_command(stager, None, SAVING)
            Path(f"saved/iter_{iteration:07}").mkdir()
            Path("saved/latest_checkpointed_iteration.txt").write_text(str(iteration))
        cases = {
            "no checkpoints": (first, SAVING[:-4]),
            "a resume": (first, SAVING),
            "a resume on a longer order": (prepare("120M"), SAVING),
        }
        commands: list[list[object]] = [
            [TOKENMILL, "exec", bundle, "--scratch", "scratch", "--", *words]
            for bundle, words in cases.values()
        ]
        heading(f"exec after {LAUNCHES:,} launches and checkpoints", "case", "s", "added")
        costs = alternate(commands, 7)
        for name, cost in zip(cases, costs, strict=True):
            row(name, cost.wall, cost.wall - costs[0].wall)


if __name__ == "__main__":
    main()
