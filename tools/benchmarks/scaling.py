"""How analysis grows with depth, on a DenseNet-like graph.

python -m secateur.tools.benchmarks.scaling
"""

from __future__ import annotations

import timeit
from functools import partial

import click
import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...compiler.analysis import Analysis
from ...frontends.opening import open_model
from ..text import table

BLOCK_LAYERS, GROWTH, STEM = 15, 32, 64
USUAL_BLOCKS = 4  # 60 layers of two convolutions each, as in DenseNet-121


def dense_network(
    blocks: int, block_layers: int = BLOCK_LAYERS, growth: int = GROWTH
) -> onnx.ModelProto:
    """In a block, each layer reads the concatenation of all before it."""
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def add(op: str, *inputs: str, **attrs: int) -> str:
        nodes.append(
            helper.make_node(op, inputs, [f"t{len(nodes)}"], None, None, None, None, **attrs)
        )
        return str(nodes[-1].output[0])

    def conv(x: str, inputs: int, outputs: int) -> str:
        weight = np.full((outputs, inputs, 1, 1), 1 / inputs, np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{len(weights)}"))
        return add("Conv", add("Relu", x), weights[-1].name)

    x = conv("x", 3, STEM)
    for _ in range(blocks):
        features = [x]
        for layer in range(block_layers):
            features.append(conv(conv(x, STEM + layer * growth, growth), growth, growth))
            x = add("Concat", *features, axis=1)
        x = conv(x, STEM + block_layers * growth, STEM)
    ends = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [1, c, 2, 2])]
        for n, c in (("x", 3), (x, STEM))
    )
    graph = helper.make_graph(nodes, "dense", next(ends), next(ends), weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


@click.command(help=__doc__)
def main() -> None:
    rows = []
    shapes = [
        (USUAL_BLOCKS, BLOCK_LAYERS),
        (10 * USUAL_BLOCKS, BLOCK_LAYERS),
        (USUAL_BLOCKS, 10 * BLOCK_LAYERS),
    ]
    for blocks, layers in shapes:
        graph = open_model(dense_network(blocks, layers), None, None).source.graph
        edges = sum(len(node.inputs) for node in graph.nodes)
        seconds = min(timeit.repeat(partial(Analysis, graph), number=1, repeat=5))
        rows.append(
            [
                f"{blocks} x {layers}",
                len(graph.nodes),
                edges,
                f"{seconds:.3f}",
                f"{seconds / edges * 1e6:.0f}",
            ]
        )
    click.echo(table(rows, ["blocks x layers", "nodes", "edges", "seconds", "µs an edge"]))


if __name__ == "__main__":
    main()
