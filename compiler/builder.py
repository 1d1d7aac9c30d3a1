"""What front ends build a graph with, and the compound ops that they share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .graph import Array, Attrs, Constant, Node, Shape, Value


class Unsupported(Exception):
    """A lowering declines this use of its op, which then stays opaque."""


def attention_scale(query: Value, given: float | None) -> dict[str, Any]:
    """A default scale changes with the width of the heads."""
    default = query.shape[-1] ** -0.5
    return {"scale": default if given is None else given, "scales_by_width": given is None}


class Builder:
    """Collects nodes. `name` and `source_op` describe the source node that is being lowered."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.name = ""
        self.source_op = ""

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        attrs: Attrs | None = None,
        controls: Sequence[Value] = (),
        **runners: Any,
    ) -> Node:
        node = Node(
            op,
            self.name,
            self.source_op,
            list(inputs),
            list(outputs),
            attrs or {},
            list(controls),
            **runners,
        )
        varies = op != "shape" and any(value.varies for value in node.operands)
        static = all(value.static for value in node.operands) and not node.attrs.get("random")
        for value in outputs:
            value.producer, value.varies, value.static = node, varies, static
        self.nodes.append(node)
        return node

    def step(
        self, op: str, inputs: Sequence[Value], shape: Shape, dtype: str = "", **attrs: Any
    ) -> Value:
        """Add a node whose output has no counterpart in the source."""
        output = Value(f"{self.name}#{len(self.nodes)}", tuple(shape), dtype or inputs[0].dtype)
        self.add(op, inputs, [output], attrs)
        return output

    def finish(self, result: Value, output: Value) -> None:
        """Make `result`, from `step`, the source's tensor `output`."""
        node = result.producer
        if node is not self.nodes[-1] or "#" not in result.name:
            self.add("map", [result], [output], {"fn": "Identity"})
            return
        assert node is not None
        node.outputs = [output]
        output.producer, output.varies, output.static = node, result.varies, result.static

    def literal(self, array: Array | float) -> Value:
        held = np.asarray(array, np.float32)
        name = f"{self.name}#literal"
        return Value(name, held.shape, "float32", Constant(lambda: held), static=True)

    def map(self, fn: str, *inputs: Value, **attrs: Any) -> Value:
        shape = np.broadcast_shapes(*(value.shape for value in inputs))
        return self.step("map", inputs, shape, fn=fn, **attrs)

    def along(self, vector: Value, dim: int, rank: int) -> Value:
        """View a vector so that it broadcasts along axis `dim`."""
        if vector.rank != 1 or rank == 0:
            return vector
        shape = (vector.size,) + (1,) * (rank - 1 - dim % rank)
        return self.step("reshape", [vector], shape, sizes=shape)

    def reduce(self, fn: str, x: Value, dims: Sequence[int], keepdims: bool = True) -> Value:
        dims = sorted(dim % x.rank for dim in dims)
        shape = [1 if d in dims else n for d, n in enumerate(x.shape) if keepdims or d not in dims]
        return self.step("reduce", [x], tuple(shape), fn=fn, dims=dims, keepdims=keepdims)

    def linear(
        self, x: Value, weight: Value, bias: Value | None = None, *, transposed: bool = False
    ) -> Value:
        """`x @ weight + bias`; a `transposed` weight is stored as (out, in)."""
        shape = (*x.shape[:-1], weight.shape[0 if transposed else 1])
        if bias is not None and bias.shape != shape[-1:]:
            return self.map("Add", self.linear(x, weight, transposed=transposed), bias)
        inputs = [x, weight] if bias is None else [x, weight, bias]
        return self.step("linear", inputs, shape, transposed=transposed)

    def matmul(self, left: Value, right: Value, shape: Shape) -> Value:
        if right.static and right.rank == 2:
            return self.linear(left, right)
        return self.step("matmul", [left, right], shape)

    def normalize(
        self,
        x: Value,
        dims: Sequence[int],
        eps: float,
        scale: Value | None = None,
        shift: Value | None = None,
        *,
        center: bool = True,
        groups: int = 1,
    ) -> Value:
        dims = sorted(dim % x.rank for dim in dims)
        y = self.step("normalize", [x], x.shape, dims=dims, eps=eps, center=center, groups=groups)
        if scale is not None:
            y = self.map("Mul", y, scale)
        return y if shift is None else self.map("Add", y, shift)

    def group_norm(
        self, x: Value, groups: int, eps: float, scale: Value | None, shift: Value | None
    ) -> Value:
        """Also instance norm, which has a group for each channel."""
        scale, shift = (v and self.along(v, 1, x.rank) for v in (scale, shift))
        if groups == x.shape[1]:
            return self.normalize(x, range(2, x.rank), eps, scale, shift)
        return self.normalize(x, range(1, x.rank), eps, scale, shift, groups=groups)
