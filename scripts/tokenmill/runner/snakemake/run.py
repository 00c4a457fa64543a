"""RUN in the rules: each rule's paths and inputs, and which of its jobs must run.

Reading the Snakefile only loads the config. The plan is built when Snakemake starts to look at
files, and nothing is changed unless it is then about to start jobs.
"""

import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenmill.base.errors import exit_on_error, name_some, notice, printable, show_error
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
from tokenmill.steps.table import SHARED_KINDS, needs_of, output_of, split_step, steps_through

if TYPE_CHECKING:
    from tokenmill.runner.snakemake.logger import LogHandler

LAUNCHER = Path(__file__).resolve().parents[2] / "launch.py"
PLAN_VARIABLE = "TOKENMILL_PLAN"
ERRORS_SHOWN = 10
OUTPUTS_SHOWN = 100
IN_SIGHT_SECONDS = 300
Inputs = Callable[[Any], list[str]]


def _load_config(workflow: Workflow, given: Mapping[str, Any]) -> Config:
    from tokenmill.config.load import default_config_file, load_config

    files = [] if workflow.is_given_config else workflow.config_files or [default_config_file()]
    remapped = {name: folder for name, folder in workflow.folders.items() if folder != name}
    return load_config(files, {**given, "pathvars": remapped} if remapped else given)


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
        self.hopeless_logs: set[Path] = set()  # Of the jobs whose nodes are out of service.
        with exit_on_error():
            if self.workflow.is_head:
                self.config = _load_config(self.workflow, config)
            else:
                self.plan_path = Path(os.environ[PLAN_VARIABLE])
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
        self.workflow.judged_by(self)
        self.workflow.extend_executor()

    @cached_property
    def command_line(self) -> CommandLine:
        return self.workflow.command_line()

    @property
    def submits(self) -> bool:
        """Whether this process sends jobs to SLURM, or would if it were not only looking."""
        if self.workflow.starts_jobs:
            return self.workflow.submits_jobs
        return self.workflow.is_head and self.command_line.executor == "slurm"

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
        if starts := self.workflow.starts_jobs:
            head.take_over(self.paths)
        elif self.workflow.only_touches:
            notice("--touch marks no step as current, since steps are judged by their content")
        self.plan, tokenizer, self.changes = plan_run(self.config)
        self.plan.profile_flags = [w for p in self.command_line.profiles for w in ("--profile", p)]
        self.plan.forced = self._forced_steps()
        if "train_tokenizer" in self.plan.forced and self.plan.tokenizer.path.exists():
            self.changes.append(
                "forcing trains the tokenizer again. If the sources have changed, every id changes"
            )
        if starts and tokenizer:  # The survey reads this copy.
            freeze_tokenizer(tokenizer.vocabulary, Path(self.plan.tokenizer.folder))
        self.survey = Survey(self.plan)
        if shares_jobs(self.plan):
            named = {self._step_of(file) or "" for file in self.workflow.named_files()}
            jobs = jobs_left(self.plan, self.survey, named)
            self.plan.shared = only_shared(jobs)
            self.job_of = {step: job for job, steps in jobs.items() for step in steps}
        self.plan_path = head.frozen_path(self.plan)
        if starts:
            head.freeze(
                self.plan, self.plan_path, None if self.job_of is None else self.job_of.values()
            )
            os.environ[PLAN_VARIABLE] = str(self.plan_path.absolute())
            self.started = True
        self.changes += self.survey.mended_faults()
        for text in *self.changes, *self.plan.notices:
            notice(text)
        if self.logger:
            self.logger.has_planned = True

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
        if step.partition("/")[0] in SHARED_KINDS:
            outputs = [str(output_of(self.plan, each)) for each in self.plan.shared[step]]
            return f"it makes {len(outputs):,} files: {name_some(outputs, OUTPUTS_SHOWN)}"
        return (cause := self.survey.cause(step)) and printable(cause)

    def before_jobs(self) -> None:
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
        if not (
            steps[0] in self.plan.steps or steps[0].removeprefix("tokenize/") in self.plan.shards
        ):
            what = "shard" if step.startswith("tokenize/") else "step"
            sys.exit(f"error: {self._output(step)} is not a {what} of this run.")
        pairs = ((each, need) for each in steps for need in needs_of(self.plan, each))
        return self._outputs(need for each, need in pairs if self.survey.waits_for(each, need))

    def _output(self, job: str) -> str:
        shared = job.partition("/")[0] in SHARED_KINDS
        return self.marker(job) if shared else str(output_of(self.plan, job))

    def _outputs(self, steps: Iterable[str]) -> list[str]:
        """What to ask Snakemake for. In a run that shares jobs, finished shards are left out."""
        if (job_of := self.job_of) is not None:
            jobs = (job_of.get(step) if split_step(step)[0].shared_as else step for step in steps)
            steps = filter(None, jobs)
        return list(map(self._output, dict.fromkeys(steps)))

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
