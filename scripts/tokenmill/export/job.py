"""The jobs behind the rules convert_part and convert_sample.

Each format's module has `finish`, and most have `write`, which makes every Nth of its files.
"""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from msgspec import structs

from tokenmill.base.files import remove
from tokenmill.bundle.sample import ExportedSample
from tokenmill.corpus.parts import exported_content, exported_sample
from tokenmill.plan.model import Plan, Step
from tokenmill.steps.instances import parts_of_conversion
from tokenmill.steps.records import Converted
from tokenmill.steps.reuse import reuse_or_build

MODULES = {"mds": "packed", "flat": "flat", "parquet": "parquet", "nanotron": "nanotron"}


def _module(name: str) -> ModuleType:
    return import_module(f"tokenmill.sample.convert.{MODULES[name]}")


def _content(plan: Plan, step: str, sample: ExportedSample) -> object:
    mix = list(sample.shares.items()), sample.weighted, sample.seed
    return plan.steps[step], exported_content(plan), mix, plan.tokenizer.name


def convert_part(plan: Plan, instance: str) -> Step:
    step, sample = f"convert_part/{instance}", exported_sample(plan)
    name, number = instance.split("-")
    jobs = len(parts_of_conversion(plan, name))
    arguments = plan.config, sample, sample.folder / name, slice(int(number), None, jobs)
    return reuse_or_build(
        plan,
        step,
        Step,
        _content(plan, step, sample),
        lambda: Step(files=list(_module(name).write(*arguments))),
    )


def convert(plan: Plan, name: str) -> Converted:
    step, folder, sample = f"convert/{name}", plan.paths.sample / name, exported_sample(plan)
    parts = parts_of_conversion(plan, name)
    files = [file for part in parts for file in plan.read(part, Step).files]

    def build() -> Converted:
        # A reader takes every file in the folder, so none of an earlier sample's may stay.
        for stale in {*folder.rglob("*.*")} - {Path(file.path) for file in files}:
            remove(stale)
        if name in MODULES:
            made = _module(name).finish(plan.config, sample, folder, files)
        else:
            remove(folder)
            trainer = next(t for t in plan.configured_trainers() if t.demand.conversion == name)
            made = trainer.backend.convert(trainer, sample, folder)
        return Converted(**structs.asdict(made))

    content = _content(plan, step, sample), [file.checksum for file in files]
    return reuse_or_build(plan, step, Converted, content, build)
