"""`tokenmill tokenize` and `tokenmill check`, which work on files without a config."""

import os
from argparse import Namespace
from pathlib import Path
from typing import get_args

from tokenmill.base.errors import UsageError, notice, require, say, suggest
from tokenmill.base.units import BYTE_UNITS, parse_amount
from tokenmill.formats.receipt import receipt_path
from tokenmill.readers.model import MAX_RECORD_SIZE, Format, Piece, ReadOptions, check_encoding


def _read_options(args: Namespace) -> ReadOptions:
    if args.format not in (None, *get_args(Format)):
        raise UsageError(
            f"--format {args.format} is unknown. {suggest(args.format, get_args(Format))}"
        )
    check_encoding(args.encoding)
    require(args.separator != "", "--separator is empty. Quote it for the shell.")
    require(
        not args.separator or args.document in (None, "file"),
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
        args.document or "file",
        args.encoding,
        args.quoted != "false",
        where,
        size,
        tuple(more),
        args.separator,
        trusts_quotes=args.quoted is not None,
        trusts_marks=args.document is not None,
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
    counts = f"{receipt.documents:,} documents, {receipt.tokens:,} tokens"
    say(f"{output}: {counts}, by {receipt.engine}")


def check_command(args: Namespace) -> None:
    from tokenmill.check.command import check_paths
    from tokenmill.check.reading import given_tokenizer

    require(
        args.tokenizer or not (args.eos_token or args.pattern),
        "--eos-token and --pattern describe a tokenizer. Name it with --tokenizer.",
    )
    tokenizer = None
    if args.tokenizer:
        tokenizer = given_tokenizer(args.tokenizer, args.pattern, args.eos_token)
    check_paths(list(map(Path, args.paths)), args.chunk_size, tokenizer)
