"""The uses of Snakemake's private names, for which it has no setting, plugin or subclass.

pyproject.toml caps these packages at the minor versions that tests/runner/test_private.py passes
with. To lift a cap, run those tests and the cluster tests with the new version. Each name is read
before it is replaced, so that a Snakemake without it fails at once and does not ignore the change.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import chdir, redirect_stderr
from functools import cache
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from tokenmill.base.errors import TokenmillError, require
from tokenmill.steps.staleness import MISSING

C = TypeVar("C", bound=type)
# For each of Snakemake's SLURM plugins, the module and the class that extend its executor.
EXECUTORS = {"slurm": "executor:WatchfulExecutor", "slurm-jobstep": "job_step:JobStepExecutor"}
# Snakemake's own settings that describe a cluster, and not what is to be made on it.
SITE_SETTINGS = {
    *("executor", "jobs", "cores", "local_cores", "latency_wait", "retries", "envvars"),
    *("default_resources", "set_resources", "set_threads", "seconds_between_status_checks"),
    *("jobscript", "jobname", "shared_fs_usage", "software_deployment_method"),
}


def require_names(owner: object, *names: str) -> None:
    if missing := [name for name in names if name not in dir(owner)]:
        raise TokenmillError(
            f"this Snakemake has no `{missing[0]}` in {owner!r}, which tokenmill needs. Install "
            "the versions that tokenmill asks for: `pip check` names them."
        )


def overriding(subclass: C) -> C:
    """Refuse a subclass whose public methods and properties no longer override anything."""
    own = (name for name, value in vars(subclass).items() if hasattr(value, "__get__"))
    slots = vars(subclass).get("__slots__", ())
    require_names(subclass.__bases__[0], *(n for n in own if n[0] != "_" and n not in slots))
    return subclass


class CommandLine(NamedTuple):
    executor: str | None
    flags: list[str]  # Those that choose the executor and set it up.


class FailedJob(NamedTuple):
    log: Path
    wildcards: dict[str, str]


class Judge(Protocol):
    """What decides, in Snakemake's place, which of tokenmill's jobs must run."""

    def begin(self) -> None:
        """Snakemake is about to look at files: for a run, a dry run, a listing or a report."""

    def owns(self, output: str) -> bool: ...

    def cause(self, output: str) -> str | None:
        """Why the job that makes `output` must run, or None if its work is current."""

    def before_jobs(self, logs: Iterable[Path]) -> None:
        """Snakemake is about to start the jobs that have these logs."""


@cache
def _reason_class() -> Any:
    from snakemake.jobs import Reason
    from snakemake.persistence import NO_PARAMS_CHANGE

    @overriding
    class JudgedReason(Reason):  # type: ignore[misc]
        """Snakemake's reasons for a job, with the judge's in place of file times and params."""

        __slots__ = ("cause",)
        updated_input = property(lambda self: set())
        params_changed = property(lambda self: NO_PARAMS_CHANGE, lambda self, value: None)
        # Snakemake keeps no notes on what a shared job makes, and none are needed.
        no_metadata = property(lambda self: False, lambda self, value: None)

        def clear(self) -> None:
            super().clear()
            self.cause: str | None = None

        def get_names(self) -> Iterator[str]:
            yield from super().get_names()
            if self.cause:
                yield "out of date"

        def __bool__(self) -> bool:
            return bool(super().__bool__() or (self.cause and not self.finished))

        def __str__(self) -> str:
            if not self.cause or self.forced or self.finished:
                return str(super().__str__())
            return "; ".join(filter(None, [f"Out of date: {self.cause}", super().__str__()]))

    return JudgedReason


def _is_judged(judge: Judge, job: Any) -> bool:
    return not job.is_group() and len(job.output) == 1 and judge.owns(str(job.output[0]))


def _hand_over(dag: Any, judge: Judge, is_head: bool) -> None:
    usual_reason, check_times = dag._reason.default_factory, dag.check_output_mtime
    register_running = dag.register_running

    class Reasons(dict[Any, Any]):
        def __missing__(self, job: Any) -> Any:
            if not _is_judged(judge, job):
                return self.setdefault(job, usual_reason())
            reason, output = _reason_class()(), job.output[0]
            if cause := judge.cause(str(output)):
                reason.cause = None if cause == MISSING else cause
                if not Path(output).exists():
                    reason.missing_output.add(output)
            return self.setdefault(job, reason)

    async def check_output_mtime(job: Any, outputs: Any) -> None:
        """Snakemake fails a job whose input is dated after its output, as clocks can cause."""
        if not _is_judged(judge, job):
            await check_times(job, outputs)

    def start(jobs: Any) -> None:
        judge.before_jobs(Path(log) for job in jobs for log in job.log)
        register_running(jobs)

    dag.check_output_mtime = check_output_mtime
    if is_head:
        dag._reason, dag.register_running = Reasons(), start


def _spare_pandas(persistence: Any) -> None:
    """Snakemake imports pandas to see whether a param is a table, which none is without pandas."""
    tables, plain = persistence._serialize_param_pandas, persistence._serialize_param_builtin
    persistence._serialize_param_pandas = lambda value: (
        tables(value) if "pandas" in sys.modules else plain(value)
    )


class Workflow:
    """The `workflow` object that Snakemake gives a Snakefile."""

    def __init__(self, workflow: Any) -> None:
        self._workflow = workflow
        self.is_head: bool = workflow.is_main_process
        # These are known only while the Snakefile, which may be a module, is being read.
        modifier = workflow.modifier
        self.is_given_config: bool = modifier.skip_configfile
        self.folders = {name: modifier.pathvars.apply(f"<{name}>") for name in ("results", "logs")}
        self._rule_name = modifier.modify_rulename

    def _with_dag(self, action: Callable[[Any], None]) -> None:
        """Call `action` once the rules are read, and before Snakemake looks for any job."""
        prepare_dag = self._workflow._prepare_dag

        def prepare(*arguments: Any, **options: Any) -> None:
            prepare_dag(*arguments, **options)
            action(self._workflow.dag)

        self._workflow._prepare_dag = prepare

    def judged_by(self, judge: Judge) -> None:
        require(
            not hasattr(self._workflow, "tokenmill_judge"),
            "the Snakefile reads tokenmill's rules twice. Keep one `use rule * from`, and change "
            "a rule's needs with --set-resources.",
        )
        self._workflow.tokenmill_judge = judge

        def hand_over(dag: Any) -> None:
            if self.is_head:
                judge.begin()
            _hand_over(dag, judge, self.is_head)
            _spare_pandas(self._workflow.persistence)

        self._with_dag(hand_over)

    def _overwrites(self) -> tuple[Any, Any]:
        settings = self._workflow.resource_settings
        return settings._parsed_overwrite_threads, settings._parsed_overwrite_resources

    def treat_alike(self, rule: str, twin: str) -> None:
        """Let the flags that name `rule`, such as --set-threads and --until, reach `twin` too."""
        rule, twin = self._rule_name(rule), self._rule_name(twin)
        for given in self._overwrites():
            if rule in given:
                given.setdefault(twin, given[rule])

        def extend(dag: Any) -> None:
            for names in dag.untilrules, dag.omitrules:
                names.update([twin] if rule in names else [])
            if any(forced.name == twin for forced in dag.forcerules):
                dag.forcerules.add(self._workflow.get_rule(rule))

        self._with_dag(extend)

    def given_resource(self, rule: str, name: str, demote: bool = False) -> Callable[[Any], Any]:
        """A resource as the user set it. With `demote`, the rule's value beats --set-resources."""
        settings = self._workflow.resource_settings
        given = settings._parsed_overwrite_resources.get(self._rule_name(rule), {})
        resource = (given._data.pop(name) if demote else given[name]) if name in given else None
        if resource is None and name in settings._parsed_default_resources:
            resource = settings._parsed_default_resources[name]
        return lambda wildcards: resource and self._evaluate(resource, rule, wildcards, 1)

    def let_rules_choose_qos(self) -> None:
        """The profile's `slurm-qos` would win over a rule's own, so it becomes their default."""

        def move(dag: Any) -> None:
            if qos := getattr(self._workflow.executor_settings, "qos", None):
                self._workflow.executor_settings.qos = None
                for rule in self._workflow.rules:
                    if "qos" not in rule.resources:
                        rule.resources["qos"] = qos

        self._with_dag(move)

    def named_files(self) -> set[str]:
        """The files that the command line names: as targets, or to force, stop at or omit."""
        dag = self._workflow.dag
        return set(map(str, (*dag.targetfiles, *dag.forcefiles, *dag.untilfiles, *dag.omitfiles)))

    @property
    def only_touches(self) -> bool:
        return self._workflow.executor_plugin is not None and bool(self._workflow.touch)

    @property
    def starts_jobs(self) -> bool:
        """False for a dry run, and for every flag that makes Snakemake do something else."""
        chosen = self._workflow.executor_plugin is not None
        return chosen and not (self._workflow.dryrun or self.only_touches)

    @property
    def remote_executor(self) -> str | None:
        """The executor of a run that starts jobs, unless it starts them here."""
        return str(self._workflow.executor_plugin.name) if self._workflow.non_local_exec else None

    @property
    def uses_conda(self) -> bool:
        methods = self._workflow.deployment_settings.deployment_method
        return any(method.name == "CONDA" for method in methods)

    @property
    def config_files(self) -> list[Path]:
        return [Path(file) for file in self._workflow.overwrite_configfiles or []]

    def command_line(self) -> CommandLine:
        """A Snakefile is told neither the profiles, nor the executor that a dry run stands for."""
        from snakemake.cli import get_argument_parser, parse_args

        from tokenmill.config.load import bundled

        if self.starts_jobs and not self.remote_executor and "--profile" not in " ".join(sys.argv):
            return CommandLine(None, [])  # Parsing takes a tenth of a second.
        asked, unknown = (parser := get_argument_parser()).parse_known_args(sys.argv[1:])
        flags = [word for name in asked.profile or [] for word in ("--profile", name)]
        if asked.workflow_profile not in (None, str(bundled("profiles/default"))):
            flags += ["--workflow-profile", asked.workflow_profile]
        if not unknown:  # Or it is not Snakemake's command line, but that of a program using it.
            with chdir(self._workflow.workdir_init), redirect_stderr(StringIO()):
                asked = parse_args(sys.argv[1:])[1]
        if asked.executor in (None, "local", "dryrun", "touch"):
            return CommandLine(None, flags)
        own, wanted = f"--{asked.executor}-", 0
        for word in sys.argv[1:]:
            if word.startswith("-"):
                name = word.partition("=")[0] if word.startswith("--") else word[:2]
                action = parser._option_string_actions.get(name)
                wanted = 0
                if action and (name.startswith(own) or action.dest in SITE_SETTINGS):
                    values = {0: 0, "*": len(sys.argv), "+": len(sys.argv)}.get(action.nargs, 1)
                    wanted = 1 + values if name == word else 1
            flags += [word] if wanted > 0 else []
            wanted -= 1
        return CommandLine(asked.executor, flags)

    def pass_to_jobs(self, name: str, value: str) -> None:
        """Set a variable here, and in jobs that an executor starts with an empty environment."""
        os.environ[name] = value
        self._workflow.register_envvars(name)

    def is_tuned(self, rule: str) -> bool:
        """Whether the user has set the rule's threads or resources."""
        return any(self._rule_name(rule) in given for given in self._overwrites())

    def asked_targets(self, known: Iterable[str]) -> list[str] | None:
        """Which of these target rules are asked for. None if anything else is, or only a part."""
        dag, found = self._workflow.dag, []
        is_partial = dag.untilrules or dag.omitrules or dag.batch
        if self.named_files() or is_partial or len(dag.rules) < len(self._workflow.rules):
            return None
        for asked in dag.targetrules:
            found += [name for name in known if self._stands_for(asked, self._rule_name(name))][:1]
        return found if len(found) == len(dag.targetrules) else None

    def _stands_for(self, asked: Any, name: str) -> bool:
        """A rule such as `all` stands for another if it has only `rules.NAME.input`."""
        if asked.name == name or asked.output or not self._workflow.is_rule(name):
            return bool(asked.name == name)
        inputs = getattr(self._workflow.globals["rules"], name).input
        return list(map(str, asked.input)) == list(map(str, inputs))

    def respell_files(self, spelled: Callable[[str], str]) -> None:
        """Snakemake finds no rule for a file that is named otherwise than in the rule."""
        dag = self._workflow.dag
        for files in dag.targetfiles, dag.forcefiles, dag.untilfiles, dag.omitfiles:
            for file in [file for file in files if spelled(str(file)) != file]:
                files.remove(file)
                files.add(spelled(str(file)))

    def retry_unless(self, is_futile: Callable[[Path], bool]) -> None:
        """Snakemake retries every failure alike. `is_futile` is given the failed job's log."""
        scheduler = self._workflow.scheduler
        handle = scheduler._handle_error

        def handle_error(job: Any, *arguments: Any, **options: Any) -> None:
            if job.is_group() or not any(is_futile(Path(log)) for log in job.log):
                handle(job, *arguments, **options)
            else:
                usual, job.rule.restart_times = job.rule.restart_times, 0
                handle(job, *arguments, **options)
                job.rule.restart_times = usual

        scheduler._handle_error = handle_error

    def limit_resource(self, name: str, amount: int) -> None:
        if self.is_head:
            self._workflow.register_resource(name, amount)

    def limit_memory(self, megabytes: int) -> None:
        """Jobs that run here then take turns. A limit that the user gave stays as it is."""
        if not {"mem", "mem_mb", "mem_mib"} & {*self._workflow.global_resources.keys()}:
            self.limit_resource("mem_mb", megabytes)

    def forced_outputs(self) -> Callable[[str], bool] | None:
        """A test for the outputs that --force, --forcerun or --forceall names, if any does."""
        files, rules = self._workflow.dag.forcefiles, self._workflow.dag.forcerules
        if not files and not rules:
            return None
        return lambda output: output in files or any(rule.is_producer(output) for rule in rules)

    def resource(self, rule: str, name: str, wildcards: Any, attempt: int = 1) -> Any:
        """A resource of a job, with the profile and --set-resources applied."""
        resource = self._workflow.get_rule(rule).resources.get(name)
        return self._evaluate(resource, rule, wildcards, attempt)

    def _evaluate(self, resource: Any, rule: str, wildcards: Any, attempt: int) -> Any:
        # Snakemake takes even a plain name in a profile for an expression.
        job = {"input": [], "attempt": attempt, "threads": 1, "async_run": self._workflow.async_run}
        return resource.evaluate(wildcards, rulename=rule, **job).value

    def jobs_to_run(self) -> dict[int, str]:
        """The output of each, by the id that Snakemake's messages give it."""
        dag = self._workflow.dag
        return {dag.jobid(job): str(job.output[0]) for job in dag.needrun_jobs() if job.output}

    def failed_jobs(self) -> list[FailedJob]:
        jobs = (job for job in self._workflow.scheduler.failed if not job.is_group())
        return [FailedJob(Path(log), job.wildcards_dict) for job in jobs for log in job.log]

    def extend_executor(self) -> None:
        """Have Snakemake start tokenmill's subclass in the place of a SLURM executor."""

        def extend(dag: Any) -> None:
            plugin = self._workflow.executor_plugin
            if plugin and plugin.name in EXECUTORS:
                require_names(plugin, "executor")
                module, _, name = EXECUTORS[plugin.name].partition(":")
                plugin.executor = getattr(import_module(f"{__package__}.{module}"), name)

        self._with_dag(extend)

    def slurm_executor(self) -> Any:
        """The running executor, if it submits to SLURM."""
        is_slurm = self._workflow.executor_plugin.name == "slurm"
        return self._workflow.scheduler._executor if is_slurm else None
