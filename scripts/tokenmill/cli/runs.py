"""The commands that read a run: `plan`, `preview`, `status`, `trace` and `gc`."""

import os
import shlex
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from tokenmill.base.errors import TokenmillError, UsageError, notice, require, say, suggest
from tokenmill.base.files import find_record, remove, to_json
from tokenmill.base.locks import exclusive
from tokenmill.base.units import format_bytes
from tokenmill.config.load import default_config_file, load_config, parse_overlay
from tokenmill.config.model import Config
from tokenmill.plan.model import Plan, last_plan
from tokenmill.plan.paths import Paths
from tokenmill.steps.planning import plan_run
from tokenmill.steps.staleness import Survey

if TYPE_CHECKING:
    from tokenmill.report.trace import BundleTracer

ENTRIES_SHOWN = 20
TEXT_SHOWN = 300
WORST_FIRST = ("failed", "corrupt", "running", "missing", "done")


def config_of(args: Namespace) -> Config:
    """As in Snakemake, --configfile is relative to where the command was typed."""
    if args.directory:
        args.configfile = [os.path.abspath(file) for file in args.configfile]
        args.directory = os.path.abspath(args.directory)
        if not os.path.isdir(args.directory):
            raise UsageError(f"{args.directory} is not a folder. Check --directory.")
        os.chdir(args.directory)
    overlay = parse_overlay(args.config)
    return load_config([Path(file) for file in args.configfile] or [default_config_file()], overlay)


def last_plan_of(args: Namespace) -> Plan:
    paths = Paths.of(config_of(args))
    if (plan := last_plan(paths)) is None:
        raise TokenmillError(f"{paths.run} has not been run yet. Run `prepare` first.")
    return plan


def plan_command(args: Namespace) -> None:
    from tokenmill.preview.documents import try_reading
    from tokenmill.report.forecast import Forecast
    from tokenmill.steps.nodes import refuse_scratch_of_one_job

    refuse_scratch_of_one_job((config := config_of(args)).publish)
    plan, tokenizer, changes = plan_run(config)
    try_reading(plan)
    for text in *changes, *Survey(plan).mended_faults(), *plan.notices:
        notice(text)
    print((forecast := Forecast(plan, tokenizer)).text(), flush=True)
    if shortfalls := forecast.shortfalls()[0]:
        remedy = "Ask for fewer tokens, change the mix, raise `max_epochs`, or add data."
        raise TokenmillError("\n".join([*shortfalls, remedy]))


def preview_command(args: Namespace) -> None:
    from tokenmill.preview.documents import preview

    config = config_of(args)
    for name in args.sources:
        remedy = suggest(name, config.sources)
        require(name in config.sources, f"there is no source {name!r}. {remedy}")
    for line in preview(config, args.sources or list(config.sources), args.documents):
        say(line)


def _rerun(args: Namespace, plan: Plan, target: str, force: bool) -> str:
    words = ["tokenmill", "run", target, *(["--force"] if force else [])]
    words += plan.profile_flags
    words += ["--directory", args.directory] if args.directory else []
    for flag in "configfile", "config":
        words += [f"--{flag}", *getattr(args, flag)] if getattr(args, flag) else []
    return shlex.join(words)


def status_command(args: Namespace) -> None:
    from tokenmill.runner.monitor.status import STATES, inspect

    plan = plan_run(config_of(args)).plan
    if last := find_record(plan.paths.last_plan, Plan):
        plan.profile_flags, plan.shared = last.profile_flags, last.shared
    sections = msgspec.to_builtins(inspect(plan, last.steps if last else {}, args.verify))
    tokens = sections.pop("tokens")
    for entry in (entry for entries in sections.values() for entry in entries):
        target = entry.pop("target")
        if entry["job"] is None:
            del entry["job"]
        entry["rerun"] = target and _rerun(args, plan, target, entry["state"] == "corrupt")
    if args.json:
        sys.stdout.write(to_json({"schema_version": 1, **sections, "tokens": tokens}).decode())
        return
    for section, entries in sections.items():
        counts = Counter(entry["state"] for entry in entries)
        totals = ", ".join(f"{counts[state]:,} {state}" for state in STATES if counts[state])
        say(f"{section.capitalize()}: {totals or 'none yet'}")
        if section == "shards" and tokens:
            say(f"Tokens: {tokens:,}" + (" so far" if counts["done"] < len(entries) else ""))
        quiet = {"nodes": (), "shards": ("done",), "steps": ("done", "missing")}[section]
        shown = [entry for entry in entries if entry["state"] not in quiet or entry["cause"]]
        shown.sort(key=lambda entry: WORST_FIRST.index(entry["state"]))
        for entry in shown[:ENTRIES_SHOWN]:
            say(f"  {entry['state']:8}{entry['name']}")
            if entry["state"] != "missing" or entry["cause"] or counts["done"]:
                for key in filter(entry.get, ("cause", "job", "log", "rerun")):
                    say(f"    {'data' if entry['state'] == 'done' else key}: {entry[key]}")
        if len(shown) > ENTRIES_SHOWN:
            say(f"  and {len(shown) - ENTRIES_SHOWN:,} more; --json lists them all")


