"""What `tokenmill exec` does before it becomes the trainer: stage, and complete the command."""

from tokenmill.bundle.manifest import Prepared
from tokenmill.errors import notice
from tokenmill.files import digest, find_record, write_json
from tokenmill.publish.stage import Stager
from tokenmill.trainers import USUAL_KIND
from tokenmill.trainers.interface import Built, backend_of


def _build_on_node(stager: Stager, needed: Prepared) -> Prepared:
    folder = stager.root / f"built-{digest(needed, stager.manifest.data_digest)}"
    built = find_record(record := folder / "index.json", Built)
    if built is None or not all(file.untouched() for file in built.files):
        notice("the command's flags would miss the bundle's cache, so one is built for them")
        record.unlink(missing_ok=True)
        write_json(
            record, built := backend_of(needed.trainer.kind).build(needed, stager.data, folder)
        )
    stager.folders.append(folder.name)
    arrays = (file for cache in built.training.caches for file in cache.arrays.values())
    stager.store.fetch({folder / file.path: file for file in arrays}, stager.verify)
    return built.training


def prepare_command(stager: Stager, name: str | None, command: list[str]) -> list[str]:
    """Stage, and return `command` with data flags that are sure to hit a cache."""
    prepared = stager.manifest.pick(name)
    backend = backend_of(prepared.trainer.kind if prepared else USUAL_KIND)
    stager.stage_data([prepared] if prepared else [])
    if prepared is None:
        notice(
            "the bundle has no trainer, so no index cache is staged, and Megatron builds one on "
            "rank 0 only. For several nodes, add `trainers` to the config and run again"
        )
    elif needed := backend.adapt(prepared, command, stager.data):
        prepared = _build_on_node(stager, needed)
    flags = stager.stage_caches(prepared).flags
    stager.hold()
    return backend.command(command, flags)
