"""The job behind the rule link_bundle: one immutable folder with all that a node needs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import Stored, checksum, drafted, symlink, to_json, write_json
from tokenmill.base.sections import listed
from tokenmill.base.web import redact
from tokenmill.bundle.assemble import assemble, fill_bundle
from tokenmill.bundle.compare import Description, described_at
from tokenmill.bundle.order import NEAR_SETTING, ORDER, NearSetting
from tokenmill.bundle.origins import ROW_HASHES, as_origin
from tokenmill.corpus.training import exported_parts, prepare_trainer, training_files, written_order
from tokenmill.plan.mix import repeatable_sources
from tokenmill.plan.model import Plan, Step
from tokenmill.plan.tokenizer import frozen_tokenizer
from tokenmill.publish.divergence import compare_with_earlier
from tokenmill.steps.records import Bundled, Grouped, Indexes, Selection
from tokenmill.tokenizer.staged import staged_settings
from tokenmill.trainers.megatron.command.data_paths import per_split_flags


def _origins(plan: Plan) -> dict[str, Stored | bytes]:
    own = [file for record in plan.read_all("order", Step) for file in record.files]
    own = [file for file in own if Path(file.path).name != ORDER]
    kept = [file for record in plan.read_all("kept", Step) for file in record.files]
    files = [*own, *(file for file in kept if Path(file.path).parent.name == "origins")]
    origins: dict[str, Stored | bytes] = {as_origin(file).path: file for file in files}
    for record in plan.read_all("segment", Step):
        name = f"origins/{record.file('.bin').checksum}{ROW_HASHES}"
        origins.update((name, file) for file in record.files if file.path.endswith(ROW_HASHES))
    if plan.order and plan.least_similarity:
        origins[NEAR_SETTING] = to_json(NearSetting(similarity=plan.least_similarity))
    return origins


def _dotted(settings: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(each, dict) for each in value):
            value = {str(number): each for number, each in enumerate(value)}
        if isinstance(value, dict) and value:
            yield from _dotted(value, f"{above}{key}.")
        elif isinstance(value, str | list):
            hidden = [redact(each) if isinstance(each, str) else each for each in listed(value)]
            yield above + key, hidden if isinstance(value, list) else hidden[0]
        else:
            yield above + key, value


def _description(plan: Plan) -> Description:
    sources = plan.read("select", Selection).sources.items()
    tokens = {f"{n} {fate}": t.tokens for n, source in sources for fate, t in source.fates.items()}
    for record in plan.read_all("groups", Grouped):
        for source in record.sources.values():
            tokens |= {f"{name} train": group.tokens for name, group in source.groups.items()}
    order = written_order(plan)
    for phase in order.phases if order else ():
        rows = phase.stop - phase.start
        drawn = {name: round(share * rows * phase.length) for name, share in phase.mix.items()}
        drawn |= {name: group.tokens for name, group in (phase.groups or {}).items()}
        tokens |= {f"{name} drawn in {phase.name}": count for name, count in drawn.items()}
    settings = dict(_dotted(msgspec.to_builtins(plan.config)))
    tokens = {key: count for key, count in tokens.items() if count}
    return Description(settings=settings, tokens=tokens)


def bundle(plan: Plan) -> Bundled:
    paths, splits = plan.paths, exported_parts(plan)
    splits.pop("retrieval", None)  # This split reaches the bundle only as CEPE's passages.
    converted = (file for step in plan.read_all("convert", Step) for file in step.files)
    copies = {str(Path(file.path).relative_to(paths.sample)): file for file in converted}
    made = training_files(plan) | copies
    data: dict[str, Stored | bytes] = {
        path: file for path, file in made.items() if not path.startswith("retrieval/")
    }
    for path in sorted(Path(plan.tokenizer.folder).glob("[!.]*")):
        data[f"tokenizer/{path.name}"] = Stored.of(path, checksum(path))
    for name, text in staged_settings(frozen_tokenizer(plan)).items():
        data[f"tokenizer/{name}"] = text
    trainers, arrays = {}, []
    for trainer in plan.configured_trainers():
        if trainer.demand.builds_index:
            built = plan.read(f"index/{trainer.name}", Indexes)
            trainers[trainer.name] = built.training
            arrays += built.files
        else:
            trainers[trainer.name] = prepare_trainer(plan, trainer)
    publish = plan.config.publish
    mode, max_size = (publish.data, publish.max_size) if publish else ("copy", None)
    has_masks = any(part.has_mask for parts in splits.values() for part in parts)
    flags = {} if has_masks else per_split_flags(splits)
    name, limits = plan.config.name, repeatable_sources(plan.config)
    manifest, sources = assemble(
        name, data, splits, trainers, arrays, flags, mode, limits, max_size
    )
    sources = _origins(plan) | sources
    folder = paths.bundles / manifest.digest
    if folder.exists():
        fill_bundle(folder, sources)
    else:
        with drafted(folder) as draft:
            fill_bundle(draft, sources)
    if paths.bundle.is_dir() and not paths.bundle.is_symlink():
        raise TokenmillError(
            f"{paths.bundle} must be a link, but is a folder, as `cp -L` leaves it. Delete it."
        )
    write_json(described_at(folder), _description(plan))
    notices = compare_with_earlier(plan, folder)
    symlink(folder.relative_to(paths.run), paths.bundle)
    files = [Stored.of(folder / name, "") for name in sources]
    return Bundled(folder=folder.name, files=files, notices=notices)
