"""Read what a job's log says about where it ran and how it ended."""

import re
from dataclasses import dataclass
from pathlib import Path

STARTED = re.compile(r"started on (\S+), process (\d+)(?:, SLURM job (\S+)(?: of (\d+) MB)?)?")
FINAL = "Another attempt would fail too, so there is none.\n"


@dataclass(frozen=True)
class Log:
    text: str
    host: str | None  # This is None if the job never began.
    pid: int
    job: str | None
    error: str | None
    memory: int | None  # The job's megabytes, if a whole run shared them.

    @property
    def is_final(self) -> bool:
        return f"\n{FINAL}" in f"\n{self.text}"

    @property
    def unfinished(self) -> bool:
        return self.host is not None and not self.text.endswith("finished\n")


def read_log(path: Path) -> Log:
    try:
        text = path.read_text(errors="replace")
    except FileNotFoundError:
        text = ""
    error = None
    if not text.endswith("finished\n"):
        if said := re.search(r"(?ms)^error: (.*)", text):
            error = said[1].strip()
        elif re.search(r"(?m)^Traceback", text):
            error = text.strip().splitlines()[-1]
    started = STARTED.search(text)
    host, pid, job, memory = started.groups() if started else (None, 0, None, None)
    return Log(text, host, int(pid), job, error, int(memory) if memory else None)
