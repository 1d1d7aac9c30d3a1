"""Runs the graph in torch, at the source's widths, on many items at once.

A tensor that depends on the inputs carries one more leading axis, which counts items. So a graph
with a fixed batch size is batched like any other. Under a cut, removed channels are zeroed only
where a weight reads them, and left out of statistics: the reference that parity compares with.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..analysis import Analysis
from ..cut import Cut, Weights
from ..errors import InputError, SecateurError, first_line
from ..graph import Array, Axis, Node, Value
from .ops import OPS
from .precision import after_last_products, runs_rounded

# Sees each tensor as it is computed, and returns the one to go on with.
Tap = Callable[[Value, Tensor], Tensor]
# These may have no batching rule, so they run item by item.
_UNBATCHED = {"opaque", "recurrent"}
_BATCH_FIRST = {"batch_norm", "conv", "linear"}
_SPANNING = {"normalize", "reduce"}
# Past this, weights are scattered back or rounded at each use, and not held a second time.
COPIED_ELEMENTS = 2**28


def to_tensor(array: Array) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which nothing writes
        return widened(torch.from_numpy(np.asarray(array, order="C")))


def widened(tensor: Tensor) -> Tensor:
    """On the device that is in use, and in single precision at least."""
    is_half = tensor.dtype in (torch.float16, torch.bfloat16)
    return torch.as_tensor(tensor, dtype=torch.float32 if is_half else None)


def _broadcasts(node: Node) -> bool:
    """Whether the item axis lines up by itself, which saves the cost of vmap."""
    is_plain = node.op == "map" and not (node.run_torch or node.run_numpy or node.controls)
    return is_plain and all(v.rank == node.output.rank > 0 for v in node.inputs if v.varies)


def _is_batch_first(node: Node) -> bool:
    is_layer = node.op in _BATCH_FIRST or node.computes("AveragePool", "MaxPool")
    is_plain = is_layer and not node.run_numpy and not any(v.varies for v in node.operands[1:])
    return is_plain and node.inputs[0].rank > (1 if node.op in _BATCH_FIRST else 3)


@dataclass
class Frame:
    """Some items on their way through the graph."""

    tensors: dict[Value, Tensor]
    position: int = 0  # of the next node to run


class Executor:
    """Computes `wanted`, and keeps other tensors only for as long as some node needs them."""

    def __init__(
        self,
        analysis: Analysis,
        wanted: Iterable[Value],
        cut: Cut | None = None,
        refitted: Weights | None = None,
        *,
        rough: bool = False,
    ) -> None:
        """If `rough`, activations may be computed, and returned, in bfloat16."""
        self.analysis, self.cut = analysis, cut or Cut(analysis)
        self.wanted = set(wanted)
        needed = analysis.graph.needed_for(self.wanted)
        self.nodes = [node for node in needed if not node.output.static]
        self.rough = rough
        self._exact = after_last_products(analysis.graph) if rough else set()
        self._last_use = {v: i for i, node in enumerate(self.nodes) for v in node.operands}
        self._stored: dict[Value, Tensor] = {}
        self._derived: dict[Value, Tensor] = {}
        self._rounded: dict[Value, Tensor] = {}
        self._refitted = refitted or {}
        self._keeps = sum(value.size for value in self._refitted) < COPIED_ELEMENTS
        self._keeps_rounded = sum(v.size for v in analysis.graph.constants) < COPIED_ELEMENTS

    def lifetimes(self) -> dict[Value, tuple[int, int]]:
        """For each activation, the positions at which it is made and last read."""
        born = dict.fromkeys(self.analysis.graph.inputs, 0)
        born |= {value: at for at, node in enumerate(self.nodes) for value in node.outputs}
        return {v: (at, self._last_use.get(v, at)) for v, at in born.items() if v.varies}

    def store(self, value: Value, tensor: Tensor) -> None:
        """Give a constant new contents, of its full shape."""
        self._stored[value] = tensor
        self._derived.clear()
        self._rounded.clear()

    def static(self, value: Value) -> Tensor:
        if value.producer is None:
            if value in self._stored:
                return self._stored[value]
            array, compact = value.array(), self._refitted.get(value)
            tensor = to_tensor(array if compact is None else self.cut.put(value, array, compact))
            if compact is None or self._keeps:
                self._stored[value] = tensor
            return tensor
        if value not in self._derived:
            node = value.producer
            results = self.call(node, [self.static(operand) for operand in node.operands])
            self._derived.update(zip(node.outputs, results, strict=True))
        return self._derived[value]

    def compact(self, value: Value) -> Array:
        """The kept part of a constant's present contents."""
        return self.cut.take(value, self.static(value).numpy(force=True))

    def read(self, frame: Frame, value: Value) -> Tensor:
        return self.static(value) if value.static else frame.tensors[value]

    def start(self, items: Sequence[dict[str, Array]]) -> Frame:
        stacks = {v: np.stack([item[v.name] for item in items]) for v in self.analysis.graph.inputs}
        return Frame({value: to_tensor(stack) for value, stack in stacks.items()})

    def advance(self, frame: Frame, stop: int, tap: Tap | None = None) -> None:
        """Run the nodes before position `stop`."""
        for position in range(frame.position, stop):
            node = self.nodes[position]
            if node in self.cut.bypassed:
                results: Sequence[Tensor] = [frame.tensors[self.cut.bypassed[node]]]
            elif node in self.cut.dropped:
                results = []
            else:
                results = self.call(node, [self.read(frame, value) for value in node.operands])
            for value, tensor in zip(node.outputs, results, strict=False):
                frame.tensors[value] = tap(value, tensor) if tap else tensor
            for value in node.operands + node.outputs:
                if self._last_use.get(value, position) == position and value not in self.wanted:
                    frame.tensors.pop(value, None)
            frame.position = position + 1

    def run(self, items: Sequence[dict[str, Array]], tap: Tap | None = None) -> dict[Value, Tensor]:
        return self.finish(self.start(items), tap)

    def finish(self, frame: Frame, tap: Tap | None = None) -> dict[Value, Tensor]:
        self.advance(frame, len(self.nodes), tap)
        return frame.tensors

    def call(self, node: Node, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """One node's outputs."""
        if node.op == "opaque":  # it may have no derivative, and may read a map's strides
            operands = [(t.contiguous() if t.ndim == 5 else t).detach() for t in operands]
        if self.rough and node.output.varies:
            operands = self._in_precision(node, operands)
        pairs = list(zip(node.operands, operands, strict=True))
        try:
            if not node.output.varies:
                return self.call_once(node, *(t[0] if v.varies else t for v, t in pairs))
            count = next(len(tensor) for value, tensor in pairs if value.varies)
            if _broadcasts(node):
                return self.call_once(node, *operands)
            if _is_batch_first(node):
                # Folding items into the batch keeps the memory layout, which vmap does not.
                batch = operands[0].flatten(0, 1)
                if node.op == "conv" and batch.ndim == 4:
                    batch = batch.contiguous(memory_format=torch.channels_last)
                (merged,) = self.call_once(node, batch, *operands[1:])
                return [merged.unflatten(0, (count, -1))]
            if count > 1 and not node.run_numpy and node.op not in _UNBATCHED:
                dims = tuple(0 if value.varies else None for value in node.operands)
                results: Sequence[Tensor] = torch.vmap(
                    partial(self.call_once, node), dims, randomness="different"
                )(*operands)
                return results
            items = [
                self.call_once(node, *(t[item] if v.varies else t for v, t in pairs))
                for item in range(count)
            ]
            return [torch.stack(t) if count > 1 else t[0][None] for t in zip(*items, strict=True)]
        except SecateurError:
            raise
        except Exception as error:
            raise InputError(f"{node} cannot run on these inputs: {first_line(error)}") from error

    def _in_precision(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        if node in self._exact or not runs_rounded(node, operands):
            return list(map(widened, operands))
        rounded = list(operands)
        for place, value in enumerate(node.inputs):
            if value.is_float and not (place and node.op == "batch_norm"):
                rounded[place] = self._rounded.get(value, operands[place]).bfloat16()
                if value.static and self._keeps_rounded:
                    self._rounded[value] = rounded[place]
        return rounded

    def call_once(self, node: Node, *operands: Tensor) -> tuple[Tensor, ...]:
        """For one item, without the item axis."""
        rule, count = self.analysis.rules[node], len(node.inputs)
        inputs, controls = list(operands[:count]), operands[count:]
        for axis in rule.contracted + rule.paired:
            if self.cut.kept(axis) is not None:
                place = node.inputs.index(axis.value)
                inputs[place] = self.zero_removed(inputs[place], axis)
        results: Any
        if node.run_torch:
            results = node.run_torch(*inputs, *controls)
        elif node.run_numpy:
            results = self._call_foreign(node, [*inputs, *controls])
        else:
            attrs = dict(node.attrs)
            if node.op == "attention":
                del attrs["scales_by_width"]
                attrs["scale"] = self.attention_scale(node)
            if node.attrs_at and not all(value.static for value in node.controls):
                attrs |= node.attrs_at(*(np.array(control.tolist()) for control in controls))
            if node.op in _SPANNING and any(self.cut.kept(a) is not None for a in rule.statistics):
                inputs.append(self._only_kept(inputs[0], rule.statistics))
            results = OPS[node.op](*inputs, **attrs)
        results = results if isinstance(results, list | tuple) else [results]
        is_rounded = self.rough and any(tensor.dtype == torch.bfloat16 for tensor in inputs)
        return tuple(results if is_rounded else map(widened, results))

    def attention_scale(self, node: Node) -> float:
        width = self.cut.size(node.inputs[0].axis(-1))
        return float(width**-0.5 if node.attrs["scales_by_width"] else node.attrs["scale"])

    def _call_foreign(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        assert node.run_numpy is not None
        pairs = zip(node.operands, operands, strict=True)
        arrays = node.run_numpy(
            *(t.numpy(force=True).astype(v.dtype, copy=False) for v, t in pairs)
        )
        results = [to_tensor(array) for array in arrays]
        if node.computes("Resize") and operands[0].requires_grad and operands[0].ndim > 2:
            # The runtime gives the values, and a plain resize lends them its gradient.
            plain = torch.nn.functional.interpolate(operands[0], results[0].shape[2:])
            if plain.shape == results[0].shape:
                results[0] = results[0] + (plain - plain.detach())
        return results

    def zero_removed(self, tensor: Tensor, axis: Axis) -> Tensor:
        kept = torch.as_tensor(~self.cut.gone(axis))
        return torch.where(kept.view(-1, *[1] * (axis.value.rank - 1 - axis.dim)), tensor, 0)

    def _only_kept(self, tensor: Tensor, axes: Iterable[Axis]) -> Tensor:
        for axis in axes:
            if (kept := self.cut.kept(axis)) is not None:
                tensor = tensor.index_select(axis.dim, torch.as_tensor(kept))
        return tensor
