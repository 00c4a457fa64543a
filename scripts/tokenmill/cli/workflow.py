"""`tokenmill run`, which becomes Snakemake, and `tokenmill init`, which writes a config."""

import os
import re
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

from tokenmill.base.allocation import allocated_cores
from tokenmill.base.errors import UsageError, require, say
from tokenmill.base.files import write_bytes
from tokenmill.config.load import bundled, parse_overlay, read_settings

PROFILE = Path("profiles/slurm/profile.yaml")
DEFAULT_PROFILE = Path("profiles/default/profile.yaml")
SNAKEFILES = "Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile"
SNAKEFILE = """\
# The installed tokenmill's workflow, for plain `snakemake`. Rules of your own can follow.
from tokenmill.config.load import bundled


include: bundled("workflow/Snakefile")


rule all:
    default_target: True
    input:
        rules.publish.input,
"""
# With these flags, the user has chosen what Snakemake is to print.
OWN_OUTPUT = re.compile(r"--(verbose|quiet|logger|printshellcmds|debug)|-[a-zA-Z]?[qp]")


def slurm_profile(words: list[str]) -> str:
    """The user's own copy, as `init` wrote it, or else the bundled one."""
    given = [after for word, after in pairwise(words) if word in ("--directory", "-d")]
    folders = [Path(place, name) for place in (*given, ".") for name in ("slurm", PROFILE.parent)]
    own = [f for f in folders if (f / PROFILE.name).is_file() or (f / "config.yaml").is_file()]
    return str(own[0].absolute() if own else bundled(str(PROFILE.parent)))


def _check_config_flags(words: list[str]) -> None:
    """Snakemake reads these before the Snakefile can, and answers a mistake with a traceback."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="*", default=[], type=Path)
    parser.add_argument("--config", "-C", nargs="*", default=[])
    given, _ = parser.parse_known_args(words)
    parse_overlay(given.config)
    for path in given.configfile[1:]:
        require(
            path.suffix in (".yaml", ".yml") or (path.is_file() and "results" not in path.parts),
            f"{path} follows --configfile, so it is taken for another config. Put targets first.",
        )
    for path in given.configfile:
        read_settings(path)


def run_command(args: Namespace) -> None:
    if not find_spec("snakemake"):
        raise ModuleNotFoundError(name="snakemake")
    _check_config_flags(args.rest)
    words: list[str] = []
    for word in args.rest:
        words += word.split("=", 1) if word.startswith("--profile=") else [word]
    words = [
        slurm_profile(words) if (before, word) == ("--profile", "slurm") else word
        for before, word in pairwise(["", *words])
    ]
    defaults = {"--snakefile": str(bundled("Snakefile"))}
    if not any(word.startswith("--workflow-profile") for word in words):
        defaults["--workflow-profile"] = str(bundled("profiles/default"))
    if not any(re.match(r"--(cores|jobs|profile|executor)\b|-[a-z]?[cje]", word) for word in words):
        defaults["--cores"] = str(allocated_cores() or "all")
    if not any(map(OWN_OUTPUT.match, words)):
        defaults["--logger"] = "tokenmill"
    options = [f"{name}={value}" for name, value in defaults.items()]
    command = [sys.executable, "-P", "-m", "tokenmill.runner.snakemake.start", *options, *words]
    os.execve(sys.executable, command, args.environment)


def init_command(args: Namespace) -> None:
    recipe = "config" if args.recipe == "demo" else args.recipe
    config = Path(args.folder, "config/config.yaml")
    if config.exists():
        raise UsageError(f"{config} exists already. Move it away, or name another folder.")
    write_bytes(config, bundled(f"config/{recipe}.yaml").read_bytes())
    say(f"Wrote {config}")
    if args.recipe == "files":
        Path(args.folder, "data").mkdir(exist_ok=True)
    files = {name: bundled(str(name)).read_bytes() for name in (PROFILE, DEFAULT_PROFILE)}
    if not any(Path(args.folder, name).exists() for name in SNAKEFILES):
        files[Path("Snakefile")] = SNAKEFILE.encode()
    for name, content in files.items():
        if not (path := Path(args.folder, name)).exists():
            write_bytes(path, content)
            say(f"Wrote {path}")
    # Snakemake looks for `--profile slurm` under this name. Some file systems have no links.
    with suppress(OSError):
        Path(args.folder, "slurm").symlink_to(PROFILE.parent)
    print("Edit the config, then in that folder: `tokenmill plan`, and `tokenmill run`.")
