"""Mask-to-shape: removes the units whose removal provably leaves the outputs as they are.

A unit is dead if each layer that reads it ignores it, or sees a constant there. A constant moves
into the layer's bias. Under zero padding it acts differently at the borders, and some layers have
no bias; there, one constant channel stays and takes on the weights of the others.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..compiler.cut import Cut
from ..compiler.execute.executor import Executor
from ..compiler.execute.influence import Influence, Read, is_padded
from ..compiler.execute.layers import Layer
from ..compiler.execute.writeback import Slot, bias_slot
from ..compiler.graph import Array, Axis, Node, Value
from .job import Job

# Zeros add nothing to these statistics; a mean or a maximum would change without them.
_SUMS = ("L1", "L2", "Sum", "SumSquare")
# Kernels may round the elements of a constant map differently.
_EVEN = 1e-6


@dataclass
class _Fold:
    """A layer that reads constants. `levels` is 0 at the positions that need no folding."""

    layer: Layer
    labels: Array
    levels: Tensor
    into: Slot
    sign: int = 1
    carrier: int | None = None  # the position that stays, if `into` is the weight


def remove_dead_units(job: Job) -> None:
    if not job.groups:
        return
    analysis = job.analysis
    influence = Influence(analysis, job.source.example)
    needed = np.ones(analysis.labels.count, bool)
    for group in job.groups:
        needed[group.units] = False
    constants = {}
    for node, rule in analysis.rules.items():
        for axis in filter(analysis.shares, rule.contracted + rule.statistics):
            labels, read = analysis.labels.of(axis), influence.reads.get(node)
            if read is None or axis.value is not node.inputs[0]:
                needed[labels] = True
                continue
            varies, levels = _positions(read, axis)
            if rule.statistics and not node.computes(*_SUMS):
                varies = _rows(read.matters, axis).any(1)
            needed[labels[varies.numpy()]] = True
            constants[node, axis] = levels
    folds = [
        _plan_fold(influence.executor, *place, levels, needed)
        for place, levels in constants.items()
    ]

    removed = []
    for group, legal in job.groups.items():
        fewest = max(needed[cell].sum() * group.steps / len(cell) for cell in group.cells)
        gone = group.steps - next(steps for steps in legal if steps >= fewest)
        removed += [cell[~needed[cell]][: len(cell) // group.steps * gone] for cell in group.cells]
    job.cut = Cut(analysis, removed)
    written = [v for fold in folds if fold for v in _fold(influence.executor, fold, job.cut)]
    job.refitted = {v: job.cut.take(v, influence.executor.compact(v)) for v in written}
    if spared := int((~needed & ~job.cut.removed).sum()):
        job.notes.append(
            f"{spared} dead channels or heads stay, to keep widths aligned and groups equal."
        )


def _rows(tensor: Tensor, axis: Axis) -> Tensor:
    return tensor.movedim(axis.dim, 0).reshape(axis.size, -1)


def _positions(read: Read, axis: Axis) -> tuple[Tensor, Tensor]:
    """Which positions matter and are no constant, and the constant of the others that matter."""
    contents, matters = _rows(read.contents, axis).double(), _rows(read.matters, axis).any(1)
    levels = contents.mean(1)
    uneven = ~((contents - levels[:, None]).abs().amax(1) <= _EVEN * levels.abs())
    varies = matters & (_rows(read.varies, axis).any(1) | uneven)
    return varies, torch.where(matters & ~varies, levels, 0)


def _plan_fold(
    executor: Executor, node: Node, axis: Axis, levels: Tensor, needed: Array
) -> _Fold | None:
    """Marks as needed the constants that cannot be folded, and the one that carries others."""
    labels, nonzero = executor.analysis.labels.of(axis), (levels != 0).numpy()
    if needed[labels[nonzero]].all():
        return None
    if Layer.fits(node):
        if not is_padded(node) and (bias := bias_slot(executor, node)):
            return _Fold(Layer(node), labels, levels, *bias)
        if weight := Slot.of(executor, node.inputs[1]):
            carrier = int(levels.abs().argmax())
            needed[labels[carrier]] = True
            return _Fold(Layer(node), labels, levels, weight, carrier=carrier)
    needed[labels[nonzero]] = True
    return None


def _fold(executor: Executor, fold: _Fold, cut: Cut) -> list[Value]:
    layer, lost = fold.layer, fold.levels * torch.from_numpy(cut.removed[fold.labels])
    if not lost.any():
        return []
    weight = layer.matrix(executor.static(layer.node.inputs[1])).double()
    by_channel = weight.view(layer.outputs, -1, layer.taps)
    effect = torch.einsum("oct,c->ot", by_channel, lost)
    if fold.carrier is None:
        fold.into.add(executor, effect.sum(1) * fold.sign)
    else:
        change = torch.zeros_like(by_channel)
        change[:, fold.carrier] = effect / fold.levels[fold.carrier]
        fold.into.add(executor, layer.weight(change.flatten(1)))
    return [fold.into.stored]
