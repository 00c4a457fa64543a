"""The job behind the rule confirm_nodes: publishing succeeds only if every node is ready."""

from pathlib import Path

from tokenmill.base.errors import TokenmillError
from tokenmill.base.files import read_record, write_bytes, write_json
from tokenmill.plan.model import Plan, Step
from tokenmill.report.nodes import with_nodes
from tokenmill.report.summary import describe_published
from tokenmill.steps.nodes import node_results
from tokenmill.steps.records import NodeResult


def confirm(plan: Plan, marker: str, *nodes: str) -> None:
    for result in node_results(plan.paths):
        if result.node not in nodes:  # The config no longer names this node.
            plan.paths.node_result(result.node).unlink()
    results = [read_record(plan.paths.node_result(node), NodeResult) for node in nodes]
    page = plan.paths.report.read_bytes().decode()
    write_bytes(plan.paths.report, with_nodes(page, plan).encode())
    if failed := [result.node for result in results if result.error]:
        raise TokenmillError(
            f"{len(failed)} of {len(nodes)} nodes are not ready: {', '.join(failed)}. Run again "
            "when they are back, or leave them out of `publish.nodes` and of the training job."
        )
    write_bytes(plan.paths.outcome, describe_published(plan, results).encode())
    write_json(Path(marker), Step())
