"""The jobs behind the rules convert_part and convert_sample.

Each format's module has `finish`, and most have `write`, which makes every Nth of its files.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from msgspec import structs

from tokenmill.base.files import remove
from tokenmill.bundle.training_set import MixedSet
from tokenmill.corpus.training import exported_content, training_set
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.instances import parts_of_conversion
from tokenmill.steps.records import Converted
from tokenmill.steps.reuse import reuse_or_build


def _module(name: str) -> ModuleType:
    return import_module(f"tokenmill.export.{name}")


def _content(plan: Plan, step: str, data: MixedSet) -> object:
    mix = list(data.shares.items()), data.weighted, data.seed
    return plan.steps[step], exported_content(plan), mix, plan.tokenizer.name


def convert_part(plan: Plan, instance: str) -> Step:
    step, data = f"convert_part/{instance}", training_set(plan)
    name, number = instance.split("-")
    jobs = len(parts_of_conversion(plan, name))
    share = slice(int(number), None, jobs)

    def build() -> Step:
        return Step(files=list(_module(name).write(plan.config, data, data.folder / name, share)))

    return reuse_or_build(plan, step, Step, _content(plan, step, data), build)


def convert(plan: Plan, name: str) -> Converted:
    step, folder, data = f"convert/{name}", plan.paths.sample / name, training_set(plan)
    parts = parts_of_conversion(plan, name)
    files = [file for part in parts for file in plan.read(part, Step).files]

    def build() -> Converted:
        # A reader takes every file in the folder, so none of an earlier sample's may stay.
        for stale in {*folder.rglob("*.*")} - {Path(file.path) for file in files}:
            remove(stale)
        if name in plan.config.exports:
            made = _module(name).finish(plan.config, data, folder, files)
        else:
            remove(folder)
            trainer = next(t for t in plan.configured_trainers() if t.demand.conversion == name)
            made = trainer.backend.convert(trainer, data, folder)
        return Converted(**structs.asdict(made))

    content = _content(plan, step, data), [file.checksum for file in files]
    return reuse_or_build(plan, step, Converted, content, build)
