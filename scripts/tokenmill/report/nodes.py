"""The report's lines about nodes. Every run looks at the nodes, and then rewrites only these."""

import re
from html import escape

from tokenmill.base.units import format_bytes
from tokenmill.plan.model import Plan
from tokenmill.steps.nodes import node_results
from tokenmill.steps.records import Bundled, NodeResult

HEADINGS = '<tr><th>Node<th class="text">State<th class="text">As of<th>Copied<th class="text">Data'


def _row(node: NodeResult, bundle: str) -> str:
    state = node.error or ("ready" if node.bundle == bundle else "has an older bundle")
    mark = ' class="bad"' if node.error else ""
    return (
        f'<tr{mark}><td>{escape(node.node)}<td class="text">{escape(state)}<td class="left">'
        f'{escape(node.time)}<td>{format_bytes(node.copied)}<td class="text">{escape(node.data)}\n'
    )


def with_nodes(page: str, plan: Plan) -> str:
    """Fill the page's marked places. Users' text is escaped there, so it cannot hold a mark."""
    nodes = node_results(plan.paths)
    bundle = plan.paths.bundle_of(plan.read("bundle", Bundled).folder).name
    parts = {"figure": "", "table": '<p class="note">Nothing has been published.</p>'}
    if nodes:
        ready = sum(not node.error and node.bundle == bundle for node in nodes)
        mark = ' class="bad"' if ready < len(nodes) else ""
        parts["figure"] = f"<div{mark}><b>{ready} of {len(nodes)}</b>nodes ready</div>"
        rows = "".join(_row(node, bundle) for node in nodes)
        parts["table"] = f'<div class="wide"><table>\n{HEADINGS}\n{rows}</table></div>'
    places = r"(?s)(<!--nodes (\w+)-->).*?(<!--end-->)"
    return re.sub(places, lambda found: found[1] + parts[found[2]] + found[3], page)
