"""Show a run's progress: a live line for each stage on a terminal, and spaced lines in a log."""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from tokenmill.base.errors import TokenmillError, printable
from tokenmill.base.table import table
from tokenmill.runner.monitor.tracker import Stage, Tracker

LIVE_SECONDS = 0.5
LOOK_SECONDS = 3.0  # Looking reads the running jobs' logs, which may be on a shared file system.
LOG_SECONDS = 30.0


class Display:
    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.lock, self.closing = tracker, threading.RLock(), threading.Event()
        self.announced: set[str] = set()
        self.live: Any = None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            console = Console(stderr=True, highlight=False, markup=False)
            if not console.is_dumb_terminal:
                self.live = Live(console=console, auto_refresh=False, redirect_stdout=False)
                self.live.start()
        self.thread = threading.Thread(target=self._keep_showing, daemon=True)
        self.thread.start()

    def say(self, text: str) -> None:
        text = printable(text, keep="\n")
        if self.live:
            self.live.console.print(text, soft_wrap=True)
        else:
            print(text, file=sys.stderr, flush=True)

    def _line(self, stage: Stage) -> None:
        name, *cells = stage.cells()
        self.say(f"{time.strftime('%H:%M:%S')} {name:9} {', '.join(filter(None, cells))}")

    def show(self, unfinished_too: bool = False) -> None:
        with self.lock:
            stages = self.tracker.stages.values()
            if self.live:
                from rich.text import Text

                lines = table([stage.cells() for stage in stages], left=6)
                self.live.update(Text(lines, no_wrap=True, overflow="ellipsis"), refresh=True)
                return
            for stage in (stage for stage in stages if stage.name not in self.announced):
                if stage.ended:
                    self.announced.add(stage.name)
                if stage.ended or (unfinished_too and (stage.running or stage.failed)):
                    self._line(stage)

    def _keep_showing(self) -> None:
        looked = time.monotonic()
        while not self.closing.wait(LIVE_SECONDS if self.live else LOG_SECONDS):
            # Progress that cannot be read or shown must never end a run.
            with self.lock, suppress(OSError, TokenmillError):
                if time.monotonic() - looked >= LOOK_SECONDS:
                    self.tracker.look()
                    looked = time.monotonic()
                self.show(unfinished_too=True)

    def close(self) -> None:
        if not self.closing.is_set():
            self.closing.set()
            self.thread.join()
            self.show(unfinished_too=True)
            if self.live:
                self.live.stop()
                self.live = None
