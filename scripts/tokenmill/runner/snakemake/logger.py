"""The logger plugin of `tokenmill run`. Snakemake's own log file still gets every message.

Until the Snakefile is read, it is not known whether jobs will start. So the first messages wait. If
the command only looks, as a dry run or --dag does, they and all others are shown as they are.
"""

import logging
import sys
import threading
from contextlib import suppress
from logging.handlers import QueueHandler
from pathlib import Path

from snakemake.logging import ColorizingTextHandler, logger
from snakemake_interface_logger_plugins.base import LogHandlerBase
from snakemake_interface_logger_plugins.common import LogEvent

from tokenmill.base.errors import TokenmillError
from tokenmill.runner.monitor.display import Display
from tokenmill.runner.monitor.tracker import Tracker
from tokenmill.steps.logs import read_log

ERRORS_SHOWN = 10
# Snakemake's last words on a failed job only repeat that it failed. They come from this exception,
# and from this module.
AFTER_FAILURE = {"WorkflowError", "job_scheduler"}
handlers: list["LogHandler"] = []  # It has one entry if the plugin is in use.


class LogHandler(LogHandlerBase):
    writes_to_stream, writes_to_file = True, False
    has_filter = has_formatter = needs_rulegraph = False

    def __post_init__(self) -> None:
        self.waiting: list[logging.LogRecord] = []
        self.runs_jobs: bool | None = None
        self.display: Display | None = None
        self.said: set[str] = set()
        self.errors: list[str] = []
        self.exceptions: list[str] = []
        self.has_planned = False
        self.is_idle = True  # Until Snakemake has listed jobs to run, or has failed.
        stream = sys.stdout if self.common_settings.stdout else sys.stderr
        self.usual = ColorizingTextHandler(self.common_settings.nocolor, stream)
        handlers.append(self)

    def decide(self, runs_jobs: bool) -> None:
        self._catch_up()
        self.runs_jobs = runs_jobs
        self._release()

    def follow(self, tracker: Tracker) -> None:
        self.display = Display(tracker)

    def end(self) -> None:
        """Call this before printing anything that must come last."""
        self._catch_up()
        if self.display:
            self.display.close()

    def _catch_up(self) -> None:
        """Snakemake hands records to plugins through a queue. This waits until it is empty."""
        arrived = threading.Event()
        marker = logging.makeLogRecord({"levelno": logging.INFO, "arrived": arrived})
        for handler in logger.handlers:
            if isinstance(handler, QueueHandler):
                handler.enqueue(marker)
                arrived.wait(10)

    def _release(self) -> None:
        waiting, self.waiting = self.waiting, []
        for record in waiting:
            self.emit(record)

    def _say_once(self, text: str) -> None:
        if text not in self.said:
            self.said.add(text)
            self.display.say(text) if self.display else print(text, file=sys.stderr, flush=True)

    def _show_failure(self, record: logging.LogRecord) -> None:
        logs = [Path(str(log)) for log in getattr(record, "log", [])]
        rule, message = getattr(record, "rule_name", "job"), getattr(record, "rule_msg", None)
        see = f" See {logs[0]}." if logs else ""
        cause = read_log(logs[0]).error if logs else None
        if cause and self.exceptions:
            self.exceptions.pop()
        cause = cause or f"a job of {rule} was killed or failed. {message or ''}".strip() + see
        if cause not in self.errors and len(self.errors) < ERRORS_SHOWN:
            self.errors.append(cause)
            self._say_once(f"error: {cause}")

    def _track(self, display: Display, event: LogEvent, record: logging.LogRecord) -> None:
        with display.lock:
            if event == LogEvent.JOB_INFO:
                display.tracker.start(vars(record)["jobid"])
            elif event == LogEvent.JOB_ERROR:
                display.tracker.fail(vars(record)["jobid"])
            elif event == LogEvent.JOB_FINISHED:
                display.tracker.finish(vars(record)["job_id"])
                if not display.live:
                    display.show()

    def emit(self, record: logging.LogRecord) -> None:
        event = getattr(record, "event", None)
        if arrived := getattr(record, "arrived", None):
            arrived.set()
        elif self.runs_jobs is None:
            self.waiting.append(record)
        elif not self.runs_jobs:
            self.usual.setFormatter(self.formatter)
            self.usual.emit(record)
        else:
            if self.display and event:
                with suppress(OSError, TokenmillError):  # The run must go on without its progress.
                    self._track(self.display, event, record)
            self._show(event, record)

    def _show(self, event: LogEvent | None, record: logging.LogRecord) -> None:
        origin = getattr(record, "exception", record.module)
        is_warning = record.levelno >= logging.WARNING
        repeats_failure = self.errors and origin in AFTER_FAILURE
        if event == LogEvent.RUN_INFO or record.levelno >= logging.ERROR:
            self.is_idle = False
        if event == LogEvent.JOB_ERROR:
            self._show_failure(record)
        elif origin == "RuleException":  # The job's own record follows, and may have the cause.
            self.exceptions.append(record.getMessage().strip())
        elif record.funcName == "auto_report" or (is_warning and not repeats_failure):
            self._say_once(record.getMessage().strip())

    def close(self) -> None:
        if self.runs_jobs is None:
            self.runs_jobs = False
            self._release()
        if self.display:
            self.display.close()
        for text in self.exceptions:
            self._say_once(text)
        if self.runs_jobs and self.is_idle and self.has_planned:
            self._say_once("Nothing to be done: all that was asked for is there and current.")
        super().close()
