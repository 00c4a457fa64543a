"""Ways to make .bin/.idx files and to run `index` and `doctor`, shared by the tests of caches."""

import contextlib
import io
import shlex
import struct
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support import make_texts, prepare, write_jsonl
from tokenmill.base.errors import exit_on_error
from tokenmill.cli.main import parse

NULL = "--tokenizer-type NullTokenizer --vocab-size 1000"
SMALL = "--seq-length 32 --global-batch-size 4 --train-iters 50 --eval-iters 2 --eval-interval 10"


def write_prefix(prefix, lengths, per_document=None):
    """Written without tokenmill's own writer. Each token is its sequence's number, mod 990, + 5."""
    lengths = np.asarray(lengths, "<i4")
    per_document = np.ones(len(lengths), int) if per_document is None else per_document
    starts = np.cumsum(lengths, dtype="<i8") - lengths
    firsts = np.cumsum([0, *per_document], dtype="<i8")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(firsts))
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.idx").write_bytes(b"".join([header, lengths, 2 * starts, firsts]))
    np.repeat(np.arange(len(lengths)) % 990 + 5, lengths).astype("<u2").tofile(f"{prefix}.bin")


def write_documents(prefix, count=200, seed=0):
    write_prefix(prefix, np.random.RandomState(seed).randint(1, 90, count))


def write_sentences(prefix, count=200, seed=0):
    generator = np.random.RandomState(seed)
    per_document = generator.randint(1, 8, count)
    write_prefix(prefix, generator.randint(3, 20, per_document.sum()), per_document)


def command(line, status=0):
    """A tokenmill command in this process, which saves its start-up. Has `.out` and `.err`."""
    args = parse(shlex.split(line) if isinstance(line, str) else [str(word) for word in line])
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            with exit_on_error():
                module = import_module(f"tokenmill.cli.{args.module}")
                getattr(module, f"{args.command}_command")(args)
        except SystemExit as stop:
            code = stop.code
    assert status in (None, code), out.getvalue() + err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue(), status=code)


def index(flags, kind="megatron-core", status=0, options=""):
    return command(f"index --trainer {kind} {options} -- {flags}", status)


def doctor(flags, kind="megatron-core", status=0, options=""):
    return command(f"doctor --trainer {kind} {options} -- {flags}", status)


def files_in(folder="."):
    """The content of every file but the data, hidden ones too."""
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for path in sorted(Path(folder).rglob("*"))
        if path.is_file() and path.suffix not in (".bin", ".idx")
    }


def prepare_bundle(folder, model, unit, trainers):
    """Two weighted sources through the workflow's jobs, for `trainers`: flags by kind."""
    for seed, name in enumerate("ab"):
        write_jsonl(folder / f"{name}.jsonl", make_texts(150, seed))
    config = {
        "tokenizer": {"source": model, "unit": unit},
        "sources": {
            "a": {"files": ["a.jsonl"], "weight": 0.6},
            "b": {"files": ["b.jsonl"], "weight": 0.4},
        },
        "sample": {"tokens": 12000, "max_epochs": 50, "holdout": {"valid": 0.1, "test": 0.1}},
        "trainers": {kind: {"kind": kind, "args": args} for kind, args in trainers.items()},
    }
    prepare(folder, config)
    return folder / "results/t/bundle"
