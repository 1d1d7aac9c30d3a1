"""Parameters and multiply-accumulates under a cut."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

from .analysis import Analysis
from .cut import Cut
from .graph import Graph, Node, Shape, Value


def _conv(node: Node, inputs: list[Shape], output: Shape) -> int:
    return prod(inputs[0] if node.attrs["transposed"] else output) * prod(inputs[1][1:])


def _product(node: Node, inputs: list[Shape], output: Shape) -> int:
    return prod(output) * inputs[0][-1]


def _attention(node: Node, inputs: list[Shape], output: Shape) -> int:
    key = inputs[1]
    return prod(output[:-1]) * key[-2] * (key[-1] + output[-1])


def _einsum(node: Node, inputs: list[Shape], output: Shape) -> int:
    operands, _, result = node.attrs["equation"].replace(" ", "").partition("->")
    summed: dict[str, int] = {}
    for term, shape in zip(operands.split(","), inputs, strict=True):
        head, _, tail = term.partition("...")
        summed.update(
            zip(head + tail, shape[: len(head)] + shape[len(shape) - len(tail) :], strict=True)
        )
    return prod(output) * prod(size for letter, size in summed.items() if letter not in result)


def _recurrent(node: Node, inputs: list[Shape], output: Shape) -> int:
    matrices = {axis.value for axis in node.attrs["reads_input"] + node.attrs["reads_hidden"]}
    pairs = zip(node.inputs, inputs, strict=True)
    return prod(inputs[0][:-1]) * sum(prod(shape) for value, shape in pairs if value in matrices)


MACS: dict[str, Callable[[Node, list[Shape], Shape], int]] = {
    "attention": _attention,
    "conv": _conv,
    "einsum": _einsum,
    "linear": _product,
    "matmul": _product,
    "recurrent": _recurrent,
}


def count_macs(cut: Cut, nodes: Sequence[Node] | None = None) -> int:
    return sum(
        MACS[node.op](node, [cut.shape(value) for value in node.inputs], cut.shape(node.output))
        // (node.output.shape[cut.trimmed[node.output].dim] if node.output in cut.trimmed else 1)
        for node in nodes or cut.analysis.graph.nodes
        if node.op in MACS and node.output.varies and node not in cut.dropped
    )


def _parameters(graph: Graph) -> list[Value]:
    """Stored float and quantised tensors, running statistics included."""
    return [v for v in graph.constants if v.rank and (v.is_float or v.dtype.endswith("int8"))]


def count_parameters(cut: Cut) -> int:
    """A tensor with several readers counts once for each way in which it is sliced."""
    sizes = {}
    graph = cut.analysis.graph
    for value in _parameters(graph):
        if cut.dropped.issuperset(graph.readers[value]):
            continue
        kept = (cut.kept(axis) for axis in value.axes())
        slicing = tuple(b"" if positions is None else positions.tobytes() for positions in kept)
        sizes[value.constant and value.constant.source, slicing] = prod(cut.shape(value))
    return sum(sizes.values())


def prunable_share(analysis: Analysis) -> float:
    """The share of parameters that lie in tensors with a prunable axis."""
    values = _parameters(analysis.graph)
    prunable = sum(v.size for v in values if any(map(analysis.shares, v.axes())))
    return prunable / max(sum(value.size for value in values), 1)
