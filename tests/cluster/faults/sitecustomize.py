"""Stops a tokenmill job just before it gives its first file a final name.

Tests put this folder on PYTHONPATH and a file WORD.hold or WORD.hog in $FAULTS. The first job
whose name or shard starts with WORD says where it runs in WORD.held, and waits until that is
deleted. Every attempt of a hog also fills more memory than a shard's first attempt may use. With
WORD.kill, the process is killed instead.
"""

import json
import os
import sys
import time
from pathlib import Path

SHARED = "tokenize_shards", "run_steps"
HOG_BYTES = 1700 << 20
HOG_SECONDS = 5  # SLURM looks at memory every two


def _strike(fault):
    if fault.suffix == ".kill":
        os.kill(os.getpid(), 9)
    held = fault.with_suffix(".held")
    first = not fault.with_suffix(".taken").exists()
    fault.with_suffix(".taken").touch()
    hoard = b"x" * HOG_BYTES if fault.suffix == ".hog" else b""
    if not first:
        time.sleep(HOG_SECONDS if hoard else 0)
        return
    place = {"node": os.uname().nodename, "job": os.environ.get("SLURM_JOB_ID"), "pid": os.getpid()}
    fault.with_suffix(".new").write_text(json.dumps(place))
    fault.with_suffix(".new").rename(held)
    while held.exists():
        time.sleep(0.1)


def _hook(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".part"):
        names = [word.split("/")[-1] for word in sys.orig_argv[4:]]
        names += [Path(arguments[1]).name.lstrip(".")] * (names[0] in SHARED)
        for fault in [f for f in _faults if any(name.startswith(f.stem) for name in names)]:
            _faults.remove(fault)
            _strike(fault)


if any(word.endswith("launch.py") for word in sys.orig_argv[:3]):
    _faults = [
        fault
        for fault in Path(os.environ["FAULTS"]).iterdir()
        if fault.suffix in (".hold", ".hog", ".kill")
    ]
    sys.addaudithook(_hook)
