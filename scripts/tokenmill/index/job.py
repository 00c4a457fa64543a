"""The job behind the rule build_index: have one trainer's backend build its caches."""

from tokenmill.base.errors import about
from tokenmill.corpus.training import exported_content, prepare_trainer
from tokenmill.plan.model import Plan
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.steps.records import Indexes
from tokenmill.steps.reuse import reuse_or_build


def index(plan: Plan, name: str) -> Indexes:
    trainer = next(trainer for trainer in plan.configured_trainers() if trainer.name == name)
    if plan.config.tokenizer.train:  # It did not exist yet when the head reviewed the trainer.
        with about(f"trainers.{name}"):
            trainer.backend.review(trainer, frozen_tokenizer(plan))
    prepared = prepare_trainer(plan, trainer)

    def build() -> Indexes:
        built = trainer.backend.build(prepared, plan.paths.sample, plan.paths.run / "index" / name)
        return Indexes(training=built.training, files=built.files)

    return reuse_or_build(plan, f"index/{name}", Indexes, (prepared, exported_content(plan)), build)
