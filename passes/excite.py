"""Replaces squeeze-excite gates by their calibration means, folded into a neighbouring layer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..compiler.barriers import Barrier
from ..compiler.execute.bases import OutputMap
from ..compiler.execute.executor import Executor
from ..compiler.execute.layers import Layer
from ..compiler.execute.moments import Trial
from ..compiler.execute.writeback import Slot
from ..compiler.graph import Node, Value
from ..compiler.ranking import Ranking
from ..compiler.sparsity import reduction_axis
from .job import Job

# Tensors to multiply, each along one of its axes.
Homes = list[tuple[Slot, int]]


def offer_gates(job: Job) -> None:
    """Lets the search remove each gate whose mean has somewhere to go."""
    if not job.has_speed_goal or job.settings.keep_gates:
        return
    executor, graph = Executor(job.analysis, ()), job.analysis.graph
    anchors = Counter(gate.anchor for gate in job.analysis.barriers)  # a plan names it by this
    for gate in job.analysis.barriers:
        inner = set(gate.nodes)
        is_closed = all(
            inner.issuperset(graph.readers[value]) and value not in graph.outputs
            for node in gate.nodes[:-1]
            for value in node.outputs
        )
        is_free = not job.kept.intersection(gate.nodes) and anchors[gate.anchor] == 1
        if (
            gate.kind == "squeeze-excite"
            and gate.anchor
            and is_closed
            and is_free
            and _homes(executor, gate)
        ):
            job.legal[gate] = [0, 1]


def rank_gates(job: Job) -> None:
    for gate, mean in job.statistics.gate_means.items():
        job.rankings[gate], y = Ranking.of_curve(np.arange(2.0)), gate.nodes[-1].output
        job.statistics.trials[gate] = Trial([y], [gate.features], partial(_effect, gate, mean))


def _stretched(gate: Barrier, mean: Tensor) -> Tensor:
    assert gate.channels is not None
    return mean.view(-1, *[1] * (gate.features.rank - 1 - gate.channels.dim))


def _effect(
    gate: Barrier, mean: Tensor, tensors: Mapping[Value, Tensor], slopes: Mapping[Value, Tensor]
) -> Tensor:
    y = gate.nodes[-1].output
    error = tensors[gate.features].float() * _stretched(gate, mean) - tensors[y]
    return (error * slopes[y]).sum(tuple(range(1, error.ndim)))


def _homes(executor: Executor, gate: Barrier) -> Homes | None:
    """The columns of the layers after the gate, or else the outputs of the layer or norm before."""
    analysis, axis, y = executor.analysis, gate.channels, gate.nodes[-1].output
    if axis is None:
        return None
    readers, before = analysis.graph.readers[y], gate.features.producer
    places: list[tuple[Value, int]] = []
    if y not in analysis.graph.outputs and all(
        Layer.fits(node) and analysis.rules[node].contracted == [y.axis(axis.dim)]
        for node in readers
    ):
        places = [(n.inputs[1], reduction_axis(n)) for n in readers]
    elif (
        before
        and set(gate.nodes).issuperset(analysis.graph.readers[gate.features])
        and gate.features not in analysis.graph.outputs
    ):
        if before.op == "batch_norm" and axis.dim == 1:
            places = [(value, 0) for value in before.inputs[1:3]]
        elif before.op == "conv" and not before.attrs["transposed"] and axis.dim == 1:
            places = [(value, 0) for value in before.inputs[1:]]
    slots = [(Slot.of(executor, value), dim) for value, dim in places]
    homes = [(slot, dim) for slot, dim in slots if slot]
    return homes if homes and len(homes) == len(slots) else None


def fold_gates(
    executor: Executor, means: Mapping[Barrier, Tensor]
) -> tuple[list[Value], list[tuple[Node, OutputMap]]]:
    """Changes the executor's weights. Returns those, and what that does to a layer's outputs."""
    written, maps = [], list[tuple[Node, OutputMap]]()
    for gate in executor.cut.gates:
        homes, before = _homes(executor, gate) or [], gate.features.producer
        for slot, dim in homes:
            weight = executor.static(slot.value)
            factor = means[gate].view(-1, *[1] * (weight.ndim - 1 - dim))
            slot.add(executor, weight * (factor - 1))
            written.append(slot.stored)
        if before and any(slot.value in before.inputs for slot, _ in homes):
            maps.append((before, _stretched(gate, means[gate]).mul))
    return written, maps


def gate_mean(gate: Barrier, values: Tensor, features: Tensor) -> Tensor:
    """One chunk's mean for each channel; tensors carry the item axis."""
    axis = gate.channels
    assert axis is not None
    stretched = torch.broadcast_to(values, features.shape)
    return stretched.mean([dim for dim in range(features.ndim) if dim != axis.dim + 1])
