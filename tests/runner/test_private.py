"""The uses of Snakemake's private names, and the executors, against the real classes.

The hooks on the graph of jobs are exercised by every test in test_truth.py.
"""

import asyncio
import contextlib
import logging
import os
import re
import sys
import tomllib
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import pytest
from snakemake.api import SnakemakeApi
from snakemake.settings.types import DAGSettings, ResourceSettings
from snakemake_executor_plugin_slurm import Executor, ExecutorSettings
from snakemake_executor_plugin_slurm.utils import get_job_wildcards
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor

from support import ROOT, run
from tokenmill.base.errors import TokenmillError
from tokenmill.base.slurm import job_comment
from tokenmill.runner.snakemake.executor import POLLS_PER_AUDIT, WatchfulExecutor
from tokenmill.runner.snakemake.private import overriding
from tokenmill.steps.logs import read_log
from tokenmill.steps.optional import OPTIONAL
from tokenmill.steps.passes import PASSES
from tokenmill.steps.table import KINDS, SHARED_RULES

SNAKEFILE = """
from tokenmill.runner.snakemake import private
rule make:
    output: "out/{name}.txt"
    log: "{name}.log"
    resources: runtime=lambda wildcards, attempt: 7 * attempt
    shell: "touch {output}"
workflow.wrapped = private.Workflow(workflow)
"""
JUDGED = """
from types import SimpleNamespace
from tokenmill.runner.snakemake import private
rule make:
    input: "in"
    output: "out"
    shell: "touch {output}"
judge = SimpleNamespace(begin=lambda: None, owns=lambda output: True, cause=lambda output: CAUSE)
private.Workflow(workflow).judged_by(judge)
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


@pytest.mark.parametrize("cause", [None, "it is stale"])
def test_the_judge_alone_decides_what_runs(tmp_path, monkeypatch, cause):
    """By its times the output is stale if the judge finds it current, and the other way round."""
    monkeypatch.chdir(tmp_path)
    Path("Snakefile").write_text(JUDGED.replace("CAUSE", repr(cause)))
    for number, name in enumerate(["in", "out"] if cause else ["out", "in"]):
        Path(name).touch()
        os.utime(name, (number * 100, number * 100))
    with SnakemakeApi() as api:
        loaded = api.workflow(ResourceSettings(cores=1), snakefile=tmp_path / "Snakefile")
        loaded.dag().summary()
        dag = loaded._workflow.dag
        reasons = [str(dag.reason(job)) for job in dag.needrun_jobs()]
    assert reasons == ([f"Out of date: {cause}"] if cause else [])


def test_a_jobs_comment_is_spelled_as_the_executor_spells_it(real):
    (job,) = real.dag.jobs
    assert job_comment("make", "a/b") == f"rule_make_wildcards_{get_job_wildcards(job)}"


def polled(real, monkeypatch, kind, ids):
    """Poll SLURM as often as one audit takes. Returns the jobs that are left, and the failures."""
    (job,), reported = real.dag.jobs, []
    real.executor_settings = ExecutorSettings(
        status_command="squeue", init_seconds_before_status_checks=10, status_attempts=1
    )
    real.scheduler = SimpleNamespace(error_callback=reported.append)

    def without_polling_thread(executor, workflow, logger):
        executor.workflow, executor.logger = workflow, logger
        executor.status_rate_limiter = contextlib.nullcontext()
        executor._next_seconds_between_status_checks = 10
        executor.__post_init__()

    monkeypatch.setattr(RemoteExecutor, "__init__", without_polling_thread)
    executor, aux = kind(real, logging.getLogger("executor")), {"slurm_logfile": Path("slurm.log")}

    async def poll(jobs):
        for _ in range(POLLS_PER_AUDIT):
            jobs = [job async for job in executor.check_active_jobs(jobs)]
        return [job.external_jobid for job in jobs]

    waiting = asyncio.run(poll([SubmittedJobInfo(job, id, aux) for id in ids]))
    return waiting, len(reported), executor.next_seconds_between_status_checks


@pytest.mark.parametrize(
    ("squeue_status", "stock", "ours"),
    [(0, (["1", "2"], 0), (["1"], 1)), (1, ([], 0), (["1", "2"], 0))],
    ids=["a job that SLURM forgot fails", "an outage loses none"],
)
def test_polling_differs_from_the_stock_executors(
    real, answer, monkeypatch, squeue_status, stock, ours
):
    answer("squeue", "1|RUNNING|comment", squeue_status)
    answer("scontrol", "MinJobAge = 300 sec")
    *found, stock_wait = polled(real, monkeypatch, Executor, "12")
    assert tuple(found) == stock
    *found, wait = polled(real, monkeypatch, WatchfulExecutor, "12")
    assert tuple(found) == ours and (squeue_status or wait == 30 < stock_wait)
    error = read_log(Path(next(iter(real.dag.jobs)).log[0])).error
    assert ("no longer known" in str(error)) == (squeue_status == 0)


def test_the_slurm_plugins_report_still_works_after_its_imports_were_deferred():
    code = """
import sys
from tokenmill.runner.snakemake.start import deferred
with deferred("pandas", "numpy"):
    from snakemake_executor_plugin_slurm.efficiency_report import parse_maxrss
print("pandas" in sys.modules, parse_maxrss("2048K"), "pandas" in sys.modules)
"""
    assert run(sys.executable, "-c", code).stdout.split() == ["False", "2.0", "True"]


def test_an_override_of_a_name_that_snakemake_has_dropped_fails():
    with pytest.raises(TokenmillError, match="has no `run_one_job`"):
        overriding(type("Late", (Executor,), {"run_one_job": lambda self: None}))


def test_the_packages_are_capped_at_the_minor_version_that_is_tested():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    plugin = "snakemake-executor-plugin-slurm"
    for package in "snakemake", plugin, f"{plugin}-jobstep":
        major, minor = map(int, version(package).split(".")[:2])
        assert f"{package}>={major}.{minor},<{major}.{minor + 1}" in needed
    assert f"numba>=0.61,<0.{int(version('numba').split('.')[1]) + 1}" in needed


def test_no_other_module_imports_snakemake_or_branches_on_a_trainers_kind():
    package = ROOT / "scripts/tokenmill"
    texts = {str(path.relative_to(package)): path.read_text() for path in package.rglob("*.py")}
    importers = [
        name for name, text in texts.items() if re.search(r"(from|import) snakemake", text)
    ]
    assert {name.rpartition("/")[0] for name in importers} == {"runner/snakemake"}
    branch = re.compile(r"(trainer|settings|flags)\.kind (==|!=|in|not in) ")
    assert {name.split("/")[0] for name, text in texts.items() if branch.search(text)} == {
        "trainers"
    }


def test_the_table_of_steps_names_the_workflows_rules():
    rules = "".join(path.read_text() for path in ROOT.glob("workflow/rules/*.smk"))
    named = {kind.rule for kind in KINDS.values()} | {"stage_here", *SHARED_RULES}
    looped = {kind.rule for kind in chain(*PASSES.values(), OPTIONAL.values())}
    assert set(re.findall(r"(?m)^rule (\w+):", rules)) == named - looped
