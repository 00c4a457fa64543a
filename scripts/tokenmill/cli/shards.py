"""`tokenmill tokenize` and `tokenmill check`, which work on single files without a config."""

import os
from argparse import Namespace
from pathlib import Path
from typing import get_args

from tokenmill.errors import TokenmillError, UsageError, notice, require, say, suggest
from tokenmill.formats.receipt import receipt_path, shards_with_receipts
from tokenmill.readers.model import MAX_RECORD_SIZE, Format, Piece, ReadOptions, check_encoding
from tokenmill.table import table
from tokenmill.units import BYTE_UNITS, parse_amount


def _read_options(args: Namespace) -> ReadOptions:
    if args.format not in (None, *get_args(Format)):
        raise UsageError(
            f"--format {args.format} is unknown. {suggest(args.format, get_args(Format))}"
        )
    check_encoding(args.encoding)
    require(args.separator != "", "--separator is empty. Quote it for the shell.")
    require(
        not args.separator or args.document == "file",
        "--separator and --document both say where a document ends. Keep one.",
    )
    where: dict[str, list[str]] = {}
    for test in args.where:
        field, equals, value = test.partition("=")
        require(field and equals, f"--where {test} is not FIELD=VALUE. Write it like lang=en.")
        where.setdefault(field, []).append(value)
    if not (size := parse_amount(args.max_record_size or MAX_RECORD_SIZE, BYTE_UNITS)):
        raise UsageError(f"--max-record-size {args.max_record_size} is not a size, such as 1GiB.")
    first, *more = args.text_field or ["text"]
    return ReadOptions(
        first,
        args.format,
        args.document,
        args.encoding,
        args.quoted == "true",
        where,
        size,
        tuple(more),
        args.separator,
    )


def tokenize_command(args: Namespace) -> None:
    from tokenmill.tokenize.write import ShardJob, write_shard
    from tokenmill.tokenizer.load import load_vocabulary
    from tokenmill.tokenizer.vocabulary import find_special_ids

    output = Path(args.output)
    if not os.path.isfile(args.input):
        raise UsageError(f"{args.input} is not a file. For folders and URLs, use `tokenmill run`.")
    if output.suffix != ".npy" or output.resolve() == Path(args.input).resolve():
        raise UsageError(f"{output} must be a new name that ends in .npy. The input comes first.")
    if args.no_eos and args.eos_token:
        raise UsageError("--no-eos and --eos-token contradict each other. Keep one.")
    options, vocabulary = _read_options(args), load_vocabulary(args.tokenizer, pattern=args.pattern)
    for text in vocabulary.notices:
        notice(text)
    job = ShardJob(
        [Piece(args.input)],
        options,
        vocabulary,
        find_special_ids(vocabulary, args.bos_token or args.bos, args.eos_token or not args.no_eos),
        language=args.language if args.unit == "sentence" else None,
        dtype=args.dtype,
        reference_only=args.engine == "reference",
        max_bad_records=args.max_bad_records,
        threads=args.threads,
    )
    receipt = write_shard(job, output)
    for reason, count in receipt.dropped.items():
        notice(f"{count:,} records were dropped as {reason}; see {receipt_path(output)}")
    if receipt.repaired:
        notice(f"lone surrogates were replaced in {receipt.repaired:,} documents")
    say(
        f"{output}: {receipt.documents:,} documents, {receipt.tokens:,} tokens, by {receipt.engine}"
    )


def _shards_in(folder: Path) -> list[Path]:
    """Includes deleted shards that left a receipt, and leaves out a run's other .npy files."""
    runs = {plan.parent for plan in folder.rglob("plan.json") if (plan.parent / "steps").is_dir()}
    found = {*folder.rglob("[!.]*.npy"), *shards_with_receipts(folder)}
    return sorted(path for path in found if runs.isdisjoint(path.parents))


def check_command(args: Namespace) -> None:
    from concurrent.futures import ThreadPoolExecutor

    from tokenmill.check.verify import verify_shard

    paths: list[Path] = []
    for path in map(Path, args.paths):
        if path.suffix in (".bin", ".idx"):
            raise UsageError(f"{path} is not a .npy shard. `tokenmill doctor` reads these files.")
        found = _shards_in(path) if path.is_dir() else [path]
        if not found:
            raise UsageError(f"{path} holds no .npy file. Check the path.")
        paths += found
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with ThreadPoolExecutor(min(8, cores or 1)) as pool:
        shards = list(pool.map(lambda path: verify_shard(path, args.chunk_size), paths))
    rows = [(s.path, s.documents, s.tokens, s.chunks) for s in shards if not s.problem]
    total = ("total", *(sum(column) for column in list(zip(*rows, strict=True))[1:]))
    if rows:
        print(
            table([("shard", "documents", "tokens", f"chunks of {args.chunk_size}"), *rows, total])
        )
    if problems := [shard.problem for shard in shards if shard.problem]:
        heading = f"{len(problems)} of {len(shards)} shards are bad. Tokenize their inputs again."
        raise TokenmillError("\n".join([heading, *problems]))
