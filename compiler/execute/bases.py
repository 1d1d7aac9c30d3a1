"""Turns the basis inside attention heads, so that the last directions matter least.

A head's queries may be multiplied by any invertible matrix if its keys get the inverse transpose,
and likewise its values and the columns that read them. The best matrix diagonalises the second
moment of the activations and the Fisher information at them together.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..analysis import Analysis
from ..graph import Feeds, Node, Value
from ..heads import Projection, Space
from .executor import Executor
from .layers import Layer
from .writeback import Slot

RIDGE = 1e-4

# What a rewrite of a layer's weights does to its outputs.
OutputMap = Callable[[Tensor], Tensor]


class _Side(NamedTuple):
    """`channels` is indexed by key/value head, by the heads that share it, and by direction."""

    layer: Node
    channels: Tensor
    biases: Sequence[Value] | None  # None for the layer that reads, whose columns turn


def _turned(tensor: Tensor, channels: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies each head's part of the last axis."""
    turned = tensor.clone()
    heads = tensor[..., channels]
    turned[..., channels] = torch.einsum("gij,...grj->...gri", matrices.to(tensor), heads)
    return turned


class Basis:
    """`probe` is the tensor at which statistics are taken: the queries, or the mixed values."""

    def __init__(self, space: Space, channels: Tensor, shared: Tensor) -> None:
        first = space.projections[0]
        self._space, self._channels = space, channels
        if space.reader:
            self.probe = space.reader.inputs[0]
            self._direct = _Side(first.layer, shared, first.biases)
            self._dual = _Side(space.reader, channels, None)
        else:
            self.probe, keys = first.output, space.projections[1]
            self._direct = _Side(first.layer, channels, first.biases)
            self._dual = _Side(keys.layer, shared, keys.biases)
        self._moment, self._fisher = torch.zeros(2, len(shared), *[shared.shape[-1]] * 2).double()
        self._items = 0

    def add(self, tensor: Tensor, gradient: Tensor) -> None:
        """A chunk of items. As in a layer, each row counts by the size of its gradient."""
        x, g = (t.float().flatten(1, -2)[..., self._channels] for t in (tensor, gradient))
        weights = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
        weights = weights / weights.sum((1, 3), keepdim=True).clamp_min(1e-30)
        self._moment += torch.einsum("nsgri,nsgrj->gij", x * weights, x)
        self._fisher += torch.einsum("nsgri,nsgrj->gij", g, g)
        self._items += len(tensor)

    @cached_property
    def _solution(self) -> tuple[Tensor, Tensor, Tensor]:
        """The turn, its inverse, and the loss of each direction."""
        moment, fisher = self._moment / self._items, self._fisher / self._items
        spread = moment.diagonal(0, 1, 2)
        spread += RIDGE * spread.mean(1, keepdim=True) + 1e-30
        root = torch.linalg.cholesky(moment)
        losses, directions = torch.linalg.eigh(root.mT @ fisher @ root)
        inverse = root @ directions.flip(-1)
        turn = torch.linalg.inv(inverse)
        # Both sides get rows of one size, which keeps them inside half precision and int8.
        balance = (inverse.norm(dim=1) / turn.norm(dim=2)).sqrt()
        return turn * balance[..., None], inverse / balance[:, None], losses.clamp_min(0).sum(0) / 2

    @property
    def losses(self) -> Tensor:
        """Of each direction, in the order in which they go."""
        return self._solution[2]

    def effects(self, tensor: Tensor, gradient: Tensor) -> Tensor:
        """For each item, the first-order change of the output by the loss of each direction."""
        turn, inverse = (matrices.float() for matrices in self._solution[:2])
        x, g = (t.float().flatten(1, -2)[..., self._channels] for t in (tensor, gradient))
        cross = torch.einsum("nsgri,nsgrj->ngij", g, x)
        return -((inverse.mT @ cross) * turn).sum((1, 3)).flip(1)

    def write(
        self, executor: Executor, width: int
    ) -> tuple[list[Value], list[tuple[Node, OutputMap]]]:
        """Turns the executor's weights. Returns those, and what that does to their layers."""
        turn, inverse, _ = self._solution
        if self._space.node.attrs.get("scales_by_width") and not self._space.reader:
            turn = turn * (width / self._space.axis.size) ** 0.5
        written, maps = [], []
        for side, matrices in ((self._direct, turn), (self._dual, inverse.mT)):
            turned: OutputMap = partial(_turned, channels=side.channels, matrices=matrices)
            layer, weight = Layer(side.layer), side.layer.inputs[1]
            matrix = layer.matrix(executor.static(weight))
            new = {
                weight: layer.weight(turned(matrix) if side.biases is None else turned(matrix.T).T)
            }
            new |= {bias: turned(executor.static(bias)) for bias in side.biases or ()}
            for value, tensor in new.items():
                slot = Slot.of(executor, value)
                assert slot is not None
                slot.add(executor, tensor - executor.static(value))
                written.append(slot.stored)
            if side.biases is not None:
                maps.append((side.layer, turned))
        return written, maps


