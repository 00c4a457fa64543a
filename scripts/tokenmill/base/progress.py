"""Progress in bytes: a bar on a terminal, spaced lines in a log, and a record for the head."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokenmill.base.errors import printable
from tokenmill.base.files import Record, write_json
from tokenmill.base.units import format_bytes

Advance = Callable[[int], None]
LOG_SECONDS = 30.0
BAR_SECONDS = 0.2
_record_paths: list[Path] = []


class Progress(Record, kw_only=True):
    share: float


@contextmanager
def recorded_at(path: Path) -> Iterator[None]:
    """Within the block, each line of progress is also stored at `path`."""
    _record_paths.append(path)
    try:
        yield
    finally:
        _record_paths.remove(path)
        path.unlink(missing_ok=True)


@contextmanager
def progress(label: str, total: int | None) -> Iterator[Advance]:
    """Yield a function that takes the number of bytes just done. It starts no thread."""
    on_terminal = sys.stderr.isatty()
    with (_bar if on_terminal else _lines)(printable(label), total) as show:
        done, shown = 0, time.monotonic()

        def advance(size: int) -> None:
            nonlocal done, shown
            done += size
            if time.monotonic() - shown >= (BAR_SECONDS if on_terminal else LOG_SECONDS):
                shown = time.monotonic()
                show(done)

        yield advance


@contextmanager
def _lines(label: str, total: int | None) -> Iterator[Advance]:
    def show(done: int) -> None:
        share = f" of {format_bytes(total)} ({done / total:.0%})" if total else ""
        print(f"{label}: {format_bytes(done)}{share}", file=sys.stderr, flush=True)
        if total and _record_paths:
            with suppress(OSError):  # The work must go on without its progress.
                write_json(_record_paths[-1], Progress(share=done / total))

    yield show


@contextmanager
def _bar(label: str, total: int | None) -> Iterator[Advance]:
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.DownloadColumn(),
        bars.TimeRemainingColumn(),
    )
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, auto_refresh=False, transient=True) as bar:
        task = bar.add_task(label, total=total)
        yield lambda done: bar.update(task, completed=done, refresh=True)
