"""Show a run's progress: live lines on a terminal, and spaced ones in a log."""

import sys
import threading
import time
from contextlib import suppress
from typing import Any

from tokenmill.base.errors import TokenmillError, printable
from tokenmill.base.table import table
from tokenmill.runner.monitor.tracker import Line, Tracker

LIVE_SECONDS = 0.5
LOOK_SECONDS = 3.0  # Looking reads the running jobs' records, maybe over a network.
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

    def _line(self, line: Line) -> None:
        name, *cells = line.cells()
        self.say(f"{time.strftime('%H:%M:%S')} {name:9} {', '.join(filter(None, cells))}")

    def show(self, unfinished_too: bool = False) -> None:
        with self.lock:
            lines = self.tracker.lines
            if self.live:
                from rich.text import Text

                text = table([line.cells() for line in lines], left=6)
                self.live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)
                return
            for line in (line for line in lines if line.name not in self.announced):
                if line.ended:
                    self.announced.add(line.name)
                if line.ended or (unfinished_too and (line.running or line.failed)):
                    self._line(line)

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
