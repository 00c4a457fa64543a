"""Which nodes to publish to, and which of them can take a job now."""

import os
from dataclasses import dataclass, field
from datetime import datetime

from tokenmill.base import slurm
from tokenmill.base.allocation import gone_with_job, is_named_for_job
from tokenmill.base.errors import UsageError, name_some
from tokenmill.base.files import HOST, find_record, write_json
from tokenmill.base.sections import listed
from tokenmill.config.model import Publish
from tokenmill.plan.paths import Paths
from tokenmill.steps.records import NodeResult


@dataclass
class Nodes:
    here: bool = False  # If set, only this machine gets a copy, and no job is pinned to a node.
    usable: list[str] = field(default_factory=list)  # The nodes that can take a job.
    # The other nodes, each with the reason.
    unreachable: dict[str, str] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [HOST] if self.here else [*self.usable, *self.unreachable]


def refuse_scratch_of_one_job(settings: Publish | None) -> None:
    if settings and is_named_for_job(settings.scratch):
        raise gone_with_job(settings.scratch)


def named_nodes(settings: Publish) -> list[str]:
    wanted = [] if settings.nodes == "all" else listed(settings.nodes)
    return list(dict.fromkeys(name for entry in wanted for name in slurm.expand_hostlist(entry)))


def find_nodes(settings: Publish, submits: bool) -> Nodes:
    """If `submits` is false, no job goes to SLURM, and `srun` reaches an allocation's nodes."""
    allocation = os.environ.get("SLURM_JOB_NODELIST")
    everywhere = settings.nodes == "all"
    names = named_nodes(settings)
    if not everywhere and not names:
        return Nodes(here=True)
    if submits:
        if not slurm.available():
            raise UsageError("SLURM's sinfo is not on PATH. Run this on the cluster's login node.")
        states = slurm.node_states(settings.partition)
    elif allocation:
        states = dict.fromkeys(slurm.expand_hostlist(allocation), slurm.Node("allocated", []))
    elif everywhere or names == [HOST]:
        return Nodes(here=True)
    else:
        raise UsageError(
            "publish.nodes names other machines, but jobs run here. Add `--profile slurm`, or ask "
            "for the target `prepare`."
        )
    if (unknown := [name for name in names if name not in states]) or not states:
        raise UsageError(
            f"publish.nodes: {'SLURM' if submits else 'this allocation'} has no node "
            f"{name_some(unknown) or 'in that partition'}. Check `nodes` and `partition`."
        )
    nodes = Nodes()
    for name in names or states:
        if slurm.usable(state := states[name].state):
            nodes.usable.append(name)
        else:
            nodes.unreachable[name] = unreachable(state)
    return nodes


def unreachable(state: str) -> str:
    state = f"{state[:-1]} and not responding" if state.endswith("*") else state
    return f"the node is {state}, so nothing was copied to it. Run again when it is back."


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="seconds")


def record_failure(paths: Paths, node: str, error: str) -> None:
    write_json(paths.node_result(node), NodeResult(node=node, time=now(), error=error))


def node_results(paths: Paths) -> list[NodeResult]:
    found = (find_record(path, NodeResult) for path in sorted(paths.run.glob("nodes/*.json")))
    return [result for result in found if result]
