"""The `tokenmill` command. Each command's module is imported only when it runs."""

import argparse
import os
import re
import sys
from collections.abc import Callable
from importlib import import_module

from tokenmill.base.errors import exit_on_error
from tokenmill.base.process import trim_overhead

RECIPES = ("demo", "files", "c4", "fineweb", "anneal", "midtrain", "redpajama", "cepe", "bert")
TRAINERS = (
    "megatron-core, megatron-core-bert, megatron-core-t5, megatron-deepspeed, "
    "megatron-deepspeed-bert or megatron-bert-2021"
)
TAKES_REST = {"index": "TRAINER FLAGS", "doctor": "TRAINER FLAGS", "exec": "COMMAND"}


def _whole(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdigit() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return whole_number


def _size(text: str) -> int:
    from tokenmill.base.units import BYTE_UNITS, parse_amount

    if not (size := parse_amount(text, BYTE_UNITS)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 500GB or 2TiB")
    return size


def _span(least: int) -> Callable[[str], range]:
    def numbers(text: str) -> range:
        """As in Python, FIRST:END leaves out its end."""
        found = re.fullmatch(r"(\d+)(?:(-|\.\.|:)(\d+))?", text)
        span = None
        if found:
            first, last = int(found[1]), int(found[3] or found[1])
            span = range(first, last if found[2] == ":" else last + 1)
        if not span or span.start < least:
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number of {least} or more, or a range such as 10-20"
            )
        return span

    return numbers


def _reads_a_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--configfile", nargs="+", default=[], metavar="F", help="default: config/config.yaml")
    add("--config", nargs="+", default=[], metavar="KEY=VALUE", help="overlay, as in Snakemake")
    add("--directory", "-d", metavar="D", help="the run's working directory")


def _names_a_trainer(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--trainer", required=True, metavar="KIND", help=TRAINERS)
    add("--trainer-version", metavar="V", help="of megatron-core; default: as installed")
    add(
        "--description", metavar="FILE", help="a description.txt that a fork or newer release wrote"
    )
    add("--tokenizer-object", metavar="JSON", help="or just its tokenizer object")


def _stages(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("bundle", metavar="BUNDLE")
    add("--scratch", required=True, metavar="DIR", help="this node's own disk")
    add("--for", dest="trainer", metavar="NAME", help="a trainer; A,B for several; or none")
    add("--as", dest="seen_as", metavar="PATH", help="where a container sees DIR")
    add("--data", choices=("copy", "shared"), help="shared: stage only the caches")
    add("--max-size", type=_size, metavar="SIZE", help="hold at most this, and link the rest")
    add("--from-sample", type=_whole(0), metavar="N", help="hold an order's samples from N on")
    add("--verify", action="store_true", help="reread every staged file")


def _executes(parser: argparse.ArgumentParser) -> None:
    _stages(parser)
    add = parser.add_argument
    add("--checkpoints", metavar="DIR", help="their folder, if a script or a container hides it")
    add("--consumed-samples", type=_whole(0), metavar="N", help="of a checkpoint with no record")
    add("--accept-new-data", action="store_true", help="resume even if the data has changed")


def _tokenizes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="IN")
    add("output", metavar="OUT.npy")
    add("--tokenizer", required=True, metavar="T", help="a file, a folder or a hub id")
    add("--bos", action="store_true", help="start each document with BOS")
    add("--no-eos", action="store_true", help="do not end each document with EOS")
    add("--bos-token", metavar="TOKEN", help="use this token as BOS")
    add("--eos-token", metavar="TOKEN", help="use this token as EOS")
    add("--pattern", metavar="P", help="of a tiktoken file: a name, such as llama3, or a regex")
    add("--unit", choices=("document", "sentence"), default="document", help="sentence for BERT")
    add("--language", default="en", help="of the sentence splitter")
    add(
        "--text-field",
        action="append",
        metavar="F",
        help="dotted if nested; repeat to join several",
    )
    add("--where", action="append", default=[], metavar="F=VALUE", help="keep only such records")
    add("--format", help="such as json, text or csv; default: by content and name")
    add("--document", choices=("file", "line", "paragraph"), help="of text files")
    add("--separator", metavar="S", help="or the string that ends each document there")
    add("--encoding", metavar="E", help="default: UTF-8, or as a byte-order mark says")
    add(
        "--quoted",
        choices=("true", "false"),
        type=str.lower,
        help="false if a table's quotes are plain text",
    )
    add("--max-record-size", metavar="SIZE", help="default: 256MiB")
    add("--max-bad-records", type=_whole(0), default=0, metavar="N")
    add("--dtype", choices=("int32", "int64"), default="int32")
    add("--engine", choices=("auto", "reference"), default="auto")
    add("--threads", type=_whole(1), default=1, metavar="N")


def _finds(parser: argparse.ArgumentParser) -> None:
    _reads_a_run(parser)
    add, what = parser.add_argument, parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--text", help="matched by its words, whatever their case and punctuation")
    what.add_argument("--texts", metavar="FILE", help="a text on each line, or records with `text`")
    what.add_argument("--field", metavar="NAME=VALUE", help="a stored field, or host=example.com")
    what.add_argument("--blocked", action="store_true", help="all that `sample.block` takes out")
    add("--words", type=_whole(1), default=13, metavar="N", help="so many in a row are a match")
    add("--checkpoint", metavar="DIR", help="say whether the model saved there has seen each")
    add("--batch-size", type=_whole(1), metavar="N", help="the samples of an iteration")
    add("--for", dest="trainer", metavar="NAME", help="which trainer, if several")
    add("--profile", metavar="P", help="search in jobs, as with `slurm`")
    add("--json", action="store_true")


def build_parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(
        prog="tokenmill", description="From raw text to training data that is ready on every node."
    )
    root.add_argument("--version", action="store_true", help="print the version")
    commands = root.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, module: str, summary: str) -> argparse.ArgumentParser:
        rest = f"Put {TAKES_REST[name]} last, after --." if name in TAKES_REST else None
        parser = commands.add_parser(
            name, help=summary, description=summary, epilog=rest, allow_abbrev=False
        )
        parser.set_defaults(module=module)
        return parser

    command("run", "workflow", "run the workflow here; takes any of Snakemake's arguments")
    init = command("init", "workflow", "write a commented config and a SLURM profile")
    init.add_argument("folder", nargs="?", default=".", metavar="DIR")
    init.add_argument("--recipe", choices=RECIPES, default="demo")
    _reads_a_run(command("plan", "runs", "show what a run will take, before it downloads anything"))
    _reads_a_run(preview := command("preview", "runs", "show a few documents as they will be read"))
    preview.add_argument("sources", nargs="*", metavar="SOURCE", help="default: all")
    preview.add_argument("--documents", "-n", type=_whole(1), default=3, metavar="N")
    _reads_a_run(status := command("status", "runs", "show what is done, what failed, and why"))
    status.add_argument("--json", action="store_true")
    status.add_argument("--verify", action="store_true", help="reread every shard")
    _tokenizes(command("tokenize", "shards", "make one shard, with no workflow"))
    check = command("check", "shards", "verify and count shards, Megatron prefixes and bundles")
    check.add_argument("paths", nargs="+", metavar="PATH", help="any of those, or folders of them")
    check.add_argument("--chunk-size", type=_whole(1), default=4096, metavar="N")
    check.add_argument("--tokenizer", metavar="T", help="default: a bundle's own")
    check.add_argument("--pattern", metavar="P", help="for a tiktoken rank file")
    check.add_argument("--eos-token", metavar="TOKEN", help="default: the tokenizer's own")
    index = command("index", "caches", "build the caches for existing .bin/.idx files")
    _names_a_trainer(index)
    index.add_argument("--bundle", metavar="OUT", help="wrap data and caches as a bundle instead")
    doctor = command("doctor", "caches", "say whether a training command will hit its cache")
    _names_a_trainer(doctor)
    _stages(
        command("stage", "nodes", "copy a bundle to this node, and print the trainer's data flags")
    )
    _executes(command("exec", "nodes", "stage, then become a command with the data flags put in"))
    trace = command("trace", "runs", "show the documents in a training iteration or sample")
    _reads_a_run(trace)
    which = trace.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "--iteration",
        type=_span(1),
        metavar="N",
        help="from 1, as in Megatron's log; or FIRST-LAST",
    )
    which.add_argument("--sample", type=_span(0), metavar="N", help="from 0; or FIRST-LAST")
    where = trace.add_mutually_exclusive_group()
    where.add_argument("--bundle", metavar="B", help="read this bundle, and no config or results")
    where.add_argument("--checkpoint", metavar="DIR", help="follow the launches recorded there")
    trace.add_argument(
        "--batch-size",
        type=_whole(1),
        metavar="N",
        help="the samples of an iteration, on all ranks",
    )
    trace.add_argument("--split", choices=("train", "valid", "test"), default="train")
    trace.add_argument("--for", dest="trainer", metavar="NAME", help="which trainer, if several")
    trace.add_argument("--json", action="store_true", help="with whole texts and ids")
    find = command("find", "answers", "show the documents that have a text, and when they are read")
    _finds(find)
    diff = command("diff", "answers", "show how two runs differ")
    for side in "ab":
        diff.add_argument(side, metavar=side.upper(), help="a run's name, or a bundle")
    diff.add_argument("--results", default="results", metavar="DIR", help="where the runs are")
    diff.add_argument("--json", action="store_true")
    _reads_a_run(gc := command("gc", "runs", "remove unused staged copies, bundles and shards"))
    gc.add_argument("--scratch", metavar="DIR", help="clean this scratch folder, not the results")
    gc.add_argument("--all", action="store_true", help="on scratch, the newest copies too")
    gc.add_argument(
        "--release", nargs="+", default=[], metavar="BUNDLE", help="though a training has read it"
    )
    gc.add_argument("--dry-run", "-n", action="store_true")
    return root


def parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    name = words[0] if words else ""
    if name == "run":
        return argparse.Namespace(command=name, module="workflow", rest=words[1:])
    cut = words.index("--") if name in TAKES_REST and "--" in words else len(words)
    args, unknown = parser.parse_known_args(words[:cut])
    args.rest = words[cut + 1 :]
    if name in TAKES_REST and not args.rest:
        parser.error(f"{name} needs {TAKES_REST[name]}, after --")
    if unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    if not (args.command or args.version):
        parser.error("name a command")
    return args


def main() -> None:
    args = parse(sys.argv[1:])
    if args.command is None:
        print(import_module("importlib.metadata").version("tokenmill"))
        return
    # The user's own programs must get the environment as it was before trim_overhead.
    args.environment = dict(os.environ)
    trim_overhead()
    try:
        with exit_on_error():
            getattr(import_module(f"tokenmill.cli.{args.module}"), f"{args.command}_command")(args)
    except KeyboardInterrupt:
        sys.exit(130)
    except ModuleNotFoundError as error:
        sys.exit(
            f"error: `tokenmill {args.command}` needs the package {error.name}, which a light "
            "install lacks. Install tokenmill with its dependencies."
        )
