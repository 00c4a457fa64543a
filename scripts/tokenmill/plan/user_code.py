"""Tell when a user's function has changed. Importing it might take the head minutes."""

import ast
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from tokenmill.base.errors import UsageError
from tokenmill.base.files import checksum, digest

INSTALLED = {"site-packages", "dist-packages"}


def _files_of(module: str) -> list[Path | None]:
    """The file of each package on the way to a module, and then its own, where there is one."""
    places, files = [os.getcwd(), *sys.path], list[Path | None]()
    for part in module.split("."):
        spec = PathFinder.find_spec(part, places)
        places = list((spec and spec.submodule_search_locations) or [])
        files.append(Path(spec.origin) if spec and spec.origin else None)
    return files


def _imported_by(module: str, path: Path) -> Iterator[str]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # The job that imports it will show the cause.
        return
    package = module.split(".") if path.name == "__init__.py" else module.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)


def _is_users_own(module: str, path: Path) -> bool:
    is_library = path.is_relative_to(Path(os.__file__).parent) or INSTALLED & {*path.parts}
    return not is_library and module.partition(".")[0] != "tokenmill"


def code_checksum(module: str) -> str:
    """Covers the module's file, and all of the user's own that it imports, at any depth."""
    if (main := _files_of(module)[-1]) is None:
        raise UsageError(
            f"there is no {module.replace('.', '/')}.py in {os.getcwd()} or on Python's "
            "path. Put it there. If only jobs can import it, state a version: MODULE:FUNCTION@1."
        )
    found, waiting = {module: main}, [module, *_imported_by(module, main)]
    while waiting:
        parts = (wanted := waiting.pop()).split(".")
        for count, path in enumerate(_files_of(wanted), 1):
            name = ".".join(parts[:count])
            if name not in found and path and _is_users_own(name, path):
                found[name] = path
                waiting += _imported_by(name, path)
    checksums = {name: checksum(path) for name, path in found.items()}
    return checksums[module] if len(found) == 1 else digest(checksums)
