"""Finds fusion barriers: reductions over a whole map, which must end before work goes on."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from .graph import Axis, Graph, Node, Value, common_name, first_weight

SQUASHES = ("Clip", "HardSigmoid", "Sigmoid", "Softmax")
LARGEST_GATE = 48  # nodes


@dataclass(eq=False, repr=False)
class Barrier:
    """`nodes` run from the reduction on. In a gate, the last multiplies `features` by `gate`."""

    kind: str  # "squeeze-excite", "spatial-gate", "global-reduction" or "global-norm"
    variant: str | None  # of a squeeze-excite block: "se", "eca" or "cbam"
    name: str
    nodes: list[Node]
    features: Value
    gate: Value | None = None
    channels: Axis | None = None  # the one axis of `features` along which a gate's mean differs

    steps, rewrite = 1, "fix-gate"

    @property
    def passes(self) -> int:
        """The reads and writes of the feature map that fusion would otherwise save."""
        reads = sum(
            _reduces(node) and node.inputs[0].size >= self.features.size for node in self.nodes
        )
        return max(reads, 1) + 2 * (self.gate is not None or self.kind == "global-norm")

    @property
    def anchor(self) -> Value | None:
        return first_weight(self.nodes)

    def __repr__(self) -> str:
        return f"<{self.name}: {self.kind}>"


def _reduces(node: Node) -> bool:
    """A reduction, or a pool whose window is the whole map."""
    is_pool = node.computes("AveragePool", "MaxPool") and prod(node.output.shape[2:]) == 1
    return node.op == "reduce" or (is_pool and node.inputs[0].size > node.output.size)


def _spanned(first: Node, nodes: list[Node]) -> list[int]:
    """The axes that a gate reduces, also where it takes rows and then columns."""
    x = first.inputs[0]
    is_twice = x.rank > 3 and any(n.op == "reduce" and n.inputs[0] is first.output for n in nodes)
    return list(range(2, x.rank)) if is_twice else list(first.attrs["dims"])


def _is_global(node: Node) -> bool:
    """Over several axes of a map, over a sequence, or over the channels of an image."""
    if not (_reduces(node) or node.op == "normalize") or not node.inputs[0].varies:
        return False
    x, dims = node.inputs[0], node.attrs["dims"]
    if x.rank < 3 or prod(x.shape[dim] for dim in dims) == 1:
        return False
    return len(dims) > 1 or (node.op == "reduce" and (x.rank == 3 or dims == [1]))


def _source(value: Value) -> Value:
    while value.producer and (
        value.producer.op in ("reshape", "transpose") or value.producer.computes("Identity", "Cast")
    ):
        value = value.producer.inputs[0]
    return value


def _cone(gate: Value, features: Value) -> set[Node] | None:
    """The nodes that make `gate`, if it depends only on reductions of maps like `features`."""
    nodes: set[Node] = set()
    pending = [gate]
    while pending:
        node = pending.pop().producer
        if node is None or len(nodes) > LARGEST_GATE:
            return None
        if node in nodes:
            continue
        nodes.add(node)
        if _reduces(node) and node.inputs[0].size == features.size:
            continue
        stretches = node.op == "expand" or node.computes("expand_as")
        if node.output.size >= features.size and not stretches:
            return None
        pending += [value for value in node.inputs[: 1 if stretches else None] if value.varies]
    return nodes


def _gate(product: Node, order: dict[Node, int]) -> Barrier | None:
    for features, gate in (product.inputs, product.inputs[::-1]):
        cone = _cone(gate, features) if features.shape == product.output.shape else None
        if not cone or not any(node.computes(*SQUASHES) for node in cone):
            continue
        nodes = [*sorted(cone, key=order.__getitem__), product]
        layers = [node for node in nodes if node.op in ("conv", "linear")]
        reductions = [node for node in nodes if _reduces(node)]
        if not layers or not reductions:
            continue
        x, dims = reductions[0].inputs[0], _spanned(reductions[0], nodes)
        kind, variant = "squeeze-excite", None
        if x.rank > 3 and len(dims) == 1:
            kind = "spatial-gate"
        elif layers[0].op == "conv" and layers[0].inputs[0].shape[1] == 1:
            variant = "eca"
        else:
            variant = (
                "cbam" if any(node.computes("Max", "MaxPool") for node in reductions) else "se"
            )
        free = [axis for axis in x.axes()[1:] if axis.dim not in dims and axis.size > 1]
        channels = free[0] if len(free) == 1 and x is features else None
        return Barrier(kind, variant, common_name(nodes), nodes, features, gate, channels)
    return None


def find_barriers(graph: Graph) -> list[Barrier]:
    order = {node: index for index, node in enumerate(graph.nodes)}
    products = (
        node
        for node in graph.nodes
        if node.computes("Mul")
        and node.output.rank > 2
        and [v.varies for v in node.inputs] == [True] * 2
    )
    barriers = [barrier for node in products if (barrier := _gate(node, order))]
    gated = {node for barrier in barriers for node in barrier.nodes}
    for node in graph.nodes:
        # A statistic over the last axis of tokens is local to each of them.
        if (
            node not in gated
            and _is_global(node)
            and node.attrs["dims"] != [node.inputs[0].rank - 1]
        ):
            kind = "global-reduction" if _reduces(node) else "global-norm"
            barriers.append(Barrier(kind, None, node.name, [node], _source(node.inputs[0])))
    return sorted(barriers, key=lambda barrier: order[barrier.nodes[0]])
