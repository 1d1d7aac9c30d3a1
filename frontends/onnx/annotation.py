"""Notes in an ONNX model's metadata which weights have an N:M pattern, and along which axis."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

import onnx

from ...compiler.sparsity import Pattern

KEY = "secateur.sparsity"


def _attribute(node: onnx.NodeProto, name: str) -> onnx.AttributeProto:
    return next((a for a in node.attribute if a.name == name), onnx.AttributeProto())


def layer_weights(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto, int]]:
    """Each layer's stored weight, and the axis that the layer sums over."""
    producers = {name: node for node in graph.node for name in node.output}
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if (op := node.op_type.removeprefix("Fused")) not in (
            "Attention",
            "Conv",
            "Gemm",
            "MatMul",
        ):
            continue
        name, axis = node.input[1], int(op == "Conv" or _attribute(node, "transB").i)
        while source := producers.get(name):
            if source.op_type == "Transpose":
                axis = (_attribute(source, "perm").ints or [1, 0])[axis]
            elif source.op_type not in ("Cast", "DequantizeLinear", "Identity"):
                break
            name = source.input[0]
        if name in stored and len(stored[name].dims) > 1:
            yield name, stored[name], axis


def annotated_pattern(model: onnx.ModelProto) -> Pattern | None:
    texts = "".join(entry.value for entry in model.metadata_props if entry.key == KEY)
    return (
        Pattern.parse(match[1]) if (match := re.search(r'"pattern": "(\d+:\d+)"', texts)) else None
    )


def annotate(model: onnx.ModelProto, pattern: Pattern | None) -> onnx.ModelProto:
    """From the values, so it is true after any export or conversion. Changes the model."""
    others = [entry for entry in model.metadata_props if entry.key != KEY]
    entries = {
        name: {"tensor": name, "pattern": pattern.name, "axis": axis}
        for name, tensor, axis in (layer_weights(model.graph) if pattern else ())
        if pattern and pattern.holds(onnx.numpy_helper.to_array(tensor), axis)
    }
    del model.metadata_props[:]
    model.metadata_props.extend(others)
    if entries:
        text = json.dumps({"version": 1, "weights": list(entries.values())})
        model.metadata_props.add(key=KEY, value=text)
    return model
