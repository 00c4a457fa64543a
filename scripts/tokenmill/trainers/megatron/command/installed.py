"""Find the release of megatron-core that a command would import, without importing it."""

import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tokenmill.base.errors import notice
from tokenmill.trainers.launchers import read_start, shebang, shell_script
from tokenmill.trainers.megatron.command.flags import CORE, Trainer
from tokenmill.trainers.megatron.command.releases import DEFAULT_VERSION, NEWEST, OLDEST

# The working directory is taken off the path, since Python does not search it for a script.
WHERE = (
    "import sys; sys.path[:] = filter(None, sys.path); import importlib.util as u; "
    "print(*u.find_spec('megatron').submodule_search_locations, sep='\\n')"
)
UNSET = (
    f"no version of megatron-core is set, so caches are named for {DEFAULT_VERSION}, and another "
    "release may miss them. Set the trainer's `version`, or --trainer-version"
)


class Installed(NamedTuple):
    version: str
    folder: Path
    is_sure: bool  # It is not, for a snapshot between releases, or a script that may change PATH.


def _in_folder(megatron: Path, is_sure: bool) -> Installed | None:
    text = read_start(megatron / "core/package_info.py")
    found = dict(re.findall(r"(?m)^(MAJOR|MINOR|PRE_RELEASE) *= *['\"]?([\w.]*)", text))
    if not (found.get("MAJOR", "").isdigit() and found.get("MINOR", "").isdigit()):
        return None
    version = f"{found['MAJOR']}.{found['MINOR']}"
    return Installed(version, megatron, is_sure and not found.get("PRE_RELEASE"))


def _ask(python: str, is_sure: bool) -> Installed | None:
    try:
        done = subprocess.run(
            [python, "-c", WHERE], stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    folders = done.stdout.decode(errors="surrogateescape").splitlines()
    return next(filter(None, (_in_folder(Path(name), is_sure) for name in folders)), None)


def _is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*", Path(program).name))


def _find_installed(command: Sequence[str]) -> Installed | None:
    """With no command, or a shell script, this looks in the working directory and on PATH."""
    pythons = [*command[:1], *shebang(command[0])[:1]] if command else []
    if python := next(filter(_is_python, pythons), None):
        # A checkout of Megatron-LM beside the script comes before any installed package.
        script = next((word for word in command if word.endswith(".py")), None)
        beside = script and _in_folder(Path(script).resolve().with_name("megatron"), True)
        return beside or _ask(python, True)
    if command and not shell_script(command[:3]):
        return None  # It may start a container, whose packages cannot be seen from here.
    python = shutil.which("python") or shutil.which("python3")
    return _in_folder(Path("megatron").absolute(), False) or (
        _ask(python, False) if python else None
    )


def version_to_use(trainer: Trainer, command: Sequence[str] = ()) -> str | None:
    """The installed release, or else the trainer's. Only a sure find overrules a set version."""
    if trainer.kind not in CORE or trainer.pasted:
        return trainer.version
    if (found := _find_installed(command)) is None:
        if trainer.version is None:
            notice(UNSET)
        return trainer.version
    fact = f"{found.folder} is megatron-core {found.version}"
    if found.version not in (f"0.{minor}" for minor in range(OLDEST, NEWEST + 1)):
        notice(
            f"{fact}, which tokenmill does not know, so it may miss these caches for "
            f"0.{trainer.minor}. Paste a description that it wrote: see docs/megatron.md"
        )
        return trainer.version
    if found.version != f"0.{trainer.minor}":
        if trainer.version and not found.is_sure:
            notice(f"{fact}, but the version is set to {trainer.version}. Check which one trains")
            return trainer.version
        notice(f"{fact}, so caches are named for it and not for 0.{trainer.minor}")
    return found.version
