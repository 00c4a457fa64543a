"""RUN in the rules: each rule's paths and inputs, and which of its jobs must run.

Reading the Snakefile only loads the config. The plan is built when Snakemake starts to look at
files, and nothing is changed unless it is then about to start jobs.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from tokenmill.base import slurm
from tokenmill.base.allocation import allocated_megabytes, refuse_work_outside
from tokenmill.base.errors import (
    TokenmillError,
    exit_on_error,
    name_some,
    notice,
    printable,
    require,
    show_error,
)
from tokenmill.base.files import check_guards, write_bytes
from tokenmill.config.model import Config
from tokenmill.plan.model import Step
from tokenmill.plan.paths import Paths
from tokenmill.plan.tokenizer import freeze_tokenizer, trained_tokenizer
from tokenmill.runner.jobs import head
from tokenmill.runner.snakemake.private import CommandLine, Workflow
from tokenmill.steps.logs import read_log
from tokenmill.steps.sharing import jobs_left, only_shared, shares_jobs
from tokenmill.steps.slices import read_slice
from tokenmill.steps.staleness import Survey
from tokenmill.steps.table import (
    MIXED,
    SHARED_KINDS,
    SHARED_RULES,
    needs_of,
    output_of,
    split_step,
    steps_through,
)

if TYPE_CHECKING:
    from tokenmill.runner.snakemake.logger import LogHandler

LAUNCHER = Path(__file__).resolve().parents[2] / "launch.py"
PLAN_VARIABLE = "TOKENMILL_PLAN"
TARGET_RULES = "download", "tokenize", "check", "annotate", "sample", "index", "prepare", "publish"
HEAD_MB = 200
ERRORS_SHOWN = 10
OUTPUTS_SHOWN = 100
IN_SIGHT_SECONDS = 300
Inputs = Callable[[Any], list[str]]


def _load_config(workflow: Workflow, given: Mapping[str, Any]) -> Config:
    from tokenmill.config.load import default_config_file, load_config

    files = [] if workflow.is_given_config else workflow.config_files or [default_config_file()]
    remapped = {name: folder for name, folder in workflow.folders.items() if folder != name}
    return load_config(files, {**given, "pathvars": remapped} if remapped else given)


def _require_quotable(*folders: object) -> None:
    """Snakemake puts a path that has an apostrophe in double quotes, where a shell expands it."""
    for folder in map(str, folders):
        require(
            "'" not in folder or {*folder}.isdisjoint("$`"),
            f"Snakemake cannot pass {folder} on to a job. Use a folder without an apostrophe.",
        )


class Run:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self.workflow = Workflow(workflow)
        self.started, self.began = False, time.monotonic()
        # Only `tokenmill run` loads that module, and plain Snakemake keeps its own output.
        plugin = sys.modules.get("tokenmill.runner.snakemake.logger")
        self.logger: LogHandler | None = next(iter(plugin.handlers), None) if plugin else None
        self.changes: list[str] = []
        # In a run that shares jobs: the job for each download and shard that is left.
        self.job_of: dict[str, str] | None = None
        self.mixed: dict[str, str] = {}  # On a cluster, the job of each small step that shares one.
        self.hopeless_logs: set[Path] = set()  # Of the jobs whose nodes are out of service.
        with exit_on_error():
            if self.workflow.is_head:
                self.config = _load_config(self.workflow, config)
            else:
                self.plan_path = Path(unquote(os.environ[PLAN_VARIABLE]))
                self.plan = read_slice(self.plan_path)
                self.config = self.plan.config
        self.paths = Paths.of(self.config)
        # A job must not work this out anew, since a training may have begun meanwhile.
        is_frozen = self.config.tokenizer.train and not self.workflow.is_head
        trained = self.plan.tokenizer if is_frozen else trained_tokenizer(self.config, self.paths)
        self.tokenizer_to_train = str(trained.path)
        self.workflow.limit_resource("downloads", self.config.download.parallel)
        for rule, kind in SHARED_KINDS.items():
            self.workflow.treat_alike(kind.rule, rule)
        with exit_on_error():
            self.workflow.judged_by(self)
        self.workflow.extend_executor()

    @cached_property
    def command_line(self) -> CommandLine:
        return self.workflow.command_line()

    @property
    def executor(self) -> str | None:
        """Where this process sends jobs, or would if it were not only looking. None is here."""
        if not self.workflow.is_head:
            return None
        if self.workflow.starts_jobs:
            return self.workflow.remote_executor
        return self.command_line.executor

    @property
    def submits(self) -> bool:
        return self.executor == "slurm"

    @cached_property
    def partitions(self) -> dict[str, slurm.Limits]:
        with suppress(TokenmillError):  # If SLURM is down, sbatch will say so.
            return slurm.partition_limits() if self.submits and slurm.available() else {}
        return {}

    # Snakemake asks these four questions through private.Judge.

    def begin(self) -> None:
        if not self.started:  # --report-after-run looks a second time.
            with exit_on_error():
                self._plan()
        else:
            self.survey = Survey(self.plan)

    def _plan(self) -> None:
        from tokenmill.steps.planning import plan_run

        if self.logger:
            self.logger.decide(self.workflow.starts_jobs)
        self.workflow.respell_files(self._as_in_rules)
        targets = self.workflow.asked_targets(TARGET_RULES)
        if starts := self.workflow.starts_jobs:
            if self.executor:
                _require_quotable(os.getcwd(), self.paths.results, self.paths.logs)
            else:
                self._keep_to_allocation(targets)
            head.take_over(self.paths)
        elif self.workflow.only_touches:
            notice("--touch marks no step as current, since steps are judged by their content")
        self.plan, tokenizer, self.changes = plan_run(self.config)
        self.plan.profile_flags = self.command_line.flags
        self.plan.forced = self._forced_steps()
        if "train_tokenizer" in self.plan.forced and self.plan.tokenizer.path.exists():
            self.changes.append(
                "forcing trains the tokenizer again. If the sources have changed, every id changes"
            )
        if starts and tokenizer:  # The survey reads this copy.
            freeze_tokenizer(tokenizer.vocabulary, Path(self.plan.tokenizer.folder))
        self.survey = Survey(self.plan)
        if self.executor and targets:
            self._share_small_steps(targets)
        if shares_jobs(self.plan):
            named = {self._step_of(file) or "" for file in self.workflow.named_files()}
            jobs = jobs_left(self.plan, self.survey, named)
            jobs = {job: steps for job, steps in jobs.items() if steps[0] not in self.mixed}
            self.plan.shared |= only_shared(jobs)
            self.job_of = {step: job for job, steps in jobs.items() for step in steps}
        self.plan_path = head.frozen_path(self.plan)
        if starts:
            shard_jobs = None if self.job_of is None else self.job_of.values()
            head.freeze(self.plan, self.plan_path, shard_jobs)
            # Executors write the value into a shell line without safe quoting.
            self.workflow.pass_to_jobs(PLAN_VARIABLE, quote(str(self.plan_path.absolute())))
            self.started = True
        self.changes += self.survey.mended_faults()
        for text in *self.changes, *self.plan.notices:
            notice(text)
        if self.logger:
            self.logger.has_planned = True

    def _as_in_rules(self, file: str) -> str:
        """A file among the results, by whatever path it was named."""
        results, path = os.path.realpath(self.paths.results), Path(file)
        path = Path(os.path.realpath(path.parent), path.name)
        if self.owns(file) or not path.is_relative_to(results):
            return file
        spelled = str(Path(self.paths.results, path.relative_to(results)))
        return spelled if self.owns(spelled) else file

    def _keep_to_allocation(self, targets: list[str] | None) -> None:
        if targets != ["download"]:
            refuse_work_outside()
        if memory := allocated_megabytes():
            self.workflow.limit_memory(max(1, memory - HEAD_MB))

    def _share_small_steps(self, targets: list[str]) -> None:
        from tokenmill.steps import waves

        partition = self.workflow.given_resource(MIXED, "slurm_partition")({})
        room = waves.room_in(self.partitions.get(str(partition or "")))
        goals = (step for target in targets for step in waves.goals_of(self.plan, target))
        graph, is_tuned = waves.steps_left(self.survey, goals), cache(self.workflow.is_tuned)
        jobs = waves.share_steps(self.plan, graph, room, lambda s: is_tuned(split_step(s)[0].rule))
        for job, (steps, threads) in jobs.items():
            self.plan.shared[job], self.plan.threads[job] = steps, threads
            self.mixed |= dict.fromkeys(steps, job)

    def _forced_steps(self) -> set[str]:
        if (is_forced := self.workflow.forced_outputs()) is None:
            return set()
        steps = [*self.plan.steps, *(f"tokenize/{shard}" for shard in self.plan.shards)]
        forced = {step for step in steps if is_forced(str(output_of(self.plan, step)))}
        copies = (self.marker(f"publish/00000000/{name}") for name in ("here", "nodes/any"))
        return forced | ({"stage"} if any(map(is_forced, copies)) else set())

    def _step_of(self, output: str) -> str | None:
        if output in (self.tokenizer_to_train, str(self.paths.report)):
            return "train_tokenizer" if output == self.tokenizer_to_train else "report"
        for kind, pattern in ("tokenize/", self.shard("{}")), ("", self.marker("{}")):
            start, _, end = pattern.rpartition("{}")
            if output.startswith(start) and output.endswith(end):
                return kind + output[len(start) : -len(end)]
        return None

    def owns(self, output: str) -> bool:
        return self._step_of(output) is not None

    def cause(self, output: str) -> str | None:
        step = self._step_of(output) or ""
        if step.startswith("publish/"):
            return "a node's disk cannot be seen from here, so every run looks at it again"
        if step in self.plan.threads:
            rules = Counter(split_step(each)[0].rule for each in self.plan.shared[step])
            return "it does the work of " + ", ".join(f"{n:,} {rule}" for rule, n in rules.items())
        if step.partition("/")[0] in SHARED_KINDS:
            outputs = [str(output_of(self.plan, each)) for each in self.plan.shared[step]]
            return f"it makes {len(outputs):,} files: {name_some(outputs, OUTPUTS_SHOWN)}"
        return (cause := self.survey.cause(step)) and printable(cause)

    def before_jobs(self, logs: Iterable[Path]) -> None:
        for log in logs if self.executor else ():
            if read_log(log).is_final:  # This is from an earlier run, and must not forbid a retry.
                log.unlink()
        with exit_on_error():
            check_guards()  # A head that has lost the folder's lock must start no more jobs.

    # The rules use the rest.

    def job(self, wildcards: Any, output: Any) -> list[str]:
        # Snakemake does not record a param whose function takes `output`. So a new plan file or
        # interpreter path is not reported as a change of params.
        python = "python" if self.workflow.uses_conda else sys.executable
        return [python, "-P", str(LAUNCHER), str(self.plan_path)]

    def echo(self, wildcards: Any, output: Any) -> str:
        """Where the copy of a download's log goes. The progress lines say the same."""
        return "> /dev/null" if self.logger else ""

    def marker(self, step: str) -> str:
        return str(self.paths.marker(step))

    def shard(self, shard: str) -> str:
        return str(self.paths.shard(shard))

    def log(self, step: str) -> str:
        return str(self.paths.log(step))

    def settings(self, step: str) -> Callable[[Any], str]:
        """The step's key, as a param, so that --list-params-changes has something to compare."""
        return lambda wildcards: self.plan.steps.get(step.format(**wildcards), "")

    def shard_stamp(self, wildcards: Any) -> str:
        return "" if self.plan.is_slice else self.plan.shards[wildcards.shard].stamp

    def inputs(self, step: str) -> Inputs:
        return lambda wildcards: self._inputs(step.format(**wildcards))

    def _inputs(self, step: str) -> list[str]:
        if not self.workflow.is_head:  # The head has seen to a job's inputs.
            return []
        steps = self.plan.shared.get(step, [step])
        is_shard = steps[0].removeprefix("tokenize/") in self.plan.shards
        if not is_shard and steps[0] not in self.plan.steps:
            what = "shard" if step.startswith("tokenize/") else "step"
            sys.exit(f"error: {self._output(step)} is not a {what} of this run.")
        pairs = ((each, need) for each in steps for need in needs_of(self.plan, each))
        needs = (need for each, need in pairs if self.survey.waits_for(each, need))
        return self._outputs(need for need in needs if self.mixed.get(need) != step)

    def _output(self, job: str) -> str:
        shared = job.partition("/")[0] in SHARED_RULES
        return self.marker(job) if shared else str(output_of(self.plan, job))

    def _outputs(self, steps: Iterable[str]) -> list[str]:
        """What to ask Snakemake for. In a run that shares jobs, finished shards are left out."""
        jobs = (self.mixed.get(step) or self._job_of(step) for step in steps)
        return list(map(self._output, dict.fromkeys(filter(None, jobs))))

    def _job_of(self, step: str) -> str | None:
        if self.job_of is not None and split_step(step)[0].shared_as:
            return self.job_of.get(step)
        return step

    def threads(self, wildcards: Any) -> int:
        return self.plan.threads.get(f"{MIXED}/{wildcards.number}", 1)

    def markers(self, *kinds: str) -> Inputs:
        return lambda _: self._outputs(step for kind in kinds for step in self.plan.named(kind))

    def shards(self, wildcards: Any) -> list[str]:
        return self._outputs(f"tokenize/{shard}" for shard in self.plan.shards)

    def target(self, name: str) -> Inputs:
        return lambda _: self._outputs([*steps_through(self.plan, name), f"summary/{name}"])

    def on_start(self) -> None:
        if self.started and self.logger:
            from tokenmill.runner.monitor.tracker import Tracker

            outputs = self.workflow.jobs_to_run().items()
            steps = {id: step for id, output in outputs if (step := self._step_of(output))}
            self.logger.follow(Tracker(self.plan, steps))
        if self.started and self.executor:
            self.workflow.retry_unless(lambda log: read_log(log).is_final)
        if self.started and (executor := self.workflow.slurm_executor()):
            write_bytes(self.paths.slurm_run, executor.run_uuid.encode())
            executor.hopeless = self.hopeless_logs

    def _end_progress(self) -> bool:
        """Returns whether what was said earlier in the run is out of sight by now."""
        if self.logger:
            self.logger.end()
        return not self.logger or time.monotonic() - self.began > IN_SIGHT_SECONDS

    def on_success(self) -> None:
        if not self.started:
            return
        repeats = self._end_progress()
        self.paths.slurm_run.unlink(missing_ok=True)
        # A shared download succeeds in spite of bad files, so that their neighbours can go on.
        records = (self.plan.find_at(self.paths.marker(job), Step) for job in self.plan.shared)
        if errors := [error for record in records if record for error in record.notices]:
            self._show(errors)
            sys.exit(1)
        for text in self.changes if repeats else ():
            notice(text)
        if self.paths.outcome.exists():
            shown = {f"notice: {printable(text)}" for text in self.plan.notices if not repeats}
            text, summary = self.paths.outcome.read_text(), f"Summary  {self.paths.summary}"
            # The job that wrote this text may have run before the report's.
            if Survey(self.plan, trusted="check").is_current("report"):
                text = text.replace(summary, f"Report   {self.paths.report}\n{summary}")
            lines = text.split("\n")
            print("", *(line for line in lines if line not in shown), sep="\n", flush=True)

    def on_error(self) -> None:
        """Print the causes last, or Snakemake's own reports would bury them."""
        logs = [job.log for job in self.workflow.failed_jobs() if "token" not in job.wildcards]
        errors = {error for log in logs if (error := read_log(log).error)}
        if not self._end_progress() and self.logger:
            errors -= {*self.logger.errors}
        self._show(sorted(errors))

    def _show(self, errors: list[str]) -> None:
        for error in errors[:ERRORS_SHOWN]:
            show_error(error)
        print("`tokenmill status` shows what failed, why, and how to rerun it.", file=sys.stderr)
