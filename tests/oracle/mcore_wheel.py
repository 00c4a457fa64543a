"""Import an unpacked wheel of megatron-core on a CPU, in place of the installed release."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
import typing
from pathlib import Path
from unittest.mock import MagicMock

HELPER = "megatron.core.datasets.helpers_cpp"


class Stub(types.ModuleType):
    __path__, __version__ = [], "3.5.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        is_class = name[0].isupper()
        value = type(name, (MagicMock,), {"__dataclass_fields__": {}}) if is_class else MagicMock()
        setattr(self, name, value)
        return value


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for packages that only the code of models uses."""

    def __init__(self, *packages):
        self.packages = packages

    def find_spec(self, name, path=None, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Stub(spec.name)

    def exec_module(self, module):
        pass


def _borrow_helper(datasets):
    """Wheels from 0.17 are compiled for Python 3.12, but from the same C++ as the installed one."""
    if (datasets / f"helpers_cpp{importlib.machinery.EXTENSION_SUFFIXES[0]}").exists():
        return
    installed = Path(importlib.util.find_spec("megatron.core").origin).with_name("datasets")
    same = (datasets / "helpers.cpp").read_bytes() == (installed / "helpers.cpp").read_bytes()
    assert same, f"{datasets}/helpers.cpp is new. Compile it there for this Python."
    spec = importlib.util.spec_from_file_location(HELPER, next(installed.glob("helpers_cpp*.so")))
    sys.modules[HELPER] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[HELPER])
    del sys.modules["megatron"]


def use(*folders):
    """The first folder holds megatron-core."""
    _borrow_helper(Path(folders[0], "megatron/core/datasets"))
    typing.override = lambda method: method  # It is all that they need of Python 3.12.
    sys.path[:0] = map(str, folders)
    # torch must see that triton is missing before a stub hides that.
    import torch._dynamo
    import torch.utils._triton
    import torch.utils.flop_counter

    torch.compile = lambda function=None, **options: function or (lambda function: function)
    torch.utils._triton.has_triton_package()
    if int(Path(folders[0]).name.split(".")[1]) >= 18:
        sys.meta_path.append(Stubs("triton"))
    import megatron.core

    assert Path(megatron.core.__file__).is_relative_to(folders[0]), megatron.core.__file__
