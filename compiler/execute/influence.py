"""Proves which elements depend on the inputs, and which ones the outputs depend on.

Each activation gets a shadow that is 1 where it may depend on the inputs and 0 where it is a
constant. Shadows are sums with non-negative weights, so nothing cancels, and their gradient is
positive exactly where an element may reach an output. One pass each way is the fixed point.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..analysis import Analysis
from ..graph import Feeds, Node, Value
from .executor import Executor
from .ops import OPS

_MOVING = {"concat", "expand", "reshape", "slice", "split", "transpose"}
# These turn a constant map into the same constant, at any size.
_LEVEL = ("Max", "MaxPool", "Mean", "Min", "Resize")


class _Mark(torch.autograd.Function):
    """Gives `marks` the gradient of `paths`, and keeps both at 0 or 1."""

    @staticmethod
    def forward(context: Any, paths: Tensor, marks: Tensor) -> Tensor:
        return (marks != 0).float().expand(paths.shape).clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient != 0).float(), None


class Read(NamedTuple):
    """A node's first input, element by element."""

    contents: Tensor  # on the example
    varies: Tensor
    matters: Tensor  # through this node


def is_padded(node: Node) -> bool:
    pads = node.attrs.get("pads", ())
    return isinstance(pads, str) or any(map(any, pads))


