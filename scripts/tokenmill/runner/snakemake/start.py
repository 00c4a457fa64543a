"""What `tokenmill run` becomes: Snakemake, with tokenmill's logger among its plugins."""

import atexit
import gc
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from types import ModuleType

# Snakemake's imports make many objects and no garbage, so looking for it is wasted.
gc.set_threshold(100_000)
atexit.register(gc.freeze)


@contextmanager
def deferred(*names: str) -> Iterator[None]:
    """Code that imports these in the block gets stand-ins, which load them when they are used."""
    stand_ins = {name: ModuleType(name) for name in names if name not in sys.modules}

    def withdraw(name: str) -> None:
        if sys.modules.get(name) is stand_ins[name]:
            del sys.modules[name]

    def load(name: str, attribute: str) -> object:
        withdraw(name)
        return getattr(import_module(name), attribute)

    for name, stand_in in stand_ins.items():
        vars(stand_in)["__getattr__"] = partial(load, name)
    sys.modules.update(stand_ins)
    try:
        yield
    finally:
        for name in stand_ins:
            withdraw(name)


if __name__ == "__main__":
    from snakemake_interface_logger_plugins.registry import LoggerPluginRegistry

    from tokenmill.runner.snakemake import logger

    # These would be half of the start. They serve an optional report, Snakefiles on the web, and
    # arrays in YAML templates.
    with deferred("pandas", "numpy", "requests"):
        import_module("snakemake_executor_plugin_slurm.efficiency_report")
        import_module("smart_open")
        import_module("yte")
    LoggerPluginRegistry().register_plugin("snakemake_logger_plugin_tokenmill", logger)
    runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
