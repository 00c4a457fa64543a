"""Time and memory of building index caches, beside megatron-core's builder.

    python scripts/benchmarks/index.py [ORACLE_PYTHON] [--documents 10 50] [--repeats 3]

Each build runs in a fresh process and writes its files, which must be equal on both sides. Times
are CPU seconds, the least of the repeats. "build" leaves out imports: torch and megatron on one
side, numba and its compiled loops on the other. "process" includes them.

The blend is measured whole, and then alone: the caches of its parts are left in place, and only its
own two arrays are built.
"""

import argparse
import filecmp
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

# Run as a script, this folder comes first, and its files would hide modules of the same name.
sys.path.remove(str(Path(__file__).resolve().parent))

LENGTH, MEAN_DOCUMENT, SEED = 4096, 810, 1234
BLEND_PARTS, BLEND_SAMPLES, PART_DOCUMENTS = 300, 10_000_000, 20_000
TOKENIZER = {"class": "Benchmark"}


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def megatron_builder():
    import torch.distributed as dist
    from megatron.core.datasets import helpers  # noqa: F401
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from megatron.core.datasets.utils import get_blend_from_list

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def build(blend, samples, cache):
        config = GPTDatasetConfig(
            random_seed=SEED,
            sequence_length=LENGTH,
            blend=get_blend_from_list(blend),
            split="1,0,0",
            path_to_cache=cache,
            tokenizer=SimpleNamespace(unique_identifiers=TOKENIZER, vocab_size=32000, eod=0),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        BlendedMegatronDatasetBuilder(GPTDataset, [samples, 0, 0], lambda: True, config).build()

    return build


def tokenmill_builder():
    from tokenmill.base import compiled
    from tokenmill.trainers.megatron.caches.build import write_in_place
    from tokenmill.trainers.megatron.caches.layout import lay_out
    from tokenmill.trainers.megatron.command.data_paths import parse_data_paths
    from tokenmill.trainers.megatron.command.flags import parse_trainer, pick_flags

    def build(blend, samples, cache):
        flags = f"--seq-length {LENGTH} --seed {SEED} --global-batch-size 1 --train-iters {samples}"
        words = [*flags.split(), "--split", "1,0,0", "--data-cache-path", cache]
        words += ["--data-path", *blend]
        trainer = parse_trainer("megatron-core", None, words, json.dumps({"tokenizer": TOKENIZER}))
        caches = lay_out(trainer, parse_data_paths(trainer, pick_flags(words, "data")))
        # Take what exists on trust, as Megatron does; `tokenmill index` would verify it.
        write_in_place([c for c in caches if not Path(cache, c.named(c.arrays[0])).exists()])

    # Numba loads most of itself on a loop's first call, so make that call on a tiny input.
    usual, compiled.PYTHON_STEPS = compiled.PYTHON_STEPS, 0
    with tempfile.TemporaryDirectory() as folder:
        build(["1", "tiny"] * 30, 100, folder)
    compiled.PYTHON_STEPS = usual
    compiled.steps_asked.clear()
    return build


def measure(side, samples, *blend):
    build = megatron_builder() if side == "megatron" else tokenmill_builder()
    imports_peak = megabytes("VmHWM")
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    before, start = megabytes("VmRSS"), time.process_time()
    build(list(blend), int(samples), side)
    end, peak = time.process_time(), megabytes("VmHWM")
    print(json.dumps([end - start, peak - before, end, max(peak, imports_peak)]))


def write_data(prefix, documents, seed):
    """The .bin is one hole: no builder reads it."""
    import numpy as np

    from tokenmill.formats.indexed import write_idx

    generator = np.random.default_rng(seed)
    sizes = [min(1 << 20, documents - at) for at in range(0, documents, 1 << 20)]
    lengths = [generator.geometric(1 / MEAN_DOCUMENT, size).astype(np.int32) for size in sizes]
    write_idx(Path(f"{prefix}.idx"), 8, lengths, [np.ones(size, np.int8) for size in sizes])
    tokens = sum(int(part.sum()) for part in lengths)
    with open(f"{prefix}.bin", "wb") as file:
        file.truncate(2 * tokens)
    return tokens


def compare(title, pythons, repeats, samples, blend, rebuild="*"):
    runs = {side: [] for side in pythons}
    for _ in range(repeats):
        for side, python in pythons.items():
            # Moved, not deleted: ext4 is slow to make files just after many were deleted.
            old = Path(tempfile.mkdtemp(dir="."))
            for path in list(Path(side).glob(rebuild)):
                path.rename(old / path.name)
            command = [python, __file__, "--measure", side, str(samples), *blend]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{side} failed:\n{done.stderr}")
            runs[side].append(json.loads(done.stdout.splitlines()[-1]))
    names = sorted({*os.listdir("megatron"), *os.listdir("tokenmill")})
    if filecmp.cmpfiles("megatron", "tokenmill", names, shallow=False)[0] != names:
        sys.exit(f"{title}: the two builders wrote different files")
    best = {side: [min(column) for column in zip(*runs[side], strict=True)] for side in runs}
    ratios = [theirs / ours for theirs, ours in zip(*best.values(), strict=True)]
    for name, row in (best | {"ratio": ratios}).items():
        print(f"| {title} | {name} | " + " | ".join(f"{value:.2f}" for value in row) + " |")
    sys.stdout.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("oracle", nargs="?", default=".venv-oracle/bin/python", metavar="PYTHON")
    parser.add_argument("--documents", type=int, nargs="*", default=[10, 50], help="in millions")
    parser.add_argument("--parts", type=int, default=BLEND_PARTS, help="of the blend; 0 for none")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not os.path.exists(args.oracle):
        parser.error(f"{args.oracle} does not exist. Name a Python that has megatron-core.")
    pythons = {"megatron": os.path.abspath(args.oracle), "tokenmill": sys.executable}
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OPENBLAS_NUM_THREADS="1")

    print("| case | builder | build s | build MB | process s | process MB |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data("tiny", 100, 0)
        for millions in args.documents:
            samples = write_data("large", millions * 10**6, 0) // LENGTH - 1
            compare(f"{millions}M documents", pythons, args.repeats, samples, ["large"])
        blend = []
        for part in range(args.parts):
            write_data(f"part{part}", PART_DOCUMENTS, part)
            blend += [str(1 + part % 17), f"part{part}"]
        if blend:
            for how, rebuild in ("whole", "*"), ("alone", "*-BlendedDataset-*"):
                title = f"blend of {args.parts}, {how}"
                compare(title, pythons, args.repeats, BLEND_SAMPLES, blend, rebuild)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(*sys.argv[2:])
    else:
        main()
