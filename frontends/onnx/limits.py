"""Refuses, quickly and in little memory, a model that is far beyond anything real."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from math import prod

import onnx

from ...compiler.errors import InputError
from ...compiler.graph import MOST_ELEMENTS, check_size

MOST_NODES, DEEPEST_NESTING = 200_000, 16
# Shape inference reads only small tensors, such as a reshape's sizes.
LARGEST_READ = 64


def _subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.GraphProto]:
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        yield from [attribute.g] * attribute.HasField("g") + list(attribute.graphs)


def _check_text(names: Iterable[str | bytes]) -> None:
    if any(isinstance(name, bytes) for name in names):  # how protobuf gives what is not UTF-8
        raise InputError("the model is damaged: a name in it is not text")


def check_limits(model: onnx.ModelProto) -> None:
    functions = {(function.domain, function.name): function for function in model.functions}

    @cache
    def inlined(key: tuple[str, str], depth: int) -> int:
        return counted(functions[key].node, depth)

    def counted(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise InputError(
                f"the model nests graphs or functions more than {DEEPEST_NESTING} deep"
            )
        for node in nodes:
            attributes = (attribute.name for attribute in node.attribute)
            _check_text(
                [node.name, node.op_type, node.domain, *node.input, *node.output, *attributes]
            )
        keys = [(node.domain, node.op_type) for node in nodes]
        own = sum(inlined(key, depth + 1) if key in functions else 1 for key in keys)
        return own + sum(counted(graph.node, depth + 1) for graph in _subgraphs(nodes))

    if (count := counted(model.graph.node, 0)) > MOST_NODES:
        raise InputError(f"the model has {count:,} nodes; the limit is {MOST_NODES:,}")
    _check_text(
        [info.name for info in model.graph.input] + [t.name for t in model.graph.initializer]
    )
    if model.graph.sparse_initializer:
        raise InputError("the model stores sparse tensors, which are not supported")
    for tensor in model.graph.initializer:
        # The smallest type takes two bits.
        if prod(tensor.dims) > MOST_ELEMENTS and 4 * len(tensor.raw_data) < prod(tensor.dims):
            raise InputError(f"the weight '{tensor.name}' holds less than its shape declares")
    for info in _inferred(model):
        check_size(info.name, [max(dim.dim_value, 1) for dim in info.type.tensor_type.shape.dim])


def _inferred(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The activations' shapes, as far as they follow without the weights' contents."""
    graph = model.graph
    small = [tensor for tensor in graph.initializer if prod(tensor.dims) <= LARGEST_READ]
    large = [tensor for tensor in graph.initializer if prod(tensor.dims) > LARGEST_READ]
    weights = {tensor.name for tensor in large}
    skeleton = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    skeleton.graph.MergeFrom(onnx.GraphProto(node=graph.node, initializer=small))
    skeleton.graph.input.extend(info for info in graph.input if info.name not in weights)
    inputs = list(skeleton.graph.input)
    with suppress(Exception):  # the runtime has the last word on a broken model
        skeleton.graph.input.extend(
            onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in large
        )
        inferred = onnx.shape_inference.infer_shapes(skeleton, data_prop=True).graph
        largest = max((prod(tensor.dims) for tensor in large), default=0)
        infos = [
            *inferred.value_info,
            *(i for g in _subgraphs(inferred.node) for i in g.value_info),
        ]
        sizes = (prod(dim.dim_value for dim in info.type.tensor_type.shape.dim) for info in infos)
        return inputs + [info for info, size in zip(infos, sizes, strict=True) if size > largest]
    return inputs
