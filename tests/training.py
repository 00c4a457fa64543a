"""A training without a model: it launches through `exec`, and saves as Megatron does."""

import re
import shlex

import pytest
import yaml

from tokenmill.base.errors import UsageError
from tokenmill.publish.command import prepare_command
from tokenmill.publish.stage import staging
from tokenmill.trainers.interface import ResumeOptions

MIX = {"a": 0.7, "b": 0.3}
FLAGS = "--seq-length 16 --global-batch-size 4 --train-samples 200 --eval-iters 0 --eval-interval 9"
TRAINERS = {"gpt": {"kind": "megatron-core", "version": "0.16", "args": FLAGS}}
TRACKER = "latest_checkpointed_iteration.txt"


def execute(bundle, scratch, line, seen_as=None, **options):
    """What `exec` does before it becomes the command. Returns that command."""
    with staging(bundle, scratch, seen_as) as stager:
        return prepare_command(stager, None, shlex.split(line), ResumeOptions(**options))


def pasted_order(refusal):
    """The line of a refusal that is meant for `order`, as the config's parser would read it."""
    return yaml.safe_load(re.search(r"continue_from: \{.*\}", refusal)[0])


class Training:
    def __init__(self, folder):
        self.folder, self.scratch = folder, folder.with_name("disk")

    def line(self, flags=""):
        own = shlex.quote(str(self.folder))
        return f"pretrain_gpt.py {FLAGS} --save {own} --load {own} {flags}"

    def launch(self, bundle, flags="", **options):
        return execute(bundle, self.scratch, self.line(flags), **options)

    def refusal(self, bundle, flags="", **options):
        with pytest.raises(UsageError) as refused:
            self.launch(bundle, flags, **options)
        return str(refused.value)

    def save(self, *iterations):
        for iteration in iterations:
            (own := self.folder / f"iter_{iteration:07}").mkdir(parents=True, exist_ok=True)
            (own / "common.pt").write_bytes(b"not to be unpickled")
        self.roll_back(iterations[-1])

    def roll_back(self, iteration):
        (self.folder / TRACKER).write_text(str(iteration))
