"""RUN as copies of the first release's rules use it. Today's rules import tokenmill.runner.run."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from tokenmill.plan.tokenizer import trained_tokenizer
from tokenmill.runner import run


class Run(run.Run):
    has_old_rules = True

    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        super().__init__(workflow, config)
        if self.workflow.is_head:
            # Those rules read RUN.plan.tokenizer.path before there is a plan.
            tokenizer = trained_tokenizer(self.config, self.paths)
            self.plan = SimpleNamespace(tokenizer=tokenizer)  # type: ignore[assignment]
        self.training_downloads = self.inputs("train_tokenizer")
        self.shard_download = self.inputs("tokenize/{shard}")
        self.trained_tokenizer: run.Inputs = lambda _: []  # shard_download includes it.
        self.batch = self.inputs("scan/{batch}")
        self.summarized = self.inputs("summary/{stage}")
