"""The SLURM allocation that this process belongs to, as its environment tells."""

import os
import re

from tokenmill.base.errors import UsageError
from tokenmill.base.files import HOST


def _number(name: str) -> int:
    return int(text) if (text := os.environ.get(name, "")).isdigit() else 0


def allocated_cores() -> int | None:
    return _number("SLURM_CPUS_ON_NODE") or None


def allocated_megabytes() -> int | None:
    """On this node. None if there is no limit."""
    per_core = _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    return _number("SLURM_MEM_PER_NODE") or per_core or None


def refuse_work_outside() -> None:
    """`salloc` sets a job's variables, but leaves the shell on the login node."""
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    if nodes and "SLURMD_NODENAME" not in os.environ:
        from tokenmill.base.slurm import expand_hostlist

        if HOST not in (name.split(".")[0] for name in expand_hostlist(nodes)):
            raise UsageError(
                f"the work would run on {HOST}, which is outside your allocation, {nodes}. Put "
                "`srun --nodes=1 --ntasks=1 --whole` before the command, or add `--profile slurm`."
            )


def is_named_for_job(scratch: str) -> bool:
    return re.search(r"\$\{?(SLURM_(JOB_?ID|TMPDIR)|PBS_JOBID|LSB_JOBID)", scratch) is not None


def gone_with_job(scratch: str) -> UsageError:
    return UsageError(
        f"publish.scratch: {scratch} belongs to one job, so the copy would be gone before training "
        "starts. Remove `publish`, and start the trainer with `tokenmill exec`, which stages in "
        "its job."
    )
