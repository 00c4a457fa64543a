"""The jobs behind the rules stage_here and stage_on_node: copy the bundle to one node."""

import os
import subprocess
import sys
from pathlib import Path

from tokenmill.base.allocation import gone_with_job
from tokenmill.base.errors import Interrupted, TokenmillError, describe_os_error
from tokenmill.base.files import HOST, write_json
from tokenmill.bundle.users import trainings
from tokenmill.plan.model import Plan
from tokenmill.publish.scratch import lasts_one_job
from tokenmill.publish.stage import staging
from tokenmill.steps.nodes import now, record_failure
from tokenmill.steps.records import Bundled, NodeResult
from tokenmill.trainers.megatron.command.launches import latest_progress

HOPPED = "TOKENMILL_ON_NODE"


def _resumed(plan: Plan) -> int:
    """Where training is likely to go on. `exec` moves the window if it goes on elsewhere."""
    if plan.order and plan.continued:
        return plan.order.sample_of(plan.continued.rows)
    latest = list(trainings(plan.paths.bundles).values())[-1:] if plan.order else []
    progress = latest_progress(Path(latest[0].by)) if latest else None
    return progress[1] if progress else 0


def _stage(plan: Plan, node: str) -> NodeResult:
    assert plan.config.publish is not None
    scratch = plan.config.publish.scratch
    if lasts_one_job(scratch):
        raise gone_with_job(scratch)
    bundle = plan.paths.bundle_of(plan.read("bundle", Bundled).folder)
    with staging(bundle, scratch, verify="stage" in plan.forced) as stager:
        trainers = stager.manifest.trainers
        stager.stage_data(list(trainers.values()), _resumed(plan), skips=False)
        flags = {name: stager.stage_caches(prepared) for name, prepared in trainers.items()}
        return NodeResult(
            node=node,
            time=now(),
            bundle=stager.manifest.digest,
            data=str(stager.data),
            copied=stager.store.copied,
            flags=flags or {"": stager.stage_caches(None)},
        )


def stage_node(plan: Plan, marker: str, node: str = HOST) -> None:
    if node.split(".")[0] != HOST and node != os.environ.get("SLURMD_NODENAME"):
        if HOPPED in os.environ or "SLURM_JOB_ID" not in os.environ:
            raise TokenmillError(f"the job for {node} ran on {HOST}. Use `--profile slurm`.")
        # The whole run is inside one allocation, so step over to the node.
        hop = ["srun", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={node}"]
        if subprocess.run(
            [*hop, sys.executable, *sys.orig_argv[1:]], env=os.environ | {HOPPED: "1"}
        ).returncode:
            raise Interrupted(f"staging on {node} failed; its log has the cause.")
        return
    try:
        result = _stage(plan, node)
    except (TokenmillError, OSError) as error:
        cause = describe_os_error(error) if isinstance(error, OSError) else str(error)
        record_failure(plan.paths, node, cause)
        raise
    write_json(plan.paths.node_result(node), result)
    write_json(Path(marker), result)
