"""`tokenmill find` and `tokenmill diff`."""

import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from tokenmill.base.errors import UsageError, name_some, require, say
from tokenmill.base.files import to_json
from tokenmill.bundle.manifest import MANIFEST
from tokenmill.cli.runs import last_plan_of
from tokenmill.cli.workflow import slurm_profile

DOCUMENTS_SHOWN = 50


def _texts(args: Namespace) -> list[str]:
    from tokenmill.readers.model import ReadOptions
    from tokenmill.readers.reader import read_texts

    if args.texts:
        return list(filter(str.strip, read_texts(args.texts, ReadOptions(document="line"))))
    return [] if args.text is None else [args.text]


def find_command(args: Namespace) -> None:
    from tokenmill.find.answer import answer, require_column
    from tokenmill.find.search import Query, blocked, search, search_in_jobs
    from tokenmill.report.trace import Tracer

    texts, checkpoint = _texts(args), args.checkpoint and Path(args.checkpoint).absolute()
    plan = last_plan_of(args)
    tracer = Tracer(plan, args.trainer)
    query = Query(tokenizer=str(plan.tokenizer.path), texts=texts, words=args.words)
    if args.field is not None:
        query.field, equals, query.value = args.field.partition("=")
        require(
            equals and query.value.strip(), "--field takes NAME=VALUE, such as host=example.com."
        )
        require_column(tracer, query.field or "")
    elif not args.blocked:
        require(texts, f"{args.texts} has no text. Put one on each line, or give JSON lines.")
        _ = query.by_text  # A text that cannot be found is refused before any job.
    if args.blocked:
        matches = blocked(tracer.corpus)
    elif args.profile:
        profile = slurm_profile([]) if args.profile == "slurm" else args.profile
        matches = search_in_jobs(plan, query, ["--profile", profile])
    else:
        matches = search(list(tracer.corpus.shards.values()), query)
    documents = answer(tracer, query, matches, checkpoint, args.batch_size)
    if args.json:
        sys.stdout.write(to_json({"schema_version": 1, "documents": documents}).decode())
        return
    for found in documents[:DOCUMENTS_SHOWN]:
        say(f"{found.source}: {found.file}, {found.unit} {found.line}: {found.fate}")
        numbers = {
            "texts": found.texts if len(texts) > 1 else [],
            "samples": found.samples,
            "iterations": found.iterations or [],
            "its copies' samples": found.samples_of_copies,
        }
        for name in filter(numbers.get, numbers):
            say(f"  {name}: {name_some(map(str, numbers[name]))}")
        if found.fate == "train" and tracer.rows and not (found.samples or found.samples_of_copies):
            say("  no sample reads it")
        if found.seen is not None:
            say(f"  the checkpoint has {'seen' if found.seen else 'not seen'} it")
    more = "; --json lists them all" if len(documents) > DOCUMENTS_SHOWN else ""
    say(f"{len(documents):,} documents match{more}")


def _bundle(args: Namespace, name: str) -> Path:
    for path in Path(name), Path(name, "bundle"), Path(args.results, name, "bundle"):
        if (path / MANIFEST).is_file():
            return path
    raise UsageError(f"{name} is no bundle, and no finished run in {args.results}. Check the name.")


def diff_command(args: Namespace) -> None:
    from tokenmill.report.diff import compare, describe

    with tempfile.TemporaryDirectory(prefix="tokenmill-") as folder:
        diff = compare([_bundle(args, name) for name in (args.a, args.b)], Path(folder))
    if args.json:
        sys.stdout.write(to_json(diff).decode())
        return
    for line in "\n".join(describe(diff)).split("\n"):
        say(line)
