"""Finds where a layer's weight and bias are stored, so that new values can be written there."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from ..graph import Node, Value
from .executor import Executor

_REARRANGING = {"reshape", "slice", "split", "transpose"}


@dataclass(frozen=True)
class Slot:
    """`value` is the stored tensor `stored`, rearranged by `path`."""

    value: Value
    stored: Value
    path: tuple[Node, ...]

    @classmethod
    def of(cls, executor: Executor, value: Value) -> Slot | None:
        """None if the value is computed, or if anything else reads it."""
        graph, path, stored = executor.analysis.graph, list[Node](), value
        while stored.static and stored.is_float and graph.only_reader(stored):
            if stored.constant:
                usable = stored.is_stored and not stored.constant.shared
                return cls(value, stored, tuple(path[::-1])) if usable else None
            node = stored.producer
            if node is None or not (node.op in _REARRANGING or node.computes("Cast", "Identity")):
                break
            path.append(node)
            stored = node.inputs[0]
        return None

    def add(self, executor: Executor, change: Tensor) -> None:
        """Add `change` to the value. The gradient of a rearrangement is its inverse."""
        with torch.enable_grad():
            stored = torch.zeros(self.stored.shape, dtype=change.dtype, requires_grad=True)
            tensors = {self.stored: stored}
            for node in self.path:
                operands = [
                    tensors[v] if v in tensors else executor.static(v) for v in node.operands
                ]
                tensors.update(zip(node.outputs, executor.call(node, operands), strict=True))
            (placed,) = torch.autograd.grad(
                tensors[self.value], stored, change.reshape(self.value.shape)
            )
        old = executor.static(self.stored)
        executor.store(self.stored, old + placed.to(old.dtype))


def bias_slot(executor: Executor, layer: Node) -> tuple[Slot, int] | None:
    """Where a constant can be added to each of a layer's outputs, and with which sign."""
    analysis, y = executor.analysis, layer.output
    channels = y.axis(1 if layer.op == "conv" else -1)
    candidates = [(bias, 1) for bias in layer.inputs[2:]]
    after = analysis.graph.only_reader(y)
    if after and after.op == "batch_norm" and channels.dim == 1:
        candidates.append((after.inputs[3], -1))
    elif after and after.computes("Add"):
        aligned = (channels.size,) + (1,) * (y.rank - 1 - channels.dim)
        vectors = (v for v in after.inputs if v.size == channels.size)
        candidates += [(v, 1) for v in vectors if v.shape[-len(aligned) :] == aligned]
    slots = ((Slot.of(executor, value), sign) for value, sign in candidates)
    return next(((slot, sign) for slot, sign in slots if slot), None)
