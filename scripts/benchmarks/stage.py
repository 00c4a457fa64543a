#!/usr/bin/env python3
"""Time `tokenmill stage` against `cp -r` of the same bundle, and time confirming a sound copy.

Both are whole commands, start-up included, and take turns. The bundle is in the page cache and
neither syncs, which is the hardest case for `stage`: no disk hides the cost of its checksums.
"""

import argparse
import os
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenmill.base.files import atomic
from tokenmill.bundle.assemble import assemble, fill_bundle

FILES = 4
BLOCK = 1 << 20


def make_bundle(folder, megabytes):
    data = {}
    for number in range(FILES):
        block = os.urandom(BLOCK)
        with atomic(folder / f"data/train/part-{number:03d}.bin") as out:
            for _ in range(megabytes // FILES):
                out.write(block)
        data[f"train/{out.path.name}"] = out.stored()
    fill_bundle(folder, assemble("benchmark", data, {}, {}, [], {})[1])
    return sum(file.size for file in data.values())


def timed(*command):
    """Wall and CPU seconds."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    wall, after = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, sum(after[:2]) - sum(before[:2])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--source", help="where to make the bundle, such as the shared disk")
    parser.add_argument("--scratch", help="where to copy it")
    args = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=args.source) as bundle,
        tempfile.TemporaryDirectory(dir=args.scratch) as scratch,
    ):
        size, copy = make_bundle(Path(bundle), args.megabytes), Path(scratch, "copy")
        stage = sys.executable, "-m", "tokenmill", "stage", bundle, "--scratch", copy
        times = {"cp": [], "stage": [], "confirm": [], "verify": []}
        for _ in range(args.repeats):
            times["cp"].append(timed("cp", "-r", "--reflink=never", bundle, copy))
            shutil.rmtree(copy)
            times["stage"].append(timed(*stage))
            times["confirm"].append(timed(*stage))
            times["verify"].append(timed(*stage, "--verify"))
            shutil.rmtree(copy)
    print(f"{size / 1e9:.2f} GB, medians of {args.repeats}")
    walls = {}
    for name, runs in times.items():
        walls[name], cpu = map(statistics.median, zip(*runs, strict=True))
        speed = "" if name == "confirm" else f"{size / 1e6 / walls[name]:8.0f} MB/s"
        print(f"{name:8}{walls[name]:6.2f} s{cpu:6.2f} s of CPU{speed}")
    print(f"stage runs at {walls['cp'] / walls['stage']:.0%} of cp's speed (target: 70%)")
    copying = walls["stage"] - walls["confirm"]
    print(f"without its fixed start-up, at {walls['cp'] / copying:.0%}")
    print(f"a sound copy is confirmed in {walls['confirm']:.2f} s (target: under 1 s)")


if __name__ == "__main__":
    main()
