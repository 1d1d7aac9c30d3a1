"""Folds masks that multiply a weight into the weight."""

from __future__ import annotations

from collections import Counter

import onnx
from onnx import numpy_helper

from .reader import captured_names


def fold_masks(source: onnx.ModelProto) -> onnx.ModelProto:
    """A copy in which each product of two stored tensors, no larger than they are, is stored."""
    model = onnx.ModelProto()
    model.CopyFrom(source)
    graph = model.graph
    stored = {tensor.name: tensor for tensor in graph.initializer}
    stored |= {
        n.output[0]: n.attribute[0].t
        for n in graph.node
        if n.op_type == "Constant" and n.attribute[0].name == "value"
    }
    reads = Counter(name for node in graph.node for name in (*node.input, *captured_names(node)))
    folded = []
    for index, node in enumerate(graph.node):
        if node.op_type == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
        if (
            node.op_type == "Mul"
            and all(name in stored for name in node.input)
            and reads[node.output[0]]
        ):
            left, right = (numpy_helper.to_array(stored[name]) for name in node.input)
            if (product := left * right).size == max(left.size, right.size) > 1:
                graph.initializer.append(numpy_helper.from_array(product, node.output[0]))
                stored[node.output[0]] = graph.initializer[-1]
                folded.append(index)
    for index in reversed(folded):
        del graph.node[index]
    return model
