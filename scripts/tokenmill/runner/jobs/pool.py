"""Do many steps in a few forked workers. A step that kills its worker fails alone."""

import os
import select
import sys
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenmill.base.workers import Worker
from tokenmill.steps.logs import read_log

DONE, FAILED = b"+", b"-"
DIED = "its process was killed, as for lack of memory. Raise `mem_mb`, or run it again."


def run_each(logs: dict[str, Path], work: Callable[[str], None], processes: int) -> dict[str, str]:
    """Call `work` for each step, with its messages in its own log. Returns why any failed."""
    waiting, failed = deque(logs), dict[str, str]()
    busy: dict[Worker, str] = {}

    def attempt(message: bytes) -> bytes:
        step = message.decode()
        logs[step].parent.mkdir(parents=True, exist_ok=True)
        with logs[step].open("w") as file:
            os.dup2(file.fileno(), sys.stderr.fileno())
        try:
            work(step)
        except SystemExit:  # Its message is in the log.
            return FAILED
        except Exception:
            traceback.print_exc()
            return FAILED
        return DONE

    def start(worker: Worker) -> None:
        busy[worker] = waiting.popleft()
        worker.send(busy[worker].encode())

    while waiting or busy:
        while waiting and len(busy) < processes:
            start(Worker(attempt, list(busy)))
        for worker in select.select(list(busy), [], [])[0]:
            step, result = busy.pop(worker), worker.receive()
            if result is None:
                with suppress(OSError), logs[step].open("a") as log:
                    log.write(f"error: {DIED}\n")
            if result != DONE:
                failed[step] = read_log(logs[step]).error or DIED
            print(f"{step}: {failed.get(step, 'done')}", file=sys.stderr, flush=True)
            if result and waiting:
                start(worker)
            else:
                worker.close()
    return failed
