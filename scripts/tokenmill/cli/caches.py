"""`tokenmill index` and `tokenmill doctor`, for people who have Megatron data already."""

from argparse import Namespace
from pathlib import Path

from tokenmill.base.errors import TokenmillError, UsageError, notice, say, suggest
from tokenmill.trainers.megatron.caches.build import refuse_overdraw, write_in_place
from tokenmill.trainers.megatron.caches.layout import lay_out
from tokenmill.trainers.megatron.command.data_paths import DataPaths, parse_data_paths
from tokenmill.trainers.megatron.command.flags import KINDS, Trainer, parse_trainer, pick_flags
from tokenmill.trainers.megatron.command.installed import version_to_use
from tokenmill.trainers.megatron.command.recognition import ONE_PATH, require_interval
from tokenmill.trainers.megatron.command.tokenizer_object import read_pasted
from tokenmill.trainers.megatron.tools.doctor import cached_empty_maps, examine, label


def _command_line(args: Namespace) -> tuple[Trainer, DataPaths]:
    if args.trainer not in KINDS:
        raise UsageError(f"--trainer {args.trainer} is unknown. {suggest(args.trainer, KINDS)}")
    pasted = read_pasted(args.description, args.tokenizer_object)
    version = version_to_use(Trainer(args.trainer, args.trainer_version, {}, pasted))
    trainer = parse_trainer(args.trainer, version, args.rest, pasted)
    paths = parse_data_paths(trainer, pick_flags(args.rest, "data"))
    require_interval(trainer)
    if trainer.needs_one_path and not paths.shared:
        notice(f"the parser of megatron-core {version} {ONE_PATH}. Use --data-path and --split")
    return trainer, paths


def index_command(args: Namespace) -> None:
    trainer, paths = _command_line(args)
    if args.bundle:
        from tokenmill.trainers.megatron.tools.wrap import wrap_as_bundle

        wrap_as_bundle(trainer, paths, Path(args.bundle).absolute())
        say(f"Wrote the bundle {args.bundle}")
        return
    caches = lay_out(trainer, paths)
    written = write_in_place(caches)
    if any(cache.folder is None and cache.arrays for cache in caches):
        notice("without --data-cache-path the trainer rebuilds its blends at every start")
    folders = ", ".join(dict.fromkeys(cache.folder for cache in caches if cache.folder))
    if written:
        say(f"Wrote {len(written)} files in {folders}")
    else:
        say(f"The caches in {folders} are sound")


def doctor_command(args: Namespace) -> None:
    trainer, paths = _command_line(args)
    try:
        caches = lay_out(trainer, paths)
        refuse_overdraw(caches)
    except TokenmillError:
        for problem in cached_empty_maps(paths):
            say(problem)
        raise
    findings = list(map(examine, caches))
    for finding in findings:
        say(f"{finding.cache.split}: {finding.verdict} ({label(finding.cache)})")
        for detail in finding.details:
            say(f"    {detail}")
    if wrong := [finding for finding in findings if finding.verdict in ("miss", "unsound")]:
        raise TokenmillError(
            f"{len(wrong)} of {len(findings)} caches are missing or unsound here. Correct the "
            "fields above, or run `tokenmill index` with the same flags."
        )
