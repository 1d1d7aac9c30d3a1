"""Finds layers of which the outputs read a single token, as in a classifier's last block."""

from __future__ import annotations

from dataclasses import dataclass

from .graph import Array, Graph, Node, Value


@dataclass(eq=False, repr=False)
class Trim:
    """`nodes` treat tokens apart, and only token `index` (first or last) of axis `dim` is read.

    Giving `layers` that token alone is exact: the other nodes broadcast it, to no effect.
    """

    nodes: list[Node]
    dim: int
    index: int

    steps, rewrite = 1, "trim-tokens"

    @property
    def layers(self) -> list[Node]:
        return [node for node in self.nodes if node.op == "linear"]

    @property
    def name(self) -> str:
        return self.layers[0].name

    def token(self, array: Array) -> Array:
        return array.take([self.index], self.dim)


def _is_tokenwise(node: Node, dim: int, like: Value) -> bool:
    y = node.output
    if y.rank != like.rank or y.shape[dim] != like.shape[dim] or not y.varies or node.controls:
        return False
    if node.op in ("normalize", "reduce"):
        return bool(node.attrs["dims"] == [y.rank - 1])
    if node.op == "linear":  # one that is all of its source op, whose first operand can be sliced
        return node.inputs[1].static and node.source_op in ("MatMul", "linear", "matmul")
    return node.op == "map" and y.is_float and not node.attrs.get("random")


def find_trims(graph: Graph) -> list[Trim]:
    trims = []
    for pick in graph.nodes:
        index, x = pick.attrs.get("index"), pick.inputs[0] if pick.inputs else None
        if x is None or index not in (0, -1) or not 0 < pick.attrs["dim"] < x.rank - 1:
            continue
        inside, dim = {pick}, pick.attrs["dim"]
        for node in reversed(graph.needed_for([x])):
            readers = graph.readers[node.output]
            is_private = readers and inside.issuperset(readers) and node.output not in graph.outputs
            if is_private and _is_tokenwise(node, dim, x):
                inside.add(node)
        trim = Trim(
            [node for node in graph.nodes if node in inside and node is not pick], dim, index
        )
        if trim.layers and x.shape[dim] > 1 and x in (node.output for node in trim.nodes):
            trims.append(trim)
    return trims
