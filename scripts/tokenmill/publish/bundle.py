"""The job behind the rule link_bundle: one immutable folder with all that a node needs."""

from pathlib import Path

import xxhash

from tokenmill.bundle.manifest import (
    CONTENTS,
    DATA,
    MANIFEST,
    Contents,
    File,
    Manifest,
    Part,
    Training,
    data_digest,
    per_split_flags,
)
from tokenmill.errors import TokenmillError
from tokenmill.files import (
    Stored,
    checksum,
    digest,
    drafted,
    link,
    symlink,
    to_json,
    write_bytes,
    write_json,
)
from tokenmill.plan.model import Plan
from tokenmill.plan.parts import exported_parts, sampled_content
from tokenmill.plan.records import Bundled, Converted, Exported, Indexes
from tokenmill.trainers.megatron.flags import Trainer


def assemble(
    name: str,
    data: dict[str, Stored],
    splits: dict[str, list[Part]],
    indexes: dict[str, Indexes],
    data_mode: str,
) -> tuple[Manifest, dict[str, Stored | bytes]]:
    """A bundle's manifest, and the source of each of its files. The manifest comes last."""
    contents = to_json(Contents(splits=splits))
    files = [File(path, stored.size, stored.checksum) for path, stored in data.items()]
    files.append(File(CONTENTS, len(contents), xxhash.xxh3_128_hexdigest(contents)))
    trainers = {trainer: built.training for trainer, built in indexes.items()}
    manifest = Manifest(
        name=name,
        data=sorted(files, key=lambda file: file.path),
        data_digest=data_digest(files),
        cache_digest=digest(trainers),
        trainers=trainers,
        default_flags=per_split_flags(splits),
        data_mode=data_mode,
    )
    sources: dict[str, Stored | bytes] = {f"data/{path}": stored for path, stored in data.items()}
    sources |= {f"caches/{f.checksum}.npy": f for built in indexes.values() for f in built.files}
    return manifest, sources | {f"data/{CONTENTS}": contents, MANIFEST: to_json(manifest)}


def fill_bundle(folder: Path, sources: dict[str, Stored | bytes]) -> None:
    for name, source in sources.items():
        path = folder / name
        if isinstance(source, bytes):
            if not path.exists() or path.read_bytes() != source:
                write_bytes(path, source)
        elif not source.untouched():
            raise TokenmillError(f"{source.path} changed after it was written. Run again.")
        else:
            link(Path(source.path), path)


def _cepe_training(converted: Converted) -> Training:
    flags = {}
    for split, role in ("train", "train"), ("test", "validation"):
        if domains := converted.ledger.get(split):
            flags[f"--{role}_file"] = [f"{DATA}/{converted.folder}/{split}"]
            flags[f"--{role}_domains"] = [",".join(domains)]
    return Training(Trainer("cepe"), flags)


def bundle(plan: Plan) -> None:
    paths, splits = plan.paths, exported_parts(plan)
    splits.pop("retrieval", None)  # it reaches the bundle as CEPE's passages
    steps = [*plan.read_all("export", Exported), *plan.read_all("convert", Converted)]
    data = {str(Path(f.path).relative_to(paths.sample)): f for step in steps for f in step.files}
    data = {path: file for path, file in data.items() if not path.startswith("retrieval/")}
    for path in sorted(Path(plan.tokenizer.folder).glob("[!.]*")):
        data[f"tokenizer/{path.name}"] = Stored.of(path, checksum(path))
    indexes = {
        name: plan.read(f"index/{name}", Indexes)
        if name in plan.trainers
        else Indexes(training=_cepe_training(plan.read(f"convert/cepe-{name}", Converted)))
        for name in plan.config.trainers
    }
    mode = plan.config.publish.data if plan.config.publish else "copy"
    manifest, sources = assemble(plan.config.name, data, splits, indexes, mode)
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
    symlink(folder.relative_to(paths.run), paths.bundle)
    files = [Stored.of(folder / name, "") for name in sources]
    settings, content = plan.steps["bundle"], sampled_content(plan)
    record = Bundled(settings=settings, content=content, folder=str(folder), files=files)
    write_json(paths.marker("bundle"), record)
