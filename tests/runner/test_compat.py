"""The private names in runner/snakemake/private.py, against Snakemake's and its SLURM executor's real classes.

The hooks on the graph of jobs are exercised by every test in test_truth.py.
"""

import asyncio
import contextlib
import logging
import re
import tomllib
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.types import DAGSettings, ResourceSettings
from snakemake_executor_plugin_slurm import Executor, ExecutorSettings
from snakemake_executor_plugin_slurm.utils import get_job_wildcards
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from support import ROOT
from tokenmill.runner.snakemake import private_slurm as compat_slurm
from tokenmill.runner.snakemake.executor import POLLS_PER_AUDIT, watch
from tokenmill.steps.logs import read_log
from tokenmill.steps.table import KINDS, SHARED_KINDS

SNAKEFILE = """
from tokenmill.runner.snakemake import private as compat
rule make:
    output: "out/{name}.txt"
    log: "{name}.log"
    resources: runtime=lambda wildcards, attempt: 7 * attempt
    shell: "touch {output}"
workflow.wrapped = compat.Workflow(workflow)
"""


@pytest.fixture
def real(tmp_path, monkeypatch):
    """A real workflow, with the graph for one job."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    with SnakemakeApi() as api:
        loaded = api.workflow(ResourceSettings(cores=1), snakefile=tmp_path / "Snakefile")
        loaded.dag(DAGSettings(targets={"out/a/b.txt"}, forcerun={"make"})).summary()
        yield loaded._workflow


def test_a_look_starts_no_jobs_and_knows_what_is_forced(real):
    workflow = real.wrapped
    assert workflow.is_head and not (workflow.starts_jobs or workflow.uses_conda)
    assert workflow.folders == {"results": "results", "logs": "logs"}
    assert list(map(workflow.forced_outputs(), ["out/x.txt", "other.txt"])) == [True, False]
    (job,) = real.dag.jobs
    assert workflow.resource("make", "runtime", job.wildcards, attempt=2) == 14


def test_a_jobs_comment_is_spelled_as_the_executor_spells_it(real):
    (job,) = real.dag.jobs
    assert (
        compat_slurm.job_comment("make", "a/b") == f"rule_make_wildcards_{get_job_wildcards(job)}"
    )


@pytest.mark.parametrize(("squeue_status", "failed"), [(0, ["2"]), (1, [])])
def test_a_job_that_slurm_forgot_fails_but_an_outage_fails_none(
    real, answer, squeue_status, failed
):
    answer("squeue", "1|RUNNING|comment", squeue_status)
    answer("scontrol", "MinJobAge = 300 sec")
    (job,), reported = real.dag.jobs, []
    # Its constructor would start the polling thread, so the real class is filled in by hand.
    executor = Executor.__new__(Executor)
    real.executor_settings = ExecutorSettings(
        status_command="squeue", init_seconds_before_status_checks=10, status_attempts=1
    )
    real.scheduler = SimpleNamespace(_executor=executor, error_callback=reported.append)
    executor.workflow, executor.logger = real, logging.getLogger("executor")
    executor.status_rate_limiter = contextlib.nullcontext()
    executor._next_seconds_between_status_checks = 10
    executor.__post_init__()

    async def poll(jobs):
        for _ in range(POLLS_PER_AUDIT):
            jobs = [job async for job in executor.check_active_jobs(jobs)]
        return [job.external_jobid for job in jobs]

    watch(real.wrapped.slurm_executor(), set(), set())
    aux = {"slurm_logfile": Path("slurm.log")}
    waiting = asyncio.run(poll([SubmittedJobInfo(job, id, aux) for id in ("1", "2")]))
    assert (len(reported), waiting + failed) == (len(failed), ["1", "2"])
    assert ("no longer known" in str(read_log(Path(job.log[0])).error)) == bool(failed)
    assert executor.next_seconds_between_status_checks <= 30


def test_the_packages_are_capped_at_the_minor_version_that_is_tested():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    plugin = "snakemake-executor-plugin-slurm"
    for package in "snakemake", plugin, f"{plugin}-jobstep":
        major, minor = map(int, version(package).split(".")[:2])
        assert f"{package}>={major}.{minor},<{major}.{minor + 1}" in needed


def test_no_other_module_imports_snakemake_or_branches_on_a_trainers_kind():
    package = ROOT / "scripts/tokenmill"
    texts = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    importers = [
        name for name, text in texts.items() if re.search(r"(from|import) snakemake", text)
    ]
    assert sorted(importers) == [
        f"runner/{name}.py" for name in ("compat", "compat_slurm", "logger", "start")
    ]
    branch = re.compile(r"(trainer|settings|flags)\.kind (==|!=|in|not in) ")
    assert {name.split("/")[0] for name, text in texts.items() if branch.search(text)} == {
        "trainers"
    }


def test_the_table_of_steps_names_the_workflows_rules():
    rules = "".join(path.read_text() for path in ROOT.glob("workflow/rules/*.smk"))
    named = {kind.rule for kind in KINDS.values()} | {"stage_here", *SHARED_KINDS}
    assert set(re.findall(r"(?m)^rule (\w+):", rules)) == named