class Influence:
    """`reads` describes the inputs of the nodes that sum over channels."""

    def __init__(self, analysis: Analysis, example: Feeds) -> None:
        graph = analysis.graph
        nodes = [node for node in graph.needed_for(graph.observed) if node.output.varies]
        self.executor = Executor(
            analysis, [v for node in nodes for v in node.operands + node.outputs]
        )
        self._tensors = self.executor.run([example])
        self._shadows: dict[Value, Tensor] = {}
        with torch.enable_grad():
            seen = {}
            for node in nodes:
                shadows = [self._shadow(value).clone() for value in node.inputs]
                rule = analysis.rules[node]
                if (rule.contracted or rule.statistics) and node.inputs[0].varies:
                    seen[node] = shadows[0]
                self._shadows.update(zip(node.outputs, self._through(node, shadows), strict=True))
            total = torch.stack([self._shadow(value).sum() for value in graph.observed]).sum()
            gradients = torch.autograd.grad(total, list(seen.values()), materialize_grads=True)
        self.reads = {
            node: Read(self.contents(node.inputs[0]), shadow.detach() != 0, gradient != 0)
            for (node, shadow), gradient in zip(seen.items(), gradients, strict=True)
        }

    def contents(self, value: Value) -> Tensor:
        if value.static:
            return self.executor.static(value)
        return self._tensors[value][0] if value.varies else self._tensors[value]

    def _shadow(self, value: Value) -> Tensor:
        """What depends on the inputs' sizes is no constant either."""
        if value not in self._shadows:
            shadow = torch.full((), float(not value.static), requires_grad=not value.static)
            self._shadows[value] = shadow.expand(value.shape)
        return self._shadows[value]

    def _nonzero(self, value: Value) -> Tensor:
        return ((self._shadow(value) != 0) | (self.contents(value) != 0)).float()

    def _through(self, node: Node, shadows: list[Tensor]) -> list[Tensor]:
        if node.op in _MOVING and node.inputs:
            moved = self.executor.call_once(node, *shadows, *map(self.contents, node.controls))
            return [_Mark.apply(tensor, tensor) for tensor in moved]
        rule = self._RULES.get(node.op)
        result = rule(self, node, shadows) if rule and len(node.outputs) == 1 else None
        if result is not None:
            paths, marks = result
            return [_Mark.apply(paths.expand(node.output.shape), marks)]
        operands = [*shadows, *map(self._shadow, node.controls)]
        everything = torch.stack([shadow.sum() for shadow in operands]).sum()
        return [_Mark.apply(everything.expand(v.shape), torch.ones(())) for v in node.outputs]

    def _map(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        if any(not control.static for control in node.controls):
            return None
        if node.computes("Where") and node.inputs[0].static:
            chosen = torch.where(self.contents(node.inputs[0]), shadows[1], shadows[2])
            return chosen, chosen
        if node.computes("Div") and len(shadows) == 2:
            (a, b), live = shadows, self._nonzero(node.inputs[0])
            return a + b * (live + 1 - b.detach()), a + b * live
        if not node.computes("Mul") or len(shadows) != 2:
            total = sum(shadows[1:], shadows[0])
            return total, total
        (a, b), (live_a, live_b) = shadows, map(self._nonzero, node.inputs)
        # A zero stops the other factor's influence, unless that too must stay a constant.
        to_a, to_b = (
            live if value.static else live + 1 - other.detach()
            for live, value, other in ((live_b, node.inputs[1], a), (live_a, node.inputs[0], b))
        )
        return a * to_a + b * to_b, a * live_b + b * live_a

    def _batch_norm(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        if not all(value.static for value in node.inputs[1:]):
            return None
        scaled = shadows[0] * self._nonzero(node.inputs[1]).view(-1, *[1] * (node.output.rank - 2))
        return scaled, scaled

    def _layer(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        if not all(value.static for value in node.inputs[1:]):
            return None
        x, weight = shadows[0], self._nonzero(node.inputs[1])
        if is_padded(node) or (node.attrs.get("transposed") and node.op == "conv"):
            x = x + self._nonzero(node.inputs[0])  # a constant comes out different at the borders
        y = OPS[node.op](x, weight, **node.attrs)
        return y, y

    def _matmul(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        if len(shadows) != 2:
            return None
        (a, b), live = shadows, [self._nonzero(value) for value in node.inputs]
        open_ = [
            m if v.static else torch.ones_like(m) for m, v in zip(live, node.inputs, strict=True)
        ]

        def multiply(left: Tensor, right: Tensor) -> Tensor:
            result: Tensor = OPS[node.op](left, right, **node.attrs)
            return result

        if node.op == "matmul" and _sums_to_one(node.inputs[0]):
            live[1] = self._uneven(node.inputs[1], b)
        paths = multiply(a, open_[1]) + multiply(open_[0], b)
        return paths, multiply(a, live[1]) + multiply(live[0], b)

    def _uneven(self, value: Value, shadow: Tensor) -> Tensor:
        """Marks the columns that differ between tokens; an average of the others is themselves."""
        contents = self.contents(value)
        differs = (shadow != 0) | (contents != contents[..., :1, :])
        return differs.any(-2, keepdim=True).expand(value.shape).float()

    def _attention(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        def by_head(tensor: Tensor) -> Tensor:
            shared = tensor.ndim > 2 and 1 < tensor.shape[-3] < node.output.shape[-3]
            return (
                tensor.repeat_interleave(node.output.shape[-3] // tensor.shape[-3], -3)
                if shared
                else tensor
            )

        query, key, value, *mask = shadows
        paths = by_head(value.sum(-2, keepdim=True))
        for scores in (query, key, *mask):
            paths = paths + by_head(torch.atleast_2d(scores).sum((-2, -1), keepdim=True))
        return paths, by_head(self._uneven(node.inputs[2], value)[..., :1, :])

    def _spread(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        """For ops that mix the positions along some axes."""
        x, attrs = shadows[0], node.attrs
        if len(shadows) > 1:
            return None
        dims = (
            [d for d, pair in enumerate(attrs["pads"]) if any(pair)]
            if node.op == "pad"
            else attrs["dims"]
        )
        is_level = (
            node.computes(*_LEVEL) or "upsample" in attrs.get("fn", "") or node.op == "normalize"
        )
        if node.op == "pad":
            is_level = attrs["mode"] != "constant"
        if node.computes("AveragePool"):
            is_level = not is_padded(node)
        if node.computes("Softmax", "LogSoftmax", "LogSumExp") or attrs.get("value"):
            x = x + 1
        elif not is_level:
            x = x + self._nonzero(node.inputs[0])
        if (groups := attrs.get("groups", 1)) > 1:
            x = x.reshape(len(x), groups, -1)
            x = x.sum(2, keepdim=True).expand(x.shape).reshape(node.output.shape)
        elif dims:
            x = x.sum(dims, keepdim=attrs.get("keepdims", True))
        return x, x

    def _gather(self, node: Node, shadows: list[Tensor]) -> tuple[Tensor, Tensor] | None:
        table, *indices = node.inputs
        if table.varies and all(index.static for index in indices):
            operands = (shadows[0], *map(self.contents, node.operands[1:]))
            (moved,) = self.executor.call_once(node, *operands)
            return moved, moved
        if not table.static or node.attrs["dim"] or node.attrs.get("count", 1) > 1:
            return None
        used = self._nonzero(table).amax(0)
        return used * torch.stack([shadow.sum() for shadow in shadows[1:]]).sum(), used

    _RULES: ClassVar[dict[str, Callable[..., tuple[Tensor, Tensor] | None]]] = {
        "attention": _attention,
        "axiswise": _spread,
        "batch_norm": _batch_norm,
        "conv": _layer,
        "einsum": _matmul,
        "gather": _gather,
        "linear": _layer,
        "map": _map,
        "matmul": _matmul,
        "normalize": _spread,
        "pad": _spread,
        "reduce": _spread,
    }


def _sums_to_one(value: Value) -> bool:
    """Whether a value is a softmax over its last axis, perhaps behind an exporter's NaN guard."""
    node = value.producer
    while node is not None:
        guard = node.inputs[0].producer if node.computes("Where") else None
        if not (node.computes("Identity", "Cast") or (guard and guard.computes("IsNaN"))):
            return node.computes("Softmax") and node.attrs["dims"] == [value.rank - 1]
        node = node.inputs[-1].producer
    return False