def find_bases(analysis: Analysis, spaces: Sequence[Space], example: Feeds) -> dict[Space, Basis]:
    """Follows the number of each projected channel through the graph, to learn its head."""
    projections = [projection for space in spaces for projection in space.projections]
    ends = [p.operand.value for p in projections] + [s.reader.inputs[0] for s in spaces if s.reader]
    executor, numbered = Executor(analysis, ends), {p.output for p in projections}

    def number(value: Value, tensor: Tensor) -> Tensor:
        """The first item holds ones, which shows by what the numbers were multiplied."""
        if value not in numbered:
            return tensor
        numbers = torch.arange(1.0, value.shape[-1] + 1).expand(value.shape)
        return torch.stack([torch.ones_like(numbers), numbers])

    tensors = executor.run([example] * 2, number)
    bases = {}
    for space in spaces:
        stored = [layer.inputs[1] for layer in space.layers]
        stored += [bias for projection in space.projections for bias in projection.biases]
        if all(Slot.of(executor, value) for value in stored) and (found := _heads(space, tensors)):
            bases[space] = Basis(space, *found)
    return bases


def _channels(tensors: Mapping[Value, Tensor], value: Value, dim: int) -> Tensor:
    """For each head, the channel at each of its places."""
    ones, numbers = tensors[value].movedim(dim + 1, -1)
    return torch.div(numbers, ones).nan_to_num(0, 0, 0).amax(-2).round().long() - 1


def _heads(space: Space, tensors: Mapping[Value, Tensor]) -> tuple[Tensor, Tensor] | None:
    """The channels of the probe and of the keys or values, if they form whole heads."""

    def of(projection: Projection) -> Tensor:
        return _channels(tensors, *projection.operand)

    shared, width = of(space.projections[-1]), space.axis.size
    distinct = shared.reshape(-1, width).unique(dim=0)
    if space.reader:
        x = space.reader.inputs[0]
        sources = _channels(tensors, x, x.rank - 1).reshape(-1, x.shape[-1])[0]
        readers = [(sources == channel).nonzero()[:, 0] for channel in distinct.flatten()]
        if len({len(columns) for columns in readers}) > 1 or not len(readers[0]):
            return None
        own = torch.stack(readers).view(len(distinct), width, -1).mT
    else:
        queries = of(space.projections[0])
        if shared.ndim > 1 and 1 < shared.shape[-2] < queries.shape[-2]:
            shared = shared.repeat_interleave(queries.shape[-2] // shared.shape[-2], -2)
        pairs = torch.cat(torch.broadcast_tensors(shared, queries), -1).reshape(-1, 2 * width)
        pairs = pairs.unique(dim=0)
        if len(pairs) % len(distinct):
            return None
        own = pairs[:, width:].view(len(distinct), -1, width)
    parts = [own.flatten(), distinct.flatten()]
    is_fused = len({projection.layer for projection in space.projections}) < len(space.projections)
    apart = [torch.cat(parts)] if is_fused else parts
    is_whole = all(len(part.unique()) == len(part) and part.min() >= 0 for part in apart)
    return (own, distinct[:, None]) if is_whole else None
