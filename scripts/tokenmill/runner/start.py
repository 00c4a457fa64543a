"""How Snakemake was started, and the plan that follows from it."""

import os
import sys
from collections.abc import Mapping
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

from tokenmill.files import read_record
from tokenmill.plan.model import Plan

PLAN_VARIABLE = "TOKENMILL_PLAN"
LOOKING_ONLY = (
    *("dryrun", "dag", "rulegraph", "filegraph", "d3dag", "lint", "report", "reporter"),
    *("summary", "detailed_summary", "list_rules", "list_target_rules", "list_changes"),
    *("list_untracked", "list_conda_envs", "print_compilation", "unlock", "containerize"),
)


class CommandLine(NamedTuple):
    looking_only: bool
    profiles: list[str]
    executor: str | None


def command_line(workflow: Any) -> CommandLine:
    """Snakemake tells the Snakefile none of this."""
    if not workflow.is_main_process:
        return CommandLine(False, [], None)
    from snakemake.cli import get_argument_parser

    asked, _ = get_argument_parser().parse_known_args(sys.argv[1:])
    profiles = [profile for profile in asked.profile or [] if profile != "none"]
    if profiles:
        with chdir(workflow.workdir_init):
            asked, _ = get_argument_parser(profiles=profiles).parse_known_args(sys.argv[1:])
    looking_only = any(getattr(asked, name, None) for name in LOOKING_ONLY)
    return CommandLine(looking_only, profiles, asked.executor)


def find_plan(workflow: Any, config: Mapping[str, Any], asked: CommandLine) -> tuple[Plan, Path]:
    if not workflow.is_main_process:
        path = Path(os.environ[PLAN_VARIABLE])
        return read_record(path, Plan), path
    from tokenmill.config.load import default_config_file, load_config
    from tokenmill.runner.head import start_run

    files = [Path(file) for file in workflow.overwrite_configfiles or []]
    if workflow.modifier.skip_configfile:  # a module, given its config by the including workflow
        files = []
    elif not files:
        files = [default_config_file()]
    folders = {name: workflow.modifier.pathvars.apply(f"<{name}>") for name in ("results", "logs")}
    remapped = {name: folder for name, folder in folders.items() if folder != name}
    overlay = {**config, "pathvars": remapped} if remapped else config
    plan, path = start_run(load_config(files, overlay), asked.looking_only, asked.profiles)
    os.environ[PLAN_VARIABLE] = str(path.absolute())
    return plan, path
