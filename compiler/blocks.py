"""Finds residual blocks: branches that can go altogether, leaving the skip connection."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from heapq import heappop, heappush

from .graph import Graph, Node, Value, common_name, first_weight


@dataclass(eq=False, repr=False)
class Block:
    """The last of `nodes` adds `branch` to `skip`. Nothing else reads what the others compute."""

    nodes: list[Node]
    skip: Value
    branch: Value

    steps, rewrite = 1, "remove-block"

    @property
    def name(self) -> str:
        return common_name(self.nodes)

    @property
    def anchor(self) -> Value | None:
        return first_weight(self.nodes)

    def __repr__(self) -> str:
        return f"<{self.name}: block>"


def _private_ancestors(
    graph: Graph,
    total: Node,
    branch: Value,
    order: Mapping[Node, int],
    users: Mapping[Node, set[Node]],
) -> set[Node]:
    """Latest first, so that all of a node's users are decided before it is."""
    inside, pending = {total}, [-order[branch.producer]] if branch.producer else []
    skips = {value.producer for value in total.inputs if value is not branch}
    while pending:
        node = graph.nodes[-heappop(pending)]
        is_output = any(value in graph.outputs for value in node.outputs)
        if node in inside or node in skips or is_output or not users[node] <= inside:
            continue
        inside.add(node)
        for value in node.operands:
            if value.producer:
                heappush(pending, -order[value.producer])
    return inside


def find_blocks(graph: Graph) -> list[Block]:
    order = {node: index for index, node in enumerate(graph.nodes)}
    users: dict[Node, set[Node]] = defaultdict(set)
    for node in graph.needed_for(graph.outputs):
        for value in node.operands:
            if value.producer:
                users[value.producer].add(node)
    blocks = []
    # A sum inside a fused op cannot be patched out.
    for total in (node for node in graph.nodes if node.is_sum and node.source_op.lower() == "add"):
        for skip, branch in (total.inputs, total.inputs[::-1]):
            nodes = sorted(
                _private_ancestors(graph, total, branch, order, users), key=order.__getitem__
            )
            if any(skip in node.inputs for node in nodes[:-1]) and skip.dtype == total.output.dtype:
                blocks.append(
                    Block([node for node in nodes if not node.output.static], skip, branch)
                )
    anchors = Counter(block.anchor for block in blocks)  # a plan names a block by this
    return [block for block in blocks if block.anchor and anchors[block.anchor] == 1]
