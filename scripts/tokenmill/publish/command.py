"""What `tokenmill exec` does before it becomes the trainer: judge, stage, and add the flags."""

from tokenmill.base.errors import UsageError, notice, require
from tokenmill.base.files import digest, find_record, write_json
from tokenmill.base.process import allow_open_files
from tokenmill.bundle.manifest import Prepared
from tokenmill.bundle.order import find_order
from tokenmill.bundle.training_set import TrainingSet
from tokenmill.bundle.users import record_training
from tokenmill.publish.stage import Stager
from tokenmill.trainers import USUAL_KIND
from tokenmill.trainers.interface import Admission, Built, Request, ResumeOptions, backend_of
from tokenmill.trainers.launchers import (
    is_idle,
    program_of,
    require_data_passed,
    shell_script,
    starts_container,
    unstaged_nodes,
)
from tokenmill.trainers.megatron.command.recognition import is_megatron


def _build_on_node(stager: Stager, needed: Prepared) -> Prepared:
    folder = stager.root / f"built-{digest(needed, stager.manifest.data_digest)}"
    built = find_record(record := folder / "index.json", Built)
    if built is None or not all(file.untouched() for file in built.files):
        notice("the command's flags would miss the bundle's cache, so one is built for them")
        record.unlink(missing_ok=True)
        built = backend_of(needed.trainer.kind).build(needed, stager.data, folder)
        write_json(record, built)
    stager.folders.append(folder.name)
    arrays = (file for cache in built.training.caches for file in cache.arrays.values())
    stager.store.fetch({folder / file.path: file for file in arrays}, stager.verify)
    return built.training


def _takes_default_flags(stager: Stager, command: list[str]) -> bool:
    """Whether a command gets data flags from a bundle that has no trainer."""
    script = shell_script(command)
    if not is_megatron(command) or (script and not script.passes_arguments):
        if script and not (script.passes_data or is_idle(command)):
            raise UsageError(
                f"the bundle has no trainer, so {script.name} gets no data flags, and would read "
                "whatever data it names. Add `trainers` to the config and run again. If its "
                "trainer finds $TOKENMILL_DATA by itself, give `exec` the option --for none."
            )
        return False
    data = TrainingSet.open(stager.bundle / "data")
    require(
        not data.has_masks,
        "the bundle scores only its chats' answers, and Megatron cannot take a mask. Set `loss: "
        "all` and run again. If this command is not Megatron, use --for none.",
    )
    require(
        data.order is None,
        "the bundle has an order but no trainer, and Megatron follows an order only through "
        "caches that are built for it. Add `trainers` to the config and run again. If this command "
        "is not Megatron, use --for none.",
    )
    notice(
        "the bundle has no trainer, so no index cache is staged, and Megatron builds one on "
        "rank 0 only. For several nodes, add `trainers` to the config and run again"
    )
    return True


def _is_megatron_anyway(stager: Stager, command: list[str]) -> bool:
    """Whether a command that gets no flags is Megatron all the same. It cannot be on an order."""
    return is_megatron(command) and find_order(stager.bundle / "data") is None


def prepare_command(
    stager: Stager, name: str | None, command: list[str], options: ResumeOptions | None = None
) -> list[str]:
    """Stage, and return `command`. A trainer's gets data flags that are sure to hit a cache."""
    prepared, options = stager.pick(name), options or ResumeOptions()
    backend = backend_of(prepared.trainer.kind if prepared else USUAL_KIND)
    gets_flags = False
    if not stager.is_plain(name):
        require_data_passed(command)
        gets_flags = prepared is not None or _takes_default_flags(stager, command)
    if gets_flags and (order := find_order(stager.bundle / "data")):
        require(
            (limit := allow_open_files(order.open_files)) >= order.open_files,
            f"Megatron keeps about {order.open_files:,} files open for this order's segments, but "
            f"this job may open {limit:,}. Have `ulimit -Hn` raised, or raise `shards.job_size`.",
        )
    admission = Admission(prepared, samples=options.consumed_samples or 0)
    in_container = stager.seen_root != stager.root or starts_container(command)
    if gets_flags or options.checkpoints or _is_megatron_anyway(stager, command):
        request = Request(
            command, stager.bundle, stager.manifest, options, gets_flags, in_container
        )
        admission = backend.admit(prepared, request)
    for text in unstaged_nodes(command):
        notice(text)
    record_training(stager.bundle, str(admission.checkpoints or program_of(command)))
    # A container may not see the bundle, so it gets links only where the data does not fit.
    stager.stage_data([prepared] if prepared else [], admission.samples, not in_container)
    commanded = admission.commanded
    if prepared and commanded and (needed := backend.adapt(prepared, commanded, stager.data)):
        prepared = _build_on_node(stager, needed)
    if gets_flags:
        command = backend.command(command, stager.stage_caches(prepared))
    stager.hold()
    admission.record()
    return command