def _traced(args: Namespace) -> list[tuple["BundleTracer", range]]:
    """The samples that are asked for, with the tracer of each stretch of them."""
    from tokenmill.report.trace import BundleTracer, Tracer
    from tokenmill.report.training import follow_launches

    if args.checkpoint:
        require(not args.batch_size, "--checkpoint knows the batch sizes. Leave out --batch-size.")
        return follow_launches(Path(args.checkpoint), args.iteration, args.sample, args.split)
    if args.bundle:
        tracer = BundleTracer(Path(args.bundle), args.trainer)
        if not (tracer.rows and args.split == "train"):
            notice("a bundle knows files and lines only for an order. Leave out --bundle for them")
    else:
        tracer = Tracer(last_plan_of(args), args.trainer)
    if not (iterations := args.iteration):
        return [(tracer, args.sample)]
    if size := args.batch_size:
        return [(tracer, range((iterations[0] - 1) * size, iterations[-1] * size))]
    first, final = tracer.samples_of(iterations[0]), tracer.samples_of(iterations[-1])
    return [(tracer, range(first.start, final.stop))]


def trace_command(args: Namespace) -> None:
    if args.iteration and args.split != "train":
        raise UsageError("--iteration counts training steps. For other splits, use --sample.")
    stretches = _traced(args)
    for tracer, samples in stretches:  # A range that ends too late fails before any output.
        tracer.excerpts(args.split, samples[-1])
    found = ((n, tracer.excerpts(args.split, n)) for tracer, samples in stretches for n in samples)
    if args.json:
        listed = [{"sample": sample, "documents": excerpts} for sample, excerpts in found]
        print(msgspec.json.encode({"schema_version": 1, "samples": listed}).decode())
        return
    for sample, excerpts in found:
        say(f"{args.split} sample {sample}")
        for part in excerpts:
            place = f"{part.file}, {part.unit} {part.line}, " if part.file else ""
            name = part.group or part.source
            say(f"  {name}: {place}tokens {part.start} to {part.stop} of {part.length}")
            for name, value in part.fields.items():
                say(f"    {name}: {str(value)[:TEXT_SHOWN]}")
            say(f"    {part.text[:TEXT_SHOWN]!r}{' ...' if len(part.text) > TEXT_SHOWN else ''}")
            for answer in part.answers or ():
                say(f"    scored: {answer[:TEXT_SHOWN]!r}")
            if part.answers == []:
                say("    none of it is scored")


def gc_command(args: Namespace) -> None:
    from tokenmill.publish import gc
    from tokenmill.publish.scratch import expand, own_folder, root_in
    from tokenmill.publish.stage import scratch_lock

    def sweep(paths: list[Path], place: object) -> None:
        freed = format_bytes(gc.bytes_freed(paths))
        for path in paths:
            say(f"{'would remove' if args.dry_run else 'removing'} {path}")
            if not args.dry_run:
                remove(path)
        say(f"{place}: {freed} {'can be' if args.dry_run else 'was'} freed")

    scratch = args.scratch
    require(not (scratch and args.release), "--release is for the results. Leave out --scratch.")
    if scratch is None:
        plan = plan_run(config_of(args)).plan
        scratch = plan.config.publish and plan.config.publish.scratch
        if os.path.isdir(plan.paths.results):
            with exclusive(plan.paths.head_lock, "the run in this folder to finish"):
                sweep(gc.unused_in_results(plan.paths, plan, args.release), plan.paths.results)
    try:
        root = root_in(expand(scratch)) if scratch else None
    except UsageError:
        if args.scratch:
            raise
        root = None  # The scratch path uses variables that are set only on the nodes.
    if root and os.path.lexists(root):
        with exclusive(scratch_lock(own_folder(root)), "a process that is staging here"):
            sweep(gc.unused_on_scratch(root, args.all), root)
    elif args.scratch:
        say(f"{scratch}: nothing is staged here")
