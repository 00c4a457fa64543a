"""Runs a job with any Python that has the dependencies, such as a conda environment's."""

import sys
from importlib import import_module, util
from pathlib import Path

if __name__ == "__main__":
    # Only this package is loaded by path: its parent may hold another environment's libraries.
    spec = util.spec_from_file_location("tokenmill", Path(__file__).with_name("__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["tokenmill"] = package = util.module_from_spec(spec)
    spec.loader.exec_module(package)
    import_module("tokenmill.base.process").trim_overhead()
    import_module("tokenmill.runner.jobs.main").main()
